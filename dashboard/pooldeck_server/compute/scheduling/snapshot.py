"""Reads a pool into the planner's snapshot, with a few queries that return plain rows."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import Q

from pooldeck_server.compute.scheduling.faults import JOB_FAULT
from pooldeck_server.compute.scheduling.job_cache import CachedJob, JobCache
from pooldeck_server.compute.scheduling.policy.model import (
    GpuState,
    JobState,
    Need,
    NodeState,
    Placement,
    Rules,
    Snapshot,
)
from pooldeck_server.core.database import OUTAGES, filter_in, log_failure
from pooldeck_server.fleet.environments import compatibility
from pooldeck_server.fleet.environments.models import Lock
from pooldeck_server.fleet.pools.models import Gpu, Node, Pool
from pooldeck_server.team.accounts.models import User
from pooldeck_server.tracking.runs import fair_share
from pooldeck_server.tracking.runs.models import Attempt
from pooldeck_server.tracking.runs.selectors import reserving_attempts

# For this long after an exit, memory still in use on a GPU is assumed to be the ended task's and about to be freed.
MEMORY_RELEASE_TIME = timedelta(seconds=10)
NOT_PERMITTED = "Its owner may no longer submit to this pool. An admin can open the pool again."
_NODE = ("pk", "name", "shape_id", "cpus", "memory_bytes", "connection", "silent", "gpu_error", "cordon")


def rules_of(pool: Pool) -> Rules:
    quotas = dict(pool.quotas.values_list("project_id", "gpus"))
    share = pool.cycle_share_percent / 100
    return Rules(pool.period_seconds, pool.cycle_seconds, share, pool.dedicated_gpus, quotas, pool.user_gpus)


def take(pool: Pool, now: datetime, cache: JobCache | None = None) -> Snapshot:
    """Read the pool's snapshot. Call this inside one transaction."""
    cache = cache or JobCache(pool.pk)
    cache.refresh()
    current = Node.objects.filter(pool=pool, removed_at=None)
    rules, nodes = rules_of(pool), {node.pk: node for node in current.values_list(*_NODE, named=True)}
    if len({job.owner_id for job in cache.jobs.values()}) > 1:
        rules = replace(rules, delays=fair_share.delays(pool.pk, now))
    placements, placed_at, booked = _placements(pool, nodes)
    releasing = _releasing_gpus(pool, booked, now)
    cards, leftovers = defaultdict(list), []
    columns = ("pk", "node_id", "index", "model", "memory_bytes", "occupied_by", "cordon")
    present = Gpu.objects.filter(node__pool=pool, present=True)
    for pk, node_id, index, model, memory, use, cordon in present.values_list(*columns):
        outside_use = "" if pk in booked or pk in releasing else use
        cards[node_id].append(GpuState(index, model, memory, outside_use, bool(cordon)))
        if pk in releasing and node_id in nodes:
            placement = Placement(nodes[node_id].name, (index,))
            leftovers.append(JobState(-pk, Need(), is_waiting=False, placements=(placement,), is_stopping=True))
    return Snapshot(
        now.timestamp(),
        [_node_state(node, cards[pk]) for pk, node in sorted(nodes.items(), key=lambda item: item[1].name)],
        [*_jobs(pool, cache, nodes, placements, placed_at, now), *leftovers],
        rules,
        _cycle_spans(pool, datetime.fromtimestamp(rules.period_start(now.timestamp()), UTC), now),
    )


def expires_at(taken: Snapshot, cache: JobCache, now: datetime) -> float:
    """Return when the same rows could give another snapshot: a job's delay ends, or a GPU stays in use."""
    is_releasing = bool(taken.jobs) and taken.jobs[-1].id < 0
    return min(cache.next_delay_end(now), taken.now + 1 if is_releasing else math.inf)


def _node_state(node: Any, cards: list[GpuState]) -> NodeState:
    size = (tuple(cards), node.cpus * 1000, node.memory_bytes)
    is_online, is_draining = bool(node.connection) and not node.silent, node.cordon == Node.Cordon.DRAINING
    return NodeState(node.name, *size, is_online, node.gpu_error, bool(node.cordon), is_draining)


def _placements(pool: Pool, nodes: dict[int, Any]) -> tuple[dict[int, list[Placement]], dict[int, float], set[int]]:
    """Return each job's placements, the time at which each job was placed, and the ids of the booked GPUs."""
    attempts = reserving_attempts().filter(node__pool=pool)
    held = Attempt.gpus.through.objects.filter(attempt__in=attempts, gpu__present=True)
    numbers, booked = defaultdict(list), set()
    for attempt_id, gpu_id, index in held.values_list("attempt_id", "gpu_id", "gpu__index"):
        numbers[attempt_id].append(index)
        booked.add(gpu_id)
    placements, placed_at = defaultdict(list), {}
    for pk, job_id, node_id, assigned_at in attempts.values_list("pk", "task__job_id", "node_id", "assigned_at"):
        placements[job_id].append(Placement(nodes[node_id].name, tuple(numbers[pk])))
        placed_at[job_id] = assigned_at.timestamp()
    return placements, placed_at, booked


def _releasing_gpus(pool: Pool, booked: set[int], now: datetime) -> set[int]:
    just_left = Attempt.objects.filter(node__pool=pool, ended_at__gt=now - MEMORY_RELEASE_TIME)
    return set(just_left.filter(gpus__occupied_by__gt="").values_list("gpus", flat=True)) - booked


def _barred_nodes_lookup(pool: Pool, nodes: dict[int, Any]) -> Callable[..., frozenset[str] | None]:
    """Return a cached function that names the nodes on which a job's environment cannot run, or None if that fails."""
    shapes = pool.shapes.all()

    @functools.cache
    def barred(with_gpus: bool, lock_id: int, image: str, role: str, allows_any: bool) -> frozenset[str] | None:
        try:
            lock = Lock.objects.select_related("environment").get(pk=lock_id)
            software = compatibility.Software(lock, image, role, "", allows_any)
            found = compatibility.incompatible_shapes(software, shapes, with_gpus)
        except OUTAGES:
            raise
        except Exception as error:
            log_failure(f"Lock {lock_id} could not be checked against pool {pool.name}", error)
            return None
        return frozenset(node.name for node in nodes.values() if node.shape_id in found)

    return barred


def _jobs(
    pool: Pool,
    cache: JobCache,
    nodes: dict[int, Any],
    placements: dict[int, list[Placement]],
    placed_at: dict[int, float],
    now: datetime,
) -> Iterator[JobState]:
    owners = filter_in(User.objects.all(), "pk", {job.owner_id for job in cache.jobs.values()})
    permitted = {owner.pk for owner in owners if pool.admits(owner)}
    barred_for = _barred_nodes_lookup(pool, nodes)
    for pk, job in cache.jobs.items():
        state = job.state
        reason = _blocked_reason(job, pk in placements, now) if job.owner_id in permitted else NOT_PERMITTED
        if job.software:
            if barred := barred_for(*job.software):
                state = state._replace(need=state.need._replace(barred=barred))
            elif barred is None:
                reason = JOB_FAULT
        if pk in placements:
            state = state._replace(placements=tuple(placements[pk]), placed_at=placed_at[pk])
        yield state._replace(blocked_reason=reason) if reason else state


def _blocked_reason(job: CachedJob, holds_nodes: bool, now: datetime) -> str:
    if job.state.is_stopping and not holds_nodes:
        return "Its last files are being stored."
    if not job.is_sized:
        return "Waiting for enough nodes to join the pool."
    return job.delay_reason if job.not_before and job.not_before > now else ""


def _cycle_spans(pool: Pool, since: datetime, now: datetime) -> list[tuple[float, float]]:
    contested = Attempt.objects.filter(kept_others_waiting=True, node__pool=pool)
    spans = contested.filter(Q(ended_at__gt=since) | Q(ended_at=None, node__silent=False))
    return [
        (start.timestamp(), (end or now).timestamp()) for start, end in spans.values_list("assigned_at", "ended_at")
    ]
