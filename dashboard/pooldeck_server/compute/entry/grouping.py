"""Finds the ranks among a gang's Python processes, groups those that are at the same place, and says where that is."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from pooldeck.protocol.entries import PythonProcess, Stacks, Thread

NAMED_PLACES = 4
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|^<")
_COLLECTIVE = re.compile(
    r"all_\w+|\w*barrier|broadcast\w*|reduce\w*|gather\w*|scatter\w*|i?send|i?recv|init_process_group"
)
# Each has the end of a path, a function's name if only that one counts, and the words for a frame there.
_PLACES = (
    ("torch/utils/data/dataloader.py", "", "the data loader"),
    ("torch/cuda/__init__.py", "synchronize", "cuda.synchronize"),
    ("torch/serialization.py", "save", "torch.save"),
    ("torch/serialization.py", "load", "torch.load"),
    ("torch/autograd/__init__.py", "backward", "backward"),
)


class TaskStacks(NamedTuple):
    name: str
    rank: int
    place: str
    stacks: Stacks


class _Member(NamedTuple):
    # This is None for a launcher, a data loader's worker and the like.
    rank: int | None
    task: TaskStacks
    process: PythonProcess


@dataclass(frozen=True)
class Group:
    title: str
    ranks: list[int]
    places: list[str]
    threads: list[Thread]


@dataclass(frozen=True)
class Analysis:
    summary: str
    groups: list[Group] = field(default_factory=list)
    others: list[Group] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def analyse(tasks: Sequence[TaskStacks]) -> Analysis:
    members = [member for task in tasks for member in _members(task)]
    problems = [f"{task.name} on {task.place}: {task.stacks.error}" for task in tasks if task.stacks.error]
    unread = [one for one in members if one.rank is not None and not one.process.threads]
    problems += [f"Rank {one.rank} on {one.task.place}: {one.process.error or 'It has no stack.'}" for one in unread]
    readable = [one for one in members if one.process.threads]
    ranks, others = [one for one in readable if one.rank is not None], [one for one in readable if one.rank is None]
    clauses = [_sentence(some) for some in _odd_first(ranks, _doing)]
    if len(clauses) > NAMED_PLACES:
        clauses[NAMED_PLACES - 1 :] = ["the others are elsewhere"]
    clauses += [f"{len(problems):,} could not be read"] * bool(problems and ranks)
    summary = f"{_capital(', '.join(clauses))}." if ranks else " ".join(problems[:3]) or "No stack could be read."
    of_ranks, of_others = ([_group(some) for some in _odd_first(chosen, _whole_stack)] for chosen in (ranks, others))
    return Analysis(summary, of_ranks, of_others, problems)


def _members(task: TaskStacks) -> list[_Member]:
    processes = sorted(task.stacks.processes, key=lambda one: one.pid)
    by_pid = {one.pid: one for one in processes}
    # A rank's own children inherit its variables.
    workers = [
        one
        for one in processes
        if one.local_rank is not None and getattr(by_pid.get(one.parent), "local_rank", None) != one.local_rank
    ]
    if workers and all(one.local_rank for one in workers):
        # Lightning's first process is rank 0, and starts the others.
        workers = [*(one for one in processes if one.pid == workers[0].parent), *workers]
    if not workers:
        tops = [one for one in processes if one.parent not in by_pid]
        spawning = {one.pid for one in tops if _has_frame(one, "torch/multiprocessing/spawn.py")}
        workers = [one for one in processes if one.parent in spawning] or tops
    workers.sort(key=lambda one: one.local_rank or 0)
    ranks = {
        one.pid: task.rank * len(workers) + number if one.rank is None else one.rank
        for number, one in enumerate(workers)
    }
    return [_Member(ranks.get(one.pid), task, one) for one in processes]


def _has_frame(process: PythonProcess, ending: str) -> bool:
    return any(frame.file.endswith(ending) for thread in process.threads[:1] for frame in thread.frames)


def _whole_stack(member: _Member) -> object:
    # Each node has the code in a folder of its own.
    return tuple((one.function, PurePosixPath(one.file).name, one.line) for one in member.process.threads[0].frames)


def _collective(member: _Member) -> str:
    frames = member.process.threads[0].frames
    of_torch = (one.function for one in reversed(frames) if "torch/distributed/" in one.file)
    return next(filter(_COLLECTIVE.fullmatch, of_torch), "")


def _doing(member: _Member) -> str:
    frames = member.process.threads[0].frames
    known = (
        words
        for frame in frames
        for ending, function, words in _PLACES
        if frame.file.endswith(ending) and function in ("", frame.function)
    )
    own = next((one for one in frames if not _LIBRARY.search(one.file)), frames[0] if frames else None)
    in_code = f"{own.function} ({PurePosixPath(own.file).name}:{own.line})" if own else "compiled code"
    return _collective(member) or next(known, in_code)


def _odd_first(members: Sequence[_Member], key: Callable[[_Member], object]) -> list[list[_Member]]:
    """Put small groups first. Of two that are as large, the one in a collective waits for the other."""
    alike = defaultdict(list)
    for member in sorted(members, key=lambda one: one.rank or 0):
        alike[key(member)].append(member)
    return sorted(alike.values(), key=lambda some: (len(some), bool(_collective(some[0]))))


def _sentence(some: list[_Member]) -> str:
    first = some[0]
    # A thread that waits for a GPU or for NCCL spins, so it only looks active.
    waits = bool(_collective(first)) or not any(one.process.threads[0].is_active for one in some)
    if len(some) == 1:
        subject = f"process {first.process.pid}" if first.rank is None else f"rank {first.rank}"
        return f"{subject} {'waits' if waits else 'is'} in {_doing(first)}"
    subject = f"{len(some):,} {'processes' if first.rank is None else 'ranks'}"
    return f"{subject} {'wait' if waits else 'are'} in {_doing(first)}"


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _group(some: list[_Member]) -> Group:
    places = list(dict.fromkeys(f"{one.task.name} on {one.task.place}" for one in some))
    ranks = [one.rank for one in some if one.rank is not None]
    return Group(_capital(_sentence(some)), ranks, places, some[0].process.threads)
