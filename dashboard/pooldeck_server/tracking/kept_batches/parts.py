"""Splits a batch into parts that are stored separately, so that one failing part does not block the others."""

import base64
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pooldeck.delivery.outbox import reader
from pooldeck.protocol.batch import ARRAY_FIELDS, Batch, body_of, decode, encode, split_header
from pooldeck.protocol.records import Malformed, load
from pooldeck.protocol.tracking import Description

# This names the part for any content that no key of the header accounts for.
REST = ""
STARTED, ENDED = "started", "ended"
# This marks that the end was recorded, but not yet what follows from it, such as sealing the points.
END_REPORT = "ended/report"
_NO_RECORDS = ("version", "origin_us")
_DESCRIPTION_KEYS = frozenset(field.name for field in dataclasses.fields(Description))


class Part(NamedTuple):
    # These names are stored in the database, so later versions must keep them.
    name: str
    # This raises Malformed if this version cannot read the part.
    read: Callable[[], Batch]


def split(body: bytes, first_step: int) -> Iterator[Part]:
    """Yield the parts, with the start first and the end last, as when a batch is stored in one piece."""
    try:
        header, arrays = split_header(body)
    except Malformed:
        yield Part(REST, partial(decode, body))
        return
    keys = sorted(header.keys() - _NO_RECORDS, key=lambda key: (key != STARTED, key == ENDED, key))
    layout = {key: header[key] for key in ("version", *ARRAY_FIELDS) if key in header}
    read_arrays = functools.cache(partial(decode, body_of(layout) + arrays))
    if layout.keys().isdisjoint(ARRAY_FIELDS) and (arrays or not keys):
        yield Part(REST, read_arrays)
    for key in keys:
        value = header[key]
        if key in ARRAY_FIELDS:
            yield Part(key, partial(_taken_from, read_arrays, key))
        elif key == "descriptions" and isinstance(value, list) and all(isinstance(one, dict) for one in value):
            yield from _description_parts(header)
        elif key == "media" and isinstance(value, list):
            for place, record in enumerate(value):
                yield Part(f"{key}/{place}", partial(_header_part, header, key, [record]))
        elif key == "unknown" and isinstance(value, list):
            for place, record in enumerate(value):
                yield Part(f"{key}/{place}", partial(_outbox_record, header, record, first_step))
        else:
            yield Part(key, partial(_header_part, header, key, value))


def _description_parts(header: dict[str, Any]) -> Iterator[Part]:
    for place, description in enumerate(header["descriptions"]):
        for key in sorted(description.keys() - {"defers"}):
            alone = {key: description[key], "defers": description.get("defers", False)}
            yield Part(f"descriptions/{place}/{key}", partial(_header_part, header, "descriptions", [alone]))


def _taken_from(read: Callable[[], Batch], key: str) -> Batch:
    return Batch(**{key: getattr(read(), key)})


def _header_part(header: dict[str, Any], key: str, value: Any) -> Batch:
    return require_known(decode(body_of({"version": header.get("version"), key: value})))


def _outbox_record(header: dict[str, Any], record: Any, first_step: int) -> Batch:
    origin_us = _header_part(header, "origin_us", header.get("origin_us", 0)).origin_us
    with contextlib.suppress(Exception):
        # The bytes come from a script, and the reader raises many kinds of error for bad ones.
        batch = reader.batch_of(base64.b64decode(record, validate=True), origin_us, first_step)
        if batch != Batch():
            return require_known(decode(encode(batch)))
    raise Malformed("it holds records of a kind that this server does not know")


def require_known(batch: Batch) -> Batch:
    """Return the batch, or raise Malformed if it has anything that this version would drop."""
    strange = [*batch.unknown_keys, *(key for one in batch.descriptions for key in one.keys() - _DESCRIPTION_KEYS)]
    if strange:
        raise Malformed(f"it holds records of a kind that this server does not know ({strange[0][:80]!r})")
    if batch.unknown:
        raise Malformed("it holds records of a kind that this server does not know")
    for description in batch.descriptions:
        load(Description, description)
    return batch
