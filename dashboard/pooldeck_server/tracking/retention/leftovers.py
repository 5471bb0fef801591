"""Removes the flows, texts and names that deleted runs have left unused, and then shrinks SQLite's file."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.db.models import PROTECT, Exists, OuterRef, Q, QuerySet

from pooldeck_server.core import locks
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.core.sqlite import shrinking
from pooldeck_server.tracking.runs.models import (
    Flow,
    Hold,
    Job,
    KnownName,
    Param,
    Provenance,
    SharedText,
    SourceFile,
)
from pooldeck_server.tracking.series.models import MetricSummary, NameList, Pack

CHECKED_AT_ONCE = 200
WHILE_IN_USE = timedelta(seconds=0.1)


def _flows() -> QuerySet[Flow]:
    """Runs keep their flow, and so does any other row that protects it."""
    relations: list[Any] = [
        one for one in Flow._meta.get_fields(include_hidden=True) if one.auto_created and one.is_relation
    ]
    holders = (
        one.related_model._base_manager.filter(**{one.field.name: OuterRef("pk")})
        for one in relations
        if one.on_delete is PROTECT
    )
    return Flow.objects.filter(*(~Exists(rows) for rows in holders))


def _texts() -> QuerySet[SharedText]:
    uses = (Exists(Provenance.objects.filter(**{field: OuterRef("pk")})) for field in ("diff", "packages"))
    is_source = Exists(SourceFile.objects.filter(text=OuterRef("pk")))
    return SharedText.objects.filter(~is_source, *(~use for use in uses))


def _param_names() -> QuerySet[KnownName]:
    holders = Param.objects.filter(name=OuterRef("name"), run__project=OuterRef("project"))
    return KnownName.objects.filter(~Exists(holders), kind=KnownName.Kind.PARAM)


def _metric_names() -> QuerySet[KnownName]:
    holders = MetricSummary.objects.filter(name=OuterRef("name"), run__project=OuterRef("project"))
    return KnownName.objects.filter(~Exists(holders), kind=KnownName.Kind.METRIC)


def _name_lists() -> QuerySet[NameList]:
    return NameList.objects.exclude(Exists(Pack.objects.filter(names=OuterRef("pk"))))


def _holds() -> QuerySet[Hold]:
    return Hold.objects.exclude(Exists(Job.objects.filter(hold=OuterRef("pk"))))


# A job stores its place in this list, so add to its end.
_UNUSED: list[Callable[[], QuerySet]] = [_flows, _texts, _param_names, _metric_names, _name_lists, _holds]


@jobs.handler("remove-leftovers")
def remove(job: Slice) -> None:
    """Walk through each table by its key. The search holds no lock, so what it finds is checked again under one."""
    table, after = job.progress.get("place", (0, None))
    found: list[int | str] = []
    while table < len(_UNUSED):
        unused = _UNUSED[table]()
        later = unused.model.objects.filter(Q() if after is None else Q(pk__gt=after)).order_by("pk")
        if keys := list(later.values_list("pk", flat=True)[:CHECKED_AT_ONCE]):
            found = list(unused.filter(pk__range=(keys[0], keys[-1])).values_list("pk", flat=True))
        table, after = (table, keys[-1]) if len(keys) == CHECKED_AT_ONCE else (table + 1, None)
        if found or not job.has_time():
            break
    with job.commit():
        if found and not locks.may_remove_shared_rows():
            job.again(job.now + WHILE_IN_USE)
            return
        if found:
            unused.filter(pk__in=found).only("pk").delete()
        job.progress["place"] = (table, after)
        if table < len(_UNUSED):
            job.again()
        else:
            shrinking.shrink.queue()
