"""Locks and builds environments on this machine, and reuses the locks and builds that it already has."""

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pooldeck.environments import installing, locking, settings, targets, tools
from pooldeck.environments.installing import log
from pooldeck.environments.store import BuiltEnvironment, Store
from pooldeck.protocol.environments import REQUIREMENTS, Declaration, Index, Lock, Target, digest
from pooldeck.protocol.records import Malformed, load, parse_object
from pooldeck.protocol.units import counted


def cached_lock(fingerprint: str, target: Target, store: Store) -> Lock | None:
    for path in sorted(store.root.glob(f"lock-{fingerprint}-*.json"), key=lambda path: -path.stat().st_mtime):
        try:
            lock = load(Lock, parse_object(path.read_bytes()))
        except Malformed:
            continue
        if targets.can_reuse(lock.target, target):
            # Many disks do not note reads by themselves. The time of the last change orders the locks, so it stays.
            with contextlib.suppress(OSError):
                os.utime(path, (time.time(), path.stat().st_mtime))
            return lock
    return None


def cache_lock(lock: Lock, store: Store) -> None:
    store.root.mkdir(parents=True, exist_ok=True)
    (store.root / f"lock-{lock.fingerprint}-{digest(lock.target)}.json").write_text(tools.as_json(lock))


def without_unused_cuda(target: Target, declared: Declaration) -> Target:
    """Drop the CUDA version from a target that has no conda packages, since only conda's solver uses it."""
    return target if declared.conda else replace(target, cuda="")


def lock_for(declared: Declaration, target: Target, store: Store, upgrade: bool = False) -> Lock:
    own, target = settings.current(), without_unused_cuda(target, declared)
    if not upgrade and (lock := cached_lock(locking.fingerprint(declared, own), target, store)):
        return lock
    started = time.monotonic()
    log(f"Locking {declared.name} for {targets.describe(target)}.")
    with store.using_cache():
        lock = locking.solve(declared, target, own, store.cache)
    cache_lock(lock, store)
    log(f"Locked {counted(len(lock.packages), 'package')} in {time.monotonic() - started:.1f} s.")
    return lock


def build(
    lock: Lock,
    store: Store,
    python: str = sys.executable,
    declared: Declaration | None = None,
    code: Path | None = None,
) -> BuiltEnvironment:
    """Return the lock's environment, and build it if it is missing. `declared` supplies index credentials."""
    secrets = [*declared.pypi, *declared.channels, *(index.url for index in declared.indexes)] if declared else []

    def fill(prefix: Path, locks: Sequence[int]) -> dict[str, str]:
        started = time.monotonic()
        variables = installing.install(lock, prefix, store.cache, python, secrets, locks, code)
        log(f"Built environment {lock.key[:8]} in {time.monotonic() - started:.1f} s.")
        return variables

    return store.find(lock.key) or store.ensure(lock.key, fill, log)


def build_torch(store: Store, python: str, version: str) -> BuiltEnvironment:
    """Build an environment with a torch that suits this machine's driver and GPUs. `version` is Python's."""
    from pooldeck.environments import torch_setup

    plan = torch_setup.plan_for_this_machine(version)
    log(f"This node's Python has no torch. The benchmark gets {plan.description}.")
    requirement, *index = plan.pip_arguments
    declared = Declaration(REQUIREMENTS, "torch", pypi=[requirement], indexes=list(map(Index, index[1:])))
    return build(lock_for(declared, replace(targets.this_machine(), python=version), store), store, python)
