"""Lets hosts tell each other things through a file system that they share, such as NFS or Lustre.

A host caches a file's size, and that a name does not exist, for up to a minute. But it checks a folder each time that
it lists it. So each message is a file with a new name, which is renamed into place and found by listing its folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import threading
import time
from pathlib import Path
from typing import IO, Iterable, Iterator

from pooldeck.client import systems
from pooldeck.client.file_locks import NO_LOCKS, lock_for_process

DRAFT_SUFFIX = ".draft"
LOCAL = "local"
_LOCAL_KINDS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "rootfs", "overlay")

_domains: dict[tuple[int, int], str] = {}


def new_id() -> str:
    return os.urandom(8).hex()


def host_id() -> str:
    return digest(systems.host_name())


def lock_domain(folder: Path) -> str:
    """Return an id that two processes share only if they certainly see each other's locks in that folder.

    They do on a local disk, and through one mount of one kernel, provided that it has locks at all.
    """
    key = (folder.stat().st_dev, os.getpid())
    if key not in _domains:
        _domains[key] = LOCAL if _is_local(folder) else _network_domain(folder, *key)
    return _domains[key]


def _is_local(folder: Path) -> bool:
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return True
    kinds = {words[1].replace("\\040", " "): words[2] for words in map(str.split, lines) if len(words) > 2}
    real = folder.resolve()
    return next((kinds[str(path)] for path in (real, *real.parents) if str(path) in kinds), "ext4") in _LOCAL_KINDS


def _network_domain(folder: Path, device: int, pid: int) -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    kernel = boot.read_text() if boot.exists() else systems.host_name()
    return digest(f"{kernel} {device} {0 if _can_lock(folder) else pid}")


def _can_lock(folder: Path) -> bool:
    path = folder / f"{new_id()}{DRAFT_SUFFIX}"
    try:
        with path.open("wb") as file:
            lock_for_process(file, wait=False)
    except OSError as error:
        return error.errno not in NO_LOCKS
    finally:
        discard(path)
    return True


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def list_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (this is polled, and paths cost more)
    except (FileNotFoundError, NotADirectoryError):
        return []


def refresh(folder: Path) -> None:
    """Make hosts read a folder again. NFS 3 misses a change that came in the same clock tick as the one before it."""
    with contextlib.suppress(OSError):
        os.utime(folder)


def discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that only this account can read, and that appears whole or not at all."""
    # On Lustre, a rename from one folder to another takes a lock on the whole file system.
    draft = path.with_name(f"{path.name}.{new_id()}{DRAFT_SUFFIX}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            yield file
        draft.replace(path)
    except BaseException:
        discard(draft)
        raise


class Pulse:
    """Shows other hosts that this process is alive, which neither a lock nor a pid can do.

    For as long as its `with` block lasts, it replaces the empty file `PREFIX.N` with `PREFIX.N+1` at each interval.
    """

    def __init__(self, folder: Path, prefix: str, interval_seconds: float, is_late: bool = False) -> None:
        """With `is_late`, the first file comes only after an interval, so that short work costs nothing."""
        self._is_late = is_late
        self._paths = (folder / f"{prefix}.{number}" for number in itertools.count())
        self._interval_seconds = interval_seconds
        self._path: Path | None = None
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Pulse:
        if not self._is_late:
            self._beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()
        if self._path:
            discard(self._path)

    def _run(self) -> None:
        while not self._is_over.wait(self._interval_seconds):
            self._beat()

    def _beat(self) -> None:
        path = next(self._paths)
        with contextlib.suppress(OSError):
            # A rename needs no space, and a listing always shows one of its two names.
            if self._path:
                with contextlib.suppress(FileNotFoundError):
                    self._path = self._path.rename(path)
                    os.utime(path)
                    return
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._path = path


class Ages:
    """Measures for how long names have been listed, on this host's clock, since the hosts' clocks may differ."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}

    def update(self, names: Iterable[str]) -> dict[str, float]:
        """Take the current listing, and return each name's age in seconds."""
        now = time.monotonic()
        self._first_seen = first_seen = {name: self._first_seen.get(name, now) for name in names}
        return {name: now - seen_at for name, seen_at in first_seen.items()}
