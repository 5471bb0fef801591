"""What `evaluate` returns, and what a failure on a worker becomes in the caller."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Dict, Iterator

from pooldeck.errors import PooldeckError


class _Score(str):
    """A metric's name, which prints with its value: Orca's loop over a result expects that."""

    result: Any

    def __str__(self) -> str:
        return f"{self:s}: {self.result}"

    def __format__(self, spec: str) -> str:
        return format(str.__str__(self), spec)


class Scores(Dict[str, Any]):
    def __iter__(self) -> Iterator[str]:
        for name, value in self.items():
            score = _Score(name)
            score.result = value
            yield score


class WorkerTraceback(Exception):
    """The cause of a worker's exception, so that its frames are printed above the caller's."""


def exception_of(report: dict[str, Any]) -> Exception:
    """Of the worker's own class, if that is loaded here. Nothing is unpickled or imported for it."""
    error: Exception = PooldeckError(f"{report['type']}: {report['message']}")
    with contextlib.suppress(Exception):
        kind: Any = functools.reduce(getattr, report["type"].split("."), sys.modules[report["module"]])
        if issubclass(kind, Exception):
            error = kind(report["message"])
    error.__cause__ = WorkerTraceback(f"on worker {report['rank']} ({report['host']})\n{report['traceback'].rstrip()}")
    return error
