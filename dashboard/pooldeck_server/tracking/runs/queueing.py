"""Creates runs whose jobs wait in a pool's queue."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID, uuid4

from django.db import transaction

from pooldeck.protocol import tracking
from pooldeck.protocol.masking import Masker
from pooldeck_server.core import live, locks
from pooldeck_server.core.database import consistent_read, filter_in
from pooldeck_server.core.errors import Conflict, NotFound
from pooldeck_server.fleet.environments.models import Lock
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.runs import actions, descriptions, holds, provenance
from pooldeck_server.tracking.runs.models import DeletedRun, Flow, Job, Provenance, Run, State, StateChange, Tag, Task
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.models import Blob

# One transaction creates about this many tasks, which keeps it short.
TASKS_AT_ONCE = 50


@dataclass(frozen=True)
class NewJob:
    """A job to queue. `job` is unsaved and has no run or pool yet. A gang's tasks are named by rank, not `name`."""

    name: str
    command: list[str]
    job: Job


@dataclass(frozen=True)
class NewRun:
    pool: Pool
    flow: str
    kind: Run.Kind
    jobs: Sequence[NewJob]
    id: UUID = field(default_factory=uuid4)
    command: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    request: dict[str, Any] | None = None
    warnings: Sequence[str] = ()
    tags: Sequence[str] = ()


@dataclass(frozen=True)
class Origin:
    """What all the runs of one submission share."""

    project: Project
    code: Blob | None = None
    git: tracking.Git | None = None
    rerun_of: Run | None = None
    # These are the numbers of the runs that must complete first.
    after: Sequence[int] = ()
    max_running: int | None = None
    # The jobs of all requests with this key count towards one `max_running`.
    hold_key: UUID = field(default_factory=uuid4)
    # The default is the run of the caller's task.
    parent_id: int | None = None


def queue_run(caller: Caller, origin: Origin, new: NewRun) -> Run:
    """Create a run and queue its jobs. A second call with the same id returns the existing run."""
    return _queue_together(caller, origin, [new])[0]


def queue_runs(caller: Caller, origin: Origin, news: Sequence[NewRun]) -> list[Run]:
    """Do what `queue_run` does for each, in short transactions. What can be foreseen is refused before the first."""
    # An earlier copy of the request may still be at work, and its jobs must not be counted twice.
    with consistent_read():
        _check(caller, origin, news)
    runs: list[Run] = []
    try:
        for some in _slices(news):
            runs += _queue_together(caller, origin, some)
    except Conflict as conflict:
        if not runs:
            raise
        progress = f"Only the first {len(runs):,} jobs were queued; the same request again adds the rest."
        raise Conflict(f"{conflict} {progress}", "partly_queued") from None
    return runs


def _slices(news: Sequence[NewRun]) -> Iterator[Sequence[NewRun]]:
    start = tasks = 0
    for end, new in enumerate(news, 1):
        tasks += sum(one.job.nodes for one in new.jobs)
        if tasks >= TASKS_AT_ONCE or end == len(news):
            yield news[start:end]
            start, tasks = end, 0


def _check(caller: Caller, origin: Origin, news: Sequence[NewRun]) -> dict[UUID, Run]:
    """Raise Refused if the runs cannot be queued. Return those of them that exist already."""
    known = Run.objects.only("uuid", "owner", "project", "kind", "pool")
    earlier = {run.uuid: run for run in filter_in(known, "uuid", [new.id for new in news])}
    for new in news:
        run = earlier.get(new.id)
        if run and (run.owner_id, run.project_id, run.kind) != (caller.user.pk, origin.project.pk, new.kind):
            raise Conflict("Another run has that id. Make a new one.")
    if fresh := [new for new in news if new.id not in earlier]:
        if any(filter_in(DeletedRun.objects.all(), "uuid", [new.id for new in fresh])):
            raise NotFound("That run has been deleted.", "run_deleted")
        secrets.require_readable(origin.project)
        for pool, count in Counter(new.pool for new in fresh for _ in new.jobs).items():
            if not Pool.objects.filter(pk=pool.pk).exists():
                raise Conflict(f"Pool {pool.name} has just been deleted. Choose another.")
            actions.require_room_in_queue(pool, count)
        used = {one.job.lock_id for new in fresh for one in new.jobs if one.job.lock_id}
        if used and Lock.objects.filter(pk__in=used).count() < len(used):
            raise Conflict("The job's environment has just been deleted. Submit it again.")
        if origin.code and not Blob.objects.filter(pk=origin.code.pk).exists():
            raise Conflict("The job's code has just been deleted. Submit it again.")
    return earlier


@transaction.atomic
def _queue_together(caller: Caller, origin: Origin, news: Sequence[NewRun]) -> list[Run]:
    # A repeated request may choose another pool, so the pool's lock alone would not keep it from the first.
    locks.hold_named(f"submissions of user {caller.user.pk}")
    locks.keep_shared_rows()
    locks.hold(Pool, {new.pool.pk for new in news})
    locks.hold(Run, [*origin.after, *([origin.rerun_of.pk] if origin.rerun_of else [])])
    locks.hold(Blob, [origin.code.pk] if origin.code else [])
    runs = _check(caller, origin, news)
    if fresh := [new for new in news if new.id not in runs]:
        _require_free_output(fresh)
        created = _create_runs(caller, origin, fresh)
        if origin.after or origin.max_running:
            holds.place(
                origin.hold_key, [one.job for new in fresh for one in new.jobs], origin.after, origin.max_running
            )
        _create_jobs(created, fresh)
        runs |= {run.uuid: run for run in created}
        live.changed(live.RUNS, live.JOBS)
    return [runs[new.id] for new in news]


def _require_free_output(news: Sequence[NewRun]) -> None:
    """Refuse to resume in a folder that another job still uses, since each would overwrite the other's checkpoints."""
    for job in (one.job for new in news for one in new.jobs if one.job.resumes):
        if other := Job.objects.filter(output_path=job.output_path).exclude(stage=Job.Stage.ENDED).first():
            raise Conflict(f"Run {other.run_id} still uses those checkpoints. Wait for its end, or cancel it.")


def _create_runs(caller: Caller, origin: Origin, news: Sequence[NewRun]) -> list[Run]:
    flows = _flow_ids(origin.project, {new.flow for new in news})
    secret_values = secrets.values(origin.project.pk).values()
    rerun_of = origin.rerun_of and Run.objects.filter(pk=origin.rerun_of.pk).only("pk").first()
    runs = Run.objects.bulk_create(
        Run(
            uuid=new.id,
            project=origin.project,
            flow_id=flows[new.flow],
            kind=new.kind,
            owner=caller.user,
            parent_id=origin.parent_id or (caller.task.run_id if caller.task else None),
            pool=new.pool,
            # Only the tasks store the unmasked command, and theirs is never shown.
            command=Masker(secret_values).command(new.command),
            code=origin.code,
            request=new.request,
            rerun_of=rerun_of,
            warnings=list(new.warnings),
        )
        for new in news
    )
    for run, new in zip(runs, news, strict=True):
        descriptions.add_params(run, new.params)
    Tag.objects.bulk_create(Tag(run=run, name=tag) for run, new in zip(runs, news, strict=True) for tag in new.tags)
    if origin.code:
        storage.release(origin.code)
    if origin.git:
        _add_git(runs, origin.git)
    StateChange.objects.bulk_create(StateChange(run=run, state=State.QUEUED, at=run.created_at) for run in runs)
    return runs


def _flow_ids(project: Project, names: set[str]) -> dict[str, int]:
    named = Flow.objects.filter(project=project, name__in=names).values_list("name", "pk")
    if missing := names - (found := dict(named)).keys():
        Flow.objects.bulk_create([Flow(project=project, name=name) for name in sorted(missing)], ignore_conflicts=True)
        found = dict(named.all())
    return found


def _add_git(runs: Sequence[Run], git: tracking.Git) -> None:
    provenance.add(runs[0], tracking.Provenance(git=git), runs[0].created_at)
    if others := runs[1:]:
        first = runs[0].provenances.get()
        copies = [copy.copy(first) for _ in others]
        for row, run in zip(copies, others, strict=True):
            row.pk, row.run, row.recorded_at = None, run, run.created_at
        Provenance.objects.bulk_create(copies)


def _create_jobs(runs: Sequence[Run], news: Sequence[NewRun]) -> None:
    jobs = []
    for run, new in zip(runs, news, strict=True):
        for one in new.jobs:
            one.job.run, one.job.pool = run, new.pool
            jobs.append(one)
    Job.objects.bulk_create(one.job for one in jobs)
    used = {(one.job.run_id, one.job.lock_id) for one in jobs if one.job.lock_id}
    Run.locks.through.objects.bulk_create(Run.locks.through(run_id=run, lock_id=lock) for run, lock in used)
    Task.objects.bulk_create(task for one in jobs for task in _tasks(one.job, one.name, one.command, first_rank=0))


def _tasks(job: Job, name: str, command: list[str], first_rank: int) -> Iterator[Task]:
    for rank in range(first_rank, job.nodes):
        yield Task(run=job.run, job=job, rank=rank, name=f"rank-{rank}" if job.nodes > 1 else name, command=command)


@transaction.atomic
def set_job_size(job: Job, nodes: int, gpus_each: int) -> None:
    """Set the size of a job that was queued before its pool had any nodes."""
    locks.hold(Run, [job.run_id])
    unsized = Job.objects.filter(pk=job.pk, stage=Job.Stage.QUEUED, is_sized=False)
    if unsized.update(is_sized=True, nodes=nodes, gpus=gpus_each):
        if nodes > job.nodes:
            job.nodes, first = nodes, job.tasks.get()
            job.tasks.update(name="rank-0")
            Task.objects.bulk_create(_tasks(job, first.name, first.command, first_rank=1))
        live.changed(live.RUNS, live.JOBS, live.run_topic(job.run.uuid))
