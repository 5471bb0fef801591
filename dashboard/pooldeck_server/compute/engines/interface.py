"""What an engine must provide: a descriptor, and a client that follows the `Engine` protocol.

To add an engine, put both in a folder beside this file, and list the descriptor in the setting POOL_BACKENDS.
tests/compute/engines/contract.py has the tests that every engine must pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

from django.utils.module_loading import import_string

from pooldeck.errors import PooldeckError
from pooldeck.protocol.jobs import DEDICATED, INTERRUPTIBLE
from pooldeck_server.fleet.pools.backends import Backend, Support
from pooldeck_server.fleet.pools.engine_reports import EngineEvent, Shape
from pooldeck_server.fleet.pools.models import Pool

# An engine orders its own queue, so it has no cycle mode and no priorities.
DEFAULT_SUPPORT = Support(
    modes=(INTERRUPTIBLE, DEDICATED), priorities=False, gpu_types=False, baking=False, entry=False
)
# These end reasons mean that the engine took the machine back.
EVICTED, SPOT_INTERRUPTED = "evicted", "spot_interrupted"
CAUSE_CHARS = 600


class EngineUnavailable(PooldeckError):
    """The engine cannot be used now, through no fault of a job."""


class JobDeferred(PooldeckError):
    """The engine may take this job later."""


class JobRefused(PooldeckError):
    """The engine will never take this job."""


@dataclass(frozen=True)
class Submission:
    """A job as the engine gets it. The amounts are for each node, and 0 lets the engine choose."""

    # The key has 32 hex digits, and is new for each attempt at the job.
    key: str
    run_number: int
    # Without an image, the job runs on the engine's hosts.
    image: str
    command: list[str]
    variables: dict[str, str]
    # These stay out of the job's description, where the engine allows that.
    secret_variables: dict[str, str]
    nodes: int = 1
    gpus: int = 0
    millicpus: int = 0
    memory_bytes: int = 0
    # If any are listed, the job may run only on these models.
    gpu_models: tuple[str, ...] = ()
    grace_seconds: int = 30
    is_interruptible: bool = False
    # These are the job's own choices. Where one is empty, the engine applies the pool's default.
    time_limit_seconds: int | None = None
    queue: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""


class Phase(Enum):
    # It has no machine yet.
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    ENDED = "ended"


@dataclass(frozen=True)
class RankStatus:
    """What the engine says about one process of a job."""

    phase: Phase
    # The note tells the user why the rank waits, or why the engine has stopped it.
    note: str = ""
    # This is set if the engine has stopped the rank, or is stopping it.
    end_reason: str = ""
    exit_code: int | None = None
    host: str = ""
    termination_message: str = ""


@dataclass(frozen=True)
class JobStatus:
    """What the engine says about a job. `key` is its submission's, and `reference` is the engine's own id."""

    key: str
    reference: str
    ranks: dict[int, RankStatus] = field(default_factory=dict)
    # The note says why the ranks that are not listed have not started.
    note: str = ""
    # Once the job is over, they never will.
    is_over: bool = False
    # The run's page shows this id, with which users find the job in the engine's own tools.
    engine_id: str = ""
    # An engine that hears of a job only after `submit` has returned says here why it will never take it.
    refusal: str = ""


@dataclass(frozen=True)
class Machine:
    name: str
    shape: Shape
    is_ready: bool


@dataclass(frozen=True)
class Capacity:
    """The machines that the engine has, or could start."""

    most_nodes: dict[Shape, int]
    # This is None unless the descriptor has `lists_machines`.
    machines: list[Machine] | None = None
    events: list[EngineEvent] = field(default_factory=list)
    takes_gangs: bool = True
    takes_images: bool = True
    # If the version of the hosts' Python is known, an environment need not bring its own.
    python: str = ""


@dataclass(frozen=True)
class CheckResult:
    """One line of a connection test."""

    check: str
    is_ok: bool
    detail: str


class Engine(Protocol):
    """The client of one pool's engine. Every method may raise EngineUnavailable.

    Its constructor takes a key that marks the pool's jobs in the engine, and the pool's settings.
    """

    # These say how often `observe` is called while the pool has jobs, and how often `capacity` is.
    poll_seconds: float
    capacity_seconds: float

    def submit(self, job: Submission) -> str:
        """Start the job unless its key is known, and return its reference. May raise JobDeferred or JobRefused."""

    def observe(self, references: Mapping[str, str]) -> list[JobStatus]:
        """Return the status of each job in `references` (by key) that the engine still has.

        The first call must also return the pool's other jobs, so that orphans can be cancelled.
        """

    def cancel(self, reference: str) -> None:
        """Stop the job and remove it. A job that is already gone is no error."""

    def capacity(self) -> Capacity: ...

    def check_connection(self) -> list[CheckResult]:
        """Check the pool's settings and rights, without changing anything."""


@dataclass(frozen=True, kw_only=True)
class EngineDescriptor(Backend):
    is_engine: bool = True
    support: Support = DEFAULT_SUPPORT
    # The dotted path of its `Engine` class, which is imported only when needed, since its library may be an extra.
    client: str
    # The variable in which the engine tells a process its rank. A process without it has rank 0.
    rank_variable: str
    # An engine that may start a job twice names the variable that holds the job's id, which tells the copies apart.
    reference_variable: str = ""
    # It turns that variable's value into the reference that `submit` returns.
    job_reference: Callable[[str], str] = str
    # The engine stops the other ranks when rank 0 exits, so that rank's runner waits for them.
    rank_zero_ends_job: bool = False
    # Messages use this word for what a rank runs in, and give this advice if that ends without saying why.
    unit: str = "container"
    start_advice: str = (
        "The image needs sh and Python 3.8 or later, and must reach the server's address in the pool's settings."
    )


def descriptor_of(pool: Pool) -> EngineDescriptor:
    assert isinstance(pool.kind, EngineDescriptor)
    return pool.kind


def connect(pool: Pool) -> Engine:
    pool.kind.require_library()
    return import_string(descriptor_of(pool).client)(pool.uuid.hex, pool.backend_settings)


def sentence(text: object) -> str:
    """Shorten an engine's message to one line that ends with a full stop."""
    line = " ".join(str(text).split())[:CAUSE_CHARS].rstrip(". ")
    return line and f"{line}."
