"""Reads points for charts: selects a range, then reduces it to buckets."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from django.db.models import QuerySet

from pooldeck_server.core.database import consistent_read
from pooldeck_server.tracking.series import sources
from pooldeck_server.tracking.series.models import Kind, Stream
from pooldeck_server.tracking.series.packs import reading
from pooldeck_server.tracking.series.samples import Grid, Samples, json_numbers, nan_as_none
from pooldeck_server.tracking.series.sources import Source

AXES = ("step", "time", "elapsed")
# Compared runs share this many rows of resolution. A chunk narrower than one row is not decoded.
_SHARED_ROWS = 1000
_MIN_ROWS = 50


@dataclass(frozen=True)
class Query:
    name: str
    kind: str = Kind.METRIC
    buckets: int = 1000
    axis: str = "step"
    # The range is in positions, Unix seconds or seconds since the run started, depending on the axis.
    start: float = -math.inf
    end: float = math.inf
    # This keeps the points that a resume replaced, for the chart of a single attempt.
    as_logged: bool = False


@consistent_read()
def read(streams: QuerySet[Stream], query: Query) -> dict[str, Any]:
    """Return one line for a name across the streams, with ranks averaged and without points that a resume replaced."""
    found = sources.find(streams, query.kind, [query.name], query.as_logged)
    if not found and query.kind == Kind.METRIC:
        found = reading.find(streams, [query.name], query.as_logged)
    if not found:
        raise sources.not_found(streams, query.kind, query.name)
    return _serialized(_reduced(found, query, query.buckets), query.name)


@dataclass(frozen=True)
class Reduced:
    rows: Samples
    origin_ms: int
    cursor: int
    # These are the position and the time at which each later attempt began.
    resumes: list[tuple[int, int]]


def read_by(owner_field: str, streams: QuerySet[Stream], query: Query) -> dict[Any, dict[str, Any]]:
    """Return a line like that of `read` for each `run_id` or `task` that has the name."""
    return {key: _serialized(one, query.name) for key, one in rows_by(owner_field, streams, query).items()}


@consistent_read()
def rows_by(owner_field: str, streams: QuerySet[Stream], query: Query, min_rows: int = 0) -> dict[Any, Reduced]:
    groups = defaultdict(list)
    packed = reading.find(streams, [query.name]) if query.kind == Kind.METRIC else []
    for source in (*sources.find(streams, query.kind, [query.name]), *packed):
        groups[getattr(source.owner, owner_field)].append(source)
    min_rows = min_rows or min(query.buckets, max(_MIN_ROWS, _SHARED_ROWS // (len(groups) or 1)))
    return {key: _reduced(found, query, min_rows) for key, found in groups.items()}


def _reduced(found: list[Source], query: Query, min_rows: int) -> Reduced:
    cuts = [_RangeView(source, query) for source in found]
    has_ranks = query.kind == Kind.METRIC and _overlap([cut.extent("step") for cut in cuts])
    # Ranks reach a step at different times, so they are matched by step even on the time axis.
    axis = "step" if has_ranks else query.axis
    extents = [extent for cut in cuts if (extent := cut.extent(axis))]
    low, high = (min(low for low, _ in extents), max(high for _, high in extents)) if extents else (0, 0)
    grid = Grid(axis, low, high, query.buckets)
    # A short series is always decoded, so that asking for enough buckets gives every point.
    is_long = sum(cut.sealed_count for cut in cuts) > 4 * query.buckets
    outline_width = (high - low + 1) / min_rows if is_long else 0
    parts = [
        grid.reduce(part) if len(part) > query.buckets else part
        for cut in cuts
        for part in cut.parts(axis, outline_width)
    ]
    rows = grid.reduce(Samples.joined(parts).across_ranks() if has_ranks else Samples.joined(parts))
    if axis != query.axis:
        rows = dataclasses.replace(rows, time_ms=np.maximum.accumulate(rows.time_ms))
    # The ranks of a gang resume together, and get one mark.
    later = {one.owner.attempt: one for one in found if (one.owner.attempt or 0) > (found[0].owner.attempt or 0)}
    resumes = [(one.first_step + one.shift, one.owner.origin_ms) for one in later.values()]
    return Reduced(rows, found[-1].owner.run_origin_ms, found[-1].owner.cursor, resumes)


def _serialized(reduced: Reduced, name: str) -> dict[str, Any]:
    rows, resumes = reduced.rows, [{"position": place, "time": time_ms / 1000} for place, time_ms in reduced.resumes]
    return {
        "name": name,
        "step": rows.step.tolist(),
        **({} if np.array_equal(rows.position, rows.step) else {"position": rows.position.tolist()}),
        "time": (rows.time_ms / 1000).tolist(),
        "min": nan_as_none(rows.min),
        "max": nan_as_none(rows.max),
        "mean": nan_as_none(rows.mean),
        "first": json_numbers(rows.first),
        "last": json_numbers(rows.last),
        "count": (rows.finite + rows.nonfinite).tolist(),
        "nonfinite": rows.nonfinite.tolist(),
        "origin": reduced.origin_ms / 1000,
        "cursor": reduced.cursor,
        **({"resumes": resumes} if resumes else {}),
    }


def _overlap(extents: list[tuple[int, int] | None]) -> bool:
    return any(high >= low for (_, high), (low, _) in itertools.pairwise(sorted(filter(None, extents))))


class _RangeView:
    """The points of one source within a query's range. Bounds are in positions or Unix milliseconds."""

    def __init__(self, source: Source, query: Query) -> None:
        self._source, self._axis = source, query.axis
        self._start, self._end = query.start, query.end
        if query.axis != "step":
            zero_ms = source.owner.run_origin_ms if query.axis == "elapsed" else 0
            self._start, self._end = zero_ms + 1000 * query.start, zero_ms + 1000 * query.end
        times = [source.outlines[field] + source.owner.origin_ms for field in ("min_time_ms", "max_time_ms")]
        # These are each chunk's lower and upper bounds: by position under True, and by time under False.
        self._bounds = {True: source.chunk_bounds(), False: (times[0], times[1])}
        (low, high), (first, last) = self._bounds[query.axis == "step"], self._bounds[True]
        self._overlaps = (high >= self._start) & (low <= self._end) & (first < source.cut_at)
        self._is_inside = (low >= self._start) & (high <= self._end) & (last < source.cut_at)
        self._unsealed = self._within(source.unsealed_samples())
        self.sealed_count = source.outlines["count"][self._overlaps].sum()

    def extent(self, axis: str) -> tuple[int, int] | None:
        low, high = self._bounds[axis == "step"]
        places = np.concatenate([low[self._overlaps], high[self._overlaps], self._unsealed.along(axis)])
        if not len(places):
            return None
        start, end = (self._start, self._end) if axis == self._axis else (-math.inf, math.inf)
        end = min(end, self._source.cut_at - 1) if axis == "step" else end
        lowest = math.floor(max(places.min().item(), start))
        return lowest, max(lowest, math.ceil(min(places.max().item(), end)))

    def parts(self, axis: str, outline_width: float) -> Iterator[Samples]:
        """Yield the samples in range. A chunk narrower than `outline_width` gives one sample, from its outline."""
        low, high = self._bounds[axis == "step"]
        is_whole = self._is_inside & (high - low < outline_width) & (self._source.outlines["count"] > 1)
        if is_whole.any():
            yield self._within(self._source.outlined(np.flatnonzero(is_whole)))
        yield from map(self._within, self._source.decoded(np.flatnonzero(self._overlaps & ~is_whole)))
        yield self._unsealed

    def _within(self, samples: Samples) -> Samples:
        samples = dataclasses.replace(samples, time_ms=samples.time_ms + self._source.owner.origin_ms)
        place = samples.along(self._axis)
        is_within = (self._start <= place) & (place <= self._end)
        return samples if is_within.all() else samples[is_within]
