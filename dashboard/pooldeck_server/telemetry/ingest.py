"""Stores each batch exactly once. Call on the writer, which commits before anyone is answered."""

import logging
from datetime import datetime
from typing import Any

from django.db import transaction

from pooldeck.protocol import limits
from pooldeck.protocol.batch import Batch, Envelope, decode
from pooldeck.protocol.messages import Ack
from pooldeck.protocol.records import Malformed, load
from pooldeck.protocol.tracking import Description
from pooldeck_server import live, metrics
from pooldeck_server.database import OUTAGES, quick_filter, quick_save
from pooldeck_server.errors import Refused
from pooldeck_server.health import reports as health
from pooldeck_server.pools.models import Node
from pooldeck_server.runs import descriptions, reports
from pooldeck_server.runs.models import Attempt
from pooldeck_server.telemetry import feeds, log_blocks, points, review, sealing
from pooldeck_server.telemetry.models import Stream

log = logging.getLogger(__name__)

_POINT_FIELDS = ("stored_seq", "reviewed_ms", *points.STREAM_FIELDS)


class OutOfOrder(Exception):
    """The batch before this one was not stored. The sender must start again from there."""


def store_batch(attempt: Attempt, envelope: Envelope, body: bytes, now: datetime) -> Ack:
    stream = stream_of("attempt", attempt)
    if envelope.seq <= stream.stored_seq:
        metrics.BATCHES.labels("repeated").inc()
        return Ack(envelope.attempt, envelope.seq)
    if envelope.previous > stream.stored_seq:
        raise OutOfOrder
    try:
        batch = decode(body)
        with transaction.atomic():
            _advance(stream, envelope.seq)
            _apply(stream, attempt, batch, now)
    except OUTAGES:
        raise
    except Exception as error:
        if not isinstance(error, Malformed):
            log.exception("Batch %d of attempt %s could not be stored.", envelope.seq, envelope.attempt)
        return _reject(
            attempt, envelope, str(error) if isinstance(error, Malformed) else "the server could not store it"
        )
    metrics.BATCHES.labels("stored").inc()
    metrics.RECORDS.inc(batch.record_count())
    return Ack(envelope.attempt, envelope.seq)


def stream_of(field: str, owner: Attempt | Node) -> Stream:
    (stream,) = quick_filter(Stream, **{field: owner.pk}) or [Stream.objects.create(**{field: owner})]
    setattr(stream, field, owner)
    return stream


def _advance(stream: Stream, seq: int) -> None:
    stream.missing_batches += seq - stream.stored_seq - 1
    stream.stored_seq = seq


def _reject(attempt: Attempt, envelope: Envelope, reason: str) -> Ack:
    stream = Stream.objects.get(attempt=attempt)
    _advance(stream, envelope.seq)
    metrics.BATCHES.labels("rejected").inc()
    stream.rejected_batches += 1
    stream.last_rejection = reason[:500]
    stream.save()
    live.changed(live.run_topic(attempt.run.uuid))
    return Ack(envelope.attempt, envelope.seq, rejected=stream.last_rejection)


def _apply(stream: Stream, attempt: Attempt, batch: Batch, now: datetime) -> None:
    if batch.started:
        reports.started(attempt, batch.started, now)
    batch.dropped += sum(not _describe(attempt, description) for description in batch.descriptions)
    has_new_series = points.append(stream, batch, now)
    block = log_blocks.append(stream, batch)
    stream.dropped_records = min(stream.dropped_records + batch.dropped, limits.INTEGER)
    feeds.publish(stream, batch, block)
    if batch.facts:
        reports.stated(attempt, batch.facts)
    if batch.ended:
        sealing.seal(stream)
        reports.ended(attempt, batch.ended, now)
        health.take_benchmark(attempt, now)
    review.after_batch(stream, attempt, batch, now)
    quick_save(stream, *_POINT_FIELDS, "missing_batches", "dropped_records", "line_count", "last_line", "open_lines")
    # Cards and charts are laid out by the series that there are.
    if has_new_series or batch.dropped:
        live.changed(live.run_topic(attempt.run.uuid), live.RUNS)


def _describe(attempt: Attempt, description: dict[str, Any]) -> bool:
    try:
        with transaction.atomic():
            descriptions.apply(attempt, load(Description, description))
    except (Malformed, Refused):
        return False
    return True


def seal_silent(attempt: Attempt, now: datetime) -> None:
    """It may never return, and unsealed points take several times the room."""
    stream = stream_of("attempt", attempt)
    sealing.seal(stream)
    review.catch_up(stream, attempt, now)
    save_points(stream)


def save_points(stream: Stream) -> None:
    quick_save(stream, *_POINT_FIELDS)
