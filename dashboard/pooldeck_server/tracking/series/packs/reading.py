"""Reads the names, summaries and series of packed metrics. Access must have been checked."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from django.db.models import BinaryField, Exists, OuterRef, QuerySet
from django.db.models.functions import Substr

from pooldeck_server.core.database import consistent_read, filter_in
from pooldeck_server.tracking.series import journal, placement, sources
from pooldeck_server.tracking.series.models import PACKED, NameList, Pack, PackBlock, Series, Stream
from pooldeck_server.tracking.series.packs import blocks, contents, names, summaries
from pooldeck_server.tracking.series.packs.summaries import Summaries
from pooldeck_server.tracking.series.samples import Floats, Integers
from pooldeck_server.tracking.series.sources import Source

_HAS_LOOSE = Exists(PackBlock.objects.filter(pack=OuterRef("pk"), is_loose=True))

RunIds = Collection[int] | QuerySet


class Selection(NamedTuple):
    """Some of the names in one pack."""

    pack_id: int
    run_id: int
    slots: Mapping[str, int]


def select(run_ids: RunIds, wanted: Collection[str] | None) -> list[Selection]:
    """Find these names (or all) in the runs' packs."""
    packs = Pack.objects.filter(run__in=run_ids)
    if not (found := list(packs.order_by("pk").values_list("pk", "run", "names"))):
        return []
    slots = names.slots_of(wanted, NameList.objects.filter(pk__in=packs.values("names")))
    return [Selection(pk, run_id, slots[digest]) for pk, run_id, digest in found if digest in slots]


def select_first(counts: Mapping[int, int]) -> list[Selection]:
    """Select, for each run, that many of its names in the order in which they were first logged."""
    left, chosen = dict(counts), []
    for pk, run_id, digest, width in filter_in(
        Pack.objects.order_by("pk").values_list("pk", "run", "names", "width"), "run", counts
    ):
        if left[run_id] > 0:
            chosen.append((pk, run_id, digest, left[run_id]))
            left[run_id] -= width
    lists = names.read(digest for _, _, digest, _ in chosen)
    return [
        Selection(pk, run_id, {name: slot for slot, name in enumerate(lists.get(digest, [])[:count])})
        for pk, run_id, digest, count in chosen
    ]


def digests_in_runs(run_ids: Collection[int]) -> list[str]:
    return list(dict.fromkeys(Pack.objects.filter(run__in=run_ids).order_by("pk").values_list("names", flat=True)))


def names_in_lists(digests: Collection[str]) -> list[str]:
    lists = names.read(digests)
    return [name for digest in digests for name in lists.get(digest, ())]


@consistent_read()
def names_in_attempt(attempt_id: int) -> list[str]:
    stored = PackBlock.objects.filter(stream__attempt=attempt_id).order_by("pack")
    present = list(stored.values_list("pack__names", "slots").distinct())
    lists = names.read(digest for digest, _ in present)
    sealed = Series.objects.filter(stream__attempt=attempt_id, kind=PACKED).values_list("name", flat=True)
    return [*sealed, *(lists[digest][slot] for digest, bits in present for slot in blocks.slots_in(bytes(bits)))]


def summaries_of(selections: Collection[Selection]) -> Iterator[tuple[Selection, Summaries]]:
    """Yield each selection with the summaries of its names. Call this inside `consistent_read`."""
    by_pack, launches = {one.pack_id: one for one in selections}, {}
    for pack in filter_in(Pack.objects.annotate(has_loose=_HAS_LOOSE).order_by("pk"), "pk", by_pack):
        slots = np.fromiter(by_pack[pack.pk].slots.values(), np.int64)
        if pack.has_loose or pack.needs_recount:
            if pack.run_id not in launches:
                launches[pack.run_id] = contents.launches_of(pack.run_id)
            loose = contents.points_of(contents.read_blocks(pack=pack.pk, is_loose=True), slots)
            found = contents.Contents(pack, loose, launches[pack.run_id]).summaries(slots.tolist())
        else:
            found = np.frombuffer(pack.summaries, summaries.RECORD)
        yield by_pack[pack.pk], found[slots]


def statistic(name: str, which: str) -> tuple[Integers, Floats]:
    """Return the runs that have this metric in a pack, and one statistic of it. NaN stands for no value."""
    by_slot = defaultdict(list)
    for digest, slots in names.slots_of([name], NameList.objects.all()).items():
        by_slot[slots[name]].append(digest)
    if not by_slot:
        return np.empty(0, np.int64), np.empty(0)
    run_ids, records, unsettled, size = [], [], [], summaries.RECORD.itemsize
    with consistent_read():
        for slot, digests in by_slot.items():
            record = Substr("summaries", 1 + slot * size, size, output_field=BinaryField())
            packs = Pack.objects.values_list("pk", "run", "needs_recount", _HAS_LOOSE, record)
            for pk, run_id, needs_recount, has_loose, data in filter_in(packs, "names", digests):
                if needs_recount or has_loose:
                    unsettled.append(Selection(pk, run_id, {name: slot}))
                else:
                    run_ids.append(run_id)
                    records.append(data)
        for selection, found in summaries_of(unsettled):
            run_ids.append(selection.run_id)
            records.append(found.tobytes())
    return np.array(run_ids, np.int64), np.frombuffer(b"".join(records), summaries.RECORD)[which].astype(np.float64)


def find(streams: QuerySet[Stream], wanted: Collection[str], as_logged: bool = False) -> list[Source]:
    """Do what `sources.find` does, for packed metrics."""
    selections = select(streams.values("attempt__run"), wanted)
    return [source for selection in selections for source in sources_of(selection, streams, as_logged)]


def sources_of(selection: Selection, streams: QuerySet[Stream], as_logged: bool) -> list[Source]:
    """Return the selection's series in these streams, oldest attempt first. Call this inside a transaction."""
    # The run's other streams also decide where a series lies on the curve.
    of_run = Stream.objects.filter(attempt__run=selection.run_id)
    owners, by_slot = sources.owners_of(of_run), {slot: name for name, slot in selection.slots.items()}
    found = {(one.owner.stream_id, one.rank, one.name): one for one in sources.find(of_run, PACKED, selection.slots)}
    unsealed = contents.points_of(contents.read_blocks(pack=selection.pack_id), np.array(list(by_slot)))
    for logger, points in unsealed.items():
        for slot, own in journal.by_series(points).items():
            key = (logger.stream_id, logger.rank, by_slot[slot])
            if key in found:
                found[key] = dataclasses.replace(found[key], unsealed=own)
            else:
                found[key] = sources.of_points(by_slot[slot], logger.rank, owners[logger.stream_id], own)
    ordered = sorted(found.values(), key=lambda one: (one.owner.origin_ms, one.owner.stream_id, one.rank))
    if len(owners) == 1:
        return ordered
    if not as_logged:
        for lineages in placement.curves(ordered, contents.launches_of(selection.run_id)).values():
            for lineage in lineages:
                placement.place(lineage, ())
    chosen = set(streams.filter(attempt__run=selection.run_id).values_list("pk", flat=True))
    return [source for source in ordered if source.owner.stream_id in chosen]
