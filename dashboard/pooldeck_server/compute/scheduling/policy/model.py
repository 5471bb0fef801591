"""Defines the planner's input and output. Times are seconds since the epoch.

Most of these are named tuples because a plan creates and hashes tens of thousands of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pooldeck.protocol.jobs import DEDICATED
from pooldeck.protocol.units import counted, format_bytes


class Need(NamedTuple):
    """The resources that a job needs on each of its nodes."""

    gpus: int = 0
    millicpus: int = 0
    memory_bytes: int = 0
    nodes: int = 1
    gpu_type: str = ""
    only_node: str | None = None
    only_gpu: int | None = None
    # The job's environment or image cannot run on these nodes.
    barred: frozenset[str] = frozenset()

    @property
    def total_gpus(self) -> int:
        return self.gpus * self.nodes

    @property
    def each(self) -> str:
        parts = [
            counted(self.gpus, "GPU") + (f" ({self.gpu_type})" if self.gpu_type else "") if self.gpus else "",
            counted(self.millicpus / 1000, "CPU") if self.millicpus else "",
            f"{format_bytes(self.memory_bytes)} of memory" if self.memory_bytes else "",
        ]
        *rest, last = list(filter(None, parts)) or ["a task"]
        return f"{', '.join(rest)} and {last}" if rest else last

    def __str__(self) -> str:
        return f"{self.each} on each of {self.nodes} nodes" if self.nodes > 1 else self.each


class GpuState(NamedTuple):
    number: int
    model: str = ""
    memory_bytes: int | None = None
    outside_use: str = ""
    cordoned: bool = False


class NodeState(NamedTuple):
    name: str
    gpus: tuple[GpuState, ...]
    millicpus: int
    memory_bytes: int
    online: bool = True
    gpu_error: str = ""
    cordoned: bool = False
    draining: bool = False


class Placement(NamedTuple):
    """The node of one rank, and the indexes of its GPUs on that node."""

    node: str
    gpus: tuple[int, ...] = ()


class JobState(NamedTuple):
    """A job as the planner sees it. While it is being interrupted it is both placed and waiting, to keep its place."""

    id: int
    need: Need
    mode: str = DEDICATED
    project: int = 0
    priority: int = 0
    # This time orders the queue. After a full turn, it is set one turn into the future.
    place: float = 0.0
    is_waiting: bool = True
    waiting_since: float = 0.0
    # If set, this says why the job may not start even on an empty pool.
    blocked_reason: str = ""
    # The job has been the first one in the queue that does not fit since this time.
    holding_since: float | None = None
    is_paused: bool = False
    last_nodes: tuple[str, ...] = ()
    # Earlier attempts ran for this long: in total, and within the current turn.
    run_seconds: float = 0.0
    turn_used_seconds: float = 0.0
    placements: tuple[Placement, ...] = ()
    placed_at: float = 0.0
    started_at: float | None = None
    is_stopping: bool = False
    attempt_number: int = 0
    owner: int = 0

    def turn_seconds_at(self, now: float) -> float:
        return self.turn_used_seconds + self._attempt_seconds_at(now)

    def run_seconds_at(self, now: float) -> float:
        return self.run_seconds + self._attempt_seconds_at(now)

    def _attempt_seconds_at(self, now: float) -> float:
        return 0 if self.started_at is None else max(0.0, now - self.started_at)


@dataclass(frozen=True)
class Rules:
    period_seconds: float = 7200
    cycle_seconds: float = 90
    cycle_share: float = 0.5
    dedicated_gpus: int | None = None
    # This maps a project's id to its GPU quota.
    quotas: Mapping[int, int] = field(default_factory=dict)
    user_gpus: int | None = None
    # This maps a user's id to the seconds by which fair share moves their jobs back in the queue.
    delays: Mapping[int, float] = field(default_factory=dict)

    def period_start(self, now: float) -> float:
        return now - now % self.period_seconds


@dataclass(frozen=True)
class Snapshot:
    now: float
    nodes: Sequence[NodeState]
    jobs: Sequence[JobState]
    rules: Rules = Rules()
    # Each pair is the start and end of a cycle job that ran while other jobs waited.
    cycle_spans: Sequence[tuple[float, float]] = ()


class Waiting(NamedTuple):
    reason: str
    # This is true if nodes are reserved for the job.
    has_reservation: bool = False


class Interruption(NamedTuple):
    cause: str
    place: float
    turn_used_seconds: float
    # This is the id of the job that needs the room, or None if a node is being drained.
    for_job: int | None = None


@dataclass
class Plan:
    """The planner's decisions by job id. Starts are in queue order, and each job's nodes are in rank order."""

    starts: dict[int, tuple[Placement, ...]] = field(default_factory=dict)
    interruptions: dict[int, Interruption] = field(default_factory=dict)
    waits: dict[int, Waiting] = field(default_factory=dict)
    # While other jobs wait, running cycle jobs count against the cycle jobs' share of the period.
    others_wait: bool = False
    # This is the earliest time at which the plan could change without any event.
    review_at: float = float("inf")
