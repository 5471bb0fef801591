"""Counts the records that writers dropped and could not report. The file is preallocated, for a full disk's sake."""

from __future__ import annotations

import contextlib
import os
import struct
from pathlib import Path

from pooldeck.delivery.segments import open_owned_file

_SLOT = struct.Struct("<I")
_SLOTS = 1024


def create(folder: Path) -> Path:
    path = folder / "unreported"
    # Never write through a link: a supervisor may be root, and another task may share the folder's account.
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        file.write(bytes(_SLOT.size * _SLOTS))
    return path


def note(folder: Path, count: int) -> None:
    """Store this process's count, in a slot chosen by its pid."""
    with contextlib.suppress(OSError), (folder / "unreported").open("r+b", buffering=0) as file:
        file.seek(_SLOT.size * (os.getpid() % _SLOTS))
        file.write(_SLOT.pack(min(count, 2**32 - 1)))


def total(folder: Path) -> int:
    """Return the sum of all counts. Call this once the writers have exited."""
    with contextlib.suppress(OSError, struct.error), open_owned_file(folder / "unreported") as file:
        return sum(count for (count,) in _SLOT.iter_unpack(file.read(_SLOT.size * _SLOTS)))
    return 0
