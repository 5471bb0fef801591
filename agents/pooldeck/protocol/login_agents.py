"""The messages between the server and a login agent, which submits a pool's jobs from a cluster's login node.

The agent sends a `Report` every second and gets a `Reply`. Each states how things are, so any of them may be lost.
"""

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from pooldeck.protocol.entries import Enter

JOIN_ROUTE = "login-agents/"
REPORT_ROUTE = "login-agents/reports/"
# This error code means that a newer agent has taken over the pool.
REPLACED = "replaced"
MAX_NODES = 10_000

WAITING, STARTING, RUNNING, ENDED = PHASES = ("waiting", "starting", "running", "ended")
# These are the reasons for which an engine ends a job.
EVICTED, NODE_FAILED, TIMED_OUT, OUT_OF_MEMORY = "evicted", "node_failed", "timed_out", "out_of_memory"
START_FAILED = "start_failed"


@dataclass(frozen=True)
class Order:
    """A job to submit. The amounts are for each node, and 0 or an empty string leaves the choice to the engine."""

    key: str
    run_number: int
    variables: Dict[str, str] = field(default_factory=dict)
    image: str = ""
    nodes: int = 1
    gpus: int = 0
    millicpus: int = 0
    memory_bytes: int = 0
    gpu_models: List[str] = field(default_factory=list)
    grace_seconds: int = 30
    time_limit_seconds: Optional[int] = None
    queue: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    # The job is not from the pool's owner.
    is_guest: bool = False
    # The agent first builds this lock, or else any torch. A private index may need one of the project's secrets.
    lock: Optional[Dict[str, Any]] = None
    needs_torch: bool = False
    # The lock's projects are built from this code. `helpers` is as in an assignment's needs.
    code_sha256: str = ""
    helpers: List[str] = field(default_factory=list)
    secrets: Dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class JobReport:
    key: str
    phase: str = WAITING
    # The id that the engine's own tools show.
    engine_id: str = ""
    # The note tells the user why the job waits, or why the engine has ended it.
    note: str = ""
    end_reason: str = ""
    # These are the ranks that have exited, by their number.
    exit_codes: Dict[str, int] = field(default_factory=dict)
    # This is the end of what the job wrote outside its task's log.
    output: str = ""
    # If this is set, the engine will never take the job.
    refusal: str = ""
    # The agent was restarted before it had submitted the job.
    needs_order: bool = False


@dataclass(frozen=True)
class NodeGroup:
    """Nodes of one kind."""

    cpus: int
    memory_bytes: int
    # This gives each node's number of GPUs, by model.
    gpus: Dict[str, int]
    ready: List[str] = field(default_factory=list)
    unready: List[str] = field(default_factory=list)


@dataclass(frozen=True)
class ClusterCheck:
    check: str
    is_ok: bool
    detail: str


@dataclass(frozen=True)
class Cluster:
    platform: str
    groups: List[NodeGroup]
    takes_images: bool = False
    checks: List[ClusterCheck] = field(default_factory=list)
    # This is the version of the Python on which the agent builds environments.
    python: str = ""


@dataclass(frozen=True)
class Report:
    # This is random for each start of the agent.
    instance: str
    # The first report takes the pool over from any earlier agent.
    is_first: bool = False
    host: str = ""
    # This names the cluster, the account and the folder. An agent in another place would not find the pool's jobs.
    place: str = ""
    # This says why the engine cannot be used now.
    trouble: str = ""
    # These are left out while they have not changed.
    jobs: Optional[List[JobReport]] = None
    cluster: Optional[Cluster] = None


@dataclass(frozen=True)
class Reply:
    # The key marks the pool's jobs in the engine.
    pool_key: str
    settings: Dict[str, Any]
    orders: List[Order] = field(default_factory=list)
    # The agent stops the jobs with these keys, and then forgets them.
    cancel: List[str] = field(default_factory=list)
    entries: List[Enter] = field(default_factory=list)
