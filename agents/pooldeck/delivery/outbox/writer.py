"""Appends records to an outbox, from any thread of any process."""

from __future__ import annotations

import errno
import json
import struct
import threading
import weakref
from pathlib import Path
from typing import Any, Callable, Sequence

from pooldeck.client import systems
from pooldeck.delivery.outbox import layout, tally
from pooldeck.delivery.segments import Segments, SegmentWriter
from pooldeck.protocol.batch import STREAMS
from pooldeck.protocol.records import storable

# This many of the longest lines fit in a record.
_RECORD_LINES = 64

_writers: weakref.WeakSet[OutboxWriter] = weakref.WeakSet()


def points_packer(names: Sequence[str]) -> tuple[Callable[..., bytes], bytes]:
    """Return `pack` and `tail` for up to RECORD_NAMES names.

    A payload is then `pack(kind, count, now_us, step, *values) + tail`.
    """
    return struct.Struct(f"<BHqq{len(names)}d").pack, "\0".join(names).encode()


def by_record(items: Sequence[Any]) -> list[Any]:
    """Split a step's names or values into those of each record."""
    return [items[start : start + layout.RECORD_NAMES] for start in range(0, len(items), layout.RECORD_NAMES)]


class OutboxWriter:
    """Writes records. A method that fails raises OSError, and the loss is reported with the next good record."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = SegmentWriter(Segments(folder))
        self._dropped = 0
        self.begin_in_this_process()
        _writers.add(self)

    def points(self, kind: int, step: int, names: Sequence[str], values: Sequence[float], floor: int = 0) -> None:
        now_us, unnamed = layout.now_us(), [floor] if kind == layout.FLOORED_METRICS else []
        records = []
        for own_names, some in zip(by_record(names), by_record(values)):
            pack, tail = points_packer([*[""] * len(unnamed), *own_names])
            records.append((pack(kind, len(unnamed) + len(some), now_us, step, *unnamed, *some) + tail, len(some)))
        self.append_all(records)

    def append_all(self, records: Sequence[tuple[bytes, int]]) -> None:
        """Append payloads with their counts. If one fails, the rest are lost too."""
        for index, (payload, count) in enumerate(records):
            try:
                self.append(payload, count)
            except OSError:
                self._dropped += sum(count for _, count in records[index + 1 :])
                raise

    def lines(self, stream: str, texts: list[str]) -> None:
        for start in range(0, len(texts), _RECORD_LINES):
            some = texts[start : start + _RECORD_LINES]
            try:
                self.append(_text_payload(layout.LINES, STREAMS.index(stream), "\n".join(some)), len(some))
            except OSError:
                self._dropped += len(texts) - start - len(some)
                raise

    def open_line(self, stream: str, text: str) -> None:
        self.append(_text_payload(layout.OPEN_LINE, STREAMS.index(stream), text), 0)

    def note(self, key: str, content: Any) -> None:
        # An exit is written even past the outbox's limit.
        self._append_one(_note_payload(key, content), over_limit=key == "ended")

    def media(self, record: dict[str, Any]) -> None:
        text = json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=vars)
        self._append_one(_text_payload(layout.MEDIA, 0, text))

    def _append_one(self, payload: bytes, over_limit: bool = False) -> None:
        if len(payload) > layout.RECORD_BYTES:
            self._dropped += 1
            raise OSError(errno.EFBIG, "The record is too large")
        self.append(payload, 1, over_limit)

    def append(self, payload: bytes, count: int, over_limit: bool = False) -> None:
        """Append a payload of `count` points or lines. Every `log` call comes here, so it must stay cheap."""
        with self._lock:
            try:
                if self._dropped:
                    dropped, self._dropped = self._dropped, 0
                    self.append(_note_payload("dropped", dropped), dropped, over_limit)
                    tally.note(self.folder, 0)
                self._writer.append(payload, over_limit)
            except OSError:
                self._dropped += count
                tally.note(self.folder, self._dropped)
                raise

    def close(self) -> None:
        with self._lock:
            self._writer.close()

    def begin_in_this_process(self) -> None:
        """Reset the writer. A forked child shares its parent's file offset, and may have copied a held lock."""
        self._lock = threading.RLock()
        self._dropped = 0
        self.close()


def _text_payload(kind: int, number: int, text: str) -> bytes:
    return layout.HEAD.pack(kind, number, layout.now_us()) + storable(text).encode()


def _note_payload(key: str, content: Any) -> bytes:
    return _text_payload(layout.NOTE, 0, json.dumps({key: content}, ensure_ascii=False))


def _after_fork() -> None:
    for writer in _writers:
        writer.begin_in_this_process()


systems.after_fork(_after_fork)
