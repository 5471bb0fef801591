import dataclasses
from collections.abc import Sequence
from datetime import datetime

from django.db import transaction

from pooldeck import cron as crons
from pooldeck.protocol import registry
from pooldeck_server.automation.schedules import selectors, ticking
from pooldeck_server.automation.schedules.models import Schedule, Tick
from pooldeck_server.automation.sweeps.actions import NewSweep
from pooldeck_server.compute.jobs import admission, stored_requests
from pooldeck_server.compute.jobs.admission import CommandRequest
from pooldeck_server.core import live
from pooldeck_server.core.errors import Conflict, Forbidden, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project
from pooldeck_server.tracking.registry import selectors as entries
from pooldeck_server.tracking.registry.models import Entry
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.models import Blob

SCHEDULES_PER_PROJECT = 500


@dataclasses.dataclass(frozen=True)
class NewSchedule:
    work: CommandRequest | NewSweep
    name: str = ""
    cron: str = ""
    timezone: str = "UTC"
    after_flows: Sequence[str] = ()
    on_alias: str = ""
    overlap: str = ""
    replace: bool = False


@transaction.atomic
def save(caller: Caller, new: NewSchedule, now: datetime) -> Schedule:
    """Add a schedule, or replace the one with its name. The caller becomes its owner, since it runs their code."""
    caller.require_person()
    if not (new.cron or new.after_flows or new.on_alias):
        raise Refused("Say when it runs: give `cron`, `after_flows` or `on_alias`.")
    if new.cron:
        crons.check(new.cron, new.timezone)
    sweep = new.work if isinstance(new.work, NewSweep) else None
    request = new.work.checked()[1] if isinstance(new.work, NewSweep) else new.work
    request = dataclasses.replace(request, flow=request.flow or new.name or admission.flow_name(request.command))
    project, name = admission.project_to_run_in(caller, request.project), new.name or request.flow
    if {name, request.flow} & set(new.after_flows):
        raise Refused("A schedule cannot follow its own flow. Give it another name.")
    ticking.hold(project.pk)
    admitted, code = (
        admission.admit_command(caller, project, request),
        admission.origin_of(caller, project, request).code,
    )
    schedule = _named(caller, project, name, new.replace)
    former_code = schedule.code_id
    schedule.owner, schedule.code, schedule.lock = caller.user, code, admitted.software.lock
    # A lock is made for one pool. Without one, each run gets the pool that suits it then.
    schedule.job = stored_requests.stored(
        dataclasses.replace(request, pool=admitted.pool.name) if request.lock else request
    )
    schedule.sweep = sweep and {key: value for key, value in vars(sweep).items() if key != "job"}
    schedule.cron, schedule.timezone, schedule.after_flows = (
        new.cron,
        new.timezone if new.cron else "UTC",
        list(new.after_flows),
    )
    schedule.entry, schedule.alias = _watched(caller, project, new.on_alias) if new.on_alias else (None, "")
    # A missed hour comes again, but a missed event would leave its work undone.
    schedule.overlap = new.overlap or (
        Schedule.Overlap.WAIT if new.after_flows or new.on_alias else Schedule.Overlap.SKIP
    )
    schedule.next_at = schedule.time_after(now)
    if code:
        storage.release(code)
    schedule.save()
    schedule.ticks.filter(outcome=Tick.Outcome.WAITING).exclude(flow__in=["", *new.after_flows]).delete()
    storage.discard_unused(Blob.objects.filter(pk=former_code or 0), now)
    _announce(schedule)
    return schedule


def _named(caller: Caller, project: Project, name: str, may_replace: bool) -> Schedule:
    if known := project.schedules.filter(name=name).first():
        if not may_replace:
            raise Conflict(f"There is a schedule named {name}. Add --replace, or give this one another --name.")
        _require_change(caller, known)
    elif project.schedules.count() >= SCHEDULES_PER_PROJECT:
        raise Conflict(f"A project has up to {SCHEDULES_PER_PROJECT} schedules. Remove some.")
    return known or Schedule(project=project, name=name)


def _watched(caller: Caller, project: Project, text: str) -> tuple[Entry, str]:
    reference = registry.parse_reference(text)
    if "@" not in text:
        raise Refused("Name the alias to watch, as in lenet@champion.")
    named = entries.entries(caller).filter(project__name=reference.project or project.name, name=reference.name)
    entry = named.order_by("-kind").first() or entries.entry_named(
        caller, reference.project or project.name, registry.MODEL, reference.name
    )
    if entry.project != project and not entry.readers.filter(pk=project.pk).exists():
        raise Refused(f"{entry.name} is not shared with project {project.name}, so the job could not read it.")
    return entry, registry.check_alias(reference.alias)


def _require_change(caller: Caller, schedule: Schedule) -> None:
    if not selectors.may_change(caller, schedule):
        raise Forbidden(f"Only its owner or an admin of project {schedule.project.name} may change {schedule.name}.")
    ticking.hold(schedule.project_id)


def _announce(schedule: Schedule) -> None:
    ticking.tick.queue(schedule=schedule.pk)
    live.changed(live.RUNS)


@transaction.atomic
def set_paused(caller: Caller, schedule: Schedule, is_paused: bool, now: datetime) -> None:
    _require_change(caller, schedule)
    if Schedule.objects.filter(pk=schedule.pk, is_paused=not is_paused).update(
        is_paused=is_paused, next_at=schedule.time_after(now)
    ):
        schedule.ticks.filter(outcome=Tick.Outcome.WAITING).update(
            outcome=Tick.Outcome.SKIPPED, detail="It was paused."
        )
        _announce(schedule)


@transaction.atomic
def run_now(caller: Caller, schedule: Schedule, now: datetime) -> None:
    _require_change(caller, schedule)
    schedule.ticks.create(at=now, cause=f"{caller.user} asked for it.")
    _announce(schedule)


@transaction.atomic
def remove(caller: Caller, schedule: Schedule, now: datetime) -> None:
    _require_change(caller, schedule)
    schedule.delete()
    storage.discard_unused(Blob.objects.filter(pk=schedule.code_id or 0), now)
    live.changed(live.RUNS)
