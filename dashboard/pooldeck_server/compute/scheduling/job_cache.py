"""Keeps a pool's active jobs in memory between plans, so that a new job does not mean reading the whole queue."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pooldeck_server.compute.scheduling.changes import ACTIVE_STAGES
from pooldeck_server.compute.scheduling.policy.model import JobState, Need
from pooldeck_server.core.database import filter_in
from pooldeck_server.tracking.runs.models import Job

_NEED = ("gpus", "millicpus", "memory_bytes", "nodes", "gpu_type", "only_node__name", "only_gpu__index")
_SOFTWARE = ("lock_id", "image", "image_role", "allows_incompatible")
_COLUMNS = (
    *("pk", "revision", "stage", "stop", "mode", "priority", "is_sized", "run__project_id", "run__owner_id"),
    *("place_at", "waiting_since", "holding_since", "started_at", "not_before", "delay_reason", "waiting_reason"),
    *("run_seconds", "turn_used_seconds", "last_nodes", "attempt_number"),
    *_SOFTWARE,
    *_NEED,
)


class CachedJob(NamedTuple):
    revision: int
    # This has only what follows from the job's own row. `snapshot.py` adds the rest.
    state: JobState
    owner_id: int
    # These are the arguments from which the nodes that cannot run its environment follow. It is empty without a lock.
    software: tuple[Any, ...]
    is_sized: bool
    not_before: datetime | None
    delay_reason: str
    # This is None unless the job is queued.
    waiting_reason: str | None


class JobCache:
    def __init__(self, pool_id: int, stages: Sequence[str] = ACTIVE_STAGES) -> None:
        self._active = Job.objects.filter(pool=pool_id, stage__in=stages)
        # The jobs are in the order of their ids, by which the planner breaks ties.
        self.jobs: dict[int, CachedJob] = {}

    def refresh(self) -> None:
        """Read the jobs whose revision has changed. Call this inside one transaction."""
        known, revisions = self.jobs, dict(self._active.values_list("pk", "revision"))
        outdated = [pk for pk, revision in revisions.items() if pk not in known or known[pk].revision != revision]
        for row in filter_in(Job.objects.values_list(*_COLUMNS, named=True), "pk", outdated):
            known[row.pk] = _cached(row)
        self.jobs = {pk: known[pk] for pk in sorted(revisions)}

    def note_reason(self, reason: str, revisions: Mapping[int, tuple[int, int]]) -> int:
        """Follow the scheduler's own write, so that it is not read back. Return how the revisions' sum has changed."""
        change = 0
        for pk, (before, after) in revisions.items():
            # A job that someone else has changed meanwhile stays outdated.
            if self.jobs[pk].revision == before:
                self.jobs[pk] = self.jobs[pk]._replace(revision=after, waiting_reason=reason)
                change += after - before
        return change

    def next_delay_end(self, now: datetime) -> float:
        ends = [job.not_before.timestamp() for job in self.jobs.values() if job.not_before and job.not_before > now]
        return min(ends, default=float("inf"))


def _cached(row: Any) -> CachedJob:
    is_queued, is_stopping = row.stage == Job.Stage.QUEUED, row.stage == Job.Stage.STOPPING
    is_paused = row.stop == Job.Stop.INTERRUPTED
    state = JobState(
        row.pk,
        Need(*row[-len(_NEED) :]),
        row.mode,
        row.run__project_id,
        row.priority,
        place=row.place_at.timestamp(),
        is_waiting=is_queued or (is_stopping and is_paused),
        waiting_since=row.waiting_since.timestamp(),
        holding_since=row.holding_since and row.holding_since.timestamp(),
        is_paused=is_paused,
        last_nodes=tuple(row.last_nodes),
        run_seconds=row.run_seconds,
        turn_used_seconds=row.turn_used_seconds,
        started_at=row.started_at.timestamp() if row.started_at and row.stage == Job.Stage.PLACED else None,
        is_stopping=is_stopping,
        attempt_number=row.attempt_number,
        owner=row.run__owner_id,
    )
    software = (bool(row.gpus), *(getattr(row, name) for name in _SOFTWARE)) if row.lock_id else ()
    delay, reason = (row.not_before, row.delay_reason), row.waiting_reason if is_queued else None
    return CachedJob(row.revision, state, row.run__owner_id, software, row.is_sized, *delay, reason)
