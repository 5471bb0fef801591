"""The login node's part in jobs whose nodes share its file system, and may have no network.

It writes each job's folder, builds its environment, relays its requests, and delivers what its runners have left.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import logging
import os
import platform
import shutil
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pooldeck
from pooldeck.client import config, shared_files
from pooldeck.client.api import Api, ApiError, Unreachable, retry_while_unreachable
from pooldeck.client.config import SignIn
from pooldeck.client.file_relay import layout
from pooldeck.client.file_relay.forwarder import Forwarder
from pooldeck.environments import tools
from pooldeck.environments.store import BuiltEnvironment, Store
from pooldeck.errors import PooldeckError
from pooldeck.monitoring.gpus import nvml
from pooldeck.node.runner.job_folder import LEFT, VISIT_SUFFIX, Instructions, JobFolder
from pooldeck.node.supervisor import file_handover
from pooldeck.node.supervisor.code import unpack
from pooldeck.node.supervisor.file_sender import TaskUploads
from pooldeck.protocol import engines
from pooldeck.protocol.environments import Lock, projects_key
from pooldeck.protocol.login_agents import Order
from pooldeck.protocol.masking import Masker
from pooldeck.protocol.records import Malformed, load
from pooldeck.protocol.task_side import is_task_side

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
CODE_PATIENCE_SECONDS = 600
# A login node often has no GPU to choose a torch by. This build runs on the most drivers and cards.
WIDEST_TORCH = "cu126"
_RUNNERS = "runners"
_MAIN = b"""import sys
root = sys.path[0]
sys.path[:1] = [root + "/lib", root + "/nvml"]
from pooldeck.node.runner.shared import main
main(root, sys.argv[1])
"""


class SharedJobs:
    """Every method blocks, and may be called from any thread. A key is a job's name, without dots or slashes."""

    def __init__(self, url: str, folder: Path) -> None:
        """`url` is the server's address from this host, and `folder` belongs to this agent alone."""
        self._url, self._folder, self._store = url, folder, Store()
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / LEFT).mkdir(exist_ok=True)

    @property
    def binds(self) -> list[Path]:
        """Return the folders that a container must see under the same paths."""
        wanted = [config.home(), self._folder, layout.base_folder()]
        return [path for path in wanted if not any(other in path.parents for other in wanted)]

    def path(self, key: str) -> Path:
        return self._folder / key

    def keys(self) -> list[str]:
        return sorted(set(shared_files.list_names(self._folder)) - {LEFT, _RUNNERS})

    @contextlib.contextmanager
    def relaying(self) -> Iterator[None]:
        is_over = threading.Event()
        with Forwarder(self._url, log.warning):
            threading.Thread(target=self._follow_exits, args=(is_over,), daemon=True).start()
            try:
                yield
            finally:
                is_over.set()

    def prepare(self, key: str, variables: dict[str, str]) -> list[str]:
        """Write the job's folder, and return the arguments with which any Python starts a rank's runner."""
        with self._locks[_RUNNERS]:
            runner = self._install_runner()
            self.path(key).mkdir(mode=0o700, exist_ok=True)
        own = {"POOLDECK_URL": self._url, layout.FOLDER_VARIABLE: str(layout.base_folder())}
        job = JobFolder(self.path(key))
        try:
            earlier = job.read()
        except PooldeckError:
            earlier = Instructions({})
        job.write(dataclasses.replace(earlier, variables=variables | own, host=os.uname().nodename))
        return [str(runner), str(job.path)]

    def library(self) -> Path:
        """Return the folder from which a compute node imports this version of Pooldeck."""
        with self._locks[_RUNNERS]:
            return self._install_runner() / "lib"

    def share(self, program: str) -> str:
        """Copy a program to where the jobs' containers see it too, and return its path there."""
        with self._locks[_RUNNERS]:
            copy = self._install_runner() / Path(program).name
            if program and not copy.exists():
                Path(shutil.copy(program, f"{copy}{shared_files.DRAFT_SUFFIX}")).rename(copy)
        return program and str(copy)

    def _install_runner(self) -> Path:
        """Copy the runner, so that an upgrade of the agent changes nothing under the jobs that wait or run."""
        digest, files = _runner_files()
        runners = self._folder / _RUNNERS
        if not (runners / digest).is_dir():
            if not self.keys():
                shutil.rmtree(runners, ignore_errors=True)
            runners.mkdir(exist_ok=True)
            draft = Path(tempfile.mkdtemp(suffix=shared_files.DRAFT_SUFFIX, dir=runners))
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
            draft.rename(runners / digest)
        return runners / digest

    def build(self, job: Order, on_log: Callable[[str], None], is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Give a prepared job its environment, and keep that until the job is removed.

        Raise PooldeckError if the build fails, or is no longer wanted.
        """
        env, masked = os.environ | job.secrets, Masker(job.secrets.values()).text

        def run(verb: str, **request: Any) -> BuiltEnvironment:
            request = {"store": self._store.root, "python": sys.executable} | request
            try:
                # A secret may be the login of an index.
                name = tools.follow_worker(verb, request, env, lambda line: on_log(masked(line)), is_wanted)
            except PooldeckError as error:
                raise PooldeckError(masked(str(error))) from None
            return self._pinned(name, job.key)

        built, more = None, {}
        if job.lock is not None:
            lock = load(Lock, job.lock)
            with self._code_for(job, lock) as code:
                built = run("build", lock=job.lock, code=code, code_sha256=job.code_sha256)
            if code and lock.projects:
                name = projects_key(lock.key, lock.projects_digest, job.code_sha256)
                more["projects"] = str(self._pinned(name, job.key).prefix)
        elif job.needs_torch and not importlib.util.find_spec("torch"):
            if job.gpus and not nvml.survey().devices:
                env.setdefault("POOLDECK_TORCH", WIDEST_TORCH)
            built = run("torch", version=platform.python_version())
        python, variables = (built.python, built.variables) if built else (sys.executable, {})
        if job.helpers:
            more["helpers"] = str(run("helpers", python=python, names=job.helpers).prefix)
        if built or more:
            folder = JobFolder(self.path(job.key))
            folder.write(dataclasses.replace(folder.read(), python=python, python_variables=variables, **more))  # type: ignore[arg-type]

    def _pinned(self, name: str, key: str) -> BuiltEnvironment:
        self._store.pin(name, key)
        if (built := self._store.find(name)) is None:
            raise PooldeckError("The environment was removed as soon as it was built. Submit the run again.")
        return built

    @contextlib.contextmanager
    def _code_for(self, job: Order, lock: Lock) -> Iterator[str]:
        """Yield a folder with the job's code, if the lock installs anything from it."""
        if not (job.code_sha256 and (lock.projects or any("path" in one.details for one in lock.packages))):
            yield ""
            return
        api = Api(SignIn(self._url, job.variables[engines.TOKEN_VARIABLE]))
        with tempfile.TemporaryDirectory(prefix="pooldeck-") as folder, tempfile.TemporaryFile() as archive:

            def fetch() -> None:
                archive.seek(0)
                api.download(engines.CODE_ROUTE, archive)

            retry_while_unreachable(fetch, patience_seconds=CODE_PATIENCE_SECONDS)
            unpack(archive, Path(folder))
            yield folder

    def deliver_rest(self, key: str) -> bool:
        """Deliver what the job's runners have left, even while some still run. Return False to be called again."""
        # One rank's failure must not hold up the others.
        return all([self._deliver_rank(key, rank) for rank in JobFolder(self.path(key)).ranks()])  # noqa: C419

    def remove(self, key: str) -> None:
        self._store.unpin(key)
        shutil.rmtree(self.path(key), ignore_errors=True)
        self._locks.pop(key, None)

    def _follow_exits(self, is_over: threading.Event) -> None:
        """Deliver for a rank that has exited, since the rest of its gang may be waiting to hear of that."""
        while not is_over.wait(POLL_SECONDS):
            with contextlib.suppress(OSError):
                for name in shared_files.list_names(self._folder / LEFT):
                    key, _, rank = name.partition(".")
                    if not rank.isdecimal() or self._deliver_rank(key, int(rank)):
                        shared_files.discard(self._folder / LEFT / name)

    def _deliver_rank(self, key: str, rank: int) -> bool:
        job = JobFolder(self.path(key))
        with self._locks[key]:
            try:
                if rank in job.ranks():
                    # The files go before the end, which a runner writes after them.
                    names = shared_files.list_names(folder := job.rank(rank))
                    self._send_files(folder)
                    return self._send_visits(job, folder, names)
            except (PooldeckError, Malformed, OSError) as error:
                if _may_pass(error):
                    return False
                log.warning("The last records of job %s could not be delivered. %s", key, error)
        return True

    def _send_files(self, folder: Path) -> None:
        if file_handover.exists(folder):
            task = load(TaskUploads, file_handover.read(folder))
            try:
                task.deliver_as_owner(with_files=True)
            except Unreachable:
                raise
            except PooldeckError as error:
                # A file that the server refuses must not keep its run open, nor vanish with the job's folder.
                kept = config.home() / "undelivered" / task.attempt
                kept.parent.mkdir(mode=0o700, exist_ok=True)
                shutil.move(task.folder, kept)
                log.warning("Attempt %s has files that are not stored, and stay in %s. %s", task.attempt, kept, error)
            file_handover.remove(folder)

    def _send_visits(self, job: JobFolder, folder: Path, names: list[str]) -> bool:
        api = Api(SignIn(self._url, job.read().variables[engines.TOKEN_VARIABLE]))
        for name in sorted(name for name in names if name.endswith(VISIT_SUFFIX)):
            with contextlib.suppress(FileNotFoundError):  # The runner has delivered it by itself.
                body = (folder / name).read_bytes()
                stored_seq = load(engines.Orders, api.upload(engines.ROUTE, body, len(body))).seq
                if stored_seq is not None and stored_seq < int(name.removesuffix(VISIT_SUFFIX)):
                    return False
                (folder / name).unlink()
        return True


def _may_pass(error: Exception) -> bool:
    return isinstance(error, Unreachable | OSError) or (isinstance(error, ApiError) and error.status >= 429)


@functools.cache
def _runner_files() -> tuple[str, dict[str, bytes]]:
    """Return a digest and the files. NVIDIA's module stays off the task's own path."""
    import pynvml

    package = Path(pooldeck.__file__).parent
    paths = {path.relative_to(package.parent).as_posix(): path for path in sorted(package.rglob("*.py"))}
    files = {f"lib/{name}": path.read_bytes() for name, path in paths.items() if is_task_side(name)}
    files |= {"__main__.py": _MAIN, "nvml/pynvml.py": Path(pynvml.__file__).read_bytes()}
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16], files
