"""The one way in for an attempt's records, whichever transport has brought them.

Each batch meets the same rules:

- A repeat, whose number is not above the last one stored, is dropped.
- A batch that must follow one which the server lacks is not stored. Its sender starts again from the receipt.
- Numbers that a sender skips on purpose are counted as missing.
- A batch that cannot be stored whole is kept for a later try, and its readable parts are stored at once.
- If there is no room to keep it, it is not stored, and stays with its sender.

Call these functions on the writer, and pass a receipt on only after the commit.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from pooldeck.protocol.batch import Batch, decode, unwrap
from pooldeck.protocol.records import Malformed
from pooldeck_server.core import metrics
from pooldeck_server.core.database import try_in_savepoint
from pooldeck_server.core.errors import Refused
from pooldeck_server.tracking.ingest import storing
from pooldeck_server.tracking.kept_batches import actions as kept_batches
from pooldeck_server.tracking.kept_batches import parts, replay
from pooldeck_server.tracking.runs.models import Attempt
from pooldeck_server.tracking.series.models import Stream

log = logging.getLogger(__name__)

# A larger batch is stored by itself, so that no heartbeat waits for many large ones.
SMALL_BYTES = 32 * 1024


@dataclass(frozen=True)
class IncomingBatch:
    seq: int
    # The server must hold the batch with this number first.
    previous: int
    # What `protocol.batch.encode` makes.
    body: bytes
    # A script's place in its outbox after this batch. It is stored with the batch and returned in receipts.
    position: int = 0

    @functools.cached_property
    def routine(self) -> Batch | None:
        """Return the content if it is small and has only points and lines. Such batches can share SQL statements."""
        try:
            batch = decode(self.body) if len(self.body) <= SMALL_BYTES else None
        except Malformed:
            return None
        if batch is None or batch.rows or batch.media or batch.unknown or batch.unknown_keys:
            return None
        return None if batch.started or batch.released or batch.ended or batch.facts or batch.descriptions else batch


@dataclass(frozen=True)
class Receipt:
    # The server has dealt with every batch up to this number, so the sender may delete those.
    seq: int
    position: int
    # If a batch was refused for lack of space, this is the message for the user.
    no_room: str = ""


Arrival = tuple[Attempt, IncomingBatch]


def ingest(attempt: Attempt, batches: Sequence[IncomingBatch], now: datetime) -> Receipt:
    """Store one attempt's batches in order. With none, this only says how far the attempt has come."""
    if not batches:
        return _receipt(storing.stream_of("attempt", attempt))
    # Whatever a batch claims, it must not overtake one that is refused just before it.
    pairs = itertools.pairwise(batches)
    chained = [dataclasses.replace(batch, previous=max(batch.previous, before.seq)) for before, batch in pairs]
    receipts = ingest_many([(attempt, batch) for batch in (batches[0], *chained)], now)
    return next((receipt for receipt in receipts if receipt.no_room), receipts[-1])


def ingest_many(arrivals: Sequence[Arrival], now: datetime) -> list[Receipt]:
    """Store batches of any attempts in order, and return a receipt for each. Routine neighbours share statements."""
    receipts: list[Receipt] = []
    for is_routine, neighbours in itertools.groupby(arrivals, lambda one: len(arrivals) > 1 and bool(one[1].routine)):
        group = list(neighbours)
        if is_routine and len(group) > 1:
            outcome = try_in_savepoint(partial(_store, group, now))
            if not isinstance(outcome, Exception):
                receipts += outcome
                continue
            log.debug("Some batches could not be stored together.", exc_info=outcome)
        receipts += [_store_or_keep(attempt, batch, now) for attempt, batch in group]
    return receipts


def read_messages(attempt: Attempt, messages: Sequence[bytes], position: int = 0) -> list[IncomingBatch]:
    """Take the batches out of the envelopes in a request. Refuse the request if any is broken or another attempt's."""
    try:
        unwrapped = list(map(unwrap, messages))
    except Malformed as error:
        raise Refused(f"That is no batch: {error}.") from None
    if any(envelope.attempt != str(attempt.uuid) for envelope, _ in unwrapped):
        raise Refused("That batch belongs to another attempt.")
    return [IncomingBatch(envelope.seq, envelope.previous, body, position) for envelope, body in unwrapped]


def _store(arrivals: list[Arrival], now: datetime) -> list[Receipt]:
    """Store every new batch whole. If this raises, the caller must roll it back."""
    streams = storing.streams_of([attempt for attempt, _ in arrivals])
    entries, receipts, repeats = [], [], 0
    for attempt, batch in arrivals:
        stream = streams[attempt.pk]
        repeats += batch.seq <= stream.stored_seq
        if _is_next(stream, batch):
            _advance(stream, batch)
            # A batch that comes alone is decoded afresh, since a failed try may have changed its content.
            content = (len(arrivals) > 1 and batch.routine) or parts.require_known(decode(batch.body))
            entries.append(storing.Entry(attempt, stream, batch.seq, content))
        receipts.append(_receipt(stream))
    storing.store(entries, now)
    metrics.BATCHES.labels("stored").inc(len(entries))
    metrics.BATCHES.labels("repeated").inc(repeats)
    return receipts


def _store_or_keep(attempt: Attempt, batch: IncomingBatch, now: datetime) -> Receipt:
    outcome = try_in_savepoint(partial(_store, [(attempt, batch)], now))
    if not isinstance(outcome, Exception):
        return outcome[0]
    attempt.refresh_from_db()
    stream = storing.stream_of("attempt", attempt)
    if not _is_next(stream, batch):
        return _receipt(stream)
    if not kept_batches.has_room(attempt, batch.body):
        return _receipt(
            stream,
            f"The server cannot store batch {batch.seq} of run {attempt.run_id}, and has no room to keep more such "
            "batches for this project. Upgrade the server, or discard some run's kept batches.",
        )
    _advance(stream, batch)
    stream.save(update_fields=["stored_seq", "position", "missing_batches"])
    is_stored = replay.keep(attempt, batch.seq, batch.body, now)
    metrics.BATCHES.labels("stored" if is_stored else "kept").inc()
    return _receipt(stream)


def _is_next(stream: Stream, batch: IncomingBatch) -> bool:
    return batch.previous <= stream.stored_seq < batch.seq


def _advance(stream: Stream, batch: IncomingBatch) -> None:
    stream.missing_batches += batch.seq - stream.stored_seq - 1
    stream.stored_seq, stream.position = batch.seq, batch.position


def _receipt(stream: Stream, no_room: str = "") -> Receipt:
    return Receipt(stream.stored_seq, stream.position, no_room)
