"""What people and the scheduler do to runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

from django.db import transaction
from django.utils import timezone

from pooldeck.protocol import tracking
from pooldeck_server import live
from pooldeck_server.accounts.caller import Caller
from pooldeck_server.accounts.models import Project
from pooldeck_server.errors import Conflict
from pooldeck_server.pools.models import Gpu, Node, Pool
from pooldeck_server.runs import descriptions, selectors, states
from pooldeck_server.runs.models import FINAL_STATES, Attempt, Flow, Job, Run, State, Task
from pooldeck_server.storage import actions as storage
from pooldeck_server.storage.models import Blob

QUEUE_JOBS = 10_000


@dataclass(frozen=True)
class NewTask:
    """A task with a job of its own."""

    name: str
    command: list[str]
    gpus: int = 0
    millicpus: int = 0
    memory_bytes: int = 0
    only_node: Node | None = None
    only_gpu: Gpu | None = None


@dataclass(frozen=True)
class NewRun:
    project: Project
    pool: Pool
    flow: str
    kind: Run.Kind
    tasks: Sequence[NewTask]
    id: UUID | None = None
    command: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    code: Blob | None = None
    git: tracking.Git | None = None
    request: dict[str, Any] | None = None
    rerun_of: Run | None = None


@transaction.atomic
def queue_run(caller: Caller, new: NewRun) -> Run:
    """Sent twice with one id, it queues once."""
    if new.id and (earlier := Run.objects.filter(uuid=new.id).first()):
        if earlier.owner_id != caller.user.pk or earlier.project_id != new.project.pk:
            raise Conflict("Another run has that id. Make a new one.")
        return earlier
    selectors.refuse_if_deleted(str(new.id))
    if selectors.queued_jobs().filter(pool=new.pool).count() + len(new.tasks) > QUEUE_JOBS:
        raise Conflict(
            f"The queue of pool {new.pool.name} is full, at {QUEUE_JOBS:,} jobs. Cancel some, or submit later."
        )
    flow, _ = Flow.objects.get_or_create(project=new.project, name=new.flow)
    run = Run.objects.create(
        uuid=new.id or uuid4(),
        project=new.project,
        flow=flow,
        kind=new.kind,
        owner=caller.user,
        parent_id=caller.task.run_id if caller.task else None,
        pool=new.pool,
        command=new.command,
        code=new.code,
        request=new.request,
        rerun_of=new.rerun_of,
    )
    descriptions.add_params(run, new.params)
    if new.code:
        storage.release(new.code)
    if new.git:
        descriptions.add_provenance(run, tracking.Provenance(git=new.git), run.created_at)
    run.changes.create(state=State.QUEUED, at=run.created_at)
    for task in new.tasks:
        job = run.jobs.create(
            pool=new.pool,
            gpus=task.gpus,
            millicpus=task.millicpus,
            memory_bytes=task.memory_bytes,
            only_node=task.only_node,
            only_gpu=task.only_gpu,
        )
        run.tasks.create(job=job, name=task.name, command=task.command)
    live.changed(live.RUNS)
    return run


@transaction.atomic
def cancel(caller: Caller, run: Run, only: Task | None = None) -> None:
    selectors.require_change(caller, run, "cancel")
    tasks = run.tasks.filter(pk=only.pk) if only else run.tasks.all()
    tasks.exclude(state__in=FINAL_STATES).update(cancel_requested=True)
    Job.objects.filter(tasks__in=tasks, stage=Job.Stage.QUEUED).update(stage=Job.Stage.WITHDRAWN, waiting_reason="")
    states.settle(tasks, timezone.now())
    nodes = Attempt.objects.filter(task__in=tasks, ended_at=None).exclude(node=None).values_list("node_id", flat=True)
    live.changed(*map(live.agent_topic, set(nodes)))


def assign(job: Job, node: Node, gpus: Sequence[Gpu], now: datetime) -> None:
    """Call in the transaction that found the job queued and the room free."""
    job.stage, job.waiting_reason = Job.Stage.PLACED, f"Starting on {node.name}."
    job.save(update_fields=["stage", "waiting_reason"])
    task = job.tasks.get()
    task.latest_attempt = task.attempts.create(
        run_id=job.run_id,
        number=task.attempts.count() + 1,
        node=node,
        gpu_count=len(gpus),
        millicpus=job.millicpus,
        memory_bytes=job.memory_bytes,
        assigned_at=now,
    )
    task.latest_attempt.gpus.add(*gpus)
    task.save(update_fields=["latest_attempt"])
    # The task stays queued until its process has started.
    live.changed(live.agent_topic(node.pk), live.POOLS, live.RUNS, live.run_topic(job.run.uuid))


def explain_wait(job_ids: Sequence[int], reason: str) -> None:
    jobs = Job.objects.filter(pk__in=job_ids, stage=Job.Stage.QUEUED)
    jobs.update(waiting_reason=reason)
    live.changed(live.RUNS, *map(live.run_topic, set(jobs.values_list("run__uuid", flat=True))))
