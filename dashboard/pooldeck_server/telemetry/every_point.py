"""Reading metrics whole, for export."""

from collections.abc import Collection, Iterator
from typing import Any

from django.db.models import QuerySet

from pooldeck_server.database import consistent_read
from pooldeck_server.telemetry import chunks, journal, sources
from pooldeck_server.telemetry.models import Kind, Stream
from pooldeck_server.telemetry.samples import Samples

HEADINGS = ("name", "step", "time", "value", "task", "attempt")


def read(streams: QuerySet[Stream], names: Collection[str] | None) -> Iterator[tuple[Any, ...]]:
    """Rows as of now, however slowly they are taken: no transaction stays open meanwhile."""
    with consistent_read():
        found = sources.find(streams, Kind.METRIC, names)
        if missing := set(names or ()) - {source.name for source in found}:
            raise sources.not_found(streams, Kind.METRIC, min(missing))
        outlines = {source.series_id: source.outlines for source in found}
    return (
        row
        for source in sorted(found, key=lambda source: source.name)
        for samples in _parts(source, outlines[source.series_id])
        for row in _rows(source, samples[samples.step < source.step_limit])
    )


def _parts(source: sources.Source, outlines: Any) -> Iterator[Samples]:
    for outline in outlines:
        # The chunk may have been filled up since, with points that `unsealed` holds.
        yield chunks.unpack(*sources.chunk_data([int(outline["id"])]))[: int(outline["count"])]
    yield journal.as_samples(source.unsealed)


def _rows(source: sources.Source, samples: Samples) -> Iterator[tuple[Any, ...]]:
    owner = source.owner
    columns = (samples.step, (samples.time_ms + owner.origin_ms) / 1000, samples.last)
    for step, time, value in zip(*(column.tolist() for column in columns), strict=True):
        yield source.name, step, time, value, owner.task, owner.attempt
