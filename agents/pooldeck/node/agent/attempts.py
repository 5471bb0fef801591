"""Starts and stops attempts, so that the node runs those that the server wants."""

import asyncio
import contextlib
import logging
import os
import shutil
import subprocess
from collections.abc import Iterator

from pooldeck.client.api import Api, Unreachable
from pooldeck.errors import PooldeckError
from pooldeck.node.agent import workspace
from pooldeck.node.agent.active_attempt import ActiveAttempt
from pooldeck.node.agent.checks import Checks
from pooldeck.node.agent.home import AgentHome
from pooldeck.node.agent.launcher import Launcher
from pooldeck.node.agent.preparer import Preparer
from pooldeck.node.agent.spare import SpareSupervisor
from pooldeck.node.entries import Entries
from pooldeck.node.supervisor import gangs
from pooldeck.node.supervisor.folder import AttemptFolder
from pooldeck.node.supervisor.launch import Launch
from pooldeck.protocol.messages import Ack, Assignment, Missing, Wanted

log = logging.getLogger(__name__)

CLEAN_UP_SECONDS = 3600
# Loading a spare supervisor at once would compete with the task, or the agent, that is starting.
SPARE_DELAY_SECONDS = 0.4


class Attempts:
    def __init__(self, home: AgentHome, launcher: Launcher, preparer: Preparer, checks: Checks) -> None:
        self._home = home
        self._launcher = launcher
        self._spare = SpareSupervisor(launcher, home.private)
        self._preparer = preparer
        self._checks = checks
        self.active: dict[str, ActiveAttempt] = {}
        self.entries = Entries()
        self.changed = asyncio.Event()
        self._wanted: dict[str, Assignment] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}
        # Attempts that are over on this node, each with its start error, if any. A stale list must not restart them.
        self._over: dict[str, str] = {}
        self._children: list[subprocess.Popen[bytes]] = []
        self._adopted: set[str] = set()
        self._confirmed_at = 0.0
        self._wants_changed = asyncio.Event()

    def adopt(self) -> None:
        """Take over the attempts that an earlier agent left."""
        for folder in map(AttemptFolder, self._home.attempts.iterdir()):
            if folder.has_begun():
                self.active[folder.path.name] = ActiveAttempt(folder, self._home.rejected)
                self._adopted.add(folder.path.name)
                log.info("Following attempt %s again.", folder.path.name)
            else:
                shutil.rmtree(folder.path)  # The attempt is over, or it never started and may start now.

    def reconcile(self, wanted: Wanted, api: Api) -> None:
        self._wanted = {assignment.attempt: assignment for assignment in wanted.assignments}
        self._over = {attempt: why for attempt, why in self._over.items() if attempt in self._wanted}
        for attempt, active in self.active.items():
            if not self._should_run(attempt):
                active.stop()
        for attempt, assignment in self._wanted.items():
            if self._should_run(attempt) and not (assignment.started or attempt in self or attempt in self._over):
                self._starting[attempt] = asyncio.create_task(self._start(assignment, api))
        self.renew_leases(self._confirmed_at)
        self._wants_changed.set()
        self.changed.set()

    def renew_leases(self, confirmed_at: float) -> None:
        self._confirmed_at = confirmed_at
        for attempt, assignment in self._wanted.items():
            if assignment.lease_seconds:
                with contextlib.suppress(OSError):  # The attempt has not begun, or is over.
                    AttemptFolder(self._home.attempts / attempt).renew_lease(confirmed_at + assignment.lease_seconds)

    def stored_seq(self, attempt: str) -> int:
        """Return the last batch that the server is known to have. It reports that only for attempts that it wants."""
        return self._wanted[attempt].stored_seq if attempt in self._wanted else 0

    def missing(self) -> Iterator[Missing]:
        for attempt in self._wanted:
            if attempt not in self:
                yield Missing(attempt, self._over.get(attempt, ""))

    def acknowledge(self, ack: Ack) -> None:
        active = self.active.get(ack.attempt)
        if active is None:
            return
        if ack.rejected:
            log.warning("The server rejected batch %d of attempt %s: %s.", ack.seq, ack.attempt, ack.rejected)
        active.acknowledge(ack)
        if active.sender.is_done:
            self.active.pop(active.id).forget()
            self._over[active.id] = ""
            with contextlib.suppress(OSError):  # The work folder's retention period starts now.
                os.utime(self._home.work / active.id, follow_symlinks=False)
            log.info("Attempt %s has ended.", active.id)
            self.changed.set()

    def _prepare_spare_soon(self) -> None:
        asyncio.get_running_loop().call_later(SPARE_DELAY_SECONDS, self._spare.prepare)

    async def watch(self) -> None:
        self._prepare_spare_soon()
        while True:
            self._children = [child for child in self._children if child.poll() is None]
            for active in list(self.active.values()):
                try:
                    await active.check_supervisor(self._home.work)
                except OSError as error:
                    log.warning("Cannot record the end of attempt %s: %s.", active.id, error)
            await asyncio.sleep(1)

    async def clean_up(self, keep_work_days: float) -> None:
        """Delete old folders. This is separate from `watch`, since a folder of many files takes minutes."""
        while True:
            await asyncio.to_thread(workspace.delete_old, self._home.work, keep_work_days, self)
            # Only the tasks of an earlier agent can be using another version's library.
            if not self._adopted & self.active.keys():
                await asyncio.to_thread(self._launcher.delete_old_libraries)
            await asyncio.sleep(CLEAN_UP_SECONDS)

    def __contains__(self, attempt: object) -> bool:
        return attempt in self.active or attempt in self._starting

    def _should_run(self, attempt: str) -> bool:
        return attempt in self._wanted and not self._wanted[attempt].stop

    async def _start(self, assignment: Assignment, api: Api) -> None:
        attempt = assignment.attempt
        folder = AttemptFolder(self._home.attempts / attempt)
        try:
            supervisor = self._spare.take(folder)
            self._children.append(supervisor)
            assert supervisor.stdin is not None
            with supervisor.stdin, contextlib.ExitStack() as locks:
                if assignment.lease_seconds:
                    folder.grant_lease(self._confirmed_at + assignment.lease_seconds)
                if launch := await self._prepare(assignment, api, locks):
                    self.active[attempt] = ActiveAttempt(folder, self._home.rejected)
                    await asyncio.to_thread(supervisor.stdin.write, launch.to_json())
                    log.info("Started attempt %s.", attempt)
        except Exception as error:
            # Without a cause, the server would think that the attempt had vanished.
            is_explained = isinstance(error, PooldeckError)
            self._over[attempt] = str(error) if is_explained else f"The node could not prepare the task: {error}."
            is_bug = not isinstance(error, (PooldeckError, OSError))
            log.warning("Attempt %s did not start. %s", attempt, self._over[attempt], exc_info=is_bug)
        finally:
            if attempt not in self.active:
                shutil.rmtree(folder.path, ignore_errors=True)
            self._starting.pop(attempt)
            self._prepare_spare_soon()
            self.changed.set()

    async def _prepare(self, assignment: Assignment, api: Api, locks: contextlib.ExitStack) -> Launch | None:
        """Fetch the code, build the environment and wait for the gang. Return None if the attempt is cancelled."""
        await self._checks.vacate(assignment.gpus)
        launch = None
        while launch is None and self._should_run(assignment.attempt):
            try:
                launch = await asyncio.to_thread(self._launcher.prepare, assignment, api)
            except Unreachable:
                await asyncio.sleep(1)
        if launch is None:
            return None
        prepared = await self._preparer.prepare(
            assignment, launch, api, lambda: self._should_run(assignment.attempt), locks
        )
        while prepared is not None and self._should_run(assignment.attempt):
            gang = self._wanted[assignment.attempt].gang
            if gang is None or gang.may_start:
                self._preparer.probe(assignment, launch, prepared, api)
                launch = gangs.join(launch, gang) if gang else launch
                return self._launcher.confine(self._launcher.complete(launch, assignment, prepared), assignment)
            self._wants_changed.clear()
            await self._wants_changed.wait()
        return None
