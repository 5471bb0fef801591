"""Takes each pool's snapshot, has the policy plan it, and applies the plan."""

from collections import defaultdict
from datetime import datetime

from django.db import transaction

from pooldeck_server.accounts.models import User
from pooldeck_server.database import consistent_read
from pooldeck_server.pools import selectors as pools
from pooldeck_server.pools.models import Pool
from pooldeck_server.runs import actions, capacity
from pooldeck_server.runs.models import Job
from pooldeck_server.runs.selectors import queued_jobs
from pooldeck_server.scheduling import policy


def dispatch(now: datetime) -> None:
    for pool_id in list(queued_jobs().order_by().values_list("pool_id", flat=True).distinct()):
        with consistent_read():
            nodes = [_node_state(use) for use in _uses(pool_id=pool_id)]
            requests, known_reasons = _queue(Pool.objects.get(pk=pool_id))
        new_reasons = defaultdict(list)
        for job_id, decision in policy.plan(requests, nodes).items():
            if isinstance(decision, policy.Placed):
                _place(job_id, decision, now)
            elif decision.reason != known_reasons[job_id]:
                new_reasons[decision.reason].append(job_id)
        for reason, job_ids in new_reasons.items():
            actions.explain_wait(job_ids, reason)


def _uses(**which: object) -> list[capacity.NodeUse]:
    return capacity.of_nodes(pools.nodes().filter(**which).select_related(None))


def _queue(pool: Pool) -> tuple[list[policy.Request], dict[int, str]]:
    jobs = queued_jobs().filter(pool=pool)
    owners = User.objects.filter(pk__in=jobs.values("run__owner_id"))
    permitted = {owner.pk for owner in owners if pool.admits(owner)}
    columns = ("pk", "waiting_reason", "run__owner_id", "only_node__name", "only_gpu__uuid")
    requests, reasons = [], {}
    for job_id, reason, owner_id, node, gpu, *need in jobs.values_list(*columns, "gpus", "millicpus", "memory_bytes"):
        requests.append(policy.Request(job_id, policy.Need(*need), node, gpu, owner_id in permitted))
        reasons[job_id] = reason
    return requests, reasons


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


@transaction.atomic
def _place(job_id: int, placement: policy.Placed, now: datetime) -> None:
    """The snapshot is a moment old: the job may be cancelled by now, or the node gone."""
    job = Job.objects.filter(pk=job_id, stage=Job.Stage.QUEUED).select_related("pool", "run__owner").first()
    if job is None or not job.pool.admits(job.run.owner):
        return
    for use in _uses(pool_id=job.pool_id, name=placement.node):
        gpus = [slot.gpu for slot in use.slots if slot.gpu.uuid in placement.gpus and slot.state == "free"]
        free, need = use.capacity.free, policy.Need(job.gpus, job.millicpus, job.memory_bytes)
        if use.node.is_online and need.fits(len(gpus), free.millicpus, free.memory_bytes):
            actions.assign(job, use.node, gpus, now)
