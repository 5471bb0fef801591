"""The JSON messages on an agent's websocket. Batches use the same socket, as binary messages."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Dict, List, Optional, Union, get_args

from pooldeck.protocol.entries import Enter as Enter
from pooldeck.protocol.gpu_info import GpuInfo as GpuInfo
from pooldeck.protocol.health import Check, Checked, Conditions
from pooldeck.protocol.records import load, parse_object

SOCKET_PATH = "ws/agent/"
# The server will refuse this agent however often it reconnects. The close frame says why.
CLOSE_REFUSED = 4403
# As a command's first word, this is replaced by the Python that the node uses for tasks.
TASK_PYTHON = "{python}"
# This command finds Python on the PATH of an image, whose interpreter is not known in advance.
ANY_PYTHON = [
    "sh",
    "-c",
    'for name in python python3; do command -v $name >/dev/null && exec $name "$@"; done; '
    'echo "PooldeckError: The image has no Python on its PATH. Use one that has." >&2; exit 127',
    "sh",
]
ATTEMPT_VARIABLE = "POOLDECK_ATTEMPT_ID"
IMAGE_VARIABLE = "POOLDECK_IMAGE"


@dataclass(frozen=True)
class GpuReading:
    """One sample from a GPU. None means that the GPU does not offer that reading, which is not the same as 0."""

    utilization_percent: Optional[float] = None
    memory_used_bytes: Optional[float] = None
    power_watts: Optional[float] = None
    temperature_celsius: Optional[float] = None
    clock_mhz: Optional[float] = None
    throttle_reasons: Optional[float] = None
    # How busy the SMs, the tensor cores and the memory bandwidth were.
    sm_percent: Optional[float] = None
    tensor_percent: Optional[float] = None
    bandwidth_percent: Optional[float] = None
    # Energy is counted from the task's first reading.
    energy_joules: Optional[float] = None

    def joined(self, other: "GpuReading") -> "GpuReading":
        return dataclasses.replace(self, **{name: value for name, value in vars(other).items() if value is not None})

    def series(self, index: int) -> Dict[str, float]:
        return {f"gpu/{index}/{name}": value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Hello:
    """The agent's first message, sent again whenever its hardware changes. A status always follows it."""

    protocol: int
    agent_version: str
    hostname: str
    os: str
    platform: str
    cpus: int
    memory_bytes: int
    glibc: str = ""
    python: str = ""
    driver: str = ""
    cuda: str = ""
    gpus: List[GpuInfo] = field(default_factory=list)
    gpu_error: str = ""
    isolated: bool = False
    # The address that other nodes should use for this node, if its admin has set one.
    address: str = ""
    # IP addresses with prefix lengths, without loopback. The one that reaches the server is first.
    interfaces: List[str] = field(default_factory=list)
    # What `~` expands to in tasks, if that is the same for all tasks.
    home: str = ""
    # The engine is podman or docker, and the builder is buildah or docker.
    container_engine: str = ""
    image_builder: str = ""
    # What holds for each task on the node: any of memory, cpu, processes, gpus and accounts.
    enforced: List[str] = field(default_factory=list)


@dataclass(frozen=True)
class Status:
    """The agent's heartbeat, which it sends once a second."""

    wall_time: float
    cpu_percent: Optional[float] = None
    memory_used_bytes: Optional[float] = None
    gpus: Dict[str, GpuReading] = field(default_factory=dict)
    # For each occupied GPU's UUID, what occupies it. Only the server knows whether that is one of its tasks.
    occupied: Dict[str, str] = field(default_factory=dict)
    # This time is from the clock that the node uses for leases.
    sent_at: float = 0.0
    # The UUID of the GPU that the agent is benchmarking.
    checking: str = ""


@dataclass(frozen=True)
class Heard:
    """Confirms that the server has stored the status sent at `sent_at`. Leases are renewed from that time."""

    sent_at: float


@dataclass(frozen=True)
class Missing:
    """Tells the server that the agent does not have this attempt and will not start it."""

    attempt: str
    start_failure: str = ""


@dataclass(frozen=True)
class Gang:
    """A task's place among the ranks of its job. A job on one node is a gang of size 1."""

    rank: int
    size: int
    attempt_number: int
    master_address: str
    # This is 0 until rank 0 has chosen a port and started. The other ranks wait for that.
    master_port: int
    # The path may start with `~`. It is empty for a Metaflow step.
    output_path: str
    # A user chose the output path, so the task must not start without it.
    needs_output: bool = False
    # An earlier attempt has written to the output path.
    resumes: bool = False
    # Tells rank 0 that another rank is still building its environment.
    others_prepare: bool = False

    @property
    def may_start(self) -> bool:
        return bool(self.master_port) if self.rank else not self.others_prepare


@dataclass(frozen=True)
class Needs:
    """The environment or image that a node must prepare before it starts a task."""

    lock_key: str = ""
    import_paths: List[str] = field(default_factory=list)
    variables: Dict[str, str] = field(default_factory=dict)
    has_torch: bool = False
    image: str = ""
    # If this is set, the node first bakes `image` from this base and the lock, and pushes it.
    base_image: str = ""
    # Any torch that suits the node will do.
    any_torch: bool = False
    # The lock's id on the server.
    lock: int = 0
    # This is set if the lock has projects to install from the run's code.
    projects_digest: str = ""
    # Packages that Pooldeck needs in the task, if its environment lacks them.
    helpers: List[str] = field(default_factory=list)


@dataclass(frozen=True)
class Assignment:
    attempt: str
    command: List[str]
    env: Dict[str, str] = field(default_factory=dict)
    gpus: List[str] = field(default_factory=list)
    code_sha256: str = ""
    unix_account: str = ""
    grace_seconds: float = 30.0
    started: bool = False
    stop: bool = False
    gang: Optional[Gang] = None
    # A folder on the node to start in, instead of a new one. If it is missing, the account's home is used.
    start_in: str = ""
    time_limit_seconds: Optional[float] = None
    lease_seconds: Optional[float] = None
    needs: Optional[Needs] = None
    # The resources that the task requested.
    millicpus: int = 0
    memory_bytes: int = 0
    gpu_count: int = 0
    # The last batch that the server has stored. After a restore it may be lower than what was acknowledged.
    stored_seq: int = 0
    # The first automatic step number, so that steps continue from those of the task's earlier attempts.
    first_step: int = 0
    # An isolated node gives each user without a `unix_account` an account that has this id in its name.
    user_id: int = 0
    # The task fails if it cannot use its GPUs.
    checks_gpus: bool = False
    # More variables, whose values are masked in the output. They are sent only until the task has started.
    secrets: Dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Wanted:
    """Lists every attempt that the node should have. The agent stops any other."""

    assignments: List[Assignment]
    checks: List[Check] = field(default_factory=list)


@dataclass(frozen=True)
class Ack:
    """Tells the agent that a batch is finished with: it is stored or, if `rejected` is set, was refused for good."""

    attempt: str
    seq: int
    rejected: str = ""


Message = Union[Hello, Status, Conditions, Checked, Heard, Missing, Wanted, Ack, Enter]
_KINDS = {kind.__name__.lower(): kind for kind in get_args(Message)}


def dumps(message: Message) -> str:
    return json.dumps({"type": type(message).__name__.lower(), **vars(message)}, default=vars)


def loads(text: str) -> Optional[Message]:
    """Parse a message. Return None for a type that a later version added."""
    content = parse_object(text)
    kind = _KINDS.get(str(content.get("type")))
    return load(kind, content) if kind else None
