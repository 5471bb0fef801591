import itertools
from collections import Counter
from collections.abc import Collection
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from pooldeck.protocol import limits
from pooldeck_server.core.database import consistent_read, filter_in
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Attempt, Run, Task
from pooldeck_server.tracking.series.models import PACKED, Kind, MetricSummary, PackBlock, Series, Stream
from pooldeck_server.tracking.series.packs import names as packed_names
from pooldeck_server.tracking.series.packs import reading
from pooldeck_server.tracking.series.samples import json_number, json_numbers, nan_as_none

CHARTED_TASKS = 100

Summary = dict[str, Any]


def streams(run: Run, task: str | None = None, attempt: int | None = None) -> QuerySet[Stream]:
    return Stream.objects.filter(attempt__in=runs.attempts(run, task, attempt))


def summaries(
    of_runs: Collection[Run], names: Collection[str] | None = None, most: int | None = None
) -> dict[int, dict[str, Summary]]:
    """Return summaries by run and name. With `most`, a run that has more metrics gives only its first ones."""
    found: dict[int, dict[str, Summary]] = {run.pk: {} for run in of_runs}
    wide = {run.pk for run in of_runs if most and names is None and run.metric_count > most}
    stored = MetricSummary.objects.values_list("run", "name", "last", "min", "max", "mean", "count")
    chosen = stored if names is None else stored.filter(name__in=names)
    # The order starts with the run, or the database would scan a name's index through every run.
    parts = [filter_in(chosen.order_by("run_id", "pk" if names is None else "name"), "run", found.keys() - wide)]
    parts += [iter(stored.filter(run=number).order_by("name")[:most]) for number in wide]
    for run_id, name, last, low, high, mean, count in itertools.chain(*parts):
        found[run_id][name] = {"last": json_number(last), "min": low, "max": high, "mean": mean, "count": count}
    wanted = (most or limits.METRIC_NAMES) if names is None else len(names)
    may_have_packs = (run for run in of_runs if run.metric_count > max(len(found[run.pk]), packed_names.FIRST_NAMES))
    if lacking := {run.pk: count for run in may_have_packs if (count := wanted - len(found[run.pk])) > 0}:
        _add_packed(found, lacking, names)
    return found


@consistent_read()
def _add_packed(found: dict[int, dict[str, Summary]], lacking: dict[int, int], names: Collection[str] | None) -> None:
    if names is None:
        selections = reading.select_first(lacking)
    else:
        selections = reading.select(list(lacking), {name for name in names for pk in lacking if name not in found[pk]})
    for selection, packed in reading.summaries_of(selections):
        bounds = (nan_as_none(packed[field]) for field in ("min", "max", "mean"))
        table = zip(selection.slots, json_numbers(packed["last"]), *bounds, packed["count"].tolist(), strict=True)
        for name, last, low, high, mean, count in table:
            found[selection.run_id][name] = {"last": last, "min": low, "max": high, "mean": mean, "count": count}


def stored_names(run_ids: Collection[int]) -> tuple[list[str], list[str]]:
    """Return the runs' unpacked metric names, and the digests of the lists that hold their packed ones."""
    unpacked = MetricSummary.objects.filter(run__in=run_ids).order_by().values_list("name", flat=True).distinct()
    return list(unpacked), [] if len(unpacked) < packed_names.FIRST_NAMES else reading.digests_in_runs(run_ids)


def metric_names(run_ids: Collection[int]) -> list[str]:
    unpacked, digests = stored_names(run_ids)
    return list(dict.fromkeys([*unpacked, *reading.names_in_lists(digests)]))


def metric_names_of(attempt: Attempt) -> list[str]:
    unpacked = Series.objects.filter(stream__attempt=attempt, kind=Kind.METRIC).values_list("name", flat=True)
    return list(dict.fromkeys([*unpacked, *reading.names_in_attempt(attempt.pk)]))


def statistic_by_run(name: str, statistic: str) -> dict[int, float | None]:
    """Return one statistic of a metric, for every run that has it."""
    found = dict(MetricSummary.objects.filter(name=name).order_by().values_list("run", statistic))
    run_ids, values = reading.statistic(name, statistic)
    return found | dict(zip(run_ids.tolist(), nan_as_none(values), strict=True))


def leading_metrics(run_ids: Collection[int]) -> list[str]:
    """Return the metrics that the runs logged first, starting with the most common."""
    shown = Stream.objects.filter(attempt__run__in=run_ids).order_by("pk").values_list("card_metrics", flat=True)
    return [name for name, _ in Counter(name for metrics in shown for name, _ in metrics).most_common()]


def tasks_with_metrics(run: Run) -> QuerySet[Task]:
    metrics = Series.objects.filter(stream__attempt__task=OuterRef("pk"), kind__in=(Kind.METRIC.value, PACKED))
    blocks = PackBlock.objects.filter(stream__attempt__task=OuterRef("pk"))
    return run.tasks.filter(Exists(metrics) | Exists(blocks)).order_by("pk")
