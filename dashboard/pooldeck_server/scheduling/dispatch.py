"""Takes each pool's snapshot, has the policy plan it, and applies the plan."""

from collections import defaultdict
from datetime import datetime

from django.db import transaction

from pooldeck_server.database import consistent_read
from pooldeck_server.pools import selectors as pools
from pooldeck_server.pools.models import Pool
from pooldeck_server.runs import actions, capacity
from pooldeck_server.runs.models import Job
from pooldeck_server.runs.selectors import queued_jobs
from pooldeck_server.scheduling import policy


def dispatch(now: datetime) -> None:
    queues = defaultdict(list)
    for job in queued_jobs().select_related("only_node", "only_gpu"):
        queues[job.pool_id].append(job)
    for pool_id, jobs in queues.items():
        with consistent_read():
            pool = pools.pools().get(pk=pool_id)
            nodes = [_node_state(use) for use in capacity.of_nodes(pool.nodes.all())]
        decisions = policy.plan([_request(job, pool) for job in jobs], nodes)
        news = [job for job in jobs if decisions[job.pk] != policy.Waiting(job.waiting_reason)]
        if news:
            with transaction.atomic():
                for job in news:
                    _apply(job, decisions[job.pk], now)


def _request(job: Job, pool: Pool) -> policy.Request:
    return policy.Request(
        job.pk,
        policy.Need(job.gpus, job.millicpus, job.memory_bytes),
        only_node=job.only_node.name if job.only_node else None,
        only_gpu=job.only_gpu.uuid if job.only_gpu else None,
        permitted=pool.admits(job.run.owner),
    )


def _node_state(use: capacity.NodeUse) -> policy.NodeState:
    node, used = use.node, use.capacity.used
    gpus = tuple(
        policy.GpuState(slot.gpu.uuid, slot.gpu.index, bool(slot.holder), "" if slot.holder else slot.gpu.occupied_by)
        for slot in use.slots
    )
    return policy.NodeState(
        node.name,
        gpus,
        node.cpus * 1000,
        node.memory_bytes,
        used.millicpus,
        used.memory_bytes,
        node.is_online,
        node.gpu_error,
    )


def _apply(job: Job, decision: policy.Placed | policy.Waiting, now: datetime) -> None:
    if isinstance(decision, policy.Waiting):
        actions.explain_wait(job, decision.reason)
        return
    # The snapshot is a moment old: the job may be cancelled by now, or the node gone.
    still_queued = Job.objects.filter(pk=job.pk, stage=Job.Stage.QUEUED).select_related("pool").first()
    for use in capacity.of_nodes(pools.nodes().filter(pool_id=job.pool_id, name=decision.node)):
        gpus = [slot.gpu for slot in use.slots if slot.gpu.uuid in decision.gpus and slot.state == "free"]
        free, need = use.capacity.free, policy.Need(job.gpus, job.millicpus, job.memory_bytes)
        has_room = use.node.is_online and need.fits(len(gpus), free.millicpus, free.memory_bytes)
        if has_room and still_queued and still_queued.pool.admits(job.run.owner):
            actions.assign(job, use.node, gpus, now)
