"""Writing a batch's points: its series, its journal row and the run's summaries."""

import functools
import itertools
import sys
from datetime import datetime

from django.db import transaction
from django.db.models import F

from pooldeck.protocol import limits
from pooldeck.protocol.batch import Batch, Column
from pooldeck_server.database import rows_among, write_many
from pooldeck_server.findings import actions as findings
from pooldeck_server.runs.descriptions import note_names
from pooldeck_server.runs.models import KnownName, Run
from pooldeck_server.telemetry import journal, sealing
from pooldeck_server.telemetry.models import Kind, Stream
from pooldeck_server.telemetry.samples import group_starts, json_number, nan_as_none

CARD_METRICS = 4
READING_NAMES = 10_000
KNOWN_STREAMS, KNOWN_NAMES = 2000, 200
# What `append` changes in a stream.
STREAM_FIELDS = ("series_count", "next_step", "card_metrics", "stored_bytes", "unsealed_batches", "unsealed_points")

# These run for every batch, where the ORM would cost more than the write.
_FIND_SERIES = "SELECT name, id FROM telemetry_series WHERE stream_id = %s AND kind = %s AND name IN ({})"
_ADD_SERIES = "INSERT INTO telemetry_series (stream_id, kind, name) VALUES (%s, %s, %s)"
_FIND_SUMMARIES = "SELECT name FROM telemetry_metricsummary WHERE run_id = %s AND name IN ({})"

_known_ids: dict[tuple, dict[str, int]] = {}


def _share(row: str) -> str:
    """Of the new mean. PostgreSQL refuses a product that underflows, and a division by zero."""
    weight = f"CAST({row}.finite_count AS DOUBLE PRECISION) / NULLIF(old.finite_count + excluded.finite_count, 0)"
    return f"CASE WHEN ABS({row}.mean) < 1e-304 THEN 0 ELSE {row}.mean END * ({weight})"


_SUMMARISE = f"""
    INSERT INTO telemetry_metricsummary AS old (run_id, name, last, min, max, mean, finite_count, count, last_time_ms)
    VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s)
    ON CONFLICT (run_id, name) DO UPDATE SET
        last = CASE WHEN excluded.last_time_ms < old.last_time_ms THEN old.last ELSE excluded.last END,
        last_time_ms = CASE
            WHEN excluded.last_time_ms < old.last_time_ms THEN old.last_time_ms ELSE excluded.last_time_ms
        END,
        min = CASE WHEN old.min IS NULL OR excluded.min < old.min THEN excluded.min ELSE old.min END,
        max = CASE WHEN old.max IS NULL OR excluded.max > old.max THEN excluded.max ELSE old.max END,
        mean = COALESCE({_share("old")} + {_share("excluded")}, old.mean, excluded.mean),
        finite_count = old.finite_count + excluded.finite_count,
        count = old.count + excluded.count
"""


def append(stream: Stream, batch: Batch, now: datetime) -> bool:
    """Return whether the batch began a new series. Past the limit on names, it drops and counts points.

    The caller saves the stream.
    """
    count_before = stream.series_count
    metric_ids = series_ids(stream, Kind.METRIC, batch.metrics, batch)
    reading_ids = series_ids(stream, Kind.READING, batch.readings, batch)
    if not metric_ids and not reading_ids:
        return False
    points = journal.of_columns(metric_ids + reading_ids, [*batch.metrics.values(), *batch.readings.values()])
    journal.append((stream.pk, points))
    if metric_ids:
        count = sum(len(column.values) for column in batch.metrics.values())
        _summarise(stream, batch.metrics, points[:count], now)
    stream.unsealed_batches += 1
    stream.unsealed_points += len(points)
    if sealing.is_due(stream):
        sealing.seal(stream)
    return stream.series_count > count_before


def series_ids(stream: Stream, kind: Kind, columns: dict[str, Column], batch: Batch) -> list[int]:
    """In the order of `columns`, from which it removes those that have no room."""
    if not columns:
        return []
    key = (stream.pk, stream.origin, kind)
    if (known := _known_ids.get(key, {})).keys() >= columns.keys():
        return [known[name] for name in columns]
    ids = dict(rows_among(_FIND_SERIES, stream.pk, kind.value, among=list(columns)))
    transaction.on_commit(functools.partial(_remember, key, ids))
    if missing := [name for name in columns if name not in ids]:
        if kind == Kind.METRIC:
            admitted = _admit_metrics(stream, missing)
        else:
            admitted = missing[: max(0, READING_NAMES - stream.series.filter(kind=kind).count())]
        write_many(_ADD_SERIES, [(stream.pk, kind.value, name) for name in admitted])
        ids.update(rows_among(_FIND_SERIES, stream.pk, kind.value, among=admitted))
        stream.series_count += len(admitted)
        batch.dropped += sum(len(columns.pop(name).values) for name in missing if name not in ids)
    return [ids[name] for name in columns]


def _remember(key: tuple, ids: dict[str, int]) -> None:
    """A series keeps its id once that is committed."""
    if len(_known_ids) >= KNOWN_STREAMS:
        _known_ids.pop(next(iter(_known_ids), key), None)
    if len(known := _known_ids.get(key, {}) | ids) <= KNOWN_NAMES:
        _known_ids[key] = {sys.intern(name): series_id for name, series_id in known.items()}


def _admit_metrics(stream: Stream, names: list[str]) -> list[str]:
    assert stream.attempt is not None
    run = Run.objects.filter(pk=stream.attempt.run_id)
    project_id, count = run.values_list("project_id", "metric_count").get()
    known = {name for (name,) in rows_among(_FIND_SUMMARIES, stream.attempt.run_id, among=names)}
    fresh = [name for name in names if name not in known][: limits.METRIC_NAMES - count]
    run.update(metric_count=F("metric_count") + len(fresh))
    note_names(project_id, KnownName.Kind.METRIC, fresh)
    known.update(fresh)
    return [name for name in names if name in known]


def _summarise(stream: Stream, metrics: dict[str, Column], points: journal.Points, now: datetime) -> None:
    assert stream.attempt is not None
    whole = journal.as_samples(points).merged(group_starts(points["series"]))
    values = map(nan_as_none, (whole.last, whole.min, whole.max, whole.mean))
    counts = (whole.finite, whole.finite + whole.nonfinite, whole.time_ms + stream.origin_ms)
    table = zip(metrics, *values, *(column.tolist() for column in counts), strict=True)
    write_many(_SUMMARISE, [(stream.attempt.run_id, *row) for row in table])
    if whole.nonfinite.any():
        findings.watch_losses(stream.attempt, dict(itertools.compress(metrics.items(), whole.nonfinite)), now)

    stream.next_step = max(stream.next_step, min(int(points["step"].max()) + 1, limits.INTEGER))
    shown = dict(stream.card_metrics)
    for name in [*shown, *list(metrics)[:CARD_METRICS]]:
        if name in metrics and (name in shown or len(shown) < CARD_METRICS):
            shown[name] = json_number(metrics[name].values[-1])
    stream.card_metrics = list(shown.items())
