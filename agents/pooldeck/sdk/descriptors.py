"""Guards the SDK's file descriptors, since a script may close them and reuse their numbers."""

from __future__ import annotations

import os
import weakref
from typing import Optional, Tuple

Identity = Optional[Tuple[int, int]]


def identity(descriptor: int) -> Identity:
    """Return a value that is the same for all descriptors of one file, or None for a closed descriptor."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Descriptors:
    """A set of descriptors. They close when this object is freed, so never while a thread is about to use one."""

    def __init__(self) -> None:
        self._identities: dict[int, Identity] = {}
        weakref.finalize(self, _close_all, self._identities).atexit = False

    def keep(self, descriptor: int) -> int:
        """Take over a descriptor and return its new number. That is above 2, in case the script lacks 0, 1 or 2."""
        import fcntl

        try:
            moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
        finally:
            os.close(descriptor)
        self._identities[moved] = identity(moved)
        return moved

    def is_intact(self, descriptor: int) -> bool:
        return descriptor in self._identities and identity(descriptor) == self._identities[descriptor]

    def are_intact(self) -> bool:
        return all(map(self.is_intact, list(self._identities)))

    def close(self, *descriptors: int) -> None:
        _close_all({one: self._identities.pop(one) for one in set(descriptors) if one in self._identities})


def _close_all(identities: dict[int, Identity]) -> None:
    for descriptor, known in identities.items():
        if identity(descriptor) == known:
            os.close(descriptor)
