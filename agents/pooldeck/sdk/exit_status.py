"""Records this process's exit status, which Python does not pass to its exit handlers.

glibc's `on_exit` does pass it. Python has shut down by then, so the handlers must be functions of the C library.
`fputc(status, file)` takes exactly the arguments that `on_exit` passes.
"""

from __future__ import annotations

import ctypes
import functools
import os
import socket
import struct
from pathlib import Path
from typing import Any

from pooldeck.client import systems

_UNBUFFERED = 2


@functools.lru_cache(maxsize=None)
def _libc() -> Any:
    """Return the C library, or None if it has no `on_exit`, as on macOS, Windows and Alpine."""
    libc = None if systems.IS_WINDOWS else ctypes.CDLL(None)
    return libc if hasattr(libc, "on_exit") else None


def is_possible() -> bool:
    return _libc() is not None


def record(path: Path, peer: socket.socket | None, patience_seconds: float) -> bool:
    """At exit, write the status to `path` as one byte, and then wait for `peer` to hang up."""
    libc = _libc()
    if libc is None:
        return False
    # Exit handlers run in reverse order, so the wait is registered first.
    if peer:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(patience_seconds), 0))
        getattr(libc, "__cxa_atexit")(libc.fgetc, _stream(os.dup(peer.fileno()), b"r"), None)
    return libc.on_exit(libc.fputc, _stream(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), b"w")) == 0


def _stream(descriptor: int, mode: bytes) -> ctypes.c_void_p:
    libc = _libc()
    libc.fdopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fdopen(descriptor, mode))
    if not stream:
        raise OSError("The C library could not open a stream")
    libc.setvbuf(stream, None, _UNBUFFERED, 0)
    return stream
