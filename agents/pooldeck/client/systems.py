"""Has one way to do each of the small things in which Windows differs from Linux and macOS."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Callable

from pooldeck.errors import PooldeckError

IS_WINDOWS = sys.platform == "win32"
# With these, opening a file follows no link and waits for no pipe.
PLAIN_FILE = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def require_posix(what: str) -> None:
    if IS_WINDOWS:
        raise PooldeckError(f"{what} does not run on Windows itself. Use WSL, or a Linux machine.")


def after_fork(reset: Callable[[], None]) -> None:
    if not IS_WINDOWS:
        os.register_at_fork(after_in_child=reset)


def host_name() -> str:
    return os.environ.get("COMPUTERNAME", "") if IS_WINDOWS else os.uname().nodename


def description() -> str:
    if sys.platform == "win32":
        return (
            f"Windows {'.'.join(map(str, sys.getwindowsversion()[:3]))} {os.environ.get('PROCESSOR_ARCHITECTURE', '')}"
        )
    return f"{os.uname().sysname} {os.uname().release} {os.uname().machine}"


def user_id() -> int:
    """On Windows every file's owner is given as 0."""
    return 0 if IS_WINDOWS else os.geteuid()


if sys.platform == "win32":
    import _winapi
    import msvcrt

    _APPEND_AND_READ_SIZE, _SHARE_ALL, _OPEN_ALWAYS = 0x100084, 7, 4

    def open_to_append(path: Path) -> int:
        """The C library's O_APPEND seeks and then writes, so two processes could overwrite each other's records."""
        handle = _winapi.CreateFile(str(path), _APPEND_AND_READ_SIZE, _SHARE_ALL, 0, _OPEN_ALWAYS, 0, 0)
        return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)

else:

    def open_to_append(path: Path) -> int:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
