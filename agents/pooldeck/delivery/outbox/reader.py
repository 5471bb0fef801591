"""Turns an outbox's records into batches."""

from __future__ import annotations

import base64
import itertools
import json
import struct
from array import array
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from pooldeck.delivery.outbox import layout
from pooldeck.delivery.segments import FRAME, Segments
from pooldeck.protocol import limits
from pooldeck.protocol.batch import STREAMS, Batch, Column, Ended, Rows
from pooldeck.protocol.records import Facts, load, parse_object

# Records become a batch of at most six times their size, which must stay under the protocol's limit.
READ_BYTES = 512 * 1024
_POINTS = (layout.METRICS, layout.COUNTED_METRICS, layout.FLOORED_METRICS, layout.READINGS)
_KNOWN = (*_POINTS, layout.LINES, layout.OPEN_LINE, layout.NOTE, layout.MEDIA)
_TIME_AND_STEP = struct.Struct("<qq")
_NOTE_KEYS = ("description", "facts", "dropped", "ended")


class Piece(NamedTuple):
    batch: Batch
    # The outbox position after this batch.
    end: int
    # Whether the reader stopped before it ran out of records.
    has_more: bool


class OutboxReader:
    def __init__(self, folder: Path, origin_us: int) -> None:
        self.segments = Segments(folder)
        self._origin_us = origin_us

    def read(self, position: int, first_step: int = 0) -> Piece | None:
        """Gather the records after `position` into one batch. Return None if there are none."""
        builder, size_bytes, has_more = _BatchBuilder(self._origin_us, first_step), 0, True
        for end, payload in self.segments.records(position):
            # The server keeps a batch with a record of an unknown kind, so such a record travels alone.
            is_unknown = payload and payload[0] not in _KNOWN
            if size_bytes and (is_unknown or size_bytes + len(payload) > READ_BYTES):
                break
            position, size_bytes = end, size_bytes + FRAME.size + len(payload)
            try:
                builder.add(payload)
            except (ValueError, LookupError, TypeError, struct.error):
                builder.batch.dropped += 1  # This includes the empty payload that stands for damage.
            # A batch has room for only one end and one set of facts.
            if is_unknown or builder.batch.ended or builder.batch.facts:
                break
        else:
            has_more = False
        return Piece(builder.finish(), position, has_more) if size_bytes else None


def batch_of(payload: bytes, origin_us: int, first_step: int) -> Batch:
    """Read one record that an earlier version passed on as unknown."""
    builder = _BatchBuilder(origin_us, first_step)
    builder.add(payload)
    return builder.finish()


class _BatchBuilder:
    def __init__(self, origin_us: int, first_step: int) -> None:
        self._origin_us = origin_us
        self._first_step = first_step
        self.batch = Batch()
        # Records with the same names are unpacked together, which is most of the reader's speed.
        self._rows: dict[bytes, list[bytes]] = {}
        # The position of each of those rows among all records.
        self._places: dict[bytes, list[int]] = {}
        self._count = itertools.count()

    def finish(self) -> Batch:
        if _are_wide(metric_keys := [key for key in self._rows if key[0] != layout.READINGS]):
            self.batch.rows = self._as_rows(metric_keys)
        parts: dict[tuple[bool, str], list[tuple[list[int], Column]]] = {}
        for key, rows in self._rows.items():
            for name, column in self._columns(key, rows):
                parts.setdefault((key[0] == layout.READINGS, name), []).append((self._places[key], column))
        for (is_reading, name), columns in parts.items():
            (self.batch.readings if is_reading else self.batch.metrics)[name] = _in_logged_order(columns)
        return self.batch

    def add(self, payload: bytes) -> None:
        if payload[0] not in _KNOWN:
            self._pass_on(payload)
            return
        kind, number, time_us = layout.HEAD.unpack_from(payload)
        if kind in _POINTS:
            names_start = layout.HEAD.size + 8 + 8 * number
            if names_start >= len(payload):
                raise ValueError("the record has no names")
            key = payload[:3] + payload[names_start:]
            self._rows.setdefault(key, []).append(payload[3:names_start])
            self._places.setdefault(key, []).append(next(self._count))
            return
        text = payload[layout.HEAD.size :].decode()
        if kind == layout.LINES:
            lines, texts = self.batch.lines, text.split("\n")
            lines.streams += bytes([number]) * len(texts)
            lines.times_ms.extend(itertools.repeat(self._elapsed_ms(time_us), len(texts)))
            lines.texts += texts
        elif kind == layout.OPEN_LINE:
            self.batch.open_lines[STREAMS[number]] = text
        elif kind == layout.MEDIA:
            record = parse_object(text)
            step, is_counted, floor = record["step"]
            step = min(max(step + self._first_step, floor), limits.INTEGER) if is_counted else step
            self.batch.media.append({**record, "step": step, "time_ms": self._elapsed_ms(time_us)})
        else:
            self._add_note(note := parse_object(text))
            if unknown := {key: value for key, value in note.items() if key not in _NOTE_KEYS}:
                self._pass_on(payload[: layout.HEAD.size] + json.dumps(unknown, ensure_ascii=False).encode())

    def _pass_on(self, payload: bytes) -> None:
        """Forward a record that a newer SDK wrote. The server keeps it until it can read it."""
        self.batch.unknown.append(base64.b64encode(payload).decode())
        self.batch.origin_us = self._origin_us

    def _add_note(self, note: dict[str, Any]) -> None:
        batch = self.batch
        batch.facts = load(Facts, note.get("facts", {}))
        batch.dropped += max(0, load(int, note.get("dropped", 0)))
        batch.descriptions += [note["description"]] if "description" in note else []
        batch.ended = load(Ended, note["ended"]) if "ended" in note else None

    def _as_rows(self, keys: list[bytes]) -> Rows | None:
        """Take out the records with these keys, and return them in the order of logging."""
        records: list[tuple[int, int, bytes, bytes]] = []
        for key in keys:
            count, names = int.from_bytes(key[1:3], "little"), key[3:]
            is_floored = key[0] == layout.FLOORED_METRICS
            if count <= is_floored or names.count(b"\0") + 1 != count:
                self.batch.dropped += len(self._rows.pop(key))
                continue
            names = names.partition(b"\0")[2] if is_floored else names
            records += [(place, key[0], names, row) for place, row in zip(self._places[key], self._rows.pop(key))]
        records.sort()
        rows = Rows(joined_names=b"\0".join(record[2] for record in records))
        for _, kind, _, row in records:
            time_us, step = _TIME_AND_STEP.unpack_from(row)
            values = array("d", row[_TIME_AND_STEP.size :])
            if kind != layout.METRICS:
                step = min(step + self._first_step, limits.INTEGER)
            if kind == layout.FLOORED_METRICS:
                step = max(step, _floor_of(values.pop(0)))
            rows.append(step, self._elapsed_ms(time_us), values)
        return rows if records else None

    def _columns(self, key: bytes, rows: list[bytes]) -> Iterator[tuple[str, Column]]:
        count, table = int.from_bytes(key[1:3], "little"), b"".join(rows)
        integers, floats, width = array("q", table), array("d", table), count + 2
        times_ms, steps = array("q", map(self._elapsed_ms, integers[::width])), integers[1::width]
        is_floored = key[0] == layout.FLOORED_METRICS
        if key[0] in (layout.COUNTED_METRICS, layout.FLOORED_METRICS) and self._first_step:
            steps = array("q", (min(step + self._first_step, limits.INTEGER) for step in steps))
        if is_floored:
            steps = array("q", map(max, steps, map(_floor_of, floats[2::width])))
        for index, name in enumerate(key[3:].decode(errors="replace").split("\0")[:count]):
            if index or not is_floored:
                yield name, Column(steps, times_ms, floats[2 + index :: width])

    def _elapsed_ms(self, time_us: int) -> int:
        return max(0, time_us - self._origin_us) // 1000


def _are_wide(keys: list[bytes]) -> bool:
    """Return whether the records with these keys have so many names that they should travel as rows."""
    if sum(int.from_bytes(key[1:3], "little") for key in keys) < layout.RECORD_NAMES:
        return False
    names: set[bytes] = set()
    for key in keys:
        names.update(key[3:].split(b"\0"))
        if len(names) >= layout.RECORD_NAMES:
            return True
    return False


def _floor_of(value: float) -> int:
    return int(value) if 0 <= value <= limits.INTEGER else 0


def _in_logged_order(parts: list[tuple[list[int], Column]]) -> Column:
    """Join one name's points from records that held different names."""
    if len(parts) == 1:
        return parts[0][1]
    rows = [row for places, column in parts for row in zip(places, column.steps, column.times_ms, column.values)]
    _, steps, times_ms, values = zip(*sorted(rows, key=lambda row: row[0]))
    return Column(array("q", steps), array("q", times_ms), array("d", values))
