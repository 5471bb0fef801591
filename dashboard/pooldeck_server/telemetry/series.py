"""Reading points for charts."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from django.db.models import Min, QuerySet

from pooldeck_server.database import consistent_read
from pooldeck_server.errors import NotFound
from pooldeck_server.telemetry import chunks, points
from pooldeck_server.telemetry.models import Chunk, Kind, Series, Stream
from pooldeck_server.telemetry.samples import Samples, bucketed, json_bounds, json_numbers

_DECODED_AT_ONCE = 500


@dataclass(frozen=True)
class Query:
    name: str
    kind: str = Kind.METRIC
    buckets: int = 1000
    axis: str = "step"
    # On the axis: steps, or Unix seconds.
    start: float = -math.inf
    end: float = math.inf


@consistent_read()
def read(streams: QuerySet[Stream], query: Query) -> dict[str, Any]:
    """Merge the streams' series of one name. Where a task's attempts repeat steps, the newest wins."""
    found = list(
        Series.objects.filter(stream__in=streams, kind=query.kind, name=query.name)
        .select_related("stream__attempt", "stream__node")
        .order_by("-stream__attempt_id")
    )
    if not found:
        names = (
            Series.objects.filter(stream__in=streams, kind=query.kind).order_by("name").values_list("name", flat=True)
        )
        known = ", ".join(names.distinct()[:10]) or "none yet"
        raise NotFound(f"There is no {query.kind} named {query.name!r} here. Known: {known}.", "no_such_series")
    parts: list[Samples] = []
    superseded_from: dict[int | None, float] = {}
    for series in found:
        task_id = series.stream.attempt.task_id if series.stream.attempt and query.kind == Kind.METRIC else None
        limit = superseded_from.get(task_id, math.inf)
        samples, lowest_step = _read_one(series, query, limit)
        parts.append(samples)
        if task_id:
            superseded_from[task_id] = min(limit, lowest_step)
    rows = bucketed(Samples.joined(parts[::-1]), query.axis, query.buckets)
    return {
        "name": query.name,
        "step": rows.step.tolist(),
        "time": (rows.time_ms / 1000).tolist(),
        "min": json_bounds(rows.min),
        "max": json_bounds(rows.max),
        "first": json_numbers(rows.first),
        "last": json_numbers(rows.last),
        "nonfinite": rows.nonfinite.tolist(),
        "cursor": found[0].stream.stored_seq,
    }


def origin_ms(stream: Stream) -> int:
    return round(stream.origin.timestamp() * 1000)


def _read_one(series: Series, query: Query, step_limit: float) -> tuple[Samples, float]:
    """Return the samples in range, with Unix times, and the series' lowest step."""
    origin = origin_ms(series.stream)
    start, end = query.start, query.end
    if query.axis == "time":
        start, end = start * 1000 - origin, end * 1000 - origin
    unsealed = points.read_journal(series.stream, {series.name}).get((series.kind, series.name), Samples.joined([]))
    samples = Samples.joined([*_sealed(series, query, start, end, step_limit), unsealed])
    position = samples.along(query.axis)
    samples = samples[(start <= position) & (position <= end) & (samples.step < step_limit)]
    lowest_steps = [series.chunks.aggregate(lowest=Min("min_step"))["lowest"], *np.sort(unsealed.step)[:1]]
    lowest_step = min((step for step in lowest_steps if step is not None), default=math.inf)
    return dataclasses.replace(samples, time_ms=samples.time_ms + origin), lowest_step


def _sealed(series: Series, query: Query, start: float, end: float, step_limit: float) -> list[Samples]:
    """A chunk no wider than a bucket counts as one sample, straight from its row."""
    bounds = ("min_step", "max_step") if query.axis == "step" else ("min_time_ms", "max_time_ms")
    fields = ("pk", *bounds, "max_step", "max_time_ms", "first", "last", "min", "max", "nonfinite_count")
    table = np.array(series.chunks.order_by("pk").values_list(*fields), np.float64).reshape(-1, len(fields))
    table = table[(table[:, 2] >= start) & (table[:, 1] <= end)]
    if not len(table):
        return []
    ids, low, high, step, time_ms, first, last, lowest, highest, nonfinite = table.T
    width = (min(high.max(), end) - max(low.min(), start) + 1) / query.buckets
    whole = (high - low < width) & (low >= start) & (high <= end) & (step < step_limit)
    outlines = Samples(step.astype(int), time_ms.astype(int), first, last, lowest, highest, nonfinite.astype(int))
    return [outlines[whole], *_decoded(ids[~whole].astype(np.int64).tolist())]


def _decoded(chunk_ids: Sequence[int]) -> list[Samples]:
    return [
        chunks.unpack(bytes(data))
        for at in range(0, len(chunk_ids), _DECODED_AT_ONCE)
        for data in Chunk.objects.filter(pk__in=chunk_ids[at : at + _DECODED_AT_ONCE])
        .order_by("pk")
        .values_list("data", flat=True)
    ]


def recent(stream: Stream, wanted: Sequence[Series], count: int) -> dict[points.SeriesKey, Samples]:
    """The newest points of some series. Call inside `consistent_read`."""
    unsealed = points.read_journal(stream, {series.name for series in wanted}) if stream.unsealed_batches else {}
    found = {}
    for series in wanted:
        samples = unsealed.get((series.kind, series.name), Samples.joined([]))
        if len(samples) < count:
            newest = series.chunks.order_by("-pk").values_list("data", flat=True)[:2]
            samples = Samples.joined([*(chunks.unpack(bytes(data)) for data in list(newest)[::-1]), samples])
        found[series.kind, series.name] = samples[-count:]
    return found
