"""Builds batches from records that carry their own times, as those of other trackers do."""

import json
from typing import Any, Dict, Iterator, List

from pooldeck.protocol import limits
from pooldeck.protocol.batch import STREAMS, Batch, Column
from pooldeck.protocol.records import storable

# One more record always fits beside this many bytes.
_FULL_BYTES = limits.BATCH_BYTES // 2
_POINT_BYTES = 24


class Assembly:
    """Collects records, and leaves out and counts those that no batch could hold. Times are Unix seconds."""

    def __init__(self, origin: float) -> None:
        self.origin = origin
        self._full: List[Batch] = []
        self._batch, self._size_bytes = Batch(), 0

    def time_ms(self, time: float) -> int:
        seconds = time - self.origin
        return round(min(seconds, limits.ELAPSED_SECONDS) * 1000) if seconds > 0 else 0

    def point(self, name: str, step: int, time: float, value: float, is_reading: bool = False) -> None:
        columns = self._batch.readings if is_reading else self._batch.metrics
        if abs(step) > limits.INTEGER or (name not in columns and not is_metric_name(name)):
            self.drop()
            return
        if (column := columns.get(name)) is None:
            column = columns[name] = Column()
            self._size_bytes += 4 * len(name) + 16
        column.append(step, self.time_ms(time), value)
        self._grew(_POINT_BYTES)

    def lines(self, stream: str, time: float, text: str) -> None:
        for line in storable(text).split("\n"):
            for start in range(0, len(line) or 1, limits.LOG_LINE_CHARS):
                lines = self._batch.lines
                lines.texts.append(line[start : start + limits.LOG_LINE_CHARS])
                lines.times_ms.append(self.time_ms(time))
                lines.streams.append(STREAMS.index(stream))
                self._grew(4 * len(lines.texts[-1]) + 10)

    def open_lines(self, texts: Dict[str, str]) -> None:
        self._batch.open_lines = {name: storable(texts.get(name, ""))[-limits.LOG_LINE_CHARS :] for name in STREAMS}

    def media(self, name: str, kind: str, step: int, time: float, content: Any) -> None:
        """`content` is one of the dataclasses of `protocol.media`."""
        if abs(step) > limits.INTEGER or not is_metric_name(name):
            self.drop()
            return
        record = {"name": name, "kind": kind, "step": step, "time_ms": self.time_ms(time), "content": vars(content)}
        self._batch.media.append(record)
        self._grew(len(json.dumps(record, default=vars)))

    def describe(self, **description: Any) -> None:
        self._batch.descriptions.append(description)
        self._grew(len(json.dumps(description)))

    def drop(self, count: int = 1) -> None:
        self._batch.dropped += count

    def _grew(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        if self._size_bytes > _FULL_BYTES:
            self._full.append(self._batch)
            self._batch, self._size_bytes = Batch(), 0

    def take(self) -> Iterator[Batch]:
        """Yield the batches that hold anything, and start afresh."""
        batches = [*self._full, self._batch]
        self._full, self._batch, self._size_bytes = [], Batch(), 0
        return (batch for batch in batches if batch.record_count() or batch.dropped or batch.open_lines)


def is_metric_name(name: str) -> bool:
    # A control character could be taken for the mark of a rank.
    return 0 < len(name) <= limits.METRIC_NAME_CHARS and (name.isprintable() or name == _without_controls(name))


def _without_controls(name: str) -> str:
    return "".join(character for character in storable(name) if character >= " ")
