"""Connects a Slurm cluster to its pool. The agent only dials out, and jobs keep running when it stops."""

import contextlib
import getpass
import hashlib
import json
import logging
import os
import signal
import socket
import threading
import time
from dataclasses import asdict, replace

from pooldeck.client import config
from pooldeck.client.api import Api, ApiError, Unreachable
from pooldeck.client.backoff import Backoff
from pooldeck.client.config import SignIn
from pooldeck.errors import PooldeckError
from pooldeck.monitoring.threads import in_thread
from pooldeck.node.entries import Entries, find_py_spy
from pooldeck.node.shared_jobs import SharedJobs
from pooldeck.node.slurm import checks, commands
from pooldeck.node.slurm.worker import Worker
from pooldeck.protocol import login_agents
from pooldeck.protocol.login_agents import Reply, Report
from pooldeck.protocol.records import load

log = logging.getLogger(__name__)

BACKEND = "slurm"
REPORT_SECONDS = 1.0
STEP_SECONDS = 0.5
# Everything is sent again this often, in case the server's database was restored.
REPEAT_SECONDS = 60
REQUEST_SECONDS = 20


class LoginAgent:
    def __init__(self, pool: str, sign_in: SignIn, python: str) -> None:
        commands.require_all()
        if not sign_in.url:
            raise PooldeckError("Not signed in. Run `pooldeck login URL` here first, or give --url if you did before.")
        self._pool, self._sign_in, self._python = pool, sign_in, python
        self._home = config.home() / BACKEND
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Two servers may each have a pool of this name.
        self._credential = self._home / f"{pool}-{hashlib.sha256(sign_in.url.encode()).hexdigest()[:8]}.json"
        self._report = Report(os.urandom(16).hex(), host=socket.gethostname())
        self._stopping = threading.Event()
        self._backoff = Backoff(0.5, 10)

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._stopping.set())
        # The agent usually outlives the SSH session that started it.
        signal.signal(signal.SIGHUP, lambda *_: None)
        if (connected := self._connect()) is None:
            return
        api, first = connected
        folder = self._home / first.pool_key[:12]
        shared = SharedJobs(api.url, folder / "jobs")
        worker = Worker(first, folder, shared, self._python)
        with shared.relaying():
            working = in_thread(lambda: self._work(worker))
            log.info("Pool %s is online at %s/compute/pools/%s/", self._pool, api.url, self._pool)
            self._keep_reporting(api, worker, Entries(worker.open_passage, lambda: shared.share(find_py_spy())))
        farewell = f"Its agent on {self._report.host} was stopped. Run `pooldeck agent --pool {self._pool} --slurm`."
        with contextlib.suppress(PooldeckError):
            _send(api, replace(self._report, trouble=farewell))
        # An sbatch that is under way gets a moment to finish, so that the next agent is not left in doubt.
        with contextlib.suppress(TimeoutError):
            working.result(5)
        log.info("The agent has stopped. Its jobs go on.")

    def _connect(self) -> tuple[Api, Reply] | None:
        while not self._stopping.is_set():
            try:
                place = f"{getpass.getuser()}@{self._cluster_name()}:{config.home().resolve()}"
                return self._take_over(replace(self._report, is_first=True, place=place))
            except (Unreachable, commands.Unavailable) as error:
                self._wait_after(error)
        return None

    def _cluster_name(self) -> str:
        """Remember the name, so that an agent can start and relay records while the controller is away."""
        saved = self._credential.with_suffix(".cluster")
        try:
            saved.write_text(checks.cluster_name())
        except commands.Unavailable:
            if not saved.exists():
                raise
        return saved.read_text()

    def _take_over(self, first: Report) -> tuple[Api, Reply]:
        """Use the pool's own credential. Only the first start needs the user's token."""
        if (saved := config.read_sign_in(self._credential)).token:
            try:
                return (api := Api(saved, REQUEST_SECONDS)), _send(api, first)
            except ApiError as error:
                if error.status != 401:
                    raise
        joined = Api(self._sign_in).post(login_agents.JOIN_ROUTE, pool=self._pool, backend=BACKEND, place=first.place)
        config.write_sign_in(self._credential, own := SignIn(self._sign_in.url, joined["credential"]))
        return (api := Api(own, REQUEST_SECONDS)), _send(api, first)

    def _work(self, worker: Worker) -> None:
        try:
            while not self._stopping.is_set():
                worker.step()
                self._stopping.wait(STEP_SECONDS)
        finally:
            self._stopping.set()

    def _keep_reporting(self, api: Api, worker: Worker, entries: Entries) -> None:
        sent, repeat_at = self._report, 0.0
        while not self._stopping.wait(REPORT_SECONDS):
            whole = replace(self._report, trouble=worker.trouble, jobs=worker.reports(), cluster=worker.cluster)
            if time.monotonic() > repeat_at:
                sent, repeat_at = self._report, time.monotonic() + REPEAT_SECONDS
            jobs = None if whole.jobs == sent.jobs else whole.jobs
            cluster = None if whole.cluster == sent.cluster else whole.cluster
            try:
                reply = _send(api, replace(whole, jobs=jobs, cluster=cluster))
            except PooldeckError as error:
                if isinstance(error, ApiError) and error.status == 401:
                    raise PooldeckError(
                        f"Pool {self._pool} was deleted, has another agent now, or has lost its owner."
                    ) from None
                if isinstance(error, ApiError) and error.code == login_agents.REPLACED:
                    raise
                # The server may have stored this report all the same.
                sent = self._report
                self._wait_after(error)
                continue
            if self._backoff.failures:
                log.info("The server answers again.")
            self._backoff.reset()
            # Until Slurm has been asked, an order may be for a job that it already has.
            worker.accept(reply if whole.jobs is not None else replace(reply, orders=[]))
            for request in reply.entries if whole.jobs is not None else ():
                entries.accept(request, api)
            sent = whole

    def _wait_after(self, error: PooldeckError) -> None:
        if not self._backoff.failures:
            log.warning("%s The agent keeps trying.", getattr(error, "problem", error))
        self._stopping.wait(self._backoff.next_seconds())


def _send(api: Api, report: Report) -> Reply:
    return load(Reply, api.request("POST", login_agents.REPORT_ROUTE, json.dumps(asdict(report)).encode()))
