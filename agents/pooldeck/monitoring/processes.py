"""Finds every process that a task has started, even one that has detached itself."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A higher limit slows down the programs that close every possible descriptor.
OPEN_FILES = 65_536
_LINUX = sys.platform.startswith("linux")


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    group: int
    cpu_seconds: float
    resident_bytes: int
    zombie: bool


def adopt_orphans() -> None:
    """Have the kernel make this process the parent of its descendants' orphans. Linux only."""
    if _LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent(signal_number: int = signal.SIGTERM) -> None:
    """Have the kernel signal this process when its parent has died. Linux only."""
    if _LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal_number), 0, 0, 0)


def raise_limits() -> None:
    """Allow all the locked memory that this account may have, for InfiniBand, and enough files for data loaders."""
    import resource

    unlimited = resource.RLIM_INFINITY
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (unlimited, unlimited))
    for kind, wanted in ((resource.RLIMIT_MEMLOCK, unlimited), (resource.RLIMIT_NOFILE, OPEN_FILES)):
        soft, hard = resource.getrlimit(kind)
        raised = hard if wanted == unlimited else wanted if hard == unlimited else min(wanted, hard)
        if soft != unlimited and soft < raised:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(kind, (raised, hard))


def raise_oom_score(score: int) -> None:
    """Make the kernel more willing to kill this process when memory runs out. Any account may raise its score."""
    path = Path("/proc/self/oom_score_adj")
    with contextlib.suppress(OSError):
        if score and score > int(path.read_text()):
            path.write_text(str(score))


def send(processes: list[Process], signal_number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signal_number)


class ProcessTree:
    def __init__(self, launcher_pid: int, adopts: bool = True) -> None:
        """Track a launcher's processes. If `adopts` is False, orphans are not found, only current descendants."""
        self.launcher_pid = launcher_pid
        self.adopts = adopts
        self._foreign_pids: set[int] = set()
        self._container: tuple[int, ...] = ()

    def include(self, pid: int, parent: int) -> None:
        """Add a container's first process, which is a daemon's child. The parent's pid guards against pid reuse."""
        self._container, self._foreign_pids = (pid, parent), set()

    def members(self) -> list[Process]:
        return self._select(read_proc(_all_pids()) if _LINUX else read_ps())

    def sample_members(self) -> list[Process]:
        """Return the members faster, by skipping known foreign processes, of which a node may have thousands."""
        if not _LINUX:
            return self.members()
        pids, container = _all_pids(), self._container
        members = self._select(read_proc(pids - self._foreign_pids))
        self._foreign_pids = pids - {process.pid for process in members} if container == self._container else set()
        return members

    def _select(self, table: list[Process]) -> list[Process]:
        children = defaultdict(list)
        for process in table:
            children[process.parent].append(process)
        if not self.adopts:
            unvisited = [p for p in table if p.pid == self.launcher_pid]
        elif _LINUX:
            unvisited = children[os.getpid()] + [p for p in table if (p.pid, p.parent) == self._container]
        else:
            # Without adoption, the launcher's process group is the only trace of an orphan.
            unvisited = [p for p in table if p.group == self.launcher_pid]
        found = {}
        while unvisited:
            process = unvisited.pop()
            found[process.pid] = process
            unvisited += children.pop(process.pid, [])
        return [process for process in found.values() if process.pid != os.getpid()]


def proportional_bytes(process: Process) -> int:
    """Return a process's memory with shared pages divided among their users (PSS), or else its resident size."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^Pss: +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_bytes(), re.MULTILINE):
            return 1024 * int(found[1])
    return process.resident_bytes


def _all_pids() -> set[int]:
    return {int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit()}


def read_proc(pids: set[int]) -> list[Process]:
    ticks, page_bytes = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
    table = []
    for pid in pids:
        try:
            # The name is in brackets, and may itself contain spaces and brackets.
            stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            continue
        if stat:
            # This is the process's own time plus that of the children it has reaped.
            cpu_seconds = sum(map(int, stat[11:15])) / ticks
            resident_bytes = int(stat[21]) * page_bytes
            table.append(Process(pid, int(stat[1]), int(stat[2]), cpu_seconds, resident_bytes, stat[0] == b"Z"))
    return table


def read_ps() -> list[Process]:
    command = ["ps", "-A", "-o", "pid=,ppid=,pgid=,time=,rss=,state="]
    table = []
    for row in subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines():
        pid, parent, group, cpu_time, resident_kb, state = row.split()
        days, _, clock = cpu_time.rpartition("-")
        seconds = sum(float(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))
        seconds += int(days or 0) * 86400
        table.append(Process(int(pid), int(parent), int(group), seconds, int(resident_kb) * 1024, "Z" in state))
    return table


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
