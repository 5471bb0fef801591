"""The stored form of a chunk: a format byte, then zlib over byte-shuffled 64-bit columns. Pure.

Steps and times are stored as differences. Shuffling puts like bytes together, so the zero tail of a
float32-precision value costs almost nothing, and no bit is lost.
"""

import zlib

import numpy as np

from pooldeck_server.telemetry.samples import Floats, Integers, Samples, group_starts

# Format byte: its columns after step and time.
POINTS = 1  # value
MINUTES = 2  # mean, min, max, count
_COLUMN_COUNTS = {POINTS: 3, MINUTES: 6}
MINUTE_MS = 60_000


def _pack(layout: int, step: Integers, time_ms: Integers, *values: Floats) -> bytes:
    columns = [np.diff(step, prepend=0), np.diff(time_ms, prepend=0), *(column.view(np.int64) for column in values)]
    shuffled = np.stack(columns).view(np.uint8).reshape(len(columns), -1, 8).transpose(0, 2, 1)
    return bytes([layout]) + zlib.compress(shuffled.tobytes())


def pack_points(samples: Samples) -> bytes:
    return _pack(POINTS, samples.step, samples.time_ms, samples.last)


def pack_minutes(samples: Samples, origin_ms: int) -> bytes:
    """One row for each minute of the clock; `origin_ms` is the Unix time from which the samples count."""
    starts = group_starts((samples.time_ms + origin_ms) // MINUTE_MS)
    minutes = samples.merged(starts)
    counts = np.add.reduceat(1.0 - samples.nonfinite, starts)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(samples.min), starts) / counts
    return _pack(MINUTES, minutes.step, minutes.time_ms, means, minutes.min, minutes.max, counts)


def unpack(data: bytes) -> Samples:
    layout = data[0]
    shuffled = np.frombuffer(zlib.decompress(data[1:]), np.uint8).reshape(_COLUMN_COUNTS[layout], 8, -1)
    columns = np.ascontiguousarray(shuffled.transpose(0, 2, 1)).view(np.int64)[:, :, 0]
    step, time_ms, values = columns[0].cumsum(), columns[1].cumsum(), columns[2:].view(np.float64)
    if layout == POINTS:
        return Samples.of_points(step, time_ms, values[0])
    mean, low, high, _ = values
    return Samples(step, time_ms, mean, mean, low, high, np.zeros_like(step))
