"""Groups a run's attempts into launches: those that ran together as ranks, in the order that they resumed."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Q

from pooldeck_server.tracking.runs.models import Attempt, Run

_FIELDS = (
    *("pk", "task_id", "task__name", "task__job_id", "task__has_joined", "run__kind", "number"),
    *("assigned_at", "ended_at", "silent"),
)


class _Start(NamedTuple):
    attempt_id: int
    task_id: int
    task: str
    job_id: int | None
    has_joined: bool
    run_kind: str
    number: int
    at: datetime
    ended_at: datetime | None
    is_silent: bool


class Launch(NamedTuple):
    """One start of a program, with an attempt for each rank."""

    attempt_ids: frozenset[int]
    # Launches of one lineage resume one another. Each Metaflow task, and each joined task, has its own lineage.
    lineage: Any
    # A retry repeats training, but a script that resumes a run by its id may only be evaluating it.
    may_evaluate: bool


def of_run(run_id: int, beside_task: int | None = None) -> list[Launch]:
    """Return the launches, oldest first within each lineage. With `beside_task`, other lineages may be omitted."""
    attempts = Attempt.objects.filter(run=run_id)
    if beside_task:
        attempts = attempts.filter(Q(task=beside_task) | ~Q(run__kind=Run.Kind.METAFLOW))
    lineages = defaultdict(list)
    for start in map(_Start._make, attempts.order_by("assigned_at", "pk").values_list(*_FIELDS)):
        is_step = start.run_kind == Run.Kind.METAFLOW
        lineages[start.has_joined and start.task_id, is_step and start.task_id].append(start)
    return [
        Launch(frozenset(one.attempt_id for one in starts), lineage, not (starts[0].job_id or any(lineage)))
        for lineage, in_order in lineages.items()
        for _, alike in itertools.groupby(in_order, _launch_key)
        for starts in _split_launches(list(alike))
    ]


def _launch_key(start: _Start) -> Any:
    """Return a key for grouping. Consecutive attempts with different keys belong to different launches."""
    if start.job_id:
        return start.job_id, start.number
    return "ranks" if start.task.startswith("rank-") else start.attempt_id


def _split_launches(starts: list[_Start]) -> Iterator[list[_Start]]:
    """Split attempts into launches where a rank starts again. New ranks of a larger launch may come before that."""
    first = 0
    latest: dict[int, int] = {}
    for index, start in enumerate(starts):
        if (before := latest.get(start.task_id, -1)) >= first:
            split = _likeliest_split(starts, first, range(before + 1, index + 1))
            yield starts[first:split]
            first = split
        latest[start.task_id] = index
    yield starts[first:]


def _likeliest_split(starts: list[_Start], first: int, candidates: range) -> int:
    """Choose the split after the longest pause, preferring one where no earlier rank is still running."""
    over = first
    while over < candidates.stop and (starts[over].ended_at or starts[over].is_silent):
        over += 1

    def likelihood(index: int) -> tuple[bool, timedelta]:
        return index <= over, starts[index].at - starts[index - 1].at

    return max(candidates, key=likelihood)
