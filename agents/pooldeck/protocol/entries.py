"""What a user may ask of a running task. docs/internals/protocol.md describes how the request travels."""

from dataclasses import dataclass, field
from typing import List, Optional

EXEC, SHELL, FORWARD, NOTEBOOK, STACKS = KINDS = ("exec", "shell", "forward", "notebook", "stacks")
SOCKET_PATH = "ws/entries/"
# The server sends this text when both ends are connected. All else on an entry's socket is binary.
READY = "ready"
NOTEBOOK_TOKEN_VARIABLE = "JUPYTER_TOKEN"
# Jupyter listens on this Unix socket in the task's folder.
NOTEBOOK_SOCKET = ".pooldeck-notebook.sock"
DEFAULT_IDLE_SECONDS = 3600
STACKS_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Enter:
    """Asks a node to open an entry. The server repeats it until the node has answered."""

    id: str
    attempt: str
    kind: str
    command: List[str] = field(default_factory=list)
    # This is the value of TERM. If it is set, the command gets a terminal.
    terminal: str = ""
    port: int = 0
    # On an engine, these name the job and the task's machine.
    job: str = ""
    host: str = ""


@dataclass(frozen=True)
class Frame:
    function: str
    file: str
    line: int


@dataclass(frozen=True)
class Thread:
    name: str
    is_active: bool
    # The innermost frame is first.
    frames: List[Frame]


@dataclass(frozen=True)
class PythonProcess:
    pid: int
    # This is the nearest Python process above it.
    parent: int
    # A launcher has set these for the process. `rank` is known only under torchrun.
    local_rank: Optional[int] = None
    rank: Optional[int] = None
    # The main thread is first.
    threads: List[Thread] = field(default_factory=list)
    error: str = ""


@dataclass(frozen=True)
class Stacks:
    processes: List[PythonProcess] = field(default_factory=list)
    error: str = ""
