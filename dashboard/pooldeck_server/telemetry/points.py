"""Writing batches' points: their series, their journal rows and the runs' summaries."""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple, cast

import numpy as np
from django.db import transaction
from django.db.models import F

from pooldeck.protocol import limits
from pooldeck.protocol.batch import Batch, Column
from pooldeck_server.database import rows_among, write_many
from pooldeck_server.findings import actions as findings
from pooldeck_server.runs.descriptions import note_names
from pooldeck_server.runs.models import Attempt, KnownName, Run
from pooldeck_server.telemetry import journal, sealing
from pooldeck_server.telemetry.models import Kind, Stream
from pooldeck_server.telemetry.samples import json_number, nan_as_none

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


class _Measured(NamedTuple):
    """One batch's metrics."""

    stream: Stream
    metrics: dict[str, Column]
    points: journal.Points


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


def append(batches: Sequence[tuple[Stream, Batch]], now: datetime) -> None:
    """Past the limit on names, it drops and counts points. The caller saves the streams."""
    entries, measured = [], []
    for stream, batch in batches:
        metric_ids = series_ids(stream, Kind.METRIC, batch.metrics, batch)
        if ids := metric_ids + series_ids(stream, Kind.READING, batch.readings, batch):
            points = journal.of_columns(ids, [*batch.metrics.values(), *batch.readings.values()])
            entries.append((stream.pk, points))
            stream.unsealed_batches += 1
            stream.unsealed_points += len(points)
        if metric_ids:
            count = sum(len(column.values) for column in batch.metrics.values())
            measured.append(_Measured(stream, batch.metrics, points[:count]))
            _note_latest(*measured[-1])
    journal.append(*entries)
    if measured:
        _summarise(measured, now)
    for stream, _ in batches:
        if sealing.is_due(stream):
            sealing.seal(stream)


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


def _summarise(measured: list[_Measured], now: datetime) -> None:
    series = [(stream, name, column) for stream, metrics, _ in measured for name, column in metrics.items()]
    starts = np.cumsum([0, *(len(column.values) for _, _, column in series[:-1])])
    whole = journal.as_samples(np.concatenate([one.points for one in measured])).merged(starts)
    keys = [(cast(Attempt, stream.attempt).run_id, name) for stream, name, _ in series]
    origins_ms = np.repeat([one.stream.origin_ms for one in measured], [len(one.metrics) for one in measured])
    values = map(nan_as_none, (whole.last, whole.min, whole.max, whole.mean))
    counts = (whole.finite, whole.finite + whole.nonfinite, whole.time_ms + origins_ms)
    table = zip(keys, *values, *(column.tolist() for column in counts), strict=True)
    write_many(_SUMMARISE, [(*key, *row) for key, *row in table])

    broken: dict[Stream, dict[str, Column]] = defaultdict(dict)
    for stream, name, column in itertools.compress(series, whole.nonfinite):
        broken[stream].setdefault(name, column)
    for stream, columns in broken.items():
        findings.watch_losses(cast(Attempt, stream.attempt), columns, now)


def _note_latest(stream: Stream, metrics: dict[str, Column], points: journal.Points) -> None:
    stream.next_step = max(stream.next_step, min(int(points["step"].max()) + 1, limits.INTEGER))
    shown = dict(stream.card_metrics)
    for name in [*shown, *list(metrics)[:CARD_METRICS]]:
        if name in metrics and (name in shown or len(shown) < CARD_METRICS):
            shown[name] = json_number(metrics[name].values[-1])
    stream.card_metrics = list(shown.items())
