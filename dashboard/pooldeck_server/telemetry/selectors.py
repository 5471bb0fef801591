from typing import Any

from django.db.models import Prefetch, QuerySet

from pooldeck_server.accounts.caller import Caller
from pooldeck_server.errors import NotFound
from pooldeck_server.pools.models import Node
from pooldeck_server.runs import selectors as runs
from pooldeck_server.runs.models import Attempt, Run
from pooldeck_server.telemetry.feeds import CARD_METRICS
from pooldeck_server.telemetry.models import Kind, Series, Stream
from pooldeck_server.telemetry.samples import json_number


def streams(run: Run, task: str | None = None, attempt: int | None = None) -> QuerySet[Stream]:
    return Stream.objects.filter(attempt__in=runs.attempts(run, task, attempt))


def stream_by_key(caller: Caller, key: str) -> Stream | None:
    """None if its owner has sent nothing yet."""
    owner, _, reference = key.partition("/")
    if owner == "attempt":
        visible = Attempt.objects.filter(caller.sees("run__project_id"))
        # Only by id: deltas are published under that spelling.
        if (attempt := visible.filter(runs.by_number_or_id(reference)).first()) and str(attempt.uuid) == reference:
            return Stream.objects.filter(attempt=attempt).first()
    elif owner == "node" and reference.isdecimal() and Node.objects.filter(pk=int(reference)).exists():
        return Stream.objects.filter(node_id=int(reference)).first()
    raise NotFound("There is no such task or node in your projects.")


def card_metrics(stream_path: str) -> Prefetch:
    """Gives each stream `card_metrics`: the first few metrics that its task logged."""
    first = Series.objects.filter(kind=Kind.METRIC)[:CARD_METRICS]
    return Prefetch(f"{stream_path}__series", first, to_attr="card_metrics")


def summary(run: Run) -> dict[str, dict[str, Any]]:
    return {
        row.name: {"last": json_number(row.last), "min": row.min, "max": row.max, "mean": row.mean, "count": row.count}
        for row in run.summaries.all()
    }
