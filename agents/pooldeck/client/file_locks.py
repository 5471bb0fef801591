"""Locks on open files, which end with their process. They work alike on Linux, macOS and Windows."""

from __future__ import annotations

import errno
import sys
import time
from typing import IO, Any

# Lustre without its `flock` option, and NFS without its lock service, answer a request for a lock with one of these.
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def try_lock(file: IO[Any], is_shared: bool = False) -> bool:
    """Return False if another process has the lock. Where the file system has no locks, everyone gets it."""
    try:
        lock_or_raise(file.fileno(), is_shared)
    except OSError as error:
        if isinstance(error, BlockingIOError):
            return False
        if error.errno not in NO_LOCKS:
            raise
    return True


def lock(file: IO[Any], is_shared: bool = False) -> None:
    while not try_lock(file, is_shared):
        time.sleep(0.1)


if sys.platform == "win32":
    import ctypes
    import msvcrt

    def lock_or_raise(descriptor: int, is_shared: bool = False, waits: bool = False) -> None:
        # Windows bars others from reading what is locked, so the lock is on a byte far past the file's end.
        place = (ctypes.c_uint64 * 4)(0, 0, 2**62, 0)
        handle, flags = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), 2 * (not is_shared) + (not waits)
        if not ctypes.windll.kernel32.LockFileEx(handle, flags, 0, 1, 0, place):
            raise BlockingIOError(errno.EAGAIN, "The file is locked")

    def lock_for_process(file: IO[Any], wait: bool) -> None:
        lock_or_raise(file.fileno(), waits=wait)

else:
    import fcntl

    def lock_for_process(file: IO[Any], wait: bool) -> None:
        """Unlike flock, lockf is not inherited, so a forked worker that outlives its script does not keep the lock."""
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def lock_or_raise(descriptor: int, is_shared: bool = False, waits: bool = False) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | (0 if waits else fcntl.LOCK_NB))
