"""Stores one account's built environments, each in a folder that is named after its lock's key.

A conda environment cannot be moved, so it is built in place, and is complete only once its `.json` record exists. A
build or an eviction takes an exclusive lock on its `.lock` file. Tasks take a shared lock on its `.use` file.

Hosts that share a store may not see each other's locks. So a build or an eviction also makes a claim, and a job on
another host has a pin, which is the empty file `pin.KEY.JOB`.
"""

import contextlib
import functools
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pooldeck.client import config, file_locks, shared_files
from pooldeck.client.file_locks import NO_LOCKS
from pooldeck.delivery.segments import open_owned_file
from pooldeck.environments.claims import Claims
from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck.protocol.units import format_bytes, parse_bytes

SIZE_VARIABLE = "POOLDECK_ENVIRONMENTS_SIZE"
DEFAULT_SIZE = "100GB"
# An environment that was just found is not evicted for this long, so that its task has time to lock it.
FRESH_SECONDS = 60
# A resolved lock, and the lock files of an environment that has gone, are kept for this long after their last use.
UNUSED_SECONDS = 90 * 86400
# Each change of a project's code adds an entry, so these go sooner.
UNUSED_PROJECT_SECONDS = 7 * 86400
# A host may remember for this long that a name did not exist.
CACHE_SECONDS = 65

Fill = Callable[[Path, Sequence[int]], dict[str, str]]


class BuiltEnvironment(NamedTuple):
    prefix: Path
    variables: dict[str, str]

    @property
    def python(self) -> str:
        return str(self.prefix / "bin" / "python")

    @property
    def use_file(self) -> Path:
        return self.prefix.with_suffix(".use")


def max_bytes() -> int:
    return parse_bytes(os.environ.get(SIZE_VARIABLE) or DEFAULT_SIZE)


_SHARED, _ALONE, _AT_ONCE = range(3)


@contextlib.contextmanager
def _locked(path: Path, mode: int) -> Iterator[int]:
    """Lock a file. With _AT_ONCE, raise BlockingIOError if another process has the lock."""
    # On NFS, a shared lock needs a file that is open for reading.
    with path.open("a+") as file:
        _lock(file.fileno(), mode)
        yield file.fileno()


def _lock(descriptor: int, mode: int) -> None:
    try:
        file_locks.lock_or_raise(descriptor, is_shared=mode == _SHARED, waits=mode != _AT_ONCE)
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = (root or config.home() / "environments").absolute()
        self.cache = self.root / "cache"
        self._claims = Claims(self.root)

    def pin(self, key: str, job: str) -> None:
        """Keep an environment from eviction until the job is unpinned."""
        (self.root / f"pin.{key}.{job}").touch()

    def unpin(self, job: str) -> None:
        for name in shared_files.list_names(self.root):
            if name.startswith("pin.") and name.endswith(f".{job}"):
                shared_files.discard(self.root / name)

    def _is_pinned(self, key: str) -> bool:
        return any(name.startswith(f"pin.{key}.") for name in shared_files.list_names(self.root))

    def _await_record(self, key: str) -> None:
        """If another host has just finished the environment, wait until this host can open its record."""
        record, deadline = self.root / f"{key}.json", time.monotonic() + CACHE_SECONDS
        while record.name in shared_files.list_names(self.root) and not record.exists() and time.monotonic() < deadline:
            time.sleep(0.5)

    def find(self, key: str) -> BuiltEnvironment | None:
        """Return a built environment and mark it as just used. This is safe for root to call on a user's store."""
        record = self.root / f"{key}.json"
        try:
            with open_owned_file(record) as file:
                variables = json.loads(file.read(limits.MIB))["variables"]
                os.utime(file.fileno())
            built = BuiltEnvironment(self.root / key, {str(name): str(value) for name, value in variables.items()})
            # A virtual environment breaks when the Python that it was made from is removed.
            return built if Path(built.python).exists() else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    @contextlib.contextmanager
    def using_cache(self) -> Iterator[int]:
        self.root.mkdir(parents=True, exist_ok=True)
        with _locked(self.root / "cache.use", _SHARED) as descriptor:
            yield descriptor

    def ensure(self, key: str, fill: Fill, log: Callable[[str], None], is_project: bool = False) -> BuiltEnvironment:
        """Build the environment with `fill`, unless it exists.

        `fill` passes the file locks on to the processes that it starts, because those may outlive this one.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        explain = functools.cache(lambda: log("Another task is building this environment. Waiting for it."))
        with (self.root / f"{key}.lock").open("a") as lock, contextlib.ExitStack() as claim:
            os.utime(lock.fileno())
            try:
                _lock(lock.fileno(), _AT_ONCE)
            except BlockingIOError:
                explain()
                _lock(lock.fileno(), _ALONE)
            claim.enter_context(self._claims.hold(key, explain))
            self._await_record(key)
            if built := self.find(key):
                return built
            self.evict(log)
            self._build(key, fill, lock.fileno(), is_project)
            self.evict(log)
            if built := self.find(key):
                return built
        raise PooldeckError("The environment has no Python. Add one to its file.")

    def _build(self, key: str, fill: Fill, lock: int, is_project: bool) -> None:
        prefix, draft = self.root / key, self.root / f"{key}.draft"
        self._remove(key)
        try:
            with self.using_cache() as cache_lock:
                variables = fill(prefix, (lock, cache_lock))
            prefix.with_suffix(".use").touch()
            record = {"variables": variables, "size_bytes": _size_bytes(prefix), "is_project": is_project}
            draft.write_text(json.dumps(record))
            draft.rename(prefix.with_suffix(".json"))
        except BaseException as error:
            self._remove(key)
            if not isinstance(error, (OSError, PooldeckError)) or "No space left" not in str(error):
                raise
            self._clear_cache()
            raise PooldeckError(
                f"The disk of {self.root} is full, so the environment was not built. Free some space, or lower "
                f"{SIZE_VARIABLE} so that older environments go."
            ) from None

    def evict(self, log: Callable[[str], None], unused_seconds: float = math.inf) -> int:
        """Remove unfinished and long unused builds, and then the oldest until the rest fit. Return the bytes freed."""
        keys = {path.name for path in self.root.iterdir() if path.is_dir() and path != self.cache}
        known = sorted((*self._describe(key), key) for key in keys)
        excess_bytes, freed_bytes = sum(size_bytes for _, size_bytes, *_ in known) - max_bytes(), 0
        for used_at, size_bytes, is_project, key in known:
            age = time.time() - used_at
            is_unwanted = freed_bytes < excess_bytes or age >= unused_seconds
            if used_at and (age < FRESH_SECONDS or not (is_unwanted or (is_project and age > UNUSED_PROJECT_SECONDS))):
                continue
            with (
                contextlib.suppress(BlockingIOError),
                _locked(self.root / f"{key}.lock", _AT_ONCE),
                _locked(self.root / f"{key}.use", _AT_ONCE),
                self._claims.hold(key, None),
            ):
                self._await_record(key)
                if self._describe(key)[0] != used_at or self._is_pinned(key):
                    continue
                self._remove(key)
                freed_bytes += size_bytes
                if used_at and not is_project:
                    log(f"Removed environment {key[:8]} ({format_bytes(size_bytes)}), which was used longest ago.")
                    self._clear_cache()
        self._prune_locks()
        return freed_bytes

    def _prune_locks(self) -> None:
        oldest = time.time() - UNUSED_SECONDS
        for path in self.root.glob("lock-*.json"):
            with contextlib.suppress(OSError):
                if path.stat().st_atime < oldest:
                    path.unlink()
        for path in self.root.glob("*.lock"):
            with contextlib.suppress(OSError), _locked(path, _AT_ONCE):
                if path.stat().st_mtime < oldest and not path.with_suffix("").exists():
                    path.with_suffix(".use").unlink(missing_ok=True)
                    path.unlink()

    def _describe(self, key: str) -> tuple[float, int, bool]:
        """Return an entry's last use, its size, and whether it is a project."""
        record = self.root / f"{key}.json"
        try:
            content = json.loads(record.read_text())
            return record.stat().st_mtime, int(content["size_bytes"]), bool(content.get("is_project"))
        except (OSError, ValueError, LookupError):
            return 0, 0, False

    def _remove(self, key: str) -> None:
        for suffix in ("json", "draft"):
            (self.root / f"{key}.{suffix}").unlink(missing_ok=True)
        shutil.rmtree(self.root / key, ignore_errors=True)

    def _clear_cache(self) -> None:
        """Delete the package cache. Environments are hard links into it, so it would keep their space in use."""
        with contextlib.suppress(BlockingIOError), _locked(self.root / "cache.use", _AT_ONCE):
            if not self._claims.of_other_hosts():
                shutil.rmtree(self.cache, ignore_errors=True)


def _size_bytes(folder: Path) -> int:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sum(path.lstat().st_size for path in paths)
