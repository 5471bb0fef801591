"""The socket on which a supervisor lets its agent into the task. Only the supervisor knows how the task was started."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import List

from pooldeck.monitoring import processes
from pooldeck.node.supervisor import accounts
from pooldeck.node.supervisor.launch import Launch
from pooldeck.node.supervisor.task_cgroup import TaskCgroup

CLOSED = "The task has ended, or was started by an agent that could not enter tasks."
TRACER_VARIABLE = "POOLDECK_TRACER"
_IS_LINUX = sys.platform.startswith("linux")


@dataclass(frozen=True)
class Inside:
    """What an entry needs to know of the task. The launch has the variables that the task really got."""

    launch: Launch
    work_dir: str
    pids: List[int]  # noqa: UP006 (read at run time, on Python 3.8)
    parents: List[int]  # noqa: UP006


def _address(attempt: str) -> str:
    # An abstract name needs no folder that both ends can see. On macOS, the temporary folder is the user's own.
    return f"\0pooldeck-{attempt}" if _IS_LINUX else str(Path(tempfile.gettempdir(), attempt))


def _is_own_account(connection: socket.socket) -> bool:
    """Any account can use an abstract name, so each end checks the other."""
    if not _IS_LINUX:
        return True
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] == os.getuid()


def connect(attempt: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(_address(attempt))
        if not _is_own_account(connection):
            raise ConnectionRefusedError
    except OSError:
        connection.close()
        raise
    return connection


def listen(attempt: str) -> socket.socket | None:
    listener = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        listener.bind(_address(attempt))
        listener.listen()
        return listener
    listener.close()
    return None


def admit(listener: socket.socket, launch: Launch, work_dir: str, tree: processes.ProcessTree) -> None:
    """Hand a connection to a new process. As the supervisor's child, that ends with the task."""
    with contextlib.suppress(OSError), listener.accept()[0] as connection:
        if not _is_own_account(connection):
            return
        members = tree.members()
        inside = Inside(launch, work_dir, [one.pid for one in members], [one.parent for one in members])
        command = [sys.executable, "-m", "pooldeck.node.entry", str(connection.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[connection.fileno()])
        # The supervisor reaps all its children itself.
        process.returncode = 0
        assert process.stdin
        with process.stdin:
            process.stdin.write(json.dumps(dataclasses.asdict(inside)).encode())


def join_task(launch: Launch, work_dir: str) -> None:
    """Make a new process the task's. It switches account before it changes folder, so root's rights are not used."""
    if launch.cgroup:
        TaskCgroup(launch.cgroup).join()
    processes.raise_oom_score(launch.oom_score)
    if launch.container is None:
        if launch.account:
            accounts.become(launch.account)
        os.chdir(work_dir)


def tracing_variables(launch: Launch) -> dict[str, str]:
    """Let py-spy read the task where Yama restricts that to ancestors, as on Ubuntu. Root needs no permission."""
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if launch.container or os.getuid() == 0 or not scope.exists() or scope.read_text().strip() != "1":
        return {}
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("tracing")), launch.env.get("PYTHONPATH")]))
    return {TRACER_VARIABLE: str(os.getpid()), "PYTHONPATH": path}
