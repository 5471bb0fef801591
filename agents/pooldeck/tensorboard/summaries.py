"""Decodes the summaries in an event. The numbers are those of TensorBoard's `summary.proto` and its relatives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from pooldeck.protocol import media
from pooldeck.protocol.protobuf import Message, unpacked
from pooldeck.protocol.records import Malformed

SCALAR, PARAMS, OTHER = "scalar", "params", "other"
HPARAMS_TAG = "_hparams_/"
# These are `struct`'s codes for a tensor's types.
_CODES = {1: "f", 2: "d", 3: "i", 4: "B", 5: "h", 6: "b", 9: "q", 10: "?", 19: "e"}


class Item(NamedTuple):
    kind: str
    tag: str
    step: int
    time: float
    # This is a number, a file's bytes, text, a `media.Histogram`, or a dict of parameters.
    value: Any


def items_of(record: bytes, plugins: dict[str, str]) -> Iterator[Item]:
    """`plugins` remembers each tag's plugin, which TensorFlow names only with the tag's first value."""
    event = Message(record)
    step, time = event.integer(2), sum(event.floats(1))
    for value in event.child(5).children(1):
        tag, plugin = value.text(1) or value.text(7), value.child(9).child(1)
        if plugin.text(1):
            plugins[tag] = plugin.text(1)
        try:
            found = list(_contents(value, tag, plugins.get(tag, ""), plugin))
        except (Malformed, ArithmeticError, ValueError):
            found = [(OTHER, tag, None)]
        for kind, name, content in found:
            yield Item(kind, name, step, time, content)


def _contents(value: Message, tag: str, plugin: str, plugin_data: Message) -> Iterator[tuple[str, str, Any]]:
    tensor = value.child(8)
    if 2 in value:
        yield SCALAR, tag, value.floats(2, "f")[0] if len(value.raw(2)) == 4 else _refuse()
    elif 4 in value:
        yield media.IMAGE, tag, value.child(4).raw(4)
    elif 6 in value:
        yield media.AUDIO, tag, value.child(6).raw(4)
    elif 5 in value:
        yield media.HISTOGRAM, tag, _legacy_histogram(value.child(5))
    elif plugin == "hparams":
        if params := dict(map(_hparam, plugin_data.child(2).child(3).children(1))):
            yield PARAMS, tag, params
    elif plugin == "text":
        yield (
            media.TEXT,
            tag[: -len("/text_summary")] if tag.endswith("/text_summary") else tag,
            "\n\n".join(tensor.texts(8)),
        )
    elif plugin in ("images", "audio"):
        # Images follow their width and height, and each clip has a label after it.
        files = tensor.all_bytes(8)[2:] if plugin == "images" else tensor.all_bytes(8)[::2]
        for index, file in enumerate(files[: media.IMAGES_IN_LIST]):
            yield media.IMAGE if plugin == "images" else media.AUDIO, f"{tag}/{index}" if len(files) > 1 else tag, file
    elif plugin == "histograms" and len(numbers := _numbers(tensor)) >= 3:
        yield media.HISTOGRAM, tag, _histogram(numbers[2::3], [*numbers[0::3], numbers[-2]])
    elif plugin in ("scalars", "") and len(numbers := _numbers(tensor)) == 1:
        yield SCALAR, tag, float(numbers[0])
    else:
        yield OTHER, tag, None


def _refuse() -> float:
    raise Malformed("a scalar is cut short")


def _numbers(tensor: Message) -> list[float]:
    if (code := _CODES.get(tensor.integer(1))) is None:
        return []
    halves = b"".join((bits & 0xFFFF).to_bytes(2, "little") for bits in tensor.integers(13))
    listed: list[float] = [
        *tensor.floats(5, "f"),
        *tensor.floats(6),
        *tensor.integers(7),
        *tensor.integers(10),
        *tensor.integers(11),
    ]
    return unpacked(tensor.raw(4) or halves, code) or listed


def _hparam(entry: Message) -> tuple[str, Any]:
    value = entry.child(2)
    if numbers := value.floats(2):
        # The format has no integers, so 32 was written as 32.0.
        return entry.text(1), int(numbers[0]) if numbers[0].is_integer() and abs(numbers[0]) < 2**53 else numbers[0]
    return entry.text(1), bool(value.integer(4)) if 4 in value else value.text(3)


def _legacy_histogram(given: Message) -> media.Histogram:
    """Each bucket has its right edge. The outer ones may reach far beyond the data."""
    low, high, counts = sum(given.floats(1)), sum(given.floats(2)), given.floats(7)
    edges = [low, *(min(max(edge, low), high) for edge in given.floats(6))]
    filled = [index for index, count in enumerate(counts) if count] or [0]
    return _histogram(counts[filled[0] : filled[-1] + 1], edges[filled[0] : filled[-1] + 2])


def _histogram(counts: list[float], edges: list[float]) -> media.Histogram:
    with contextlib.suppress(IndexError):
        size = -(-len(counts) // media.HISTOGRAM_BINS) or 1
        merged = [sum(counts[start : start + size]) for start in range(0, len(counts), size)]
        return media.Histogram.of_bins(merged, [*edges[:-1:size], edges[-1]])
    raise Malformed("a histogram has no bins")
