"""Writing points: a journal row per batch, sealed into chunks when enough have gathered."""

import math
from collections import defaultdict
from collections.abc import Container
from datetime import datetime, timedelta

import numpy as np
from django.conf import settings
from django.db import connection

from pooldeck.protocol.batch import Batch, Column, decode_stored, encode
from pooldeck_server.telemetry import chunks
from pooldeck_server.telemetry.models import Chunk, Kind, Stream
from pooldeck_server.telemetry.samples import Samples

SEAL_AT_BATCHES = 1000
SEAL_AT_POINTS = 100_000
CHUNK_POINTS = 1000
ROLL_UP_CHUNKS = 200

# These run for every batch, where the ORM would cost more than the write.
_JOURNAL = "INSERT INTO telemetry_journalentry (stream_id, body) VALUES (%s, %s)"
_ADD_SERIES = """
    INSERT INTO telemetry_series (stream_id, kind, name) VALUES (%s, %s, %s) ON CONFLICT DO NOTHING
"""
_SET_LAST = "UPDATE telemetry_series SET last = %s WHERE stream_id = %s AND kind = 'metric' AND name = %s"
_SUMMARISE = """
    INSERT INTO telemetry_metricsummary AS old (run_id, name, last, min, max, mean, finite_count, count)
    VALUES (%s, %s, %s, %s, %s, %s, %s, %s)
    ON CONFLICT (run_id, name) DO UPDATE SET
        last = excluded.last,
        min = CASE WHEN old.min IS NULL OR excluded.min < old.min THEN excluded.min ELSE old.min END,
        max = CASE WHEN old.max IS NULL OR excluded.max > old.max THEN excluded.max ELSE old.max END,
        mean = COALESCE(
            old.mean * (1.0 * old.finite_count / (old.finite_count + excluded.finite_count))
            + excluded.mean * (1.0 * excluded.finite_count / (old.finite_count + excluded.finite_count)),
            old.mean,
            excluded.mean
        ),
        finite_count = old.finite_count + excluded.finite_count,
        count = old.count + excluded.count
"""

SeriesKey = tuple[str, str]


def columns_of(batch: Batch) -> dict[SeriesKey, Column]:
    return {
        **{(Kind.METRIC.value, name): column for name, column in batch.metrics.items()},
        **{(Kind.READING.value, name): column for name, column in batch.readings.items()},
    }


def append(stream: Stream, batch: Batch) -> bool:
    """Return whether the batch began a new series. The caller saves the stream."""
    columns = columns_of(batch)
    if not columns:
        return False
    with connection.cursor() as cursor:
        cursor.execute(_JOURNAL, [stream.pk, encode(Batch(batch.metrics, batch.readings))])
        cursor.executemany(_ADD_SERIES, [(stream.pk, kind, name) for kind, name in columns])
        has_new_series = cursor.rowcount > 0
        if batch.metrics and stream.attempt:
            metrics = batch.metrics.items()
            cursor.executemany(_SET_LAST, [(_or_null(column.values[-1]), stream.pk, name) for name, column in metrics])
            cursor.executemany(
                _SUMMARISE, [(stream.attempt.run_id, name, *_summary(column)) for name, column in metrics]
            )
    stream.unsealed_batches += 1
    stream.unsealed_points += sum(len(column.values) for column in columns.values())
    if stream.unsealed_batches >= SEAL_AT_BATCHES or stream.unsealed_points >= SEAL_AT_POINTS:
        seal(stream)
    return has_new_series


def _or_null(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _summary(column: Column) -> tuple[float | None, ...]:
    finite = list(filter(math.isfinite, column.values))
    low = high = mean = None
    if finite:
        low, high = min(finite), max(finite)
        # Values near the largest float overflow a plain sum, and rounding can still carry this one over.
        mean = min(max(sum(value / len(finite) for value in finite), low), high)
    return _or_null(column.values[-1]), low, high, mean, len(finite), len(column.values)


def read_journal(stream: Stream, only: Container[str] | None = None) -> dict[SeriesKey, Samples]:
    gathered = defaultdict(list)
    for body in stream.journal.order_by("pk").values_list("body", flat=True):
        for key, column in columns_of(decode_stored(bytes(body), only)).items():
            gathered[key].append(column)
    return {key: Samples.of_columns(columns) for key, columns in gathered.items()}


def seal(stream: Stream) -> None:
    """The caller saves the stream."""
    series_ids = {(kind, name): pk for pk, kind, name in stream.series.values_list("pk", "kind", "name")}
    Chunk.objects.bulk_create(
        _chunk(
            series_ids[key], samples[start : start + CHUNK_POINTS], stream.origin if key[0] == Kind.READING else None
        )
        for key, samples in read_journal(stream).items()
        for start in range(0, len(samples), CHUNK_POINTS)
    )
    stream.journal.all().delete()
    stream.unsealed_batches = stream.unsealed_points = 0


def _chunk(series_id: int, samples: Samples, reading_origin: datetime | None) -> Chunk:
    whole, newest_ms = samples.merged(np.array([0])), int(samples.time_ms.max())
    return Chunk(
        series_id=series_id,
        count=len(samples),
        nonfinite_count=int(whole.nonfinite[0]),
        min_step=int(samples.step.min()),
        max_step=int(samples.step.max()),
        min_time_ms=int(samples.time_ms.min()),
        max_time_ms=newest_ms,
        first=_or_null(whole.first[0]),
        last=_or_null(whole.last[0]),
        min=_or_null(whole.min[0]),
        max=_or_null(whole.max[0]),
        full_rate_at=reading_origin and reading_origin + timedelta(milliseconds=newest_ms),
        data=chunks.pack_points(samples),
    )


def roll_up_old_readings(now: datetime) -> int:
    """Reduce some old chunks of readings to a row a minute; return how many."""
    cutoff = now - timedelta(days=settings.FULL_RATE_READINGS_DAYS)
    old = list(Chunk.objects.filter(full_rate_at__lt=cutoff)[:ROLL_UP_CHUNKS])
    for chunk in old:
        assert chunk.full_rate_at is not None
        origin_ms = round(chunk.full_rate_at.timestamp() * 1000) - chunk.max_time_ms
        chunk.data, chunk.full_rate_at = chunks.pack_minutes(chunks.unpack(bytes(chunk.data)), origin_ms), None
    Chunk.objects.bulk_update(old, ["data", "full_rate_at"])
    return len(old)
