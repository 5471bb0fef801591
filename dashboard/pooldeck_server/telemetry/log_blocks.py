"""Writing a run's log, and the stored form of its blocks: a format byte, then zlib over the lines' columns."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pooldeck.protocol.batch import Batch
from pooldeck_server.database import rows, write_many
from pooldeck_server.telemetry.models import Stream

FORMAT = 1
# A smaller last block takes the next lines too, so that a slow log is as quick to search as a fast one.
FULL_BYTES = 16 * 1024
# For each line; `source` is the key of its attempt's stream. Their text follows, with newlines between.
MARK = np.dtype([("source", "<i8"), ("time_ms", "<i8"), ("stream", "u1")])

_LAST = """
    SELECT id, first_line, count, size_bytes, CASE WHEN size_bytes < %s THEN data END
    FROM telemetry_logblock WHERE run_id = %s ORDER BY first_line DESC LIMIT 1
"""
_INSERT = "INSERT INTO telemetry_logblock (count, size_bytes, data, run_id, first_line) VALUES (%s, %s, %s, %s, %s)"
_UPDATE = "UPDATE telemetry_logblock SET count = %s, size_bytes = %s, data = %s WHERE id = %s"


@dataclass(frozen=True)
class Block:
    first_line: int
    marks: NDArray[Any]
    text: str

    @classmethod
    def unpack(cls, first_line: int, count: int, data: bytes) -> "Block":
        content = zlib.decompress(data[1:])
        return cls(first_line, np.frombuffer(content, MARK, count), content[count * MARK.itemsize :].decode())


def line_count(run_id: int) -> int:
    return next((first_line + count - 1 for _, first_line, count, *_ in rows(_LAST, 0, run_id)), 0)


def append(stream: Stream, batch: Batch) -> Block | None:
    """Return the new lines. The caller saves the stream."""
    assert stream.attempt is not None
    stream.open_lines = {name: text for name, text in (stream.open_lines | batch.open_lines).items() if text}
    texts, run_id = batch.lines.texts, stream.attempt.run_id
    if not texts:
        return None
    marks = np.empty(len(texts), MARK)
    marks["source"], marks["stream"] = stream.pk, np.frombuffer(batch.lines.streams, np.uint8)
    marks["time_ms"] = np.frombuffer(batch.lines.times_ms, np.int64) + stream.origin_ms
    last_id, first_line, count, _, small_data = next(iter(rows(_LAST, FULL_BYTES, run_id)), (None, 1, 0, 0, None))
    new = Block(first_line + count, marks, "\n".join(texts))
    if small_data:
        last = Block.unpack(first_line, count, small_data)
        packed = _packed(np.concatenate([last.marks, marks]), f"{last.text}\n{new.text}")
        write_many(_UPDATE, [(*packed, last_id)])
    else:
        packed = _packed(marks, new.text)
        write_many(_INSERT, [(*packed, run_id, new.first_line)])
    stream.stored_bytes += len(packed[2]) - len(small_data or b"")
    stream.line_count += len(texts)
    stream.last_line = next(filter(str.strip, reversed(texts)), stream.last_line)
    return new


def _packed(marks: NDArray[Any], text: str) -> tuple[int, int, bytes]:
    content = marks.tobytes() + text.encode()
    return len(marks), len(content), bytes([FORMAT]) + zlib.compress(content, 1)
