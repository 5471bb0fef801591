"""Reads the stacks of a task's Python processes with py-spy, which needs no help from them."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pooldeck.node.supervisor.entrance import Inside
from pooldeck.protocol.entries import STACKS_BYTES, Frame, PythonProcess, Stacks, Thread

MAX_PROCESSES, MAX_THREADS, MAX_FRAMES = 128, 16, 100
DUMP_SECONDS = 10
# These wait for the task's own processes, and say nothing about why it is stuck.
_HELPER = re.compile(rb"pooldeck\.(node\.entry|sdk)|resource_tracker|compile_worker")


def dump(inside: Inside, py_spy: str) -> Stacks:
    if not os.access(py_spy, os.X_OK):
        return Stacks(error="py-spy is missing on the node. Install Pooldeck there again, which brings it.")
    parents = dict(zip(inside.pids, inside.parents))
    pythons = set(filter(_is_python, parents))

    def lineage(pid: int) -> list[int]:
        above = lineage(parents[pid]) if parents[pid] in parents else []
        return [*above, *([parents[pid]] if parents[pid] in pythons else [])]

    # The ranks are near the top, and each may have dozens of data loaders below it.
    chosen = sorted(pythons, key=lambda pid: (len(lineage(pid)), pid))[:MAX_PROCESSES]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda pid: _read(py_spy, pid, [0, *lineage(pid)][-1]), chosen))
    size_bytes, kept = 0, []
    for process in found:
        size_bytes += len(json.dumps(dataclasses.asdict(process)))
        kept += [process] if size_bytes < STACKS_BYTES else []
    return Stacks(kept, "" if kept else "It has no Python process.")


def _proc(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def _is_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        is_python = "python" in Path(os.readlink(f"/proc/{pid}/exe")).name or b"libpython" in _proc(pid, "maps")
        return is_python and not _HELPER.search(_proc(pid, "cmdline"))
    return False


def _read(py_spy: str, pid: int, parent: int) -> PythonProcess:
    env = dict(entry.partition(b"=")[::2] for entry in _proc(pid, "environ").split(b"\0"))
    local_rank, rank = (int(env[name]) if env.get(name, b"").isdigit() else None for name in (b"LOCAL_RANK", b"RANK"))
    process = PythonProcess(pid, parent, local_rank, rank if b"TORCHELASTIC_RUN_ID" in env else None)
    error = ""
    # Pausing a process would hang on one that is stuck in a driver. Without that, a busy one may need a second try.
    for _ in range(3):
        try:
            command = [py_spy, "dump", "--json", "--nonblocking", "--full-filenames", f"--pid={pid}"]
            done = subprocess.run(command, capture_output=True, timeout=DUMP_SECONDS, errors="replace")
        except subprocess.TimeoutExpired:
            return dataclasses.replace(process, error=f"py-spy got no answer in {DUMP_SECONDS} s.")
        if not done.returncode:
            return dataclasses.replace(process, threads=_threads(pid, json.loads(done.stdout)))
        error = " ".join(done.stderr.split())[:300]
    if "ermission" in error:
        error = (
            "The node does not let this account read a process. An admin can set kernel.yama.ptrace_scope to 1 or 0."
        )
    return dataclasses.replace(process, error=error)


def _threads(pid: int, traces: list[dict]) -> list[Thread]:
    # py-spy lists the newest thread first.
    traces.reverse()
    ordered = sorted(traces, key=lambda one: one["os_thread_id"] != pid and one["thread_name"] != "MainThread")
    return [
        Thread(
            (trace["thread_name"] or f"Thread {trace['os_thread_id']}")[:200],
            trace["active"],
            [Frame(one["name"][:200], one["filename"][-300:], one["line"]) for one in trace["frames"][:MAX_FRAMES]],
        )
        for trace in ordered[:MAX_THREADS]
    ]
