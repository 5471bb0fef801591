"""Learns how the interpreter is ending, and says it as an attempt's end."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import traceback
from types import FrameType
from typing import Any, Callable, NoReturn

from pooldeck.protocol.batch import Ended
from pooldeck.sdk import secrets

TRACEBACK_CHARS = 16_000

_watched_pid: int | None = None
_ending: Ended | None = None


def of_code(code: object) -> Ended:
    if code is None or code == 0:
        return Ended("exited", exit_code=0)
    if isinstance(code, int):
        return Ended("exited", exit_code=code % 2**32, message=f"Exited with code {code}.")
    return Ended("exited", exit_code=1, message=secrets.masked(str(code))[:1000])


def of_exception(error: BaseException | None) -> Ended:
    if error is None or isinstance(error, SystemExit):
        return of_code(error and error.code)
    if isinstance(error, KeyboardInterrupt):
        return Ended("cancelled", signal="SIGINT")
    text = secrets.masked("".join(traceback.format_exception(type(error), error, error.__traceback__)))
    # A syntax error's place comes first, indented.
    summary = next(line for line in traceback.format_exception_only(type(error), error) if not line.startswith(" "))
    message = secrets.masked(summary).strip().splitlines()[0][:1000]
    return Ended("raised", message=message, stderr_tail=text[-TRACEBACK_CHARS:].rstrip())


def watch(on_exit: Callable[[Ended], None]) -> None:
    """Call `on_exit` when this process ends in an orderly way, once however often this is called."""
    global _watched_pid
    if _watched_pid is None:
        _hook_exceptions()
        _hook_exit()
        atexit.register(_at_exit, on_exit)
    util = sys.modules.get("multiprocessing.util")
    if _watched_pid != os.getpid() and util and util.process.parent_process():
        # A forked worker leaves through os._exit, and runs only these.
        start = util.process.BaseProcess._bootstrap.__code__
        frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is start]
        util.Finalize(None, lambda: on_exit(_of_worker(frames)), exitpriority=0)
    _watched_pid = os.getpid()


def _of_worker(frames: list[FrameType]) -> Ended:
    """Before Python 3.12.4 its exception is still under way. Since then, only its frame has the outcome."""
    error = sys.exc_info()[1]
    return of_exception(error) if error or not frames else of_code(frames[0].f_locals.get("exitcode"))


def _at_exit(on_exit: Callable[[Ended], None]) -> None:
    if _ending is None and (multiprocessing := sys.modules.get("multiprocessing")):
        # Python would wait for these a moment later, and they may still be logging.
        for worker in multiprocessing.active_children():
            if not worker.daemon:
                worker.join()
    on_exit(_ending or of_code(0))


def _hook_exceptions() -> None:
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        global _ending
        # At a prompt, the session goes on.
        if not hasattr(sys, "ps1"):
            _ending = of_exception(error)
        earlier(kind, error, trace)

    sys.excepthook = hook


class _Exiting:
    """Rides on a SystemExit, of which Python tells no hook. If that is caught, running code drops it."""

    def __init__(self, code: object) -> None:
        global _ending
        _ending = self._ending = of_code(code)

    def __del__(self) -> None:
        global _ending
        if _ending is self._ending and sys._getframe().f_back:
            _ending = None


def _hook_exit() -> None:
    earlier = sys.exit

    @functools.wraps(earlier)
    def hook(code: Any = None) -> NoReturn:
        try:
            earlier(code)
        except SystemExit as error:
            if code:
                error.pooldeck_exiting = _Exiting(code)  # type: ignore[attr-defined]
            raise

    sys.exit = hook
