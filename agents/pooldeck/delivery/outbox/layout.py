"""The kinds of record in an outbox, and the layout of their payloads."""

from __future__ import annotations

import functools
import struct
import sys
import time

from pooldeck.protocol import limits

# A record of an unknown kind travels in base64, and must still fit a batch.
RECORD_BYTES = 3 * limits.MIB - 4096
RECORD_NAMES = 500

# Every payload starts with its kind, a number whose meaning depends on the kind, and the time.
HEAD = struct.Struct("<BHq")

# A step, as many float64 values as the head's number, then their names with NUL between.
METRICS = 1
# This is like METRICS, but the step counts from wherever the run's earlier attempts left off.
COUNTED_METRICS = 2
READINGS = 3
# Whole lines with newlines between; the number is the stream.
LINES = 4
OPEN_LINE = 5
# A JSON object with one key: description, facts, dropped or ended.
NOTE = 6
# This is like COUNTED_METRICS, but its first value has no name and is the lowest allowed step.
FLOORED_METRICS = 7
# A JSON object like a `protocol.media.Record`. Its step is a number, whether that is counted, and its floor.
MEDIA = 8


# This clock is the same in every process of a machine. On macOS before Python 3.10, monotonic() is not.
now_ns = (
    time.monotonic_ns if sys.platform != "darwin" else functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
)


def now_us() -> int:
    return now_ns() // 1000
