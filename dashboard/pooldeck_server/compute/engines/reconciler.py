"""Keeps a pool and its engine in step: reads the jobs' status, removes finished jobs, and submits new ones."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from functools import partial
from importlib import resources
from uuid import uuid4

from django.db import transaction
from django.utils import timezone

from pooldeck.protocol import engines
from pooldeck.protocol.jobs import INTERRUPTIBLE
from pooldeck.protocol.messages import ANY_PYTHON, IMAGE_VARIABLE
from pooldeck.protocol.units import counted
from pooldeck_server.compute.engines import interface, job_status
from pooldeck_server.compute.engines.fencing import FencedEngine
from pooldeck_server.compute.engines.interface import (
    EngineUnavailable,
    JobDeferred,
    JobRefused,
    JobStatus,
    Phase,
    Submission,
)
from pooldeck_server.compute.jobs import fitting, sizing
from pooldeck_server.compute.scheduling import changes, faults, quotas, snapshot
from pooldeck_server.core import locks, pinning
from pooldeck_server.core.database import batched, consistent_read
from pooldeck_server.core.faults import recording
from pooldeck_server.fleet.environments import compatibility
from pooldeck_server.fleet.pools import engine_reports
from pooldeck_server.fleet.pools import selectors as pools
from pooldeck_server.fleet.pools.actions import record_event
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.tracking.runs import actions, task_tokens
from pooldeck_server.tracking.runs.models import Attempt, Job, Run, Task
from pooldeck_server.tracking.runs.selectors import queue_of

# More pending jobs would only slow the engine, and each poll of it.
MAX_PENDING = 500
MAX_SUBMITS_PER_ROUND = 20
IDLE_SECONDS = 30.0
RETRY_SECONDS = 10.0
# A container whose task has ended gets this long to exit by itself.
LEAVING_SECONDS = 10.0


class EngineReconciler:
    def __init__(self, pool: Pool) -> None:
        self._engine = FencedEngine(interface.connect(pool))
        self._settings = pool.settings
        self._capacity_read_at = self._observed_at = -float("inf")
        self._unwanted_since: dict[str, float] = {}
        self._retry_at: dict[int, float] = {}
        self._engine_has_jobs = False
        # The queue is read again only when this has changed, or at `_review_at`.
        self._basis: changes.Basis | None = None
        self._review_at = math.inf

    def reconcile(self, pool: Pool, listening_since: datetime) -> float:
        """Do what is due, and return the seconds until the next call."""
        outage = None
        if time.monotonic() >= self._capacity_read_at + self._engine.capacity_seconds:
            try:
                self._read_capacity(pool)
            except EngineUnavailable as error:
                # The engine may still be able to report its jobs.
                outage = error
        is_busy = self._engine_has_jobs or pool.jobs.exclude(engine_job=None).exists()
        if time.monotonic() >= self._observed_at + (self._engine.poll_seconds if is_busy else IDLE_SECONDS):
            self._observe(pool)
        if outage:
            raise outage
        return 0 if self._submit_queued(pool, timezone.now()) else self._engine.poll_seconds

    def _read_capacity(self, pool: Pool) -> None:
        found = self._engine.capacity()
        engine_reports.update_shapes(pool, found.most_nodes, keeps_absent=found.machines is not None)
        machines = [{"name": one.name, "is_ready": one.is_ready, **asdict(one.shape)} for one in found.machines or ()]
        if "machines" in pool.report:
            _announce_changes(pool, {one["name"] for one in pool.report["machines"]}, {one["name"] for one in machines})
        engine_reports.record_events(pool, found.events)
        abilities = {name: getattr(found, name) for name in ("takes_gangs", "takes_images", "python")}
        engine_reports.update_report(pool, machines=machines, **abilities)
        self._capacity_read_at = time.monotonic()

    def _observe(self, pool: Pool) -> None:
        with consistent_read():
            jobs = list(pool.jobs.exclude(engine_job=None).select_related("run"))
            attempts = _latest_attempts(pool)
        references = {job.engine_key: job.engine_reference for job in jobs}
        seen = self._engine.observe({key: reference for key, reference in references.items() if reference})
        self._observed_at, self._engine_has_jobs = time.monotonic(), bool(seen)
        by_reference, now = {one.reference: one for one in seen}, timezone.now()
        for job in jobs:
            if job.engine_reference:
                what = f"The status of a job of pool {pool.name} could not be stored"
                with recording.isolated(what, partial(job_status.warn_of_fault, job)):
                    job_status.apply(job, attempts[job.pk], by_reference.get(job.engine_reference), now)
                # Cancel only if a runner is silent. Otherwise each runner stops its own task, with the grace period.
                if job.stage == Job.Stage.STOPPING and any(
                    one.silent and not one.ended_at for one in attempts[job.pk].values()
                ):
                    self._engine.cancel(job.engine_reference)
        self._cancel_unwanted(pool, seen)

    def _cancel_unwanted(self, pool: Pool, seen: list[JobStatus]) -> None:
        """Remove the engine's jobs that Pooldeck has ended, cancelled or never submitted."""
        # Read the jobs again, since a runner may have changed a reference.
        submitted = pool.jobs.exclude(engine_job=None).values_list("engine_job", "engine_reference")
        wanted, moment = {key.hex: reference for key, reference in submitted if key}, time.monotonic()
        # An empty reference means that the submission's answer is still to come, so that job is kept too.
        unwanted = [one for one in seen if wanted.get(one.key) not in ("", one.reference)]
        self._unwanted_since = {one.reference: self._unwanted_since.get(one.reference, moment) for one in unwanted}
        for one in unwanted:
            is_running = any(rank.phase == Phase.RUNNING for rank in one.ranks.values())
            if not is_running or moment - self._unwanted_since[one.reference] > LEAVING_SECONDS:
                self._engine.cancel(one.reference)

    def _submit_queued(self, pool: Pool, now: datetime) -> bool:
        """Submit some of the queued jobs, and return whether more are ready."""
        if not pool.jobs.filter(stage=Job.Stage.QUEUED).exists():
            return False
        basis, last, self._basis = changes.Basis.read(pool, now), self._basis, None
        retry_at = {pk: moment for pk, moment in self._retry_at.items() if moment > time.monotonic()}
        if last and last.still_holds(basis, self._review_at) and len(retry_at) == len(self._retry_at):
            self._basis = last
            return False
        self._retry_at, gate = retry_at, _Gate(pools.pools().get(pk=pool.pk), now)
        if gate.pool.settings != self._settings:
            # The settings have changed during this call. The next call has a client with the new ones.
            return True
        has_more = self._submit_ready(gate, now)
        self._basis, self._review_at = None if has_more else basis, gate.next_delay_end
        return has_more

    def _submit_ready(self, gate: "_Gate", now: datetime) -> bool:
        count = 0
        reasons: dict[str, list[int]] = defaultdict(list)
        for job in gate.waiting_jobs(reasons):
            ready = None
            with faults.of_job(gate.pool, job.pk, now):
                if reason := gate.blocked_reason(job):
                    if reason != job.waiting_reason:
                        reasons[reason].append(job.pk)
                elif job.pk not in self._retry_at:
                    ready = job
            if ready and (count := count + 1) > MAX_SUBMITS_PER_ROUND:
                break
            if ready:
                self._submit(gate.pool, ready, now)
        for reason, job_ids in reasons.items():
            actions.set_waiting_reason(job_ids, reason)
        return count > MAX_SUBMITS_PER_ROUND

    def _submit(self, pool: Pool, job: Job, now: datetime) -> None:
        outage = None
        self._retry_at[job.pk] = time.monotonic() + RETRY_SECONDS
        with faults.of_job(pool, job.pk, now):
            # The key is stored first, so that after a crash the same job is submitted again, not a second one.
            if job.engine_job is None and not _give_key(job):
                del self._retry_at[job.pk]
                return
            try:
                job_status.accept(job, self._engine.submit(submission_of(pool, job)))
                del self._retry_at[job.pk]
            except JobDeferred as error:
                job_status.explain(job, str(error))
            except JobRefused as error:
                job_status.refuse(job, str(error), now)
            except EngineUnavailable as error:
                outage = error
        # An outage is the pool's trouble, and no fault of this job.
        if outage:
            raise outage


@transaction.atomic
def _give_key(job: Job) -> bool:
    """Give the job its key, with which it counts against the quotas. Return False if it may no longer start."""
    locks.hold(Pool, [job.pool_id])
    locks.hold(Run, [job.run_id])
    still = Job.objects.filter(pk=job.pk, stage=Job.Stage.QUEUED, engine_job=None, attempt_number=job.attempt_number)
    if job.gpus and quotas.QuotaUsage(Pool.objects.get(pk=job.pool_id)).take(job):
        return False
    job.engine_job = uuid4()
    return bool(still.update(engine_job=job.engine_job))


class _Gate:
    """Holds jobs back by Pooldeck's own rules, which the engine does not know."""

    def __init__(self, pool: Pool, now: datetime) -> None:
        self.pool, self._now = pool, now
        self._usage = quotas.QuotaUsage(pool)
        self._pending = pool.jobs.filter(stage=Job.Stage.QUEUED).exclude(engine_job=None).count()
        self._is_full = f"{MAX_PENDING} jobs are already waiting in {pool.get_backend_display()}."
        self.next_delay_end = math.inf

    def waiting_jobs(self, reasons: dict[str, list[int]]) -> Iterator[Job]:
        """Yield the unsubmitted jobs in order. Once the engine has enough, add the rest to `reasons` unread."""
        waiting = queue_of(self.pool.pk, self._now).filter(engine_reference="")
        whole = Job.objects.select_related("run__owner", "lock__environment").defer("run__params", "run__notes")
        for rows in batched(list(waiting.values_list("pk", "engine_job", "waiting_reason")), 100):
            if self._pending >= MAX_PENDING:
                if untold := [pk for pk, key, reason in rows if not key and reason != self._is_full]:
                    reasons[self._is_full] += untold
                rows = [row for row in rows if row[1]]
            jobs = whole.in_bulk([pk for pk, _, _ in rows])
            for job in filter(None, (jobs.get(pk) for pk, _, _ in rows)):
                job.pool = self.pool
                if job.stage == Job.Stage.QUEUED and not job.engine_reference:
                    yield job

    def blocked_reason(self, job: Job) -> str:
        """Return why the job must wait. If it need not, it is counted as submitted."""
        if job.not_before and job.not_before > self._now:
            self.next_delay_end = min(self.next_delay_end, job.not_before.timestamp())
            return job.delay_reason
        if job.engine_job:
            return ""
        if not self.pool.admits(job.run.owner, job.run.project_id):
            return snapshot.NOT_PERMITTED
        if not job.is_sized:
            return "Waiting until the pool knows its nodes, to divide the job among them."
        if job.gpus and job.gpu_type and not _only_models(self.pool, job):
            return f"The pool knows no node with a GPU of type {job.gpu_type!r} yet. An admin can declare its shape."
        if self._pending >= MAX_PENDING:
            return self._is_full
        reason = self._usage.take(job)
        self._pending += not reason
        return reason


def _latest_attempts(pool: Pool) -> dict[int, dict[int, Attempt]]:
    """Return the latest attempts of the jobs that the engine runs, by job and rank."""
    placed = pool.jobs.exclude(engine_job=None).exclude(stage=Job.Stage.QUEUED)
    found: dict[int, dict[int, Attempt]] = defaultdict(dict)
    for task in Task.objects.filter(job__in=placed).select_related("latest_attempt"):
        if task.job_id and task.latest_attempt:
            found[task.job_id][task.rank] = task.latest_attempt
    return found


def _announce_changes(pool: Pool, before: set[str], after: set[str]) -> None:
    for names, verb in ((sorted(after - before), "joined"), (sorted(before - after), "left")):
        if names:
            subject = ", ".join(names) if len(names) <= 3 else counted(len(names), "node")
            record_event(pool.pk, f"{subject} {verb} the cluster.", is_scaling=True)


def submission_of(pool: Pool, job: Job) -> Submission:
    settings, descriptor = pool.backend_settings, interface.descriptor_of(pool)
    image = job.image or settings.get("image", "")
    variables = dict(line.split("=", 1) for line in settings["variables"]) | {
        "POOLDECK_URL": pool.server_url,
        **pinning.variables(),
        **({IMAGE_VARIABLE: image} if image else {}),
        engines.PATIENCE_VARIABLE: str(settings["delivery_seconds"]),
        engines.RANK_FROM_VARIABLE: descriptor.rank_variable,
        **({engines.REFERENCE_FROM_VARIABLE: name} if (name := descriptor.reference_variable) else {}),
        # Without this, NVIDIA's images would get all of the machine's GPUs.
        **({} if job.gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}),
    }
    bootstrap = resources.files("pooldeck.node.runner").joinpath("bootstrap.py").read_text()
    return Submission(
        key=job.engine_key,
        run_number=job.run_id,
        image=image,
        command=[*ANY_PYTHON, "-c", bootstrap],
        variables=variables,
        secret_variables={engines.TOKEN_VARIABLE: task_tokens.issue_for_engine(job.engine_key)},
        nodes=job.nodes,
        gpus=job.gpus,
        millicpus=job.millicpus,
        memory_bytes=job.memory_bytes,
        gpu_models=_only_models(pool, job),
        grace_seconds=pool.grace_seconds,
        is_interruptible=job.mode == INTERRUPTIBLE,
        # A pool's own default time stands, if it has one.
        time_limit_seconds=job.time_seconds if not job.time_seconds and settings.get("time") else job.allowed_seconds,
        **job.placement,
    )


def _only_models(pool: Pool, job: Job) -> tuple[str, ...]:
    """Return the GPU models that suit the job, or nothing if any of the pool's will do."""
    requested = fitting.exclude_incompatible(
        pool, sizing.ResourceRequest(job.gpus, gpu_type=job.gpu_type), compatibility.Software.of(job)
    )
    able = {shape.gpu_model for shape in sizing.suitable_shapes(pool, requested)}
    is_narrowed = job.gpu_type or able != {shape.gpu_model for shape in pool.shapes.all() if shape.gpus}
    return tuple(sorted(able)) if job.gpus and is_narrowed else ()
