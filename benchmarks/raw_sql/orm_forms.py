"""Implements each use of raw SQL with the ORM. Each function has the signature of the one that it replaces."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from django.db.models import Case, Exists, Max, Min, Model, OuterRef, QuerySet, Subquery, When
from django.db.models.functions import Coalesce

from pooldeck_server.core.database import filter_in
from pooldeck_server.fleet.pools.models import Gpu, Node
from pooldeck_server.integrations.metaflow import selectors as metaflow
from pooldeck_server.integrations.mlflow.models import LatestPoint
from pooldeck_server.tracking.logs.blocks import _Tail
from pooldeck_server.tracking.logs.models import LogBlock
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.series.models import (
    OUTLINE_FIELDS,
    Chunk,
    JournalEntry,
    Kind,
    MeanBlock,
    MetricSummary,
    Series,
    Stream,
)

_SUMMARY_FIELDS = ["last", "min", "max", "mean", "finite_count", "count"]


def load(model: Any, defer: tuple[str, ...] = (), /, **where: Any) -> list[Any]:
    return list(model.objects.filter(**where).defer(*defer).order_by())


def load_with(
    model: Any, related: Mapping[str, tuple[str, ...]], defer: tuple[str, ...] = (), /, **where: Any
) -> list[Any]:
    deferred = [*defer, *(f"{key}__{name}" for key, names in related.items() for name in names)]
    return list(model.objects.filter(**where).select_related(*related).defer(*deferred).order_by())


def save(changed: Collection[Model], *columns: str) -> None:
    for row in changed:
        row.save(update_fields=columns)


def update(model: Any, columns: Sequence[str], values_by_id: Mapping[int, Sequence[Any]]) -> None:
    """A statement for each row is faster than `bulk_update`, which builds an expression for each value."""
    for pk, values in values_by_id.items():
        model.objects.filter(pk=pk).update(**dict(zip(columns, values, strict=True)))


update_each = update


def insert(model: Any, columns: Sequence[str], new_rows: Sequence[Sequence[Any]]) -> None:
    model.objects.bulk_create(model(**dict(zip(columns, row, strict=True))) for row in new_rows)


def sockets_of(node_ids: list[int]) -> dict[int, Any]:
    heard = Node.objects.filter(silent=False, pk__in=node_ids).order_by()
    return {row[0]: row[1:] for row in heard.values_list("pk", "connection", "credential_digest")}


def real_gpus(node_id: int) -> list[Any]:
    real = Gpu.objects.filter(node=node_id, present=True, simulated=False)
    return list(real.values_list("pk", "uuid", "index", "occupied_by"))


def add_series(new: list[tuple]) -> list[tuple]:
    fields = ("stream_id", "kind", "name", "rank", "is_open")
    added = Series.objects.bulk_create(Series(**dict(zip(fields, row, strict=True))) for row in new)
    return [(series.name, series.rank, series.pk) for series in added]


def add_to_summaries(new: list[tuple]) -> None:
    stored = MetricSummary.objects.filter(run__in={row[0] for row in new}, name__in={row[1] for row in new})
    merged = {row[:2]: row[2:] for row in stored.order_by().values_list("run", "name", *_SUMMARY_FIELDS)}
    for run_id, name, last, low, high, mean, finite, count in new:
        _, old_low, old_high, old_mean, old_finite, old_count = merged.get((run_id, name), (0, None, None, None, 0, 0))
        if finite and old_finite:
            low, high, total = min(low, old_low), max(high, old_high), finite + old_finite
            mean = mean * (finite / total) + old_mean * (old_finite / total)
        elif old_finite:
            low, high, mean = old_low, old_high, old_mean
        merged[run_id, name] = (last, low, high, mean, finite + old_finite, count + old_count)
    changed = (
        MetricSummary(run_id=run_id, name=name, **dict(zip(_SUMMARY_FIELDS, merged[run_id, name], strict=True)))
        for run_id, name in dict.fromkeys(row[:2] for row in new)
    )
    MetricSummary.objects.bulk_create(
        changed, update_conflicts=True, unique_fields=["run", "name"], update_fields=_SUMMARY_FIELDS
    )


def tails(run_ids: Iterable[int], small_bytes: int) -> dict[int, _Tail]:
    last = LogBlock.objects.filter(run=OuterRef("pk")).order_by("-first_line").values("pk")[:1]
    blocks = LogBlock.objects.filter(pk__in=Run.objects.filter(pk__in=run_ids).values_list(Subquery(last)))
    found = blocks.values_list("run", "pk", "first_line", "count", Case(When(size_bytes__lt=small_bytes, then="data")))
    return defaultdict(_Tail, {run_id: _Tail(*tail) for run_id, *tail in found})


def stored_blocks(run_id: int, line: int, is_backwards: bool, count: int) -> list[Any]:
    blocks = LogBlock.objects.filter(run=run_id, **{"first_line__lte" if is_backwards else "first_line__gt": line})
    ordered = blocks.order_by("-first_line" if is_backwards else "first_line")
    return list(ordered.values_list("first_line", "count", "data")[:count])


def stored_states(run_id: int, series_ids: list[int]) -> list[Any]:
    fields = ("name", "pk", "is_open", "shift", "last_step", "last_unrolled", "last_position")
    series = list(filter_in(Series.objects.order_by().values_list(*fields), "pk", series_ids))
    of_run = MetricSummary.objects.filter(run=run_id).order_by().values_list("name", "pk", "is_averaged")
    summaries = {name: rest for name, *rest in filter_in(of_run, "name", {row[0] for row in series})}
    return [(*row, *summaries[name]) for name, *row in series]


def pop_blocks(summary_ids: list[int], low: int, high: int) -> list[Any]:
    earlier = MeanBlock.objects.filter(summary=OuterRef("summary"), start__lte=low).order_by("-start").values("start")
    covering = MeanBlock.objects.filter(start__lte=high, start__gte=Coalesce(Subquery(earlier[:1]), low))
    found = list(filter_in(covering.values_list("summary", "pk", "data"), "summary", summary_ids))
    MeanBlock.objects.filter(pk__in=[pk for _, pk, _ in found]).delete()
    return found


def summarise_means(summary_ids: Collection[int]) -> None:
    own = MeanBlock.objects.filter(summary=OuterRef("pk"))
    MetricSummary.objects.filter(pk__in=summary_ids).update(
        last=Subquery(own.order_by("-start").values("last")[:1]),
        min=Subquery(own.values("summary").annotate(low=Min("min")).values("low")),
        max=Subquery(own.values("summary").annotate(high=Max("max")).values("high")),
    )


def last_values(stream_id: int, names: list[str]) -> list[Any]:
    placed = Series.objects.filter(stream=stream_id, kind=Kind.METRIC, name__in=names, last_position__isnull=False)
    return list(placed.order_by().values_list("name", "last_position", "last_value"))


def journal_bodies(stream_id: int) -> list[Any]:
    return list(JournalEntry.objects.filter(stream=stream_id).order_by("pk").values_list("body", flat=True))


def with_journal(stream_ids: list[int]) -> set[int]:
    streams = Stream.objects.filter(Exists(JournalEntry.objects.filter(stream=OuterRef("pk"))))
    return set(filter_in(streams.values_list("pk", flat=True), "pk", stream_ids))


def outline_rows(series_ids: list[int]) -> list[Any]:
    outlines = Chunk.objects.order_by("series_id", "pk").values_list("series", "pk", *OUTLINE_FIELDS)
    return list(filter_in(outlines, "series", series_ids))


def chunk_data(ids: Sequence[int]) -> list[Any]:
    return list(filter_in(Chunk.objects.order_by("pk").values_list("data", flat=True), "pk", ids))


def run_numbers(query: QuerySet[Any], field: str = "run_id") -> np.ndarray:
    return np.fromiter(query.values_list(field, flat=True), np.int64)


def find_flow_run(project: Any, flow_name: str, reference: str) -> Any:
    return metaflow.flow_runs(project, flow_name).filter(metaflow.by_id(reference)).first()


def find_step_task(run: Any, step_name: str, reference: str) -> Any:
    return metaflow.step_tasks(run).filter(metaflow.by_id(reference), step__name=step_name).first()


def save_latest(rows: list[tuple]) -> None:
    fields = ("step", "time_ms", "value", "newest_ms", "is_overtaken")
    points = [LatestPoint(**dict(zip(("run_id", "name", *fields), row, strict=True))) for row in rows]
    LatestPoint.objects.bulk_create(points, update_conflicts=True, unique_fields=["run", "name"], update_fields=fields)
