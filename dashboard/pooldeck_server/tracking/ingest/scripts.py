"""Opens the attempts of scripts outside any pool, and takes their batches. Call on the writer."""

from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Max, Q

from pooldeck.protocol import limits
from pooldeck.protocol.names import one_line
from pooldeck.protocol.tracking import UNDECIDED, Opening, Receipt
from pooldeck_server.core import locks, raw_sql
from pooldeck_server.core.errors import Conflict, NotFound, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.team.accounts.selectors import project_named
from pooldeck_server.tracking.ingest import first_steps, ingest
from pooldeck_server.tracking.runs import locking, reports, selectors, signals, states
from pooldeck_server.tracking.runs.models import FINAL_STATES, Attempt, AttemptState, Flow, Job, Run, State, Task

# Each machine's clock is corrected from one request, so two machines' times agree only to about this.
CLOCK_MARGIN = timedelta(seconds=2)
MAX_TRAVEL_SECONDS = 1.0
_RUN_FIELDS = ("uuid", "kind", "state", "project", "owner", "parent")


class NoRoom(Refused):
    status = 507
    code = "no_room"


def open_attempt(caller: Caller, opening: Opening, sent_at: float, now: datetime, joined_name: str = "") -> Receipt:
    """`sent_at` and the opening's start are both on the script's clock.

    Processes that join a run under one `joined_name` share a task, so each resumes the one before.
    """
    started_at = _on_own_clock(opening.started_at, sent_at, now)
    # The ranks of a launch all arrive at once, and the run may have no row to lock yet.
    locks.hold_named(f"run {opening.run}")
    locks.hold(Run, Run.objects.filter(uuid=opening.run).values("pk"))
    known = next(iter(Run.objects.filter(uuid=opening.run).only(*_RUN_FIELDS).order_by()), None)
    run = _resumed(caller, known) if known else _new_run(caller, opening, started_at)
    attempt = next(iter(raw_sql.load(Attempt, uuid=opening.attempt)), None)
    if attempt is None and opening.joins and joined_name:
        task = run.tasks.get_or_create(name=joined_name, has_joined=True)[0]
        run.tasks.filter(pk=task.pk).update(state=State.RUNNING, ended_at=None, cancel_requested=False)
        attempt = _add_attempt(task, Q(attempt__task=task), opening, started_at, now)
    elif attempt is None:
        begin = _begin_step if opening.task else _begin if known or opening.joins else _begin_run
        attempt = begin(run, opening, started_at, now)
    elif attempt.run_id != run.pk or attempt.task.job_id:
        raise Conflict("Another attempt has that id. Make a new one.")
    elif not attempt.host:
        # A flow's first attempt is made with its run.
        attempt.host = one_line(opening.host)
        attempt.save(update_fields=["host"])
    return _script_receipt(attempt, ingest.ingest(attempt, [], now))


def _on_own_clock(started_at: float, sent_at: float, now: datetime) -> datetime:
    """Convert a script's start to the server's clock.

    A small difference is taken for the request's travel time. Correcting it would reorder a sweep's quick runs.
    """
    travel = timedelta(seconds=late) if 0 <= (late := now.timestamp() - sent_at) < MAX_TRAVEL_SECONDS else timedelta()
    return now - travel - timedelta(seconds=min(max(0, sent_at - started_at), limits.ELAPSED_SECONDS))


def _resumed(caller: Caller, run: Run) -> Run:
    if caller.role_in(run.project_id) is None:
        raise Conflict("A run outside your projects has that id. Leave out `id`, or give another.")
    if run.kind == Run.Kind.SWEEP:
        raise Conflict(f"Run {run.pk} is a sweep, which takes no records. Give the id of one of its trials.")
    if caller.task and run.kind == Run.Kind.SCRIPT and run.parent_id and run.owner_id == caller.user.pk:
        _adopt(run, caller.task.run_id)
    selectors.require_change(caller, run, "resume")
    return run


def _new_run(caller: Caller, opening: Opening, started_at: datetime) -> Run:
    selectors.refuse_if_deleted(opening.run)
    if opening.task:
        raise NotFound("The server does not know the run of this step.")
    project = project_named(caller, opening.project)
    caller.require_role(project, Role.MEMBER)
    locks.keep_shared_rows()
    return Run.objects.create(
        uuid=opening.run,
        project=project,
        flow=Flow.objects.get_or_create(project=project, name=one_line(opening.flow) or "script")[0],
        kind=Run.Kind.SCRIPT,
        owner=caller.user,
        parent_id=caller.task.run_id if caller.task else _parent_id(caller, project, opening.parent_run),
        created_at=started_at,
    )


def _adopt(run: Run, parent_id: int) -> None:
    """Make a child run the child of the task that resumes it, provided that its former parent has ended."""
    if Run.objects.filter(pk=run.pk, parent__state__in=FINAL_STATES).update(parent_id=parent_id):
        run.parent_id = parent_id


def _parent_id(caller: Caller, project: Project, reference: str) -> int | None:
    """Resolve the parent that a script names. A Metaflow step outside a pool must name it, having no task token."""
    parent = Run.objects.filter(selectors.by_number_or_id(reference), project=project).first() if reference else None
    return parent.pk if parent and selectors.may_change(caller, parent) else None


def _begin_run(run: Run, opening: Opening, started_at: datetime, now: datetime) -> Attempt:
    """Do what `_begin` does, for a run that was created just now and so has no tasks to ask about."""
    task = Task.objects.create(run=run, name="main" if opening.ranks == 1 else f"rank-{opening.rank}")
    return _first_attempt(task, opening, started_at, now)


def _begin(run: Run, opening: Opening, started_at: datetime, now: datetime) -> Attempt:
    alone = "main" if run.kind == Run.Kind.SCRIPT else "script"
    names = [alone] if opening.ranks == 1 else [f"rank-{rank}" for rank in range(opening.ranks)]
    if opening.joins or _is_kept_alive(run, names[opening.rank], opening.ranks, started_at, now):
        joined = run.tasks.filter(has_joined=True)
        task = run.tasks.create(name=f"joined-{joined.count() + 1}", has_joined=True)
        return _add_attempt(task, Q(attempt__task__in=joined), opening, started_at, now)
    task, _ = run.tasks.get_or_create(name=names[opening.rank], job=None)
    # An earlier launch may have had other ranks. Its tasks keep their records, but no longer affect the run's state.
    others = run.tasks.filter(state__in=[*FINAL_STATES, State.LOST], has_joined=False).exclude(name__in=names, job=None)
    others.exclude(latest_attempt__started_at__gte=started_at).update(superseded=True)
    return _add_attempt(task, Q(attempt__task=task) | Q(attempt__task__in=others), opening, started_at, now)


def _is_kept_alive(run: Run, name: str, ranks: int, started_at: datetime, now: datetime) -> bool:
    """Return whether another process was running the run at that moment. Ranks of the same launch do not count."""
    rivals = run.tasks.filter(has_joined=False, superseded=False)
    if rivals.exclude(job=None).exclude(state__in=FINAL_STATES).exists():
        return True
    if ranks > 1:
        rivals = rivals.filter(Q(name=name) | ~Q(name__startswith="rank-"))
    earlier = Attempt.objects.filter(pk__in=rivals.values("latest_attempt"), started_at__lte=started_at)
    after = started_at + CLOCK_MARGIN
    if after < now and earlier.filter(Q(ended_at__gt=after) | Q(ended_at=None, last_seen_at__gt=after)).exists():
        return True
    # This may be a restart just after a crash. The next heartbeat, or its absence, will show which.
    if earlier.filter(ended_at=None, silent=False).exists():
        raise Conflict("The run has an open attempt, which may still be alive. Ask again shortly.", UNDECIDED)
    return False


def _begin_step(run: Run, opening: Opening, started_at: datetime, now: datetime) -> Attempt:
    steps = raw_sql.load(Task, id=opening.task, run=run.pk, is_leader=False) if run.kind == Run.Kind.METAFLOW else []
    task = next(iter(steps), None)
    if task is None or (task.job and task.job.stage != Job.Stage.ENDED):
        raise Conflict(f"Run {run.pk} has no such step to run outside a pool.")
    # After a step's last attempt on a pool, `@catch` runs one more attempt outside the pool.
    if task.job:
        Task.objects.filter(pk=task.pk).update(job=None)
    if run.is_final:
        signals.task_reopened.send(Run, run=run)
    if task.latest_attempt_id is None:
        task.run = run
        return _first_attempt(task, opening, started_at, now)
    return _add_attempt(task, Q(attempt__task=task), opening, started_at, now)


def _create_attempt(task: Task, opening: Opening, started_at: datetime, now: datetime, **more: int) -> Attempt:
    return Attempt.objects.create(
        uuid=opening.attempt,
        task=task,
        run_id=task.run_id,
        state=AttemptState.RUNNING,
        host=one_line(opening.host),
        assigned_at=started_at,
        started_at=started_at,
        last_seen_at=now,
        **more,
    )


def _first_attempt(task: Task, opening: Opening, started_at: datetime, now: datetime) -> Attempt:
    attempt = _create_attempt(task, opening, started_at, now)
    states.start(task, attempt, now)
    return attempt


def _add_attempt(task: Task, before: Q, opening: Opening, started_at: datetime, now: datetime) -> Attempt:
    """Add an attempt whose automatic steps follow those of the streams that `before` selects."""
    number = task.attempts.aggregate(last=Max("number", default=0))["last"] + 1
    first_step = first_steps.after(task.run_id, before)
    attempt = _create_attempt(task, opening, started_at, now, number=number, first_step=first_step)
    if task.has_joined:
        Task.objects.filter(pk=task.pk).update(latest_attempt=attempt)
        states.settle(Task.objects.filter(pk=task.pk), now)
    # An attempt that was offline may arrive after the attempt that resumed it.
    elif task.latest_attempt is None or task.latest_attempt.origin <= started_at:
        Task.objects.filter(pk=task.pk).update(latest_attempt=attempt)
        states.reopen(task, now)
    return attempt


def handle_batch(caller: Caller, attempt_id: UUID, message: bytes, position: int, now: datetime) -> Receipt:
    """Check that the caller may log to this attempt, and pass its batch to `ingest`."""
    locking.hold_runs_of([str(attempt_id)])
    attempt = next(iter(raw_sql.load_with(Attempt, {"run": ("params", "notes"), "task": ()}, uuid=attempt_id)), None)
    is_visible = attempt and not attempt.run.deleted_at and caller.role_in(attempt.run.project_id)
    if attempt is None or not is_visible or attempt.node_id or attempt.task.job_id:
        raise NotFound("The server does not know this attempt; its run may have been deleted.", "no_such_attempt")
    selectors.require_change(caller, attempt.run, "log to")
    batches = ingest.read_messages(attempt, [message], position)
    reports.heard(attempt, now)
    receipt = ingest.ingest(attempt, batches, now)
    if receipt.no_room:
        raise NoRoom(receipt.no_room)
    return _script_receipt(attempt, receipt)


def _script_receipt(attempt: Attempt, receipt: ingest.Receipt) -> Receipt:
    has_ended = attempt.state == AttemptState.ENDED
    stop = attempt.task.cancel_requested and not has_ended
    return Receipt(receipt.seq, receipt.position, attempt.first_step, has_ended, stop)
