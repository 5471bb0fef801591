"""The plan for one pool, as a pure function of a snapshot: first come, first served.

A job that has to wait sets aside what it needs on one node. Later jobs may use the rest, so small
jobs pass a large one without ever starving it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pooldeck.protocol.units import counted, format_bytes


@dataclass(frozen=True)
class Need:
    gpus: int = 0
    millicpus: int = 0
    memory_bytes: int = 0

    def fits(self, gpus: int, millicpus: int, memory_bytes: int) -> bool:
        return self.gpus <= gpus and self.millicpus <= millicpus and self.memory_bytes <= memory_bytes

    def __str__(self) -> str:
        parts = [
            counted(self.gpus, "GPU") if self.gpus else "",
            counted(self.millicpus / 1000, "CPU") if self.millicpus else "",
            f"{format_bytes(self.memory_bytes)} of memory" if self.memory_bytes else "",
        ]
        *rest, last = list(filter(None, parts)) or ["a node"]
        return f"{', '.join(rest)} and {last}" if rest else last


@dataclass(frozen=True)
class Request:
    job_id: int
    need: Need
    only_node: str | None = None
    only_gpu: str | None = None
    permitted: bool = True


@dataclass(frozen=True)
class GpuState:
    uuid: str
    index: int
    booked: bool = False
    outside_use: str = ""


@dataclass(frozen=True)
class NodeState:
    name: str
    gpus: tuple[GpuState, ...]
    millicpus: int
    memory_bytes: int
    used_millicpus: int = 0
    used_memory_bytes: int = 0
    online: bool = True
    gpu_error: str = ""


@dataclass(frozen=True)
class Placed:
    node: str
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class Waiting:
    reason: str


@dataclass
class _Room:
    """What is left of a node while the plan is made."""

    node: NodeState
    millicpus: int
    memory_bytes: int
    gpus: list[str] = field(default_factory=list)
    has_earmark: bool = False

    @classmethod
    def of(cls, node: NodeState) -> "_Room":
        free = [gpu.uuid for gpu in node.gpus if not (gpu.booked or gpu.outside_use or node.gpu_error)]
        return cls(
            node, max(0, node.millicpus - node.used_millicpus), max(0, node.memory_bytes - node.used_memory_bytes), free
        )

    def gpus_for(self, request: Request) -> list[str]:
        return [gpu for gpu in self.gpus if request.only_gpu in (None, gpu)]

    def holds(self, request: Request) -> bool:
        return request.need.fits(len(self.gpus_for(request)), self.millicpus, self.memory_bytes)

    def take(self, request: Request) -> tuple[str, ...]:
        """As much of the request as there is."""
        taken = tuple(self.gpus_for(request)[: request.need.gpus])
        self.gpus = [gpu for gpu in self.gpus if gpu not in taken]
        self.millicpus = max(0, self.millicpus - request.need.millicpus)
        self.memory_bytes = max(0, self.memory_bytes - request.need.memory_bytes)
        return taken


def plan(requests: Sequence[Request], nodes: Sequence[NodeState]) -> dict[int, Placed | Waiting]:
    rooms = {node.name: _Room.of(node) for node in nodes}
    decisions: dict[int, Placed | Waiting] = {}
    for request in requests:
        candidates = [room for name, room in rooms.items() if request.only_node in (None, name)]
        decisions[request.job_id] = _decide(request, candidates)
    return decisions


def _decide(request: Request, rooms: list[_Room]) -> Placed | Waiting:
    if not request.permitted:
        return Waiting("Its owner may no longer submit to this pool. An admin can open the pool again.")
    if roomy := [room for room in rooms if room.node.online and room.holds(request)]:
        # The tightest fit keeps large nodes free, and GPU nodes free of CPU jobs.
        room = min(roomy, key=lambda room: (len(room.gpus), room.millicpus, room.node.name))
        return Placed(room.node.name, room.take(request))
    # Only where the end of our own tasks would be enough; outside use may last for ever.
    if promising := [room for room in rooms if room.node.online and _could_hold(room.node, request, usable=True)]:
        room = max(promising, key=lambda room: (len(room.gpus_for(request)), room.millicpus, room.memory_bytes))
        reason = _shortage(request, room)
        room.take(request)
        room.has_earmark = True
        return Waiting(reason)
    return Waiting(_obstacle(request, [room.node for room in rooms]))


def _could_hold(node: NodeState, request: Request, usable: bool) -> bool:
    gpus = [gpu for gpu in node.gpus if request.only_gpu in (None, gpu.uuid)]
    if usable:
        gpus = [gpu for gpu in gpus if not (gpu.outside_use or node.gpu_error)]
    return request.need.fits(len(gpus), node.millicpus, node.memory_bytes)


def _shortage(request: Request, room: _Room) -> str:
    need, name = request.need, room.node.name
    if room.has_earmark and _Room.of(room.node).holds(request):
        return f"An earlier job is waiting for room on {name}."
    if request.only_gpu and not room.gpus_for(request):
        return f"Another task is using that GPU on {name}."
    if need.gpus > len(room.gpus):
        return f"Needs {counted(need.gpus, 'GPU')} on one node; {name} has {len(room.gpus)} free."
    if need.millicpus > room.millicpus:
        return f"Needs {counted(need.millicpus / 1000, 'CPU')}; {name} has {room.millicpus / 1000:g} free."
    return f"Needs {format_bytes(need.memory_bytes)} of memory; {name} has {format_bytes(room.memory_bytes)} free."


def _obstacle(request: Request, nodes: list[NodeState]) -> str:
    large_enough = [node for node in nodes if _could_hold(node, request, usable=False)]
    for node in large_enough:
        outside = [gpu for gpu in node.gpus if gpu.outside_use and request.only_gpu in (None, gpu.uuid)]
        if node.online and outside:
            return f"GPU {outside[0].index} of {node.name} is in use outside Pooldeck ({outside[0].outside_use})."
    if faulty := [node for node in nodes if node.online and node.gpu_error and request.need.gpus]:
        return f"{faulty[0].name} takes no GPU work: {faulty[0].gpu_error}"
    if large_enough:
        others = f" and {counted(len(large_enough) - 1, 'other node')}" if len(large_enough) > 1 else ""
        return f"Waiting for {large_enough[0].name}{others} to come online."
    if request.only_node:
        return f"{request.only_node} no longer has what this job asks for. Cancel the run."
    return f"Waiting for a node with {request.need} to join the pool."
