"""Writes an outbox or a spool through to its disk, so that a power cut costs about a second of it."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from pooldeck.delivery.segments import open_owned_file

SYNC_SECONDS = 1.0
_SYNCED = (".records", ".spool", ".content", ".label", ".json")


def start(folder: Path, until: threading.Event | None = None) -> None:
    """Sync on a thread until the folder is removed, or once more after `until` is set.

    A busy disk takes seconds, and no writer should wait for that.
    """
    threading.Thread(target=_keep_syncing, args=(folder, until or threading.Event()), daemon=True).start()


def _keep_syncing(folder: Path, until: threading.Event) -> None:
    sizes: dict[str, int] = {}
    is_last = False
    while not is_last:
        is_last = until.wait(SYNC_SECONDS)
        try:
            sizes = sync(folder, sizes)
        except FileNotFoundError:
            return
        except OSError:
            continue


def sync(folder: Path, synced_sizes: dict[str, int]) -> dict[str, int]:
    """Sync the files that are new or have grown. Return the sizes for the next call."""
    sizes = {}
    # A file's content sorts before its label.
    for path in sorted(path for path in folder.iterdir() if path.suffix in _SYNCED):
        with contextlib.suppress(FileNotFoundError):  # The file has been delivered.
            sizes[path.name] = path.lstat().st_size
            if sizes[path.name] != synced_sizes.get(path.name):
                with open_owned_file(path) as file:
                    os.fsync(file.fileno())
    if sizes.keys() - synced_sizes.keys():
        sync_path(folder)
        sync_path(folder.parent)
    return sizes


def sync_path(path: Path) -> None:
    """Write a file or a folder through to its disk. A new file survives a power cut only once its folder is synced.

    The path may have gone meanwhile, and some file systems cannot sync a folder, so a failure is passed over.
    """
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
