"""Builds the assignment that tells an agent or a runner how to run an attempt."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from django.db.models import F, Q

from pooldeck.protocol.entries import NOTEBOOK_TOKEN_VARIABLE
from pooldeck.protocol.jobs import RESUMES_VARIABLE
from pooldeck.protocol.messages import Assignment, Gang, Needs
from pooldeck.protocol.secret_names import SECRETS_VARIABLE, is_secret_variable
from pooldeck.protocol.tracking import RUN_TAKEN_VARIABLE
from pooldeck_server.compute.agents import preparation
from pooldeck_server.team.secrets import selectors as secret_selectors
from pooldeck_server.tracking.ingest import first_steps
from pooldeck_server.tracking.runs import task_tokens
from pooldeck_server.tracking.runs.models import Attempt, AttemptState, Job, Run


def _job_of(attempt: Attempt) -> Job:
    assert attempt.task.job is not None
    return attempt.task.job


def should_stop(attempt: Attempt) -> bool:
    return _job_of(attempt).stage == Job.Stage.STOPPING


def first_step_of(attempt: Attempt) -> int:
    """Return the step at which the attempt's metrics begin, on every rank. A retried Metaflow step begins at 0."""
    if attempt.run.kind == Run.Kind.METAFLOW:
        return 0
    earlier = Q(attempt__task__job=attempt.task.job_id, attempt__number__lt=attempt.number)
    step = first_steps.after(attempt.run_id, earlier)
    if not step and _job_of(attempt).resumes and (first := attempt.run.rerun_of_id):
        return first_steps.after(first, Q(attempt__run=first))
    return step


def of(attempt_ids: Iterable[int]) -> list[Assignment]:
    """Describe these attempts, oldest first. Call this inside a transaction."""
    if not (ids := list(attempt_ids)):
        return []
    attempts = (
        Attempt.objects.filter(pk__in=ids)
        .select_related("task__job__lock__environment", "run__project", "run__owner", "run__code")
        .defer("run__params", "run__notes")
        .prefetch_related("gpus")
        .annotate(stored_seq=F("stream__stored_seq"))
        .order_by("pk")
    )
    secrets_of = functools.cache(secret_selectors.values)
    return [_assignment(attempt, attempt.stored_seq or 0, secrets_of) for attempt in attempts]


def _earlier_account(attempt: Attempt) -> str:
    """Keep a job that began under `nobody` there, since no other account could read its checkpoints."""
    is_retry = attempt.number > 1 and attempt.state == AttemptState.ASSIGNED
    earlier = Attempt.objects.filter(run=attempt.run_id, task__job=attempt.task.job_id, unix_account="nobody")
    return "nobody" if is_retry and earlier.exists() else ""


def _assignment(attempt: Attempt, stored_seq: int, secrets_of: Callable[[int], dict[str, str]]) -> Assignment:
    run, task, job = attempt.run, attempt.task, _job_of(attempt)
    has_started = attempt.state != AttemptState.ASSIGNED
    hidden = {name: value for name, value in job.variables.items() if is_secret_variable(name, value)}
    own = {name: value for name, value in job.variables.items() if name not in hidden}
    hidden |= {NOTEBOOK_TOKEN_VARIABLE: task_tokens.for_notebook(run)} if run.kind == Run.Kind.NOTEBOOK else {}
    # What a job sets for itself replaces a project's secret of that name.
    shared = {} if has_started else {name: one for name, one in secrets_of(run.project_id).items() if name not in own}
    secrets = {} if has_started else shared | hidden
    env = {
        "POOLDECK_TOKEN": task_tokens.issue(attempt),
        "POOLDECK_PROJECT": run.project.name,
        "POOLDECK_RUN_ID": str(run.uuid),
        "POOLDECK_TASK_ID": str(task.uuid),
        "POOLDECK_ATTEMPT_NUMBER": str(attempt.number),
        # Without this, torchrun kills its workers 30 s after SIGTERM, even while they save a checkpoint.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(job.grace_seconds),
        **({SECRETS_VARIABLE: " ".join(secrets)} if secrets else {}),
    }
    if job.resumes and run.rerun_of and not run.rerun_of.deleted_at:
        env[RESUMES_VARIABLE] = str(run.rerun_of.uuid)
    first_step = first_step_of(attempt) if (attempt.number > 1 or job.resumes) and not has_started else 0
    is_retry = attempt.number > 1 and not has_started and run.kind != Run.Kind.METAFLOW
    if is_retry and run.children.filter(kind=Run.Kind.SCRIPT).exists():
        env[RUN_TAKEN_VARIABLE] = "1"
    gang, needs = None, preparation.needs_of(job, run)
    if own:
        # An environment's variables take this way too, which keeps them out of a container engine's own process.
        needs = replace(needs or Needs(), variables=(needs.variables if needs else {}) | own)
    if job.output_path or job.nodes > 1:
        place = (task.rank, job.nodes, attempt.number, job.master_address, job.master_port)
        # An engine starts its containers one by one.
        may_lag = bool(needs or job.engine_job) and job.nodes > 1
        waits = may_lag and not task.rank and not preparation.are_others_prepared(attempt)
        gang = Gang(*place, job.output_path, job.needs_output, job.has_output, others_prepare=waits)
        # RANK is the node's rank, until torchrun sets it for each of its workers.
        numbers = {"RANK": task.rank, "NODE_RANK": task.rank, "NNODES": job.nodes, "N_PROC": job.gpus or 1}
        env |= {name: str(number) for name, number in numbers.items()}
    return Assignment(
        attempt=str(attempt.uuid),
        command=task.command,
        env=env,
        gpus=[gpu.uuid for gpu in attempt.gpus.all()],
        code_sha256=run.code.sha256 if run.code else "",
        unix_account=run.owner.unix_account or _earlier_account(attempt),
        grace_seconds=job.grace_seconds,
        started=has_started,
        stop=should_stop(attempt),
        gang=gang,
        start_in=job.start_in,
        time_limit_seconds=job.time_limit_seconds,
        lease_seconds=job.lease_seconds,
        needs=needs,
        millicpus=job.millicpus,
        memory_bytes=job.memory_bytes,
        gpu_count=attempt.gpu_count,
        stored_seq=stored_seq,
        first_step=first_step,
        user_id=run.owner_id,
        # The benchmark makes its own check.
        checks_gpus=bool(attempt.gpu_count) and not job.allows_incompatible and run.kind != Run.Kind.BENCHMARK,
        secrets=secrets,
    )
