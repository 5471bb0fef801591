"""Prepares a task's environment and image on this node, and asks the task's torch which GPUs it sees."""

import asyncio
import contextlib
import dataclasses
import fcntl
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from pooldeck.client import config
from pooldeck.client.api import Api, Unreachable
from pooldeck.delivery.segments import open_owned_file
from pooldeck.environments import store
from pooldeck.environments.store import BuiltEnvironment, Store
from pooldeck.errors import PooldeckError
from pooldeck.node.agent import builds, isolation
from pooldeck.node.agent.builds import Build, Worker
from pooldeck.node.agent.hardware import Hardware
from pooldeck.node.agent.launcher import Image, Launcher, Prepared
from pooldeck.node.agent.options import AgentOptions
from pooldeck.node.supervisor.launch import Launch
from pooldeck.protocol.accounts import Account
from pooldeck.protocol.environments import Probe, projects_key
from pooldeck.protocol.masking import Masker
from pooldeck.protocol.messages import TASK_PYTHON, Assignment, Needs
from pooldeck.protocol.records import load

log = logging.getLogger(__name__)

PROBE_SECONDS = 300
KEPT_PROBES = 1000
_HAS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
# This script creates no CUDA context, so it uses none of the task's GPU memory.
PROBE = """
import importlib.util, json, warnings
found = {}
if importlib.util.find_spec("torch"):
    with warnings.catch_warnings(record=True) as caught:
        try:
            import torch
            found = {"torch": str(torch.__version__), "cuda": torch.version.cuda or ""}
            found["gpus"] = torch.cuda.device_count() if torch.cuda.is_available() else 0
            found["error"] = " ".join(str(one.message) for one in caught if "CUDA" in str(one.message))[:1000]
        except Exception as error:
            found["error"] = ("It cannot be imported: %s" % error)[:1000]
print("\\n" + json.dumps(found))
"""


class _Cancelled(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Waiter:
    attempt: str
    account: Account | None
    api: Api
    is_wanted: Callable[[], bool]
    secrets: dict[str, str] = dataclasses.field(default_factory=dict)

    async def ask(self, call: Callable[[str], dict[str, Any]], route: str) -> dict[str, Any]:
        while self.is_wanted():
            try:
                return await asyncio.to_thread(call, f"attempts/{self.attempt}/{route}/")
            except Unreachable:
                await asyncio.sleep(1)
        raise _Cancelled


class Preparer:
    def __init__(self, options: AgentOptions, hardware: Hardware, launcher: Launcher) -> None:
        store.max_bytes()  # Refuse a mistyped size at startup, not at the first build.
        self._options, self._hardware, self._launcher = options, hardware, launcher
        self._builds: dict[Any, Build] = {}
        self._probes: dict[Any, asyncio.Task[Probe | None]] = {}
        self._reporters: set[asyncio.Task[None]] = set()

    async def prepare(
        self,
        assignment: Assignment,
        launch: Launch,
        api: Api,
        is_wanted: Callable[[], bool],
        locks: contextlib.ExitStack,
    ) -> Prepared | None:
        """Build or pull what the attempt needs. Return None if the attempt is no longer wanted.

        A lock on the environment is added to `locks`, so that it is not evicted while the attempt waits for its gang.
        """
        needs, account = assignment.needs, launch.account
        waiter = _Waiter(assignment.attempt, account, api, is_wanted, assignment.secrets)
        if needs is None:
            return Prepared()
        try:
            built, projects = await self._environment(waiter, needs, assignment.code_sha256, launch.work_dir)
            built = await self._torch(waiter) if needs.any_torch else built
            helpers = (
                await self._helpers(waiter, needs, built) if needs.helpers and (built or not needs.image) else None
            )
            for entry in filter(None, (built, projects, helpers)):
                with contextlib.suppress(OSError):
                    fcntl.flock(locks.enter_context(open_owned_file(entry.use_file)), fcntl.LOCK_SH | fcntl.LOCK_NB)
            if built and needs.base_image:
                request = {"builder": self._hardware.builder, "image": needs.image, "base": needs.base_image}
                request |= {"prefix": str(built.prefix), "variables": built.variables, "account": account}  # type: ignore[dict-item]
                await self._follow(waiter, ("bake", needs.image), "bake", request)
                built = None
            image = await self._image(waiter, needs.image) if needs.image else None
            if assignment.gang and assignment.gang.rank:
                await waiter.ask(api.post, "readiness")
        except _Cancelled:
            return None
        return Prepared(built, image, projects, helpers)

    def _store(self, account: Account | None) -> Store:
        """Return an account's store. Each has its own, since packages can run any code and tasks can change them."""
        return Store(isolation.private_folder(config.home() / "environments-of", account)) if account else Store()

    async def _environment(
        self, waiter: _Waiter, needs: Needs, code_sha256: str, work_dir: str
    ) -> tuple[BuiltEnvironment | None, BuiltEnvironment | None]:
        """Return the lock's environment, and the projects that are built from the task's code."""
        if not needs.lock_key:
            return None, None
        own, key = self._store(waiter.account), needs.lock_key
        of_projects = needs.projects_digest and code_sha256 and projects_key(key, needs.projects_digest, code_sha256)
        if not (own.find(key) and (not of_projects or own.find(of_projects))):
            request = {"store": own.root, "python": self._options.python, "code": code_sha256 and work_dir}
            request |= {"code_sha256": code_sha256, "lock": await waiter.ask(waiter.api.get, "lock")}
            key = await self._follow(waiter, ("build", own.root, key, of_projects), "build", request)
        return _found(own, key), _found(own, of_projects) if of_projects else None

    async def _helpers(self, waiter: _Waiter, needs: Needs, built: BuiltEnvironment | None) -> BuiltEnvironment:
        own, python = self._store(waiter.account), built.python if built else self._options.python
        request = {"store": own.root, "python": python, "names": needs.helpers}
        return _found(own, await self._follow(waiter, ("build", own.root, python, *needs.helpers), "helpers", request))

    async def _torch(self, waiter: _Waiter) -> BuiltEnvironment | None:
        looking = await self._worker(waiter.account).start([self._options.python, "-c", _HAS_TORCH])
        await looking.communicate()
        if not looking.returncode:
            return None
        own = self._store(waiter.account)
        request = {"store": own.root, "python": self._options.python, "version": self._hardware.python_version}
        return _found(own, await self._follow(waiter, ("build", own.root, "torch"), "torch", request))

    async def _image(self, waiter: _Waiter, image: str) -> Image:
        if not self._hardware.engine:
            raise PooldeckError("This node no longer has podman or Docker. Submit the run again.")
        return Image(
            **await self._follow(waiter, ("pull", image), "pull", {"engine": self._hardware.engine, "image": image})
        )

    def _worker(self, account: Account | None) -> Worker:
        return Worker(self._launcher.worker_environment(account), account)

    async def _follow(self, waiter: _Waiter, key: tuple[Any, ...], verb: str, request: dict[str, Any]) -> Any:
        """Run a worker, or share one that is doing the same work. Pulls and bakes run under the agent's account."""
        self._builds = {
            other: one for other, one in self._builds.items() if not (one.outcome.done() or one.is_abandoned)
        }
        worker = self._worker(waiter.account if "store" in request else None)
        if verb in ("build", "helpers"):
            # A secret may be the login of an index. Only this worker gets them, as it has the task's own rights.
            worker, key = Worker(worker.env | waiter.secrets, waiter.account), (*key, *waiter.secrets.items())
        if key not in self._builds:
            self._builds[key] = Build(key[0], worker, verb, request, Masker(waiter.secrets.values()))
        result = await self._builds[key].follow(waiter.attempt, waiter.api, waiter.is_wanted)
        if not waiter.is_wanted():
            raise _Cancelled
        return result

    def probe(self, assignment: Assignment, launch: Launch, prepared: Prepared, api: Api) -> None:
        """Probe the task's torch in the background, once for each environment, driver and set of GPUs."""
        if not (assignment.needs and assignment.needs.has_torch):
            return
        key = (
            prepared.built and prepared.built.prefix,
            prepared.image and prepared.image.id,
            self._hardware.driver.survey.driver,
            *launch.gpus,
        )
        if key not in self._probes:
            asking = dataclasses.replace(assignment, attempt=f"{assignment.attempt}-probe", memory_bytes=0, secrets={})
            asking = dataclasses.replace(asking, checks_gpus=False)
            # The probe runs outside the task's folder, and without the outbox, which the supervisor has not made yet.
            probing = dataclasses.replace(launch, command=[TASK_PYTHON, "-c", PROBE], work_dir="/")
            prepared = prepared._replace(projects=None)
            self._probes = dict(list(self._probes.items())[-KEPT_PROBES:])
            self._probes[key] = asyncio.create_task(_run_probe(self._launcher.complete(probing, asking, prepared)))
        reporter = asyncio.create_task(
            self._report(
                key, self._probes[key], _Waiter(assignment.attempt, None, api, lambda: True), bool(launch.gpus)
            )
        )
        self._reporters.add(reporter)
        reporter.add_done_callback(self._reporters.discard)

    async def _report(self, key: Any, probing: Awaitable[Probe | None], waiter: _Waiter, has_gpus: bool) -> None:
        probe = await probing
        if probe and has_gpus and not probe.gpus:
            # Do not cache a probe that saw no GPU, since an admin may fix the node.
            self._probes.pop(key, None)
        with contextlib.suppress(PooldeckError):
            if probe:
                await waiter.ask(lambda path: waiter.api.post(path, **dataclasses.asdict(probe)), "probe")


def _found(own: Store, key: str) -> BuiltEnvironment:
    if not key.isalnum() or (built := own.find(key)) is None:
        raise PooldeckError("The environment was removed as soon as it was built. Submit the run again.")
    return built


async def _run_probe(launch: Launch) -> Probe | None:
    """Run the probe. Return None if there is no torch, or no answer."""
    try:
        process = await Worker(launch.env, None if launch.container else launch.account).start(launch.command)
        try:
            output, _ = await asyncio.wait_for(process.communicate(), PROBE_SECONDS)
        finally:
            await builds.stop(process)
        found = json.loads(output.splitlines()[-1])
        return load(Probe, found) if found else None
    except (OSError, ValueError, IndexError, PooldeckError) as error:
        log.info("A probe of torch gave no answer (%r).", error)
        return None
