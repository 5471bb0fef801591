"""Manages a job's ranks as a gang: they start together, stop together, and are queued again together.

Call each function with the lock of the job's run, and with a job that was read under that lock.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db.models import QuerySet

from pooldeck.protocol.batch import Started
from pooldeck.protocol.jobs import CYCLE, NO_RETRY_FACT, PATH_CHARS, PEER_FAILURE
from pooldeck.protocol.login_agents import TIMED_OUT
from pooldeck.protocol.units import counted, format_rough
from pooldeck_server.core import live
from pooldeck_server.fleet.pools import addresses
from pooldeck_server.fleet.pools.models import Gpu, Node
from pooldeck_server.tracking.runs import states
from pooldeck_server.tracking.runs.models import Attempt, Job, Run

MAX_WARNINGS = 50
_CUT_OFF = "A node could not reach the server for the length of its lease, so it stopped the task."


def place(job: Job, placements: Sequence[tuple[Node, Sequence[Gpu]]], now: datetime) -> None:
    """Book these nodes and GPUs for the job. This also needs the locks of the pool and the nodes."""
    nodes = [node for node, _ in placements]
    job.last_nodes, job.master_address = [node.name for node in nodes], addresses.master_address(nodes[0], nodes[1:])
    _begin_attempt(job, placements, nodes[0].name if len(nodes) == 1 else counted(len(nodes), "node"), now)
    live.changed(*(live.agent_topic(node.pk) for node in nodes))


def place_on_engine(job: Job, now: datetime) -> None:
    """Start an attempt on an engine. Call this when its first container reports; until then the job is queued."""
    job.master_address = ""
    _begin_attempt(job, [(None, ())] * job.nodes, job.pool.get_backend_display(), now)


def _begin_attempt(
    job: Job, placements: Sequence[tuple[Node | None, Sequence[Gpu]]], where: str, now: datetime
) -> None:
    """Create an attempt for each task. The tasks keep their state until their processes have started."""
    pool = job.pool
    job.stage, job.waiting_reason = Job.Stage.PLACED, f"Starting on {where}."
    job.place_at, job.holding_since = min(job.place_at, now), None
    job.attempt_number += 1
    job.started_at, job.master_port = None, 0
    job.grace_seconds = pool.grace_seconds
    job.time_seconds = job.time_seconds if pool.kind.enforces_time_limits else job.allowed_seconds
    job.time_limit_seconds = _time_limit_seconds(job)
    may_repeat = job.retries_used < job.retries or job.is_retried_by_flow
    job.lease_seconds = pool.lease_seconds if may_repeat and pool.kind.needs_leases else None
    job.stop, job.stop_cause, job.culprit = "", "", None
    job.save()
    for task, (node, gpus) in zip(job.tasks.order_by("rank"), placements, strict=True):
        task.latest_attempt = task.attempts.create(
            run_id=job.run_id,
            number=job.attempt_number,
            node=node,
            gpu_count=len(gpus) if node else job.gpus,
            millicpus=job.millicpus,
            memory_bytes=job.memory_bytes,
            assigned_at=now,
        )
        task.latest_attempt.gpus.add(*gpus)
        task.save(update_fields=["latest_attempt"])
    live.changed(live.POOLS, live.RUNS, live.run_topic(job.run.uuid))


def _time_limit_seconds(job: Job) -> int | None:
    """Return how long the supervisor lets the next attempt run. The time before an interruption counts."""
    if job.mode == CYCLE:
        return min(job.pool.cycle_seconds, job.time_seconds or job.pool.cycle_seconds)
    if job.time_seconds is None or job.pool.kind.enforces_time_limits:
        return None
    return max(1, round(job.time_seconds - job.run_seconds))


def interrupt(job: Job, cause: str, place_at: datetime, turn_used_seconds: float, now: datetime) -> None:
    job.place_at, job.turn_used_seconds = place_at, turn_used_seconds
    job.run_seconds += max(0.0, (now - job.started_at).total_seconds()) if job.started_at else 0
    _stop(job, Job.Stop.INTERRUPTED, cause, now)
    _save_and_notify(job, now)


def handle_preemption(job: Job, cause: str, now: datetime) -> None:
    """Record that the engine preempted the job, even if its other ranks have already failed as a result."""
    if accepts_new_cause(job):
        job.interruptions, job.culprit = job.interruptions + 1, None
        interrupt(job, cause, job.place_at, 0, now)


def fail(job: Job, cause: str, now: datetime) -> None:
    """Fail a job for a reason that the server found, rather than one that a node reported."""
    if job.stage in (Job.Stage.QUEUED, Job.Stage.PLACED):
        _stop(job, Job.Stop.FAILED, cause, now)
        job.culprit = ranks(job).order_by("task__rank").first()
        if not open_ranks(job).exists():
            job.stage, job.engine_job, job.engine_reference = Job.Stage.ENDED, None, ""
        _save_and_notify(job, now)


def handle_start(job: Job, attempt: Attempt, report: Started) -> None:
    if attempt.task.rank == 0:
        job.started_at, job.waiting_reason, job.master_port = attempt.started_at, "", report.master_port % 65536
        if report.output_path:
            job.output_folder, job.has_output = report.output_path[: 2 * PATH_CHARS], not report.output_error
        job.save(update_fields=["started_at", "waiting_reason", "master_port", "output_folder", "has_output"])
        live.changed(live.JOBS)
        _notify_nodes(open_ranks(job).exclude(pk=attempt.pk))
    if report.output_error:
        warn(job.run_id, report.output_error[: 3 * PATH_CHARS])
    elif report.found_output is False and attempt.task.rank:
        warn(
            job.run_id,
            f"The output path {job.output_path} is not shared between the nodes, so no rank sees the others' files. "
            "Checkpoints that all ranks read need a folder that every node mounts.",
        )
    elif report.found_output is False:
        warn(
            job.run_id,
            f"Attempt {attempt.number} did not find the earlier output in {job.output_folder} on {attempt.place}, "
            "so it cannot resume from a checkpoint there. Use an output path that every node mounts.",
        )


def handle_exit(job: Job, attempt: Attempt, now: datetime) -> None:
    before = (job.stage, job.stop, job.culprit_id, job.retries)
    if attempt.facts.get(NO_RETRY_FACT) and not attempt.has_succeeded:
        job.retries = job.retries_used
    if job.stage == Job.Stage.PLACED:
        _handle_exit_while_placed(job, attempt, now)
    elif job.stage == Job.Stage.STOPPING:
        _handle_exit_while_stopping(job, attempt)
    if not open_ranks(job).exists():
        _requeue_or_end(job)
    if before != (job.stage, job.stop, job.culprit_id, job.retries):
        _save_and_notify(job, now)


def accepts_new_cause(job: Job) -> bool:
    """Return whether a new cause should be recorded: the job is running, or has failed only with a secondary error."""
    has_echo = job.stop == Job.Stop.FAILED and bool(PEER_FAILURE.search(job.stop_cause))
    return job.stage == Job.Stage.PLACED or (job.stage == Job.Stage.STOPPING and has_echo)


def handle_loss(job: Job, attempt: Attempt, now: datetime) -> None:
    """Fail the job of a lost attempt. The attempt keeps its GPUs until its node returns or its lease expires."""
    if accepts_new_cause(job):
        _stop(job, Job.Stop.FAILED, loss_message(attempt), now)
        job.culprit = attempt
        _save_and_notify(job, now)


def loss_message(attempt: Attempt) -> str:
    return f"Node {attempt.place} was lost."


def ranks(job: Job) -> QuerySet[Attempt]:
    return Attempt.objects.filter(run=job.run_id, task__job=job, number=job.attempt_number)


def open_ranks(job: Job) -> QuerySet[Attempt]:
    return ranks(job).filter(ended_at=None)


def _handle_exit_while_placed(job: Job, attempt: Attempt, now: datetime) -> None:
    is_out_of_time = attempt.end_reason == "time_limit" or _outlived_limit(job, attempt)
    if is_out_of_time and job.mode == CYCLE:
        _stop(job, Job.Stop.TIME_LIMIT, "", now)
        _set_end_reason(attempt, job.stop)
    elif is_out_of_time:
        is_cap = job.time_seconds == job.pool.max_time_seconds
        advice = (
            "The pool allows no more, so go on with `pooldeck rerun --resume`"
            if is_cap
            else "Submit it with a longer --time"
        )
        cause = f"It reached its time limit of {format_rough(job.time_seconds or 0)}. {advice}."
        _stop(job, Job.Stop.FAILED, cause, now)
        # The limit is for the whole job, so a retry would have no time.
        job.culprit, job.retries = attempt, job.retries_used
        _set_end_reason(attempt, TIMED_OUT)
    elif attempt.end_reason == "lease_expired":
        _stop(job, Job.Stop.CUT_OFF, _CUT_OFF, now)
    elif not attempt.has_succeeded:
        _stop(job, Job.Stop.FAILED, _cause(job, attempt), now)
        job.culprit = attempt


def _outlived_limit(job: Job, attempt: Attempt) -> bool:
    """Return whether a rank failed after the time limit. Rank 0 is stopped first, which can crash the others."""
    if not (job.time_limit_seconds and job.started_at and attempt.ended_at) or attempt.has_succeeded:
        return False
    return attempt.ended_at >= job.started_at + timedelta(seconds=job.time_limit_seconds)


def _handle_exit_while_stopping(job: Job, attempt: Attempt) -> None:
    if job.stop == Job.Stop.FAILED and _is_better_cause(attempt, job):
        job.culprit, job.stop_cause = attempt, _cause(job, attempt)
    elif attempt.end_reason in ("cancelled", "time_limit") or _outlived_limit(job, attempt):
        _set_end_reason(attempt, job.stop or "cancelled")
    elif _turns_stop_into_failure(attempt, job):
        job.stop, job.culprit, job.stop_cause = Job.Stop.FAILED, attempt, _cause(job, attempt)


def _turns_stop_into_failure(attempt: Attempt, job: Job) -> bool:
    if job.stop == Job.Stop.TIME_LIMIT:
        return not attempt.has_succeeded
    # Without a lease, nothing will ever confirm that the task has stopped on the removed node.
    return job.stop == Job.Stop.INTERRUPTED and attempt.end_reason == "node_removed" and not job.lease_seconds


def _is_better_cause(attempt: Attempt, job: Job) -> bool:
    if not attempt.message or PEER_FAILURE.search(attempt.message) or attempt.pk == job.culprit_id:
        return False
    if attempt.end_reason == "time_limit":
        return False
    if PEER_FAILURE.search(job.stop_cause):
        return True
    # An attempt that failed earlier is the better cause, even if its report arrived later.
    blamed_at = job.culprit.ended_at if job.culprit else None
    return attempt.end_reason != "cancelled" and bool(blamed_at and attempt.ended_at and attempt.ended_at < blamed_at)


def _set_end_reason(attempt: Attempt, end_reason: str) -> None:
    """Set the real end reason. The supervisor knew only that it was told to stop, so its message is irrelevant."""
    attempt.end_reason, attempt.message, attempt.stderr_tail = end_reason, "", ""
    attempt.save(update_fields=["end_reason", "message", "stderr_tail"])


def _cause(job: Job, attempt: Attempt) -> str:
    message = attempt.message or "It was stopped on its node."
    if job.retries_used < job.retries or job.is_retried_by_flow:
        message = message.removesuffix(" Submit the run again.")
    return f"{attempt.title}: {message}" if job.nodes > 1 else message


def _stop(job: Job, stop: Job.Stop, cause: str, now: datetime) -> None:
    job.stage, job.stop, job.stop_cause = Job.Stage.STOPPING, stop, cause
    job.waiting_since, job.waiting_reason = now, ""


def _requeue_or_end(job: Job) -> None:
    job.engine_job, job.engine_reference = None, ""
    # A job that finished just as it was interrupted has nothing to resume.
    if job.tries_again and not all(attempt.has_succeeded for attempt in ranks(job)):
        job.stage, job.retries_used = Job.Stage.QUEUED, job.retries_used + (job.stop == Job.Stop.FAILED)
    else:
        job.stage, job.waiting_reason = Job.Stage.ENDED, ""


def _save_and_notify(job: Job, now: datetime) -> None:
    job.save()
    live.changed(live.JOBS)
    states.settle(job.tasks.all(), now, with_gang=bool(job.stop))
    _notify_nodes(open_ranks(job))


def _notify_nodes(attempts: QuerySet[Attempt]) -> None:
    live.changed(*map(live.agent_topic, attempts.exclude(node=None).values_list("node_id", flat=True)))


def warn(run_id: int, warning: str) -> None:
    run = Run.objects.only("warnings").get(pk=run_id)
    if warning not in run.warnings and len(run.warnings) < MAX_WARNINGS:
        run.warnings.append(warning)
        run.save(update_fields=["warnings"])
