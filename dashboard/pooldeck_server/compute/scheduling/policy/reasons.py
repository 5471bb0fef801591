"""Writes the messages that say why a job waits or was interrupted.

Only the first waiting job's message has changing numbers, so that one exit does not rewrite the whole queue.
"""

import functools
from collections.abc import Sequence

from pooldeck.protocol.units import counted, format_bytes
from pooldeck_server.compute.scheduling.policy.free_capacity import EMPTY, NOW, FreeResources, NodeCapacity, bits
from pooldeck_server.compute.scheduling.policy.gpu_limits import GpuLimit
from pooldeck_server.compute.scheduling.policy.model import Need, Snapshot

FOR_CYCLE_JOB = "Interrupted by a cycle job."
FOR_PRIORITY = "Interrupted by a job of higher priority."
FOR_EARLIER_JOB = "Interrupted by an earlier job, whose room it had borrowed."
TURN_IS_OVER = "Its turn is over."

EXITS = "It starts when the jobs that are being stopped have exited."
CYCLE_JOB_RUNS = "It starts when the cycle jobs in its way have ended."
CYCLE_JOBS_QUEUED = "It goes on when no cycle job is queued."
EARLIER_CYCLE_JOB = "An earlier cycle job goes first."
NEXT_TURN = "It is next, when the present turn ends."
LATER_TURN = "Waiting for its turn."


def for_drain(node: str) -> str:
    return f"Interrupted because {node} is being drained."


def cycle_share(snapshot: Snapshot) -> str:
    rules = snapshot.rules
    minutes = int(rules.period_start(snapshot.now) + rules.period_seconds) // 60
    return (
        f"Cycle jobs have had their {rules.cycle_share:.0%} of this period. Until the next, at "
        f"{minutes // 60 % 24:02}:{minutes % 60:02} UTC, they get only room that no other job wants."
    )


def over_limit(needed_gpus: int, gpu_limit: GpuLimit) -> str:
    limit = "Its project's quota in this pool" if gpu_limit.is_quota else "The pool's cap on dedicated jobs"
    limit = "The pool's cap for each user" if gpu_limit.is_of_user else limit
    gpus = counted(gpu_limit.gpus, "GPU")
    if gpu_limit.never_allows(needed_gpus):
        return f"{limit} is now {gpus}, and it needs {needed_gpus}. An admin can raise that."
    return f"{limit}, {gpus}, is taken by jobs that run or are ahead of it."


def reserved_for_another(node: NodeCapacity) -> str:
    return f"The free room on {node.state.name} is kept for an earlier job. Only an interruptible job may borrow it."


@functools.lru_cache(maxsize=4096)
def behind_others(need: Need) -> str:
    return f"Needs {need}. Earlier jobs are waiting for room too."


def shortage(need: Need, nodes: Sequence[NodeCapacity]) -> str:
    """Say what the job still lacks on the nodes that are reserved for it."""
    if need.nodes > 1:
        ready = sum(node.fits(node.free[NOW], need) for node in nodes)
        return f"Needs {need}; {ready or 'none'} {'have' if ready > 1 else 'has'} room so far. It is next."
    name, free = nodes[0].state.name, nodes[0].free[NOW]
    free_gpus = (free.gpus & nodes[0].suitable(need)).bit_count()
    if need.only_gpu is not None and not free_gpus:
        return f"Another task is using that GPU on {name}."
    if need.gpus > free_gpus:
        return f"Needs {Need(need.gpus, gpu_type=need.gpu_type)} on one node; {name} has {free_gpus} free."
    if need.millicpus > max(0, free.millicpus):
        return f"Needs {counted(need.millicpus / 1000, 'CPU')}; {name} has {max(0, free.millicpus) / 1000:g} free."
    free_memory = format_bytes(max(0, free.memory_bytes))
    return f"Needs {format_bytes(need.memory_bytes)} of memory; {name} has {free_memory} free."


def obstacle(need: Need, nodes: Sequence[NodeCapacity]) -> str:
    """Say why the job would not fit even if all of Pooldeck's jobs ended."""
    nodes = [node for node in nodes if need.only_node in (None, node.state.name)]
    large = [node for node in nodes if node.fits(_whole(node), need)]
    blocked = [node for node in large if not (_is_open(node, need) and node.fits(node.free[EMPTY], need))]
    faulty = [node for node in nodes if node.state.online and node.state.gpu_error and need.gpus]
    lead = f"Needs {need}. " if need.nodes > 1 else ""
    for node in blocked:
        outside = [gpu for gpu in node.state.gpus if gpu.outside_use and node.suitable(need) >> gpu.number & 1]
        if outside and _is_open(node, need):
            use = f"is in use outside Pooldeck ({outside[0].outside_use})"
            return f"{lead}GPU {outside[0].number} of {node.state.name} {use}."
    if faulty:
        return f"{lead}{faulty[0].state.name} takes no GPU work: {faulty[0].state.gpu_error}"
    if len(large) >= need.nodes:
        if offline := [node for node in blocked if not node.state.online]:
            return f"{lead}Waiting for {_names(offline)} to come online."
        return f"{lead}Waiting for an admin to lift the cordon on {_names(blocked)}."
    for node in nodes:
        if node.cordoned and node not in large and _uncordoned(node).fits(_whole(node), need):
            number = next(gpu.number for gpu in node.state.gpus if gpu.cordoned)
            return f"{lead}GPU {number} of {node.state.name} is cordoned. Its page says why, and how it returns."
    if need.only_node:
        return f"{need.only_node} no longer has what this job asks for. Cancel the run."
    missing = counted(need.nodes - len(large), "more node" if large else "node") if need.nodes > 1 else "a node"
    return (
        f"Waiting for {missing} with {need.each}{' that suits its environment' * bool(need.barred)} to join the pool."
    )


def _whole(node: NodeCapacity) -> FreeResources:
    return FreeResources(bits(gpu.number for gpu in node.state.gpus), node.state.millicpus, node.state.memory_bytes)


def _uncordoned(node: NodeCapacity) -> NodeCapacity:
    return NodeCapacity(node.state._replace(gpus=tuple(gpu._replace(cordoned=False) for gpu in node.state.gpus)))


def _is_open(node: NodeCapacity, need: Need) -> bool:
    return node.state.online and not (node.state.cordoned and need.only_node is None)


def _names(nodes: Sequence[NodeCapacity]) -> str:
    others = f" and {counted(len(nodes) - 1, 'other node')}" if len(nodes) > 1 else ""
    return f"{nodes[0].state.name}{others}"
