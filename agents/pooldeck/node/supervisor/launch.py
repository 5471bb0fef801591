"""The instructions that a supervisor reads on stdin. They contain the task's token, so they never go to disk."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Dict, List, Optional

from pooldeck.protocol.accounts import Account
from pooldeck.protocol.messages import Gang


@dataclass(frozen=True)
class Container:
    engine: str
    name: str
    # These words go before a command in the container, to give it the secrets.
    wrapper: List[str] = field(default_factory=list)


@dataclass(frozen=True)
class Cgroup:
    # This has the task's folder for each controller. In v2, they are all the same.
    folders: Dict[str, str]
    is_v2: bool
    # 0 means no limit.
    memory_bytes: int
    millicpus: int
    # Each is the major and the minor of a character device.
    denied_devices: List[List[int]] = field(default_factory=list)
    # A task without a limit of its own still leaves the system some memory.
    ceiling_bytes: int = 0


@dataclass(frozen=True)
class Launch:
    command: List[str]
    work_dir: str
    env: Dict[str, str] = field(default_factory=dict)
    gpus: List[str] = field(default_factory=list)
    grace_seconds: float = 30.0
    account: Optional[Account] = None
    # Here the gang's output path is absolute, and its port is set.
    gang: Optional[Gang] = None
    # The task starts in the first of these that the account can enter, or else in `work_dir`.
    start_in: List[str] = field(default_factory=list)
    time_limit_seconds: Optional[float] = None
    has_lease: bool = False
    # The supervisor locks these files, so that the task's environment is not evicted.
    environment_locks: List[str] = field(default_factory=list)
    # The folder of the built projects, which are copied into `work_dir`.
    projects: str = ""
    # If this is set, `command` runs the container engine, which switches to the account itself.
    container: Optional[Container] = None
    first_step: int = 0
    # Save the output folder as files of the run, since it would vanish with the container.
    keeps_output: bool = False
    # On an engine, how long the last files wait for the server. If None, an agent sends them after the end.
    patience_seconds: Optional[float] = None
    # Files that cannot be delivered after the task's exit are moved to this folder, for a login node's agent.
    handover_folder: str = ""
    # The task does not start unless CUDA sees this many GPUs.
    required_gpus: int = 0
    cgroup: Optional[Cgroup] = None
    # This is the task's oom_score_adj.
    oom_score: int = 0
    # These values are masked in the task's output.
    secrets: List[str] = field(default_factory=list, repr=False)

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()
