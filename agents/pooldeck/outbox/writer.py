"""Appends records to an outbox, from any thread of any process."""

from __future__ import annotations

import errno
import json
import os
import struct
import threading
from pathlib import Path
from typing import Any, Sequence

from pooldeck.outbox import layout
from pooldeck.protocol.batch import STREAMS
from pooldeck.protocol.records import storable

# While the outbox is full, looking again for every record would cost more than writing did.
_FULL_PAUSE_US = 1_000_000


class OutboxWriter:
    """Its methods raise OSError for what could not be written, and count it in the next record that can."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._segment = 0
        self._descriptor: int | None = None
        self._full_until_us = 0
        self._begin_in_this_process()

    def points(self, kind: int, step: int, names: Sequence[str], values: Sequence[float]) -> None:
        now_us, records = layout.now_us(), []
        for start in range(0, len(names), layout.RECORD_NAMES):
            some = slice(start, start + layout.RECORD_NAMES)
            count = len(values[some])
            numbers = struct.pack(f"<BHqq{count}d", kind, count, now_us, step, *values[some])
            records.append(layout.framed(numbers + "\0".join(names[some]).encode()))
        self._append(records, len(names))

    def lines(self, stream: str, texts: list[str]) -> None:
        # 64 of the longest lines fit in a record.
        groups = ["\n".join(texts[start : start + 64]) for start in range(0, len(texts), 64)]
        self._append([_text_record(layout.LINES, STREAMS.index(stream), text) for text in groups], len(texts))

    def open_line(self, stream: str, text: str) -> None:
        self._append([_text_record(layout.OPEN_LINE, STREAMS.index(stream), text)], 0)

    def note(self, key: str, content: Any) -> None:
        record = _note_record(key, content)
        if len(record) > layout.RECORD_BYTES:
            self._dropped += 1
            raise OSError(errno.EFBIG, "The record is too large")
        # An exit is written even past the outbox's limit.
        self._append([record], 1, over_limit=key == "ended")

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _begin_in_this_process(self) -> None:
        """A fork shares its parent's file offset, and may have copied the lock while it was held."""
        self._lock = threading.RLock()
        self._pid, self._dropped = os.getpid(), 0
        self.close()

    def _append(self, records: list[bytes], count: int, over_limit: bool = False) -> None:
        if self._pid != os.getpid():
            self._begin_in_this_process()
        with self._lock:
            try:
                if self._dropped:
                    self._write(_note_record("dropped", self._dropped), over_limit)
                    self._dropped = 0
                for record in records:
                    self._write(record, over_limit)
            except OSError:
                self._dropped += count
                raise

    def _write(self, record: bytes, over_limit: bool) -> None:
        while True:
            if self._descriptor is None:
                self._descriptor = self._open_newest(over_limit)
            if os.write(self._descriptor, record) < len(record):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if os.lseek(self._descriptor, 0, os.SEEK_CUR) - len(record) < layout.SEGMENT_BYTES:
                return
            self.close()
            self._segment += 1

    def _open_newest(self, over_limit: bool) -> int:
        while over_limit or layout.now_us() >= self._full_until_us:
            numbers = layout.segment_numbers(self.folder)
            self._segment = max([self._segment, *numbers])
            if len(numbers) >= layout.SEGMENTS and not over_limit:
                self._full_until_us = layout.now_us() + _FULL_PAUSE_US
                break
            path = layout.segment_path(self.folder, self._segment)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            # Had this process been paused just now, it could have made a delivered segment anew.
            if layout.segment_numbers(self.folder)[-1] == self._segment:
                return descriptor
            os.close(descriptor)
        raise OSError(errno.EDQUOT, "Too much is waiting for the server")


def _text_record(kind: int, number: int, text: str) -> bytes:
    return layout.framed(layout.HEAD.pack(kind, number, layout.now_us()) + storable(text).encode())


def _note_record(key: str, content: Any) -> bytes:
    return _text_record(layout.NOTE, 0, json.dumps({key: content}, ensure_ascii=False))
