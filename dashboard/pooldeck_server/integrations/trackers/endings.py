"""Ends the attempts of clients that cannot say so themselves."""

from collections.abc import Sequence
from datetime import timedelta

from django.db.models import Q, QuerySet
from django.utils import timezone

from pooldeck_server.core import locks
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.integrations.trackers import recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.tracking.runs import reports, states
from pooldeck_server.tracking.runs.models import Attempt, Run, State, Task

# W&B's client is silent for up to half a minute, and for longer while it waits to retry.
SILENT_AFTER = timedelta(minutes=2)
_AT_ONCE = 100


def _open() -> QuerySet[ClientRun]:
    return ClientRun.objects.filter(attempt__isnull=False, attempt__ended_at=None).select_related(
        "attempt__task", "run"
    )


def handle_stop(tasks: QuerySet[Task]) -> None:
    """MLflow's client cannot be told to stop, so its run is cancelled at once."""
    chosen = _open().filter(tracker=ClientRun.Tracker.MLFLOW, attempt__task__in=tasks, has_joined=False)
    for client_run in chosen.filter(attempt__task__cancel_requested=True):
        recording.end(client_run, timezone.now().timestamp(), 1, "cancelled")


def _left_open_by(run_ids: Sequence[int]) -> QuerySet[ClientRun]:
    return _open().filter(Q(run__in=run_ids, has_joined=True) | Q(run__parent__in=run_ids, is_in_task=True))


def handle_ends(ended: Sequence[Run]) -> None:
    on_pools = [run.pk for run in ended if run.kind != Run.Kind.SCRIPT]
    if on_pools and ClientRun.objects.filter(Q(run__in=on_pools) | Q(run__parent__in=on_pools)).exists():
        for run_id in on_pools:
            end_with_task.queue(run=run_id)


@jobs.handler("end-client-runs")
def end_with_task(job: Slice) -> None:
    """A client in a task has died with it, so whatever it left open ends as the task did."""
    if (run := Run.objects.filter(pk=job.arguments["run"]).first()) is None or not run.is_final:
        return
    found = _left_open_by([run.pk])
    with job.commit():
        locks.hold(Run, run_ids := list(found.values_list("run", flat=True)[:_AT_ONCE]))
        for client_run in found.filter(run__in=run_ids):
            reason = "cancelled" if run.state == State.CANCELLED else "exited"
            message = f"Its task, in run {run.pk}, has ended." * (run.state == State.FAILED)
            at = (run.ended_at or job.now).timestamp()
            recording.end(client_run, at, int(run.state != State.COMPLETED), reason, message)
        if len(run_ids) == _AT_ONCE:
            job.again()


def note_heartbeat(client_run: ClientRun) -> None:
    """The caller must save the client's run."""
    assert client_run.attempt is not None
    attempt, client_run.heard_at = client_run.attempt, timezone.now()
    client_run.state.pop("is_overdue", None)
    if attempt.silent:
        reports.heard(attempt, client_run.heard_at)
        attempt.last_seen_at = None
        attempt.save(update_fields=["last_seen_at"])


@jobs.handler("find-lost-clients", every=timedelta(minutes=1))
def find_lost(job: Slice) -> None:
    """A run is lost only at the second look, so that clients have a minute to return after the server's own outage."""
    overdue = ClientRun.objects.filter(heard_at__lt=job.now - SILENT_AFTER)
    if not (run_ids := list(overdue.values_list("run", flat=True)[: 10 * _AT_ONCE])):
        return
    with job.commit():
        locks.hold(Run, run_ids)
        for client_run in overdue.filter(run__in=run_ids):
            if client_run.state.pop("is_overdue", False):
                attempts = Attempt.objects.filter(pk=client_run.attempt_id or 0, ended_at=None)
                attempts.update(silent=True, last_seen_at=client_run.heard_at)
                states.settle(Task.objects.filter(latest_attempt__in=attempts), job.now)
                client_run.heard_at = None
            else:
                client_run.state["is_overdue"] = True
            client_run.save(update_fields=["state", "heard_at"])
