"""Starts the runs of a schedule that is due.

One background job does this for each schedule. The tick, its run and the next time are written in one transaction, so
each tick starts one run, whichever servers there are and whenever one is killed.
"""

import dataclasses
from datetime import datetime, timedelta

from django.db import transaction

from pooldeck.errors import PooldeckError
from pooldeck_server.automation.schedules.models import Schedule, Tick
from pooldeck_server.automation.sweeps import actions as sweeps
from pooldeck_server.compute.jobs import admission, stored_requests
from pooldeck_server.core import live, locks
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.team.alerts import raising
from pooldeck_server.team.alerts.models import Alert, Kind
from pooldeck_server.tracking.runs.models import FINAL_STATES, Run

CAUSE_VARIABLE = "POOLDECK_SCHEDULE_CAUSE"
KEPT_TICKS = 1000
LATE_AFTER = timedelta(minutes=1)
# A run that is deleted sends no event, so a tick that waits also looks by itself.
WHILE_WAITING = timedelta(minutes=1)


def hold(project_id: int) -> None:
    """Keep a project's schedules from changing. This lock comes before all others."""
    locks.hold_named(f"schedules of project {project_id}")


@jobs.handler("tick-schedule")
def tick(job: Slice) -> None:
    found = Schedule.objects.filter(pk=job.arguments["schedule"]).select_related("owner", "project")
    with job.commit():
        hold(found.values_list("project", flat=True).first() or 0)
        if (schedule := found.first()) is None:
            return
        if schedule.next_at and schedule.next_at <= job.now and not schedule.is_paused:
            late = "It started late. Any later times that were missed are left out." * (
                job.now - schedule.next_at > LATE_AFTER
            )
            schedule.ticks.create(at=schedule.next_at, cause="It was time.", detail=late)
            schedule.next_at = schedule.time_after(job.now)
            schedule.save(update_fields=["next_at"])
        again_at = _handle_waiting(schedule, job.now)
        if times := list(filter(None, [again_at, None if schedule.is_paused else schedule.next_at])):
            tick.queue(schedule=schedule.pk, at=min(times))
        for oldest in schedule.ticks.order_by("-pk").values_list("pk", flat=True)[KEPT_TICKS : KEPT_TICKS + 1]:
            schedule.ticks.filter(pk__lte=oldest).exclude(outcome=Tick.Outcome.WAITING).delete()
        live.changed(live.RUNS)


def _handle_waiting(schedule: Schedule, now: datetime) -> datetime | None:
    """Deal with one occasion, and return when to look again."""
    waiting = list(schedule.ticks.filter(outcome=Tick.Outcome.WAITING).order_by("pk")[:KEPT_TICKS])
    has_all_flows = {one.flow for one in waiting} >= set(schedule.after_flows)
    if not (due := [one for one in waiting if has_all_flows or not one.flow]):
        return None
    last = Run.objects.filter(pk__in=schedule.ticks.values("run")).exclude(state__in=FINAL_STATES).first()
    if schedule.overlap == Schedule.Overlap.ALLOW:
        of_each_flow = {one.flow: one for one in reversed(due) if one.flow}
        due, last = list(of_each_flow.values()) if due[0].flow else due[:1], None
    *others, newest = due
    Tick.objects.filter(pk__in=[one.pk for one in others]).update(
        outcome=Tick.Outcome.SKIPPED, detail="One run stands for this and a later occasion."
    )
    if last and schedule.overlap == Schedule.Overlap.WAIT:
        if len(schedule.after_flows) > 1:
            # All its flows have completed, so it no longer waits for them.
            Tick.objects.filter(pk=newest.pk).update(flow="")
        return now + WHILE_WAITING
    if last:
        newest.outcome, newest.detail = Tick.Outcome.SKIPPED, f"Run {last.pk} was still going."
    else:
        _start(schedule, newest, now)
    newest.save()
    return now if len(waiting) > len(due) else None


def _start(schedule: Schedule, due: Tick, now: datetime) -> None:
    try:
        with transaction.atomic():
            caller, request = stored_requests.caller_for(schedule.owner), stored_requests.read(schedule.job)
            variables = {**request.variables, CAUSE_VARIABLE: due.cause}
            request = dataclasses.replace(request, project=schedule.project.name, variables=variables)
            if schedule.sweep:
                due.run = sweeps.create(caller, sweeps.NewSweep(job=request, **schedule.sweep), now, due.uuid).run
            else:
                due.run = admission.submit_command(caller, dataclasses.replace(request, id=due.uuid))
            due.outcome = Tick.Outcome.STARTED
    except PooldeckError as refusal:
        due.outcome, due.detail = Tick.Outcome.FAILED, str(refusal)
        title, path = f"Schedule {schedule.name} could not start its run", f"/flows/schedules/{schedule.pk}/"
        alert = Alert(kind=Kind.RUN_FAILED, title=title, text=due.detail, path=path, at=now)
        raising.about_own_work(alert, schedule.project_id, schedule.owner_id, due.detail)
