from typing import Any

from django.db.models import Count, Q, QuerySet, Sum

from pooldeck_server.automation.sweeps import studies
from pooldeck_server.automation.sweeps.models import Sweep, Trial
from pooldeck_server.core.database import first_or_404
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run, State


def sweeps(caller: Caller) -> QuerySet[Sweep]:
    visible = Sweep.objects.filter(caller.sees("run__project_id"), run__deleted_at=None)
    return visible.select_related("run__flow", "run__owner", "run__pool", "run__project").order_by("-pk")


def sweep(caller: Caller, reference: str) -> Sweep:
    number = runs.bare_run(caller, reference).pk
    return first_or_404(
        sweeps(caller).filter(pk=number), f"Run {number} is no sweep. `pooldeck sweeps list` lists them."
    )


def progress(of_sweep: Sweep) -> dict[str, Any]:
    sums = {"count": Count("pk"), "all_seconds": Sum("seconds"), "all_gpu_seconds": Sum("gpu_seconds")}
    totals: dict[str, Any] = {one["outcome"]: one for one in of_sweep.trials.values("outcome").annotate(**sums)}
    open_runs = Run.objects.filter(pk__in=of_sweep.trials.filter(ended_at=None).values("run"))
    active = list(open_runs.only("state", "ended_gpu_seconds").prefetch_related(*runs.progress_prefetches()))
    waiting = sum(run.state in (State.QUEUED, State.PAUSED) for run in active)
    counts = {name: totals.get(name, {}).get("count", 0) for name in ("", *Trial.Outcome.values)}
    spent = "all_gpu_seconds" if of_sweep.job["gpus"] else "all_seconds"
    completed, pruned = totals.get(Trial.Outcome.COMPLETED), totals.get(Trial.Outcome.PRUNED)
    return {
        "trials": {"waiting": waiting, "running": max(0, counts.pop("") - waiting), **counts},
        "best": studies.ranked(of_sweep).first(),
        "used_gpu_hours": sum(one["all_gpu_seconds"] for one in totals.values()) / 3600
        + sum(run.gpu_hours for run in active),
        "used_hours": sum(one["all_seconds"] for one in totals.values()) / 3600,
        # This assumes that a pruned trial would have taken as long as the mean completed one.
        "estimated_saved_hours": max(0, completed[spent] / completed["count"] * pruned["count"] - pruned[spent]) / 3600
        if completed and pruned
        else None,
    }


def best_so_far(of_sweep: Sweep) -> tuple[list[float], list[float]]:
    """Return the corners of a staircase: the hours spent so far, and the best value by then."""
    spent_field, sign = "gpu_seconds" if of_sweep.job["gpus"] else "seconds", of_sweep.config.sign
    ended = of_sweep.trials.filter(~Q(ended_at=None)).order_by("ended_at", "number")
    hours: list[float] = []
    best: list[float] = []
    spent = 0.0
    for outcome, value, seconds in ended.values_list("outcome", "value", spent_field):
        spent += seconds / 3600
        if outcome == Trial.Outcome.COMPLETED and value is not None and (not best or sign * value < sign * best[-1]):
            hours += [spent] * (1 + bool(best))
            best += [*best[-1:], value]
    return hours + [spent] * bool(best), best + best[-1:]
