"""Writes the content of batches that `ingest` has accepted: their points, their lines and what they report."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from pooldeck.protocol import limits
from pooldeck.protocol.batch import Batch
from pooldeck.protocol.records import load
from pooldeck.protocol.tracking import Description
from pooldeck_server.core import live, metrics, raw_sql
from pooldeck_server.fleet.pools.models import Node
from pooldeck_server.tracking.ingest import feeds, review
from pooldeck_server.tracking.kept_batches import actions as kept_batches
from pooldeck_server.tracking.logs import blocks as log_blocks
from pooldeck_server.tracking.media import actions as media
from pooldeck_server.tracking.runs import descriptions, reports, signals
from pooldeck_server.tracking.runs.models import Attempt
from pooldeck_server.tracking.series import points, sealing
from pooldeck_server.tracking.series.models import Stream
from pooldeck_server.tracking.series.packs import compaction

_POINT_FIELDS = ("stored_seq", "reviewed_ms", *points.STREAM_FIELDS)
_DELIVERY_FIELDS = ("position", "missing_batches", "dropped_records", "line_count", "last_line", "open_lines")


class Entry(NamedTuple):
    attempt: Attempt
    stream: Stream
    seq: int
    batch: Batch


def stream_of(field: str, owner: Attempt | Node) -> Stream:
    """Return the stream of an "attempt" or a "node", and create it if it is new."""
    (stream,) = raw_sql.load(Stream, **{field: owner.pk}) or [Stream.objects.create(**{field: owner})]
    setattr(stream, field, owner)
    return stream


def streams_of(attempts: Sequence[Attempt]) -> dict[int, Stream]:
    """Return these attempts' streams by the attempt's key, with one query for all that exist."""
    by_key = {attempt.pk: attempt for attempt in attempts}
    found = {stream.attempt_id: stream for stream in raw_sql.load(Stream, attempt__in=by_key)}
    streams = {key: found.get(key) or Stream.objects.create(attempt=attempt) for key, attempt in by_key.items()}
    for key, stream in streams.items():
        stream.attempt = by_key[key]
    return streams


def store(entries: list[Entry], now: datetime) -> None:
    """Store the batches and save their streams. One that holds more than points and lines must come alone."""
    streams = {entry.stream.pk: entry.stream for entry in entries}
    series_before = {key: stream.series_count for key, stream in streams.items()}
    for attempt, _, seq, batch in entries:
        kept_batches.claim_values(attempt, seq, batch)
        if batch.started:
            reports.started(attempt, batch.started, now)
        for description in batch.descriptions:
            descriptions.apply(attempt, load(Description, description))
    batches = [(entry.stream, entry.batch) for entry in entries]
    # A fault in storing one kind of record must not hold back the parts of a kept batch that lack that kind.
    record_count = sum(batch.record_count() for _, batch in batches)
    with_packs = points.append(batches, now) if any(batch.has_points for _, batch in batches) else set()
    blocks = log_blocks.append(batches) if any(batch.lines.texts or batch.open_lines for _, batch in batches) else {}
    for place, (attempt, stream, seq, batch) in enumerate(entries):
        stream.dropped_records = min(stream.dropped_records + batch.dropped, limits.INTEGER)
        feeds.publish(stream, seq, batch, blocks.get(place), has_packed=place in with_packs)
        if batch.media:
            media.append(stream, attempt, batch.media)
        if batch.facts:
            reports.add_facts(attempt, batch.facts)
        if batch.released:
            reports.released(attempt)
        if batch.ended:
            sealing.seal(stream)
            reports.ended(attempt, batch.ended, now)
            signals.attempt_ended.send(Attempt, attempt=attempt, now=now)
        if batch.ended or (place in with_packs and attempt.ended_at):
            compaction.note_end(attempt.run_id, now)
        review.after_batch(stream, attempt, batch, now)
        # A new series needs a new card or chart on the page.
        if stream.series_count > series_before[stream.pk] or batch.dropped:
            live.changed(live.run_topic(attempt.run.uuid), live.RUNS)
    raw_sql.save(streams.values(), *_POINT_FIELDS, *_DELIVERY_FIELDS)
    metrics.RECORDS.inc(record_count)


def seal_silent(attempt: Attempt, now: datetime) -> None:
    """Compress the points of an attempt that may never report again. Unsealed points take several times the room."""
    stream = stream_of("attempt", attempt)
    sealing.seal(stream)
    compaction.note_end(attempt.run_id, now)
    review.catch_up(stream, attempt, now)
    save_points(stream)


def save_points(stream: Stream) -> None:
    raw_sql.save([stream], *_POINT_FIELDS)
