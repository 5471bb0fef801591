"""Reading points for charts: cut to a range, then reduced to buckets."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from django.db.models import QuerySet

from pooldeck_server.database import batched, consistent_read
from pooldeck_server.telemetry import chunks, journal, sources
from pooldeck_server.telemetry.models import Kind, Stream
from pooldeck_server.telemetry.samples import Grid, Samples, json_numbers, nan_as_none
from pooldeck_server.telemetry.sources import Source

AXES = ("step", "time", "elapsed")
# Few enough to stay in the processor's cache.
_DECODED_AT_ONCE = 32
# Of several runs, each has a share of this many rows before whole chunks stand in for their points.
_SHARED_ROWS = 1000
_LEAST_ROWS = 50


@dataclass(frozen=True)
class Query:
    name: str
    kind: str = Kind.METRIC
    buckets: int = 1000
    axis: str = "step"
    # On the axis: steps, Unix seconds, or seconds since the run started.
    start: float = -math.inf
    end: float = math.inf


@consistent_read()
def read(streams: QuerySet[Stream], query: Query) -> dict[str, Any]:
    """Merge the streams' series of one name. Where a task's attempts repeat steps, the newest wins."""
    found = sources.find(streams, query.kind, [query.name])
    if not found:
        raise sources.not_found(streams, query.kind, query.name)
    return _reduced(found, query, query.buckets)


@consistent_read()
def read_by(owner_field: str, streams: QuerySet[Stream], query: Query) -> dict[Any, dict[str, Any]]:
    """As `read`, for each `run_id` or `task` that has the name."""
    groups = defaultdict(list)
    for source in sources.find(streams, query.kind, [query.name]):
        groups[getattr(source.owner, owner_field)].append(source)
    least_rows = min(query.buckets, max(_LEAST_ROWS, _SHARED_ROWS // (len(groups) or 1)))
    return {key: _reduced(found, query, least_rows) for key, found in groups.items()}


def _reduced(found: list[Source], query: Query, least_rows: int) -> dict[str, Any]:
    cuts = [_Cut(source, query) for source in found]
    extents = [extent for cut in cuts if (extent := cut.extent())]
    low, high = (min(low for low, _ in extents), max(high for _, high in extents)) if extents else (0, 0)
    grid = Grid(query.axis, low, high, query.buckets)
    # A short series is decoded whole, so that enough buckets always give every point.
    is_long = sum(cut.outlines["count"].sum() for cut in cuts) > 4 * query.buckets
    outline_width = (high - low + 1) / least_rows if is_long else 0
    parts = [
        grid.reduce(part) if len(part) > query.buckets else part for cut in cuts for part in cut.parts(outline_width)
    ]
    rows = grid.reduce(Samples.joined(parts))
    return {
        "name": query.name,
        "step": rows.step.tolist(),
        "time": (rows.time_ms / 1000).tolist(),
        "min": nan_as_none(rows.min),
        "max": nan_as_none(rows.max),
        "mean": nan_as_none(rows.mean),
        "first": json_numbers(rows.first),
        "last": json_numbers(rows.last),
        "count": (rows.finite + rows.nonfinite).tolist(),
        "nonfinite": rows.nonfinite.tolist(),
        "origin": found[-1].owner.run_origin_ms / 1000,
        "cursor": found[-1].owner.cursor,
    }


class _Cut:
    """A source's points within a query's range. Its positions are steps, or Unix milliseconds."""

    def __init__(self, source: Source, query: Query) -> None:
        self._source, self._axis = source, query.axis
        self._start, self._end = query.start, query.end
        outlines = source.outlines
        low, high = outlines["min_step"], outlines["max_step"]
        if query.axis != "step":
            zero_ms = source.owner.run_origin_ms if query.axis == "elapsed" else 0
            self._start, self._end = zero_ms + 1000 * query.start, zero_ms + 1000 * query.end
            low, high = (outlines[field] + source.owner.origin_ms for field in ("min_time_ms", "max_time_ms"))
        overlaps = (high >= self._start) & (low <= self._end) & (outlines["min_step"] < source.step_limit)
        self.outlines, self._low, self._high = outlines[overlaps], low[overlaps], high[overlaps]
        self._unsealed = self._within(journal.as_samples(source.unsealed))

    def extent(self) -> tuple[int, int] | None:
        positions = np.concatenate([self._low, self._high, self._unsealed.along(self._axis)])
        if not len(positions):
            return None
        end = min(self._end, self._source.step_limit - 1) if self._axis == "step" else self._end
        low = math.floor(max(positions.min(), self._start))
        return low, max(low, math.ceil(min(positions.max(), end)))

    def parts(self, outline_width: float) -> Iterator[Samples]:
        """A chunk narrower than `outline_width` counts as one sample, straight from its outline."""
        is_inside = (self._low >= self._start) & (self._high <= self._end)
        is_whole = is_inside & (self._high - self._low < outline_width) & (self.outlines["count"] > 1)
        is_whole &= self.outlines["max_step"] < self._source.step_limit
        whole = self.outlines[is_whole]
        step, time_ms, count, nonfinite = (
            whole[field].astype(np.int64) for field in ("max_step", "max_time_ms", "count", "nonfinite_count")
        )
        values = (whole[field] for field in ("first", "last", "min", "max", "mean"))
        yield Samples(step, time_ms + self._source.owner.origin_ms, *values, count - nonfinite, nonfinite)  # type: ignore[call-arg]
        # Only neighbours are decoded together: a part's rows must not straddle another part's.
        places = np.flatnonzero(~is_whole)
        for neighbours in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            for ids in batched(self.outlines["id"][neighbours].astype(np.int64).tolist(), _DECODED_AT_ONCE):
                yield self._within(chunks.unpack(*sources.chunk_data(ids)))
        yield self._unsealed

    def _within(self, samples: Samples) -> Samples:
        samples = dataclasses.replace(samples, time_ms=samples.time_ms + self._source.owner.origin_ms)
        position = samples.along(self._axis)
        is_within = (self._start <= position) & (position <= self._end) & (samples.step < self._source.step_limit)
        return samples if is_within.all() else samples[is_within]
