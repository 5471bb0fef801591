"""Gathers an attempt's records into batches and appends them to the spool."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time

from pooldeck.protocol import limits
from pooldeck.protocol.batch import STREAMS, Batch, Column, Ended, Facts, Started, encode
from pooldeck.supervisor import spool
from pooldeck.supervisor.folder import AttemptFolder

# The first record after a pause is written at once; a busy task's records wait this long for company.
FLUSH_SECONDS = 0.04
# A progress bar may redraw thousands of times a second.
REDRAW_SECONDS = 0.2
FLUSH_BYTES = 128 * 1024
SPOOL_BYTES = limits.GIB
LOG_CHARS = limits.GIB


class Recorder:
    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder
        self._spool = spool.SpoolWriter(folder.path)
        self._doorbell = folder.open_doorbell()
        self._origin = time.monotonic()
        self._batch = Batch()
        self._batch_bytes = 0
        self._spooled_bytes = 0
        self._log_chars = 0
        self._flushed_at = -math.inf
        self.flush_due = math.inf

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._origin

    def start(self, started: Started) -> None:
        self._origin = time.monotonic()
        self._batch.started = started
        self.flush()

    def add_metrics(self, step: int, values: dict[str, float]) -> None:
        self._add_points(self._batch.metrics, step, values)

    def add_readings(self, step: int, values: dict[str, float]) -> None:
        self._add_points(self._batch.readings, step, values)

    def add_facts(self, facts: Facts) -> None:
        self._batch.facts = facts
        self._grew(0)

    def add_lines(self, stream: str, texts: list[str]) -> None:
        if self._log_chars > LOG_CHARS:
            self.count_dropped(len(texts))
            return
        chars = sum(map(len, texts)) + len(texts)
        self._log_chars += chars
        lines = self._batch.lines
        lines.texts += texts
        lines.times_ms.extend(itertools.repeat(int(self.elapsed_seconds * 1000), len(texts)))
        lines.streams += bytes([STREAMS.index(stream)]) * len(texts)
        self._grew(chars + 9 * len(texts))

    def set_open_line(self, stream: str, text: str) -> None:
        self._batch.open_lines[stream] = text
        self._grew(0, REDRAW_SECONDS)

    def count_dropped(self, count: int) -> None:
        self._batch.dropped += count
        self._grew(0, 1.0)

    def flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, Batch(), 0
        self._flushed_at, self.flush_due = time.monotonic(), math.inf
        body = encode(batch)
        if not (self._has_room(len(body)) and self._append(body)):
            # The task must not stall. Its points and lines are counted; its state waits for room.
            self._batch = Batch(open_lines=batch.open_lines, facts=batch.facts, started=batch.started)
            self.count_dropped(batch.dropped + batch.record_count())

    def end(self, ended: Ended) -> None:
        # In a batch of its own, so that no rejected record can take the exit with it.
        self.flush()
        self._batch.ended = ended
        while not self._append(encode(self._batch), final=True) and self._folder.path.exists():
            time.sleep(1)

    def _add_points(self, columns: dict[str, Column], step: int, values: dict[str, float]) -> None:
        time_ms, size = int(self.elapsed_seconds * 1000), 24 * len(values)
        for name, value in values.items():
            if name not in columns:
                columns[name] = Column()
                size += len(name)
            columns[name].append(step, time_ms, value)
        self._grew(size)

    def _grew(self, size: int, wait_seconds: float = FLUSH_SECONDS) -> None:
        self._batch_bytes += size
        self.flush_due = min(self.flush_due, self._flushed_at + wait_seconds)
        if self._batch_bytes >= FLUSH_BYTES:
            self.flush()

    def _has_room(self, size: int) -> bool:
        if self._spooled_bytes + size > SPOOL_BYTES:
            self._spooled_bytes = spool.size_bytes(self._folder.path)
        return self._spooled_bytes + size <= SPOOL_BYTES

    def _append(self, body: bytes, final: bool = False) -> bool:
        try:
            self._spool.append(body, final)
        except OSError:
            return False
        self._spooled_bytes += len(body)
        with contextlib.suppress(BlockingIOError):
            os.write(self._doorbell, b".")
        return True
