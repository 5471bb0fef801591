"""Derives the states of tasks and runs from their attempts, nodes and jobs. Callers hold the runs' locks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

from django.db.models import Max, Min, Q, QuerySet

from pooldeck.protocol.units import format_duration
from pooldeck_server.core import live
from pooldeck_server.core.database import batched
from pooldeck_server.team.alerts import raising
from pooldeck_server.team.alerts.models import Kind
from pooldeck_server.tracking.runs import signals
from pooldeck_server.tracking.runs.models import (
    FINAL_STATES,
    WAITING_STATES,
    Attempt,
    AttemptState,
    Job,
    Run,
    State,
    StateChange,
    Task,
)

# A run takes the first of these states that any of its tasks has.
_PRECEDENCE = (State.LOST, State.RUNNING, State.PAUSED, State.QUEUED, State.FAILED, State.CANCELLED, State.COMPLETED)
_ALERTS: dict[str, Kind] = {State.FAILED: Kind.RUN_FAILED, State.LOST: Kind.RUN_LOST}
# `task_state` reads only these fields. Loading the others would take most of the time of a bulk cancel.
_INPUTS = (
    *("run", "state", "cause", "started_at", "ended_at", "cancel_requested", "is_leader"),
    *(f"job__{name}" for name in ("stage", "stop", "stop_cause", "culprit", "retries", "retries_used")),
    *("job__lease_seconds", "job__grace_seconds"),
    *(f"latest_attempt__{name}" for name in ("state", "silent", "last_seen_at", "started_at", "ended_at", "host")),
    *(f"latest_attempt__{name}" for name in ("end_reason", "exit_code", "message")),
    *(f"latest_attempt__node__{name}" for name in ("name", "silent", "last_seen_at")),
)


def settle(tasks: QuerySet[Task], now: datetime, with_gang: bool = False) -> None:
    """Recompute the states of these tasks and their runs. Call this in the transaction that changed their inputs.

    The inputs are their attempts, nodes and job. A final state is kept, except that `with_gang` recomputes a rank that
    finished before its gang was stopped.
    """
    found = list(tasks.select_related("latest_attempt__node", "job").only(*_INPUTS))
    _settle_tasks((task for task in found if with_gang or not task.is_final), now)
    led = {task.run_id for task in found if task.is_leader}
    for run_ids in batched(sorted({task.run_id for task in found})):
        runs = list(_runs().filter(pk__in=run_ids))
        _settle_runs([r for r in runs if not r.is_final and (r.kind != Run.Kind.METAFLOW or r.pk in led)], now)
        live.changed(*(live.run_topic(run.uuid) for run in runs), live.RUNS)


def _runs() -> QuerySet[Run]:
    return Run.objects.only("uuid", "kind", "parent", "project", "owner", "flow", "name", *_Changes.FIELDS)


def start(task: Task, attempt: Attempt, now: datetime) -> None:
    """Do what `reopen` does, for the first attempt of a new run or of a flow's local step. Nothing is derived."""
    running = {"state": State.RUNNING, "cause": "", "started_at": attempt.started_at, "ended_at": None}
    Task.objects.filter(pk=task.pk).update(**running, latest_attempt=attempt, cancel_requested=False)
    if task.run.kind != Run.Kind.METAFLOW:
        Run.objects.filter(pk=task.run_id).update(**running)
        StateChange.objects.create(run_id=task.run_id, state=State.RUNNING, at=now)
    live.changed(live.run_topic(task.run.uuid), live.RUNS)
    if task.run.parent:
        live.changed(live.run_topic(task.run.parent.uuid))


def reopen(task: Task, now: datetime) -> None:
    """Set a task and its run back to running when a script starts a new attempt, as when it resumes the run."""
    Task.objects.filter(pk=task.pk).update(state=State.RUNNING, ended_at=None, cancel_requested=False, superseded=False)
    ended = Run.objects.filter(pk=task.run_id, state__in=FINAL_STATES)
    if (ended if task.is_leader else ended.exclude(kind=Run.Kind.METAFLOW)).update(state=State.RUNNING):
        StateChange.objects.create(run_id=task.run_id, state=State.RUNNING, cause="Resumed.", at=now)
    settle(Task.objects.filter(pk=task.pk), now)


def set_paused(task: Task, is_paused: bool, cause: str, now: datetime) -> None:
    """Pause or continue a task that the server itself runs, such as a sweep's."""
    state = AttemptState.ASSIGNED if is_paused else AttemptState.RUNNING
    if Attempt.objects.filter(pk=task.latest_attempt_id or 0, ended_at=None).update(state=state):
        Task.objects.filter(pk=task.pk).update(state=State.PAUSED if is_paused else State.RUNNING, cause=cause)
        settle(Task.objects.filter(pk=task.pk), now)


def revise(task: Task, now: datetime) -> None:
    """Recompute final states when a script fails after it has called `finish`."""
    _settle_tasks([task], now)
    run = _runs().get(pk=task.run_id)
    _settle_runs([run], now)
    live.changed(live.run_topic(run.uuid), live.RUNS)


def task_state(task: Task) -> tuple[State, str]:
    attempt, job = task.latest_attempt, task.job
    if attempt is None:
        if job and job.stop == Job.Stop.FAILED:
            return State.FAILED, job.stop_cause
        return (State.CANCELLED, job.stop_cause if job else "") if task.cancel_requested else (State.QUEUED, "")
    if attempt.state != AttemptState.ENDED and not (attempt.node or attempt).silent:
        if attempt.state == AttemptState.RUNNING:
            return State.RUNNING, ""
        return (State.PAUSED, task.cause) if task.state == State.PAUSED else (State.QUEUED, "")
    if job and not task.cancel_requested and (job.stage == Job.Stage.QUEUED or job.tries_again):
        return _state_before_next_attempt(job, attempt)
    if job and job.stop == Job.Stop.FAILED and job.culprit_id == attempt.pk:
        return State.FAILED, job.stop_cause
    # A cancelled script may save its work and exit with 0, which still counts as cancelled.
    if attempt.has_succeeded and not (task.cancel_requested and job is None and task.run.kind != Run.Kind.METAFLOW):
        return State.COMPLETED, ""
    if job and job.stop == Job.Stop.FAILED:
        return State.CANCELLED, "Stopped with its gang, after another rank's failure."
    # Cancelling ends a lost task at once. Its GPUs stay reserved until the node confirms.
    if task.cancel_requested or attempt.end_reason == "cancelled":
        return State.CANCELLED, ""
    if task.is_leader and attempt.state != AttemptState.ENDED:
        return State.LOST, "The flow's own process has gone silent. The run goes on if that returns."
    return (State.FAILED, attempt.message) if attempt.state == AttemptState.ENDED else _lost(attempt, job)


def _state_before_next_attempt(job: Job, attempt: Attempt) -> tuple[State, str]:
    if attempt.state != AttemptState.ENDED:
        return _lost(attempt, job)
    if job.stop == Job.Stop.FAILED:
        retry = job.retries_used + (job.stage == Job.Stage.STOPPING)
        return State.QUEUED, f"Retry {retry} of {job.retries}. {job.stop_cause}"
    return State.PAUSED, job.stop_cause


def _lost(attempt: Attempt, job: Job | None) -> tuple[State, str]:
    if attempt.node is None and job:
        return State.LOST, f"Its container on {attempt.host} has gone silent. The run goes on if that returns."
    if attempt.node is None and not attempt.host:
        return State.LOST, "Its heartbeats have stopped."
    if attempt.node is None:
        return State.LOST, f"The script on {attempt.host} has gone silent. If it has ended, run `pooldeck sync` there."
    outlook = "The run goes on if the node returns."
    if job and job.lease_seconds:
        silence = format_duration(job.lease_seconds + job.grace_seconds)
        outlook = f"The run goes on when the node returns, or elsewhere after {silence} of silence."
    return State.LOST, f"Node {attempt.node.name} has gone silent. {outlook}"


def run_state(task_states: Collection[str]) -> State:
    return next(state for state in _PRECEDENCE if state in task_states)


def _settle_tasks(tasks: Iterable[Task], now: datetime) -> None:
    changes = _Changes(Task)
    for task in tasks:
        attempt = task.latest_attempt
        state, cause = task_state(task)
        started_at = task.started_at or (attempt.started_at if attempt else None)
        # A task that is cancelled while it waits ends now, not when its last attempt did.
        was_waiting = task.cancel_requested and task.state in WAITING_STATES
        ended_at = None if state not in FINAL_STATES else now if was_waiting or not attempt else attempt.known_until
        changes.set(task, state, cause, started_at, ended_at)
    changes.save()


def _settle_runs(runs: Sequence[Run], now: datetime) -> None:
    if not runs:
        return
    flows = [run.pk for run in runs if run.kind == Run.Kind.METAFLOW]
    others = [run.pk for run in runs if run.kind != Run.Kind.METAFLOW]
    counted = Task.objects.filter(Q(run__in=flows, is_leader=True) | Q(run__in=others, has_joined=False))
    groups = defaultdict(list)
    alike = ("run", "state", "superseded", "is_leader")
    sums = {"start": Min("started_at"), "end": Max("ended_at"), "any_cause": Max("cause")}
    for group in counted.order_by().values(*alike).annotate(**sums).values_list(*alike, *sums, named=True):
        groups[group.run].append(group)
    changes, moved = _Changes(Run), []
    for run in runs:
        own = groups[run.pk]
        deciding = [group for group in own if group.is_leader or not group.superseded]
        # No task may count yet, because a joining process can reach the server before the one that started the run.
        state, cause = run_state({group.state for group in deciding} or [run.state]), ""
        has_cause = any(group.any_cause for group in deciding if group.state == state)
        if has_cause and state not in (State.RUNNING, State.COMPLETED):
            cause = _first_cause(counted.filter(run=run, state=state))
        started_at = min(filter(None, (group.start for group in own)), default=None)
        ended_at = max(filter(None, (group.end for group in own)), default=None) if state in FINAL_STATES else None
        if state != run.state:
            moved.append(run)
        changes.set(run, state, cause, started_at, ended_at)
    changes.save()
    _record_changes(moved, now)


def _first_cause(tasks: QuerySet[Task]) -> str:
    """Return the cause of the first task to end. The first to fail is the likeliest cause of the other failures."""
    culprits = tasks.filter(Q(superseded=False) | Q(is_leader=True)).exclude(cause="").order_by("ended_at", "pk")
    return culprits.values_list("cause", flat=True).first() or ""


def _record_changes(runs: Sequence[Run], now: datetime) -> None:
    StateChange.objects.bulk_create(StateChange(run=run, state=run.state, cause=run.cause, at=now) for run in runs)
    if parents := {run.parent_id for run in runs if run.parent_id}:
        live.changed(*map(live.run_topic, Run.objects.filter(pk__in=parents).values_list("uuid", flat=True)))
    for run in runs:
        if run.state in _ALERTS and not run.is_history(now):
            raising.about_run(_ALERTS[run.state], run, run.cause, now)
    if ended := [run for run in runs if run.is_final]:
        signals.runs_ended.send(Run, runs=ended, now=now)


class _Changes:
    """Collects new states, and writes all the rows that get the same values with one statement."""

    FIELDS = ("state", "cause", "started_at", "ended_at")

    def __init__(self, model: type[Task] | type[Run]) -> None:
        self._model = model
        self._ids: dict[tuple[tuple[str, object], ...], list[int]] = defaultdict(list)

    def set(self, row: Task | Run, *values: object) -> None:
        new = tuple((name, one) for name, one in zip(self.FIELDS, values, strict=True) if getattr(row, name) != one)
        if new:
            vars(row).update(new)
            self._ids[new].append(row.pk)

    def save(self) -> None:
        for values, ids in self._ids.items():
            for some in batched(ids):
                self._model.objects.filter(pk__in=some).update(**dict(values))
