"""Points as NumPy columns, and their reduction to buckets. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pooldeck.protocol.batch import Column

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Samples:
    """Each row stands for one point or for several. `min` and `max` are NaN where none was finite."""

    step: Integers
    time_ms: Integers
    first: Floats
    last: Floats
    min: Floats
    max: Floats
    nonfinite: Integers

    @classmethod
    def of_points(cls, step: Any, time_ms: Any, values: Any) -> "Samples":
        values = np.asarray(values, np.float64)
        finite = np.isfinite(values)
        bounds = np.where(finite, values, np.nan)
        step, time_ms = np.asarray(step, np.int64), np.asarray(time_ms, np.int64)
        return cls(step, time_ms, values, values, bounds, bounds, (~finite).astype(np.int64))

    @classmethod
    def of_columns(cls, columns: Sequence[Column]) -> "Samples":
        whole = Column()
        for column in columns:
            whole.steps += column.steps
            whole.times_ms += column.times_ms
            whole.values += column.values
        return cls.of_points(whole.steps, whole.times_ms, whole.values)

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        columns = zip(*(vars(part).values() for part in parts or [cls.of_columns([])]), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, rows: Any) -> "Samples":
        return Samples(*(column[rows] for column in vars(self).values()))

    def along(self, axis: str) -> Integers:
        return self.step if axis == "step" else self.time_ms

    def merged(self, starts: NDArray[np.intp]) -> "Samples":
        """One row for each run of rows that begins at one of `starts`."""
        ends = np.append(starts[1:], len(self)) - 1
        return Samples(
            self.step[ends],
            self.time_ms[ends],
            self.first[starts],
            self.last[ends],
            np.fmin.reduceat(self.min, starts),
            np.fmax.reduceat(self.max, starts),
            np.add.reduceat(self.nonfinite, starts),
        )


def group_starts(keys: NDArray[Any]) -> NDArray[np.intp]:
    return np.append(0, np.flatnonzero(keys[1:] != keys[:-1]) + 1)


def bucketed(samples: Samples, axis: str, buckets: int) -> Samples:
    """At most `buckets` rows of equal width. Every spike survives in some row's min or max."""
    if not len(samples):
        return samples
    samples = samples[np.argsort(samples.along(axis), kind="stable")]
    keys = position = samples.along(axis)
    if len(samples) > buckets:
        width = (position[-1] - position[0]) // buckets + 1
        keys = (position - position[0]) // width
    return samples.merged(group_starts(keys))


def json_number(value: float | None) -> float | str:
    """JSON has no NaN or infinity; these spellings are the ones that float() and Number() read."""
    if value is None or math.isnan(value):
        return "NaN"
    return value if math.isfinite(value) else "Infinity" if value > 0 else "-Infinity"


def json_numbers(values: Floats) -> list[float | str]:
    return list(map(json_number, values.tolist()))


def json_bounds(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
