"""The agent's main loop, which joins a pool once and then stays connected."""

import asyncio
import logging
import signal

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from pooldeck.client import config, trust
from pooldeck.client.api import Api
from pooldeck.client.backoff import Backoff
from pooldeck.errors import PooldeckError
from pooldeck.monitoring import processes
from pooldeck.node.agent import isolation
from pooldeck.node.agent.attempts import Attempts
from pooldeck.node.agent.checks import Checks
from pooldeck.node.agent.hardware import Hardware
from pooldeck.node.agent.home import AgentHome
from pooldeck.node.agent.late_files import LateFiles
from pooldeck.node.agent.launcher import Launcher
from pooldeck.node.agent.options import AgentOptions
from pooldeck.node.agent.preparer import Preparer
from pooldeck.node.agent.session import Session
from pooldeck.protocol import limits, messages
from pooldeck.protocol.records import Malformed
from pooldeck.protocol.units import counted

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 10.0


class CredentialRefused(PooldeckError):
    pass


class Agent:
    def __init__(self, options: AgentOptions) -> None:
        self._options = options
        self._home = AgentHome(options.pool, options.name)
        self._home.claim()
        if options.isolate:
            isolation.check(self._home.work, options.task_account)
        # Containers get the limits of the agent.
        processes.raise_limits()
        self._hardware = Hardware(options)
        launcher = Launcher(options, self._home, self._hardware)
        self._checks = Checks(self._hardware, launcher)
        self._attempts = Attempts(self._home, launcher, Preparer(options, self._hardware, launcher), self._checks)
        self._late_files = LateFiles(self._home.work, options.keep_work_days, self._attempts)
        self._has_connected = False

    async def run(self) -> None:
        """Run until SIGINT or SIGTERM. Tasks keep running, and the next agent adopts them."""
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        if self._hardware.driver.error:
            log.warning("%s This node takes no GPU work meanwhile.", self._hardware.driver.error)
        self._attempts.adopt()
        self._late_files.start()
        parts = (
            stop.wait(),
            self._serve(),
            self._hardware.driver.watch_updates(),
            self._checks.run(),
            self._attempts.watch(),
            self._attempts.clean_up(self._options.keep_work_days),
        )
        done, _ = await asyncio.wait(map(asyncio.create_task, parts), return_when=asyncio.FIRST_COMPLETED)
        if self._attempts.active:
            log.warning("%s left running, for the next agent to follow.", counted(len(self._attempts.active), "task"))
        done.pop().result()

    async def _serve(self) -> None:
        given, saved = self._options.sign_in, config.read_sign_in(self._home.credential)
        if saved.token and given.url in ("", saved.url):
            try:
                await self._stay_connected(saved)
            except CredentialRefused:
                # If an admin removes a node while its agent runs, the agent must not join again by itself.
                if self._has_connected or not given.token:
                    raise
        await self._stay_connected(await asyncio.to_thread(self._join))

    def _join(self) -> config.SignIn:
        options = self._options
        if not (options.sign_in.url and options.sign_in.token):
            raise PooldeckError(
                "This node has not joined yet. Set POOLDECK_URL and POOLDECK_TOKEN as the pool's "
                '"Add a node" page shows.'
            )
        joined = Api(options.sign_in).post("nodes/join/", pool=options.pool, name=options.name)
        credential = config.SignIn(options.sign_in.url, joined["credential"])
        config.write_sign_in(self._home.credential, credential)
        # The agent may be started again without its variables.
        trust.pin(credential.url, trust.certificate_for(credential.url))
        return credential

    async def _stay_connected(self, credential: config.SignIn) -> None:
        api, backoff = Api(credential), Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        while True:
            session = None
            try:
                async with _connect(api) as socket:
                    session = Session(socket, api, self._hardware, self._attempts, self._checks)
                    announcing = asyncio.create_task(self._announce(session, api))
                    try:
                        await session.run()
                    finally:
                        announcing.cancel()
            except (OSError, WebSocketException, Malformed) as error:
                _raise_if_final(error)
                if session and session.accepted.is_set():
                    backoff.reset()
                if not backoff.failures:
                    log.info("No connection to %s (%s). Tasks carry on; trying again.", credential.url, error)
            await asyncio.sleep(backoff.next_seconds())

    async def _announce(self, session: Session, api: Api) -> None:
        await session.accepted.wait()
        self._has_connected, self._late_files.api = True, api
        hello = self._hardware.hello()
        gpus = counted(len(hello.gpus), "simulated GPU" if self._options.simulated_gpus else "GPU")
        name, pool, url = self._options.name, self._options.pool, api.url
        log.info("Node %s is online in pool %s at %s: %s, %s.", name, pool, url, counted(hello.cpus, "CPU"), gpus)


def _connect(api: Api) -> connect:
    return connect(
        **api.socket_options(messages.SOCKET_PATH), max_size=64 * limits.MIB, ping_interval=10, close_timeout=1
    )


def _raise_if_final(error: Exception) -> None:
    if isinstance(error, InvalidStatus) and error.response.status_code == 403:
        raise CredentialRefused(
            'The server refused this node\'s credential. Join again with a new token from "Add a node".'
        ) from None
    if isinstance(error, ConnectionClosed) and error.rcvd and error.rcvd.code == messages.CLOSE_REFUSED:
        raise PooldeckError(error.rcvd.reason) from None
