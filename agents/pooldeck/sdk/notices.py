"""The SDK tells the user what went wrong, once, and never raises into their code."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, TypeVar

from pooldeck.errors import PooldeckError

F = TypeVar("F", bound=Callable[..., Any])

MOST_WARNINGS = 100
_warned: set[str] = set()


def say(message: str) -> None:
    # Not through `warnings`, which a user's settings may turn into exceptions.
    with contextlib.suppress(Exception):
        sys.stderr.write(f"pooldeck: {message}\n")


def warn_once(message: str, about: str = "") -> None:
    key = about or message
    if key not in _warned and len(_warned) < MOST_WARNINGS:
        _warned.add(key)
        say(message if len(_warned) < MOST_WARNINGS else "Further warnings are left out.")


def report(what: str, error: Exception) -> None:
    if isinstance(error, PooldeckError):
        warn_once(str(error))
    else:
        cause = error if isinstance(error, OSError) else repr(error)
        warn_once(f"{what} failed, and the script goes on: {cause}", about=f"{what} {type(error)}")


def never_raises(function: F) -> F:
    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            report(f"`{function.__name__}`", error)
            return None

    return guarded  # type: ignore[return-value]
