"""Cancels and reprioritizes runs, and records why their jobs wait."""

from collections.abc import Collection, Sequence
from datetime import datetime

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from pooldeck_server.core import live, locks
from pooldeck_server.core.database import batched
from pooldeck_server.core.errors import Conflict, Forbidden
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.tracking.runs import selectors, signals, states
from pooldeck_server.tracking.runs.models import FINAL_STATES, Attempt, Job, Run, Task
from pooldeck_server.tracking.runs.models.revisions import new_revision

MAX_QUEUED_JOBS = 10_000


def require_room_in_queue(pool: Pool, jobs: int) -> None:
    """Raise Conflict if the jobs would exceed the queue's limit. The limit is exact if the pool's lock is held."""
    if pool.jobs.filter(stage=Job.Stage.QUEUED).count() + jobs > MAX_QUEUED_JOBS:
        raise Conflict(
            f"The queue of pool {pool.name} is full, at {MAX_QUEUED_JOBS:,} jobs. Cancel some, or submit later."
        )


@transaction.atomic
def cancel(caller: Caller, run: Run, only: Task | None = None) -> None:
    """Cancel a run, or only one task. Cancelling a rank cancels its gang, and a Metaflow step its whole run."""
    selectors.require_change(caller, run, "cancel")
    locks.hold(Run, [run.pk])
    tasks = run.tasks.all()
    if only and run.kind != Run.Kind.METAFLOW:
        tasks = tasks.filter(job=only.job_id) if only.job_id else tasks.filter(pk=only.pk)
    stop_tasks(tasks, timezone.now())


@transaction.atomic
def cancel_runs(run_ids: Sequence[int], now: datetime) -> list[int]:
    """Cancel up to a few hundred runs, and return those that had not ended. The caller checks the user's rights."""
    locks.hold(Run, run_ids)
    active = list(Run.objects.filter(pk__in=run_ids).exclude(state__in=FINAL_STATES).values_list("pk", flat=True))
    stop_tasks(Task.objects.filter(run__in=active), now)
    return sorted(active)


def stop_tasks(tasks: QuerySet[Task], now: datetime) -> None:
    """Ask tasks to stop, and take their jobs off the queue. Call this with the locks of their runs."""
    tasks.exclude(state__in=FINAL_STATES).update(cancel_requested=True)
    stages = dict(tasks.filter(cancel_requested=True).order_by().values_list("job", "job__stage"))
    # The jobs are named by id alone. With a condition on the stage, SQLite would scan the whole queue.
    for some in batched([pk for pk, stage in stages.items() if stage == Job.Stage.QUEUED]):
        ended = {"waiting_reason": "", "engine_job": None, "engine_reference": ""}
        Job.objects.filter(pk__in=some).update(stage=Job.Stage.ENDED, **ended)
    for some in batched([pk for pk, stage in stages.items() if stage in (Job.Stage.PLACED, Job.Stage.STOPPING)]):
        Job.objects.filter(pk__in=some).update(stage=Job.Stage.STOPPING, stop="", waiting_reason="")
    states.settle(tasks, now)
    if None in stages:
        signals.tasks_stopping.send(Task, tasks=tasks)
    nodes = Attempt.objects.filter(task__in=tasks, ended_at=None).exclude(node=None).values_list("node_id", flat=True)
    live.changed(*map(live.agent_topic, set(nodes)), *([live.JOBS] if any(stages) else []))


def require_priority(caller: Caller, project: Project, priority: int) -> None:
    if priority > 0 and not caller.has_role(project.pk, Role.ADMIN):
        raise Forbidden(f"Only an admin of project {project.name} may give a priority above 0. Ask one to raise it.")


@transaction.atomic
def set_priority(caller: Caller, run: Run, priority: int) -> None:
    selectors.require_change(caller, run, "change the priority of")
    require_priority(caller, run.project, priority)
    if run.pool and (lack := run.pool.why_unsupported(priority=priority)):
        raise Conflict(lack, "unsupported")
    locks.hold(Run, [run.pk])
    if not run.jobs.exclude(stage=Job.Stage.ENDED).update(priority=priority):
        raise Conflict(f"Run {run.pk} neither waits nor runs on a pool, so it has no priority.")
    live.changed(live.RUNS, live.JOBS, live.run_topic(run.uuid))


def lock_runs_of(job_ids: Collection[int]) -> None:
    locks.hold(Run, Job.objects.filter(pk__in=job_ids).values("run"))


def set_waiting_reason(job_ids: Sequence[int], reason: str) -> dict[int, tuple[int, int]]:
    """Say why these jobs wait, in several short transactions. Return each one's revision before and after."""
    revisions: dict[int, tuple[int, int]] = {}
    for some in batched(job_ids):
        with transaction.atomic():
            lock_runs_of(some)
            found = Job.objects.filter(pk__in=some).values_list("pk", "stage", "revision", "run__uuid", named=True)
            queued, revision = [job for job in found if job.stage == Job.Stage.QUEUED], new_revision()
            Job.objects.filter(pk__in=[job.pk for job in queued]).update(waiting_reason=reason, revision=revision)
            live.changed(*map(live.run_topic, {job.run__uuid for job in queued}))
        revisions |= {job.pk: (job.revision, revision) for job in queued}
    live.changed(live.RUNS)
    return revisions
