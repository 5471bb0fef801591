"""Encodes and decodes chunks: a format byte, then byte-shuffled 64-bit columns compressed with zlib.

Steps and times are stored as differences. Shuffling puts the corresponding bytes of all values together, so the
trailing zeros of float32 values cost almost nothing. The encoding is lossless.
"""

import itertools
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pooldeck_server.tracking.series.samples import Floats, Integers, Samples, group_starts

# The format byte says which columns follow step and time.
POINTS = 1  # value
MINUTES = 2  # mean, min, max, count
_COLUMN_COUNTS = {POINTS: 3, MINUTES: 6}
MINUTE_MS = 60_000


def _pack(layout: int, starts: NDArray[np.intp], step: Integers, time_ms: Integers, *values: Floats) -> Iterator[bytes]:
    columns = np.stack([np.diff(step, prepend=0), np.diff(time_ms, prepend=0), *(one.view(np.int64) for one in values)])
    columns[:2, starts] = step[starts], time_ms[starts]
    shuffled = columns.view(np.uint8).reshape(len(columns), -1, 8).transpose(0, 2, 1)
    for start, end in itertools.pairwise([*starts.tolist(), len(step)]):
        # For a small chunk, clearing zlib's full-size tables would take several times as long as compressing.
        tables = {"wbits": 11, "memLevel": 4} if end - start < 100 else {}
        # Shuffled numbers are either runs of one byte or noise, so searching for longer matches gains little.
        compressor = zlib.compressobj(strategy=zlib.Z_RLE, **tables)  # type: ignore[arg-type]
        yield bytes([layout]) + compressor.compress(shuffled[:, :, start:end].tobytes()) + compressor.flush()


def pack_points(samples: Samples, starts: NDArray[np.intp]) -> list[bytes]:
    """Encode one chunk for each group of rows. `starts` has the index of each group's first row."""
    return list(_pack(POINTS, starts, samples.step, samples.time_ms, samples.last))


def pack_minutes(samples: Samples, origin_ms: int) -> bytes:
    """Encode one row for each clock minute. `origin_ms` is the Unix time that the samples' times count from."""
    minutes = samples.merged(group_starts((samples.time_ms + origin_ms) // MINUTE_MS))
    values = (minutes.mean, minutes.min, minutes.max, minutes.finite.astype(np.float64))
    return next(_pack(MINUTES, np.array([0]), minutes.step, minutes.time_ms, *values))


def unpack(*chunks: bytes) -> Samples:
    parts = []
    for layout, alike in itertools.groupby(chunks, key=lambda data: data[0]):
        columns = _columns(*alike)
        step, time_ms, values = columns[0], columns[1], columns[2:].view(np.float64)
        if layout == POINTS:
            parts.append(Samples.of_points(step, time_ms, values[0]))
        else:
            mean, low, high, count = values
            parts.append(Samples(step, time_ms, mean, mean, low, high, mean, count.astype(np.int64), 0 * step, step))
    return parts[0] if len(parts) == 1 else Samples.joined(parts)


def steps_of(data: bytes) -> Integers:
    return _columns(data)[0].copy()


def _columns(*chunks: bytes) -> Integers:
    """Decode chunks of one format together, since NumPy's cost for each call outweighs that for a chunk's bytes."""
    count = _COLUMN_COUNTS[chunks[0][0]]
    parts = [np.frombuffer(zlib.decompress(data[1:]), np.uint8).reshape(count, 8, -1) for data in chunks]
    columns = np.stack(list(np.concatenate(parts, axis=2).swapaxes(0, 1)), axis=2).view(np.int64)[:, :, 0]
    for start, end in itertools.pairwise([0, *itertools.accumulate(part.shape[2] for part in parts)]):
        columns[:2, start:end].cumsum(axis=1, out=columns[:2, start:end])
    return columns
