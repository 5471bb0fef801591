"""Where the points of a name are: one series for each attempt, or node, that has it."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from django.db.models import QuerySet
from numpy.typing import NDArray

from pooldeck_server.database import rows, rows_among
from pooldeck_server.errors import NotFound
from pooldeck_server.telemetry import chunks, journal
from pooldeck_server.telemetry.models import OUTLINE_FIELDS, Kind, Series, Stream
from pooldeck_server.telemetry.samples import Samples

_OUTLINE = np.dtype([(field, np.float64) for field in ("id", *OUTLINE_FIELDS)])
_OUTLINES = f"SELECT id, {', '.join(OUTLINE_FIELDS)} FROM telemetry_chunk WHERE series_id = %s ORDER BY id"
_STREAM_FIELDS = (
    *("pk", "stored_seq", "unsealed_batches", "node__created_at", "attempt__started_at", "attempt__assigned_at"),
    *("attempt__run_id", "attempt__run__started_at", "attempt__task__name", "attempt__number"),
)


@dataclass(frozen=True)
class Owner:
    """A stream, and what it takes to place its points."""

    cursor: int
    has_journal: bool
    origin_ms: int
    run_id: int | None
    run_origin_ms: int
    task: str | None
    attempt: int | None


@dataclass
class Source:
    """Make it, and read its `outlines`, inside one `consistent_read`."""

    series_id: int
    name: str
    owner: Owner
    unsealed: journal.Points
    # From this step on, a newer attempt of the same task has taken over.
    step_limit: float = math.inf

    @cached_property
    def outlines(self) -> NDArray[Any]:
        """A record for each chunk. Steps end at 2⁵³, so floats hold them exactly."""
        return np.array(rows(_OUTLINES, self.series_id), np.float64).reshape(-1).view(_OUTLINE)

    @property
    def lowest_step(self) -> float:
        return min(
            self.outlines["min_step"].min(initial=math.inf), self.unsealed["step"].astype(float).min(initial=math.inf)
        )


def find(streams: QuerySet[Stream], kind: str, names: Collection[str] | None) -> list[Source]:
    """Of all names if none is given. Oldest attempt first."""
    owners = {pk: _owner(*fields) for pk, *fields in streams.values_list(*_STREAM_FIELDS)}
    series = Series.objects.filter(stream__in=list(owners), kind=kind)
    by_stream: dict[int, list[Any]] = defaultdict(list)
    for stream_id, *row in (series if names is None else series.filter(name__in=names)).values_list(
        "stream", "pk", "name"
    ):
        by_stream[stream_id].append(row)
    found, nothing = [], np.empty(0, journal.ROW)
    for stream_id in sorted(by_stream, key=lambda pk: (owners[pk].origin_ms, pk)):
        owner, ids = owners[stream_id], [pk for pk, _ in by_stream[stream_id]]
        unsealed = journal.by_series(journal.read(stream_id, ids)) if owner.has_journal else {}
        found += [Source(pk, name, owner, unsealed.get(pk, nothing)) for pk, name in by_stream[stream_id]]
    if kind == Kind.METRIC:
        _let_newer_attempts_win(found)
    return found


def _owner(
    cursor: int,
    unsealed_batches: int,
    node_created_at: datetime,
    started_at: datetime | None,
    assigned_at: datetime | None,
    run_id: int | None,
    run_started_at: datetime | None,
    task: str | None,
    attempt: int | None,
) -> Owner:
    origin = started_at or assigned_at or node_created_at
    origin_ms, run_origin_ms = (round(moment.timestamp() * 1000) for moment in (origin, run_started_at or origin))
    return Owner(cursor, unsealed_batches > 0, origin_ms, run_id, run_origin_ms, task, attempt)


def _let_newer_attempts_win(sources: list[Source]) -> None:
    newer: dict[tuple[Any, ...], Source] = {}
    for source in reversed(sources):
        key = (source.owner.run_id, source.owner.task, source.name)
        if key in newer:
            source.step_limit = min(newer[key].step_limit, newer[key].lowest_step)
        newer[key] = source


def not_found(streams: QuerySet[Stream], kind: str, name: str) -> NotFound:
    names = Series.objects.filter(stream__in=streams, kind=kind).order_by("name").values_list("name", flat=True)
    known = ", ".join(names.distinct()[:10]) or "none yet"
    return NotFound(f"There is no {kind} named {name!r} here. Known: {known}.", "no_such_series")


def chunk_data(ids: Sequence[int]) -> list[bytes]:
    return [data for (data,) in rows_among("SELECT data FROM telemetry_chunk WHERE id IN ({}) ORDER BY id", among=ids)]


_WITH_CHUNKS = """
    SELECT id FROM telemetry_series series
    WHERE id IN ({}) AND EXISTS (SELECT 1 FROM telemetry_chunk WHERE series_id = series.id)
"""


def recent(stream: Stream, wanted: Mapping[Series, int]) -> dict[tuple[str, str], Samples]:
    """So many of each series' newest points, by kind and name. Call inside `consistent_read`."""
    ids = [series.pk for series in wanted]
    unsealed = journal.by_series(journal.read(stream.pk, ids)) if stream.unsealed_batches else {}
    sealed = {pk for (pk,) in rows_among(_WITH_CHUNKS, among=ids)}
    found = {}
    for series, count in wanted.items():
        samples = journal.as_samples(unsealed.get(series.pk, np.empty(0, journal.ROW))[-count:])
        if len(samples) < count and series.pk in sealed:
            newest = rows("SELECT data FROM telemetry_chunk WHERE series_id = %s ORDER BY id DESC LIMIT 2", series.pk)
            samples = Samples.joined([chunks.unpack(*(data for (data,) in reversed(newest))), samples])
        found[series.kind, series.name] = samples[-count:]
    return found
