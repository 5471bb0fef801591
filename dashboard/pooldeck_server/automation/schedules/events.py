"""Makes a schedule due, in the transaction of the event that it waits for."""

from collections.abc import Sequence
from datetime import datetime

from pooldeck_server.automation.schedules import ticking
from pooldeck_server.automation.schedules.models import Schedule, Tick
from pooldeck_server.tracking.registry.models import AliasMove
from pooldeck_server.tracking.runs.models import Run, State

_ANCESTORS = 4


def handle_ends(ended: Sequence[Run], now: datetime) -> None:
    schedules = list(
        Schedule.objects.filter(project__in={run.project_id for run in ended}, is_paused=False).only(
            "project", "after_flows"
        )
    )
    if not schedules:
        return
    # A tick may be waiting for this run, which its schedule started.
    for key in set(Tick.objects.filter(run__in=ended).values_list("schedule", flat=True)):
        ticking.tick.queue(schedule=key)
    awaited = {flow for schedule in schedules for flow in schedule.after_flows}
    completed = Run.objects.filter(
        pk__in=[run.pk for run in ended if run.state == State.COMPLETED and not run.is_history(now)],
        flow__name__in=awaited,
    )
    # A sweep counts once, and not once for each trial.
    for run in completed.exclude(parent__kind=Run.Kind.SWEEP).select_related("flow"):
        for schedule in schedules:
            if schedule.project_id == run.project_id and run.flow.name in schedule.after_flows:
                _add(
                    Tick(schedule=schedule, at=now, cause=f"Run {run.pk} of {run.flow} completed.", flow=run.flow.name),
                    run.pk,
                )


def handle_move(move: AliasMove, run_id: int | None) -> None:
    for schedule in (
        Schedule.objects.filter(entry=move.entry_id, alias=move.alias, is_paused=False) if move.to_number else ()
    ):
        # An entry that is no longer shared must not tell another project when it changes.
        if move.entry.project_id == schedule.project_id or move.entry.readers.filter(pk=schedule.project_id).exists():
            _add(
                Tick(
                    schedule=schedule, at=move.at, cause=f"{move.entry}@{move.alias} moved to version {move.to_number}."
                ),
                run_id,
            )


def _add(tick: Tick, run_id: int | None) -> None:
    lookups = ["pk", *("__".join(["parent"] * depth) for depth in range(1, _ANCESTORS))]
    family = Run.objects.filter(pk=run_id or 0).values_list(*lookups).first() or ()
    if earlier := Tick.objects.filter(run__in=list(filter(None, family))).first():
        tick.chain = [*earlier.chain, earlier.schedule_id]
    if tick.schedule_id in tick.chain:
        tick.outcome, tick.detail = Tick.Outcome.SKIPPED, "Its own run has led to this, so it would go on for ever."
    tick.save()
    ticking.tick.queue(schedule=tick.schedule_id)
