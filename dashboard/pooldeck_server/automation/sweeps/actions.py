import dataclasses
import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

from django.db import transaction

from pooldeck.protocol import limits, tracking
from pooldeck.protocol.masking import Masker
from pooldeck.protocol.names import one_line
from pooldeck.protocol.sweeps import DEFAULT_PARALLEL, MAX_TRIALS, Config
from pooldeck_server.automation.sweeps import controller
from pooldeck_server.automation.sweeps.models import Sweep
from pooldeck_server.compute.jobs import admission, stored_requests
from pooldeck_server.compute.jobs.admission import CommandRequest
from pooldeck_server.core import live, locks
from pooldeck_server.core.errors import Conflict, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs import provenance, selectors, states
from pooldeck_server.tracking.runs.models import Attempt, AttemptState, Flow, Run, Tag, Task
from pooldeck_server.tracking.storage import actions as storage


@dataclass(frozen=True)
class NewSweep:
    config: Any
    job: CommandRequest
    max_parallel: int = DEFAULT_PARALLEL
    max_trials: int | None = None
    gpu_hours: float | None = None
    seed: int | None = None

    def checked(self) -> tuple[Config, CommandRequest]:
        """Return the configuration, and the request of a trial without parameters."""
        config = Config(self.config)
        if self.gpu_hours and not self.job.gpus:
            raise Refused("A budget in GPU-hours needs trials with GPUs. Add --gpus, or limit the sweep with --trials.")
        if missing := sorted(set(config.variable_names()) - set(self.job.variables)):
            raise Refused(f"The command needs the variable {missing[0]}. Give it with --var.")
        if not (command := config.command_for({}, self.job.variables)):
            raise Refused("The sweep's command names no program.")
        flow = self.job.flow or one_line(config.flow)[: limits.TITLE_CHARS] or admission.flow_name(command)
        return config, dataclasses.replace(self.job, command=command, flow=flow)


@transaction.atomic
def create(caller: Caller, new: NewSweep, now: datetime, id: UUID | None = None) -> Sweep:
    caller.require_person()
    config, request = new.checked()
    project = admission.project_to_run_in(caller, request.project)
    admitted, origin = admission.admit_command(caller, project, request), admission.origin_of(caller, project, request)
    locks.hold_named(f"submissions of user {caller.user.pk}")
    if id and (known := Run.with_deleted.filter(uuid=id).first()):
        if (known.kind, known.owner_id, known.deleted_at) != (Run.Kind.SWEEP, caller.user.pk, None):
            raise Conflict("Another run has that id. Make a new one.")
        return known.sweep
    locks.keep_shared_rows()
    run = Run.objects.create(
        uuid=id or uuid4(),
        project=project,
        flow=Flow.objects.get_or_create(project=project, name=request.flow)[0],
        kind=Run.Kind.SWEEP,
        owner=caller.user,
        pool=admitted.pool,
        code=origin.code,
        command=Masker().command(request.command),
        name=one_line(config.name)[: limits.TITLE_CHARS] or f"{request.flow[:190]} sweep",
        notes=config.description[: limits.NOTES_CHARS],
        warnings=[*admitted.warnings],
    )
    Tag.objects.bulk_create(Tag(run=run, name=tag) for tag in request.tags)
    if origin.code:
        storage.release(origin.code)
    if origin.git:
        provenance.add(run, tracking.Provenance(git=origin.git), now)
    run.locks.set(filter(None, [admitted.software.lock]))
    task = Task.objects.create(run=run, name="sweep")
    states.start(task, _new_attempt(task, now), now)
    controller.advance.queue(sweep=run.pk)
    return Sweep.objects.create(
        run=run,
        given=new.config,
        job=stored_requests.stored(dataclasses.replace(request, pool=admitted.pool.name)),
        seed=secrets.randbelow(2**31) if new.seed is None else new.seed,
        max_parallel=new.max_parallel,
        max_trials=new.max_trials or config.run_cap,
        gpu_hours=new.gpu_hours,
    )


def _new_attempt(task: Task, now: datetime) -> Attempt:
    """Add the attempt that keeps the sweep's run open. It sends no heartbeat, so it is never lost."""
    times = {"assigned_at": now, "started_at": now}
    return task.attempts.create(
        run_id=task.run_id, number=task.attempts.count() + 1, state=AttemptState.RUNNING, **times
    )


def _held(caller: Caller, sweep: Sweep, verb: str) -> None:
    caller.require_person()
    selectors.require_change(caller, sweep.run, verb)
    locks.hold(Run, [sweep.pk])
    sweep.refresh_from_db()
    controller.advance.queue(sweep=sweep.pk)
    live.changed(live.run_topic(sweep.run.uuid))


@transaction.atomic
def pause(caller: Caller, sweep: Sweep, now: datetime) -> None:
    _held(caller, sweep, "pause")
    if sweep.run.is_final:
        raise Conflict(f"Sweep {sweep.pk} has ended.")
    Sweep.objects.filter(pk=sweep.pk).update(is_paused=True, reason="")
    states.set_paused(sweep.run.tasks.get(), True, "", now)


@transaction.atomic
def resume(caller: Caller, sweep: Sweep, now: datetime) -> None:
    _held(caller, sweep, "resume")
    if sweep.run.is_final and not sweep.trials_left:
        raise Conflict(f"Sweep {sweep.pk} has run all its trials. Extend it instead.")
    _go_on(sweep, now)


def _go_on(sweep: Sweep, now: datetime) -> None:
    task, changes = sweep.run.tasks.get(), {"is_paused": False, "reason": ""}
    if sweep.run.is_final:
        Task.objects.filter(pk=task.pk).update(latest_attempt=_new_attempt(task, now))
        states.reopen(task, now)
        changes["judged_from"] = sweep.trial_count
    else:
        states.set_paused(task, False, "", now)
    Sweep.objects.filter(pk=sweep.pk).update(**changes)


@transaction.atomic
def extend(
    caller: Caller, sweep: Sweep, now: datetime, trials: int = 0, gpu_hours: float = 0, max_parallel: int = 0
) -> None:
    """Add to the limits. A sweep that has ended then goes on."""
    _held(caller, sweep, "extend")
    if not (trials or gpu_hours or max_parallel):
        raise Refused("Say how many more trials or GPU-hours it may have, or how many trials at once.")
    if gpu_hours and not sweep.job["gpus"]:
        raise Refused("Its trials have no GPUs. Give it more trials instead.")
    if trials:
        sweep.max_trials = min(MAX_TRIALS, (sweep.max_trials or sweep.trial_count) + trials)
    if gpu_hours:
        sweep.gpu_hours = (sweep.gpu_hours or controller.used_gpu_hours(sweep, [])) + gpu_hours
    sweep.max_parallel = max_parallel or sweep.max_parallel
    sweep.save(update_fields=["max_trials", "gpu_hours", "max_parallel"])
    if sweep.run.is_final and (trials or gpu_hours):
        if not sweep.trials_left:
            is_whole = sweep.trial_count == sweep.config.grid_size
            raise Conflict("Its grid is complete. Start a new sweep." if is_whole else "Give it more trials as well.")
        _go_on(sweep, now)
