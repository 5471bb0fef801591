"""Locks each step's environment for this machine or for its pool. Only the flow's own process imports this."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import sys
from pathlib import Path
from typing import IO, Any

from metaflow_extensions.pooldeck import settings
from metaflow_extensions.pooldeck.decorators import PoolDecorator
from pooldeck.client.api import Api, ApiError
from pooldeck.client.config import SignIn
from pooldeck.environments import building, credentials, locking, reading, sharing, specs, targets
from pooldeck.environments.reading import decorators
from pooldeck.environments.store import BuiltEnvironment, Store
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import Declaration, Lock, Target, digest
from pooldeck.protocol.steps import StepRequest
from pooldeck.sdk.notices import notify

_NAMES = ("conda", "anaconda", "pypi")


@dataclasses.dataclass
class StepEnvironment:
    declared: Declaration
    lock: Lock
    # This is the lock's id on the server.
    id: int | None
    # The pool is empty for a step that runs locally.
    pool: str = ""
    base_image: str = ""
    baked_image: str = ""


@functools.cache
def _uv_project() -> Declaration:
    """Read the nearest project, as Metaflow does. Its steps use this Python, whose pickles the flow must read."""
    folders = (Path.cwd(), *Path.cwd().parents)
    file = next(filter(Path.is_file, (folder / "pyproject.toml" for folder in folders)), None)
    declared = reading.read(str(file)) if file else None
    if declared is None or declared.lock_name != "uv.lock":
        raise PooldeckError("--environment=uv needs a pyproject.toml with its uv.lock, here or above. Run `uv lock`.")
    own = "{}.{}.{}".format(*sys.version_info)
    is_allowed = specs.python_specifier(declared.python).contains(own)
    return dataclasses.replace(declared, python=own.rpartition(".")[0]) if is_allowed else declared


class Plan:
    def __init__(self, flow: Any, has_server: bool, bakes: bool, again: bool, from_project: bool = False) -> None:
        self._api = Api(SignIn(settings.current.url, settings.current.token)) if has_server else None
        self._bakes, self._force, self._store = bakes, again, Store()
        self._locks: dict[str, tuple[Lock, int | None]] = {}
        self._built: dict[str, BuiltEnvironment] = {}
        self._use_locks: list[IO[str]] = []
        self._steps: dict[str, StepEnvironment] = {}
        self._own_target = targets.this_machine()
        base = [one for name in _NAMES for one in flow._flow_decorators.get(f"{name}_base", [])]
        for step in flow:
            self._add_from_project(step) if from_project else self._add(flow.name, step, base)

    def _add_from_project(self, step: Any) -> None:
        if on_pool := next((one for one in step.decorators if isinstance(one, PoolDecorator)), None):
            request = on_pool.request()
            pool, target, is_in_image = self._place(request)
            declared = _uv_project()
            declared = locking.with_own_python(declared) if is_in_image or request.image else declared
            self._steps[step.name] = StepEnvironment(declared, *self._lock(declared, target), pool, request.image)

    def project_files(self) -> dict[str, Path]:
        from pooldeck.cli.upload import projects, selection

        upload = selection.Upload(Path.cwd())
        for lock, _ in self._locks.values():
            projects.add(upload, lock.projects)
        for notice in upload.notices:
            notify(notice)
        return upload.files

    def _add(self, flow_name: str, step: Any, base: list[Any]) -> None:
        own = [
            one
            for one in step.decorators
            if one.name in _NAMES and any(value not in (None, {}) for value in one.attributes.values())
        ]
        on_pool = next((one for one in step.decorators if isinstance(one, PoolDecorator)), None)
        request = on_pool.request() if on_pool and self._api else None
        if request and request.image and not (base or own):
            return
        given = [(one.name, one.attributes) for one in (*base, *own)]
        if not any(options.get("python") for _, options in given):
            # Use this Python version by default, since the flow's own process must read the steps' pickled artifacts.
            given.insert(0, ("conda_base", {"python": "{}.{}".format(*sys.version_info)}))
        try:
            declared = decorators.declare(f"{flow_name}/{step.name}" if own else flow_name, given)
        except ValueError as error:
            raise PooldeckError(f"Step {step.name}: {error}") from None
        if declared:
            pool, target, _ = self._place(request) if request else ("", self._own_target, False)
            self._steps[step.name] = StepEnvironment(
                declared, *self._lock(declared, target), pool, request.image if request else ""
            )

    def _place(self, request: StepRequest) -> tuple[str, Target, bool]:
        assert self._api
        size = {
            "gpus": request.gpus,
            "gpu_type": request.gpu_type or None,
            "cpus": request.cpus,
            "memory_bytes": request.memory_bytes,
        }
        name = request.pool or request.hint or None
        try:
            pool, target = sharing.pool_target(
                self._api, settings.current.project, bool(request.image), pool=name, **size
            )
        except ApiError:
            # The hint may be the name of a queue and not of a pool, so try again without it.
            if request.pool or not request.hint:
                raise
            return self._place(dataclasses.replace(request, hint=""))
        return pool["pool"], target, pool["is_in_image"]

    def _lock(self, declared: Declaration, target: Target) -> tuple[Lock, int | None]:
        key = digest([digest(declared), dataclasses.replace(target, python="")])
        if key not in self._locks:
            if self._api:
                lock, record = sharing.lock_for(self._api, settings.current.project, declared, target, self._force)
            else:
                lock, record = building.lock_for(declared, target, self._store, self._force), {}
            self._locks[key] = lock, record.get("id")
            for notice in (*declared.notices, *lock.notices):
                notify(credentials.scrub(notice))
        return self._locks[key]

    @property
    def lock_ids(self) -> list[int]:
        return [number for _, number in self._locks.values() if number]

    def with_environment(self, request: StepRequest) -> StepRequest:
        step_env = self._steps.get(request.step)
        if step_env and step_env.baked_image:
            return dataclasses.replace(
                request, lock=step_env.id, pool=step_env.pool, image=step_env.baked_image, is_baked=True
            )
        return dataclasses.replace(request, lock=step_env.id) if step_env else request

    def build(self) -> None:
        baked: dict[tuple[Any, ...], str] = {}
        for name, step_env in self._steps.items():
            if step_env.pool and self._bakes:
                key = (step_env.id, step_env.pool, step_env.base_image)
                step_env.baked_image = baked[key] = baked[key] if key in baked else self._bake(step_env)
            self.built(name)

    def built(self, step: str) -> BuiltEnvironment | None:
        """Build and return the step's environment, or return None if it has none or runs on a pool."""
        step_env = self._steps.get(step)
        if step_env is None or step_env.pool:
            return None
        if step_env.lock.key not in self._built:
            built = self._built[step_env.lock.key] = building.build(
                step_env.lock, self._store, declared=step_env.declared
            )
            self._use_locks.append(built.use_file.open("a+"))
            with contextlib.suppress(OSError):  # A shared file system may have no locks.
                fcntl.flock(self._use_locks[-1], fcntl.LOCK_SH)
        return self._built[step_env.lock.key]

    def _bake(self, step_env: StepEnvironment) -> str:
        from pooldeck.cli import following

        assert self._api
        options = {"pool": step_env.pool, "base_image": step_env.base_image or None, "again": self._force}
        answer = self._api.post(f"locks/{step_env.id}/images/", **options)
        if answer["run"]:
            run = self._api.get(f"runs/{answer['run']}/")
            notify(f"Baking {answer['image']} on pool {step_env.pool}: {run['url']}")
            *_, run = following.updates(self._api, run)
            if run["state"] != "completed":
                raise PooldeckError(f"The image was not baked. {run['cause'] or 'Its run was cancelled.'}")
        notify(answer["notice"] or f"Steps of {step_env.declared.name} run in {answer['image']}.")
        return answer["image"]
