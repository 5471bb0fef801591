"""The one place where the state of a task or run changes. Both follow from their attempts."""

from collections.abc import Collection
from datetime import datetime

from django.db.models import Max, Min, QuerySet

from pooldeck_server import live
from pooldeck_server.runs.models import FINAL_STATES, AttemptState, Run, State, StateChange, Task

# A run takes the first of these that any of its tasks has.
_PRECEDENCE = (State.LOST, State.RUNNING, State.PAUSED, State.QUEUED, State.FAILED, State.CANCELLED, State.COMPLETED)


def settle(tasks: QuerySet[Task], now: datetime) -> None:
    """Call inside the transaction that changed these tasks' attempts or nodes. A final state stays."""
    run_ids = set()
    for task in tasks.select_related("latest_attempt__node"):
        run_ids.add(task.run_id)
        if not task.is_final:
            _settle_task(task, now)
    for run in Run.objects.filter(pk__in=run_ids):
        if not run.is_final:
            _settle_run(run, now)
        live.changed(live.run_topic(run.uuid))
    if run_ids:
        live.changed(live.RUNS)


def reopen(task: Task, now: datetime) -> None:
    """Only a script's new attempt, as when it resumes a run, undoes a final state."""
    Task.objects.filter(pk=task.pk).update(state=State.RUNNING, ended_at=None, cancel_requested=False, superseded=False)
    if Run.objects.filter(pk=task.run_id, state__in=FINAL_STATES).update(state=State.RUNNING):
        StateChange.objects.create(run_id=task.run_id, state=State.RUNNING, cause="Resumed.", at=now)
    settle(Task.objects.filter(pk=task.pk), now)


def task_state(task: Task) -> tuple[State, str]:
    attempt = task.latest_attempt
    if attempt is None:
        return State.CANCELLED if task.cancel_requested else State.QUEUED, ""
    if attempt.state == AttemptState.ENDED:
        if attempt.end_reason == "exited" and attempt.exit_code == 0:
            return State.COMPLETED, ""
        if task.cancel_requested or attempt.end_reason == "cancelled":
            return State.CANCELLED, ""
        return State.FAILED, attempt.message
    if (attempt.node or attempt).silent:
        # Cancelling closes a lost task at once. Its GPUs stay booked until the node confirms.
        if task.cancel_requested:
            return State.CANCELLED, ""
        if attempt.node:
            return State.LOST, f"Node {attempt.node.name} has gone silent. The run goes on if the node returns."
        return State.LOST, f"The script on {attempt.host} has gone silent. If it has ended, run `pooldeck sync` there."
    return State.RUNNING if attempt.state == AttemptState.RUNNING else State.QUEUED, ""


def run_state(task_states: Collection[str]) -> State:
    return next(state for state in _PRECEDENCE if state in task_states)


def _settle_task(task: Task, now: datetime) -> None:
    attempt = task.latest_attempt
    task.state, task.cause = task_state(task)
    task.started_at = task.started_at or (attempt.started_at if attempt else None)
    if task.state in FINAL_STATES:
        task.ended_at = attempt.known_until if attempt else now
    task.save(update_fields=["state", "cause", "started_at", "ended_at"])


def _settle_run(run: Run, now: datetime) -> None:
    tasks = run.tasks.filter(superseded=False).order_by()
    before, run.state = run.state, run_state(set(tasks.values_list("state", flat=True).distinct()))
    times = run.tasks.aggregate(started_at=Min("started_at"), ended_at=Max("ended_at"))
    run.started_at, run.ended_at = times["started_at"], times["ended_at"] if run.is_final else None
    # The first to fail is the likeliest cause of the rest.
    culprit = tasks.filter(state=run.state).exclude(cause="").order_by("ended_at", "pk").first()
    run.cause = culprit.cause if culprit else ""
    run.save(update_fields=["state", "cause", "started_at", "ended_at"])
    if run.state != before:
        run.changes.create(state=run.state, cause=run.cause, at=now)
