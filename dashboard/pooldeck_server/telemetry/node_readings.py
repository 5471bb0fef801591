"""A node's own readings. They come with its heartbeat and are not spooled, so an outage leaves a gap."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from pooldeck.protocol.batch import Batch, Column
from pooldeck_server import live
from pooldeck_server.database import write_many
from pooldeck_server.pools.models import Node
from pooldeck_server.telemetry import feeds, ingest, journal, points, sealing
from pooldeck_server.telemetry.models import Kind, Stream

_ADVANCE = "UPDATE telemetry_stream SET stored_seq = %s, unsealed_batches = %s, unsealed_points = %s WHERE id = %s"


@dataclass(frozen=True)
class Layout:
    """Where readings of the same names go next, without a look at the database."""

    stream: Stream
    names: list[str]
    row: journal.Points

    @property
    def is_due(self) -> bool:
        return sealing.is_due(self.stream)


def store(node: Node, readings: dict[str, float], now: datetime) -> Layout | None:
    stream = ingest.stream_of("node", node)
    batch = _as_batch(list(readings), list(readings.values()), *_next_place(stream, now))
    if points.append(stream, batch, now):
        live.changed(live.POOLS)
    ingest.save_points(stream)
    feeds.publish(stream, batch)
    if not readings or batch.dropped:
        return None
    row = np.zeros(len(readings), journal.ROW)
    row["series"] = points.series_ids(stream, Kind.READING, batch.readings, batch)
    return Layout(stream, list(readings), row)


def store_more(layout: Layout, values: Sequence[float], now: datetime) -> None:
    stream, row = layout.stream, layout.row
    row["step"], row["time_ms"] = place = _next_place(stream, now)
    row["value"] = values
    journal.append(stream.pk, row)
    stream.unsealed_batches += 1
    stream.unsealed_points += len(row)
    write_many(_ADVANCE, [(stream.stored_seq, stream.unsealed_batches, stream.unsealed_points, stream.pk)])
    feeds.publish_readings(stream, lambda: _as_batch(layout.names, values, *place))


def _next_place(stream: Stream, now: datetime) -> tuple[int, int]:
    stream.stored_seq += 1
    return stream.stored_seq, max(0, round((now - stream.origin).total_seconds() * 1000))


def _as_batch(names: Sequence[str], values: Sequence[float], step: int, time_ms: int) -> Batch:
    axes = array("q", [step]), array("q", [time_ms])
    return Batch(readings={name: Column(*axes, array("d", [value])) for name, value in zip(names, values, strict=True)})
