"""Represents points as NumPy columns, and reduces them to buckets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

# Dividing by this keeps a sum of huge values from overflowing. As a power of two, it costs no precision.
_HEADROOM = 2.0**40


@dataclass(frozen=True)
class Samples:
    """Rows that each summarise one or more points. `min`, `max` and `mean` are NaN if no point was finite."""

    step: Integers
    time_ms: Integers
    first: Floats
    last: Floats
    min: Floats
    max: Floats
    mean: Floats
    finite: Integers
    nonfinite: Integers
    # See `positions.py`. The position, step and time are those of the row's last point.
    position: Integers

    @classmethod
    def of_points(cls, step: Any, time_ms: Any, values: Any) -> "Samples":
        values = np.asarray(values, np.float64)
        is_finite = np.isfinite(values)
        bounds, finite = np.where(is_finite, values, np.nan), is_finite.astype(np.int64)
        step, time_ms = np.asarray(step, np.int64), np.asarray(time_ms, np.int64)
        return cls(step, time_ms, values, values, bounds, bounds, bounds, finite, 1 - finite, step)

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        columns = zip(*(vars(part).values() for part in parts or [cls.of_points([], [], [])]), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, rows: Any) -> "Samples":
        return Samples(*(column[rows] for column in vars(self).values()))

    def along(self, axis: str) -> Integers:
        return self.position if axis == "step" else self.time_ms

    def merged(self, starts: NDArray[np.intp]) -> "Samples":
        """Merge each group of rows into one. `starts` has the index of each group's first row."""
        ends = np.append(starts[1:], len(self)) - 1
        low, high = np.fmin.reduceat(self.min, starts), np.fmax.reduceat(self.max, starts)
        finite = np.add.reduceat(self.finite, starts)
        sums = np.add.reduceat(np.where(self.finite > 0, self.mean, 0) * (self.finite / _HEADROOM), starts)
        with np.errstate(over="ignore"):
            mean = (sums / np.maximum(finite, 1) * _HEADROOM).clip(low, high)
        nonfinite = np.add.reduceat(self.nonfinite, starts)
        values = (self.first[starts], self.last[ends], low, high, mean)
        return Samples(self.step[ends], self.time_ms[ends], *values, finite, nonfinite, self.position[ends])

    def across_ranks(self) -> "Samples":
        """Return one row for each position, in order, with the mean of the ranks' values there."""
        if not len(self):
            return self
        ordered = self[np.lexsort((self.time_ms, self.position))]
        starts = group_starts(ordered.position)
        return replace(ordered.merged(starts), first=means(ordered.first, starts), last=means(ordered.last, starts))


def means(values: Floats, starts: NDArray[np.intp]) -> Floats:
    """Return the mean of each group that begins at `starts`. A NaN or infinity in a group shows in its result."""
    with np.errstate(invalid="ignore"):
        broken = np.add.reduceat(np.where(np.isfinite(values), 0, values), starts)
    unused = np.zeros(len(values), np.int64)
    return np.where(broken == 0, Samples.of_points(unused, unused, values).merged(starts).mean, broken)


def group_starts(keys: NDArray[Any]) -> NDArray[np.intp]:
    return np.append(0, np.flatnonzero(keys[1:] != keys[:-1]) + 1)


def places_in_groups(keys: NDArray[Any]) -> NDArray[np.intp]:
    """Return each key's index within its group of consecutive equal keys."""
    starts = group_starts(keys)
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))


def block_starts(keys: NDArray[Any], size: int) -> NDArray[np.intp]:
    """Return the start indices of blocks that each have up to `size` rows with the same key."""
    return np.flatnonzero(places_in_groups(keys) % size == 0)


@dataclass(frozen=True)
class Grid:
    """A division of an axis, from `low` to `high`, into at most `buckets` buckets of equal width."""

    axis: str
    low: int
    high: int
    buckets: int

    def reduce(self, samples: Samples) -> Samples:
        """Merge samples by bucket, keeping spikes in `min` and `max`. Reduced parts may be joined and reduced again."""
        if not len(samples):
            return samples
        position = samples.along(self.axis)
        if (position[1:] < position[:-1]).any():
            samples = samples[np.argsort(position, kind="stable")]
        keys = position = samples.along(self.axis)
        if samples.finite.sum() + samples.nonfinite.sum() > self.buckets:
            keys = (position - self.low) // ((self.high - self.low) // self.buckets + 1)
        return samples.merged(group_starts(keys))


def json_number(value: float | None) -> float | str:
    """Encode NaN and infinity, which JSON lacks, as the strings that float() and Number() parse."""
    if value is None or math.isnan(value):
        return "NaN"
    return value if math.isfinite(value) else "Infinity" if value > 0 else "-Infinity"


def json_numbers(values: Floats) -> list[float | str]:
    return values.tolist() if np.isfinite(values).all() else list(map(json_number, values.tolist()))


def nan_as_none(values: Floats) -> list[float | None]:
    listed = values.tolist()
    return [None if math.isnan(value) else value for value in listed] if np.isnan(values).any() else listed
