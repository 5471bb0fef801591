"""The runner on a compute node that shares a file system with an agent, and may have no network.

Unlike a container, such a node outlives the job, and the agent can deliver what the runner could not.
"""

from __future__ import annotations

import dataclasses
import math
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from urllib.parse import urlsplit

from pooldeck.client import routes
from pooldeck.client.config import is_loopback
from pooldeck.errors import PooldeckError
from pooldeck.node.runner import launching
from pooldeck.node.runner.job_folder import Instructions, JobFolder
from pooldeck.node.runner.main import Runner
from pooldeck.node.runner.spill import Spill
from pooldeck.node.runner.task_records import TaskRecords
from pooldeck.node.supervisor import file_handover
from pooldeck.node.supervisor.folder import lease_clock
from pooldeck.node.supervisor.launch import Launch
from pooldeck.protocol import engines
from pooldeck.protocol.messages import Assignment

# During an outage, batches are copied this often at first. The pause then grows, to spare the account's quota of files.
SPILL_SECONDS, SPILL_SHARE = 5.0, 1 / 20
# The script that starts a runner knows these better than the pool does.
_OF_THE_NODE = (engines.HOST_VARIABLE, engines.ADDRESS_VARIABLE, engines.SCRATCH_VARIABLE)


class SharedRunner(Runner):
    def __init__(self, root: Path, library: Path, job: JobFolder, instructions: Instructions) -> None:
        super().__init__(root, library)
        self._job, self._instructions = job, instructions
        self._own = job.rank(self._visit.rank)
        self._has_left = threading.Event()
        self._spill: Spill | None = None
        self._has_ended = False

    def _prepare(self, assignment: Assignment) -> Launch:
        own, place = self._instructions, (self._root, self._library)
        built = {
            "python": own.python,
            "variables": own.python_variables,
            "projects": own.projects,
            "helpers": own.helpers,
        }
        launch = launching.prepare(
            *place, assignment, self._visit.gpus, self._patience_seconds, built if own.python else None
        )
        # The task's processes then need not each find out that there is no network.
        mode = {routes.MODE_VARIABLE: routes.ALWAYS} if self._api.route.is_relayed else {}
        return dataclasses.replace(launch, env={**launch.env, **mode}, handover_folder=str(self._own))

    def _deliver(self, records: TaskRecords) -> None:
        spill = self._spill = Spill(self._own, records, self._visit)
        # A request may hang for longer than the engine waits after its SIGTERM.
        threading.Thread(target=self._keep_spilling, args=(spill,), daemon=True).start()
        super()._deliver(records)
        self._has_left.set()
        spill.tidy()
        if not records.sender.is_done and not self._is_disowned and spill.save():
            self._job.announce_exit(self._visit.rank)

    def _keep_spilling(self, spill: Spill) -> None:
        spilled_at = -math.inf
        while not self._has_left.wait(0.5):
            spill.tidy()
            late_seconds = lease_clock() - self._confirmed_at - self._api.route.pause_seconds
            is_due = self._is_terminated or lease_clock() > spilled_at + max(SPILL_SECONDS, SPILL_SHARE * late_seconds)
            if is_due and late_seconds > SPILL_SECONDS / 2:
                spilled_at = lease_clock()
                spill.save()

    def _leaves_rest(self) -> bool:
        assert self._spill
        if not self._has_ended:
            self._has_ended = True
            # The end must not reach the server before the files do, since it makes the task's token invalid.
            if file_handover.exists(self._own) and self._spill.save():
                return True
        # Waiting would keep the job's GPUs from others.
        is_overdue = self._is_terminated or lease_clock() > self._confirmed_at + file_handover.WAIT_SECONDS
        return self._has_failed and is_overdue and self._spill.save()

    def _give_up(self, records: TaskRecords) -> None:
        if not (self._spill and self._spill.save()):
            super()._give_up(records)


def _set_variables(instructions: Instructions) -> None:
    own = {name: os.environ[name] for name in _OF_THE_NODE if os.environ.get(name)}
    os.environ.update({routes.MODE_VARIABLE: routes.AUTO, **instructions.variables, **own})
    is_elsewhere = instructions.host != os.uname().nodename
    if is_elsewhere and is_loopback(urlsplit(os.environ["POOLDECK_URL"]).hostname or ""):
        # That address means the login node. Here, another user's program may have the port.
        if os.environ[routes.MODE_VARIABLE] == routes.AUTO:
            os.environ[routes.MODE_VARIABLE] = routes.ALWAYS
        os.environ.setdefault(engines.ADDRESS_VARIABLE, os.uname().nodename)


def main(library: str, job_path: str) -> None:
    try:
        job = JobFolder(Path(job_path))
        instructions = job.read()
        _set_variables(instructions)
        root = Path(tempfile.mkdtemp(prefix="pooldeck-", dir=os.environ.get(engines.SCRATCH_VARIABLE) or None))
        try:
            sys.exit(SharedRunner(root, Path(library), job, instructions).run())
        finally:
            shutil.rmtree(root, ignore_errors=True)
    except (PooldeckError, OSError) as error:
        sys.exit(f"PooldeckError: {error}")
