"""Turns an assignment into a running supervisor."""

import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

from pooldeck.agent import isolation, workspace
from pooldeck.agent.hardware import Hardware
from pooldeck.agent.home import AgentHome
from pooldeck.agent.options import AgentOptions
from pooldeck.client.api import Api
from pooldeck.protocol.messages import ATTEMPT_VARIABLE, TASK_PYTHON, Assignment
from pooldeck.supervisor.folder import AttemptFolder
from pooldeck.supervisor.launch import Account, Launch

# All that an isolated task learns of root's environment.
_SHARED_VARIABLES = ("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "CUDA_HOME")


class Launcher:
    def __init__(self, options: AgentOptions, home: AgentHome, hardware: Hardware) -> None:
        self._options = options
        self._home = home
        self._hardware = hardware
        self._library = home.task_library()

    def prepare(self, assignment: Assignment, api: Api) -> Launch:
        """Fetch the code. This blocks, and may be repeated."""
        options = self._options
        account = isolation.account_for(assignment.unix_account, options.task_account) if options.isolate else None
        work_dir = self._home.work / assignment.attempt
        with tempfile.TemporaryFile(dir=self._home.private) as archive:
            if assignment.code_sha256:
                api.download(f"attempts/{assignment.attempt}/code/", archive)
            workspace.prepare(work_dir, archive if assignment.code_sha256 else None, account)
        program, *arguments = assignment.command
        return Launch(
            command=[options.python if program == TASK_PYTHON else program, *arguments],
            work_dir=str(work_dir),
            env=self._environment(assignment, account, work_dir, api.url),
            gpus=[] if options.simulated_gpus else assignment.gpus,
            grace_seconds=assignment.grace_seconds,
            account=account,
        )

    def spawn(self, folder: AttemptFolder) -> subprocess.Popen[bytes]:
        """The supervisor loads while the code is fetched, and then reads its launch from stdin."""
        folder.create()
        lock = folder.take_lock()
        assert lock is not None
        try:
            with folder.supervisor_log.open("wb") as log:
                return subprocess.Popen(
                    [sys.executable, "-m", "pooldeck.supervisor", str(folder.path)],
                    cwd=folder.path,
                    env=self._with_library(_without_our_variables()),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)

    def _environment(self, assignment: Assignment, account: Account | None, work_dir: Path, url: str) -> dict[str, str]:
        env = _without_our_variables()
        if account:
            home = Path(pwd.getpwuid(account.uid).pw_dir)
            env = {name: env[name] for name in _SHARED_VARIABLES if name in env}
            env |= {
                "USER": account.name,
                "LOGNAME": account.name,
                "HOME": str(home if home.is_dir() else work_dir),
            }
        return {
            **self._with_library(env),
            "PATH": os.pathsep.join([str(Path(self._options.python).parent), env.get("PATH", os.defpath)]),
            "PWD": str(work_dir),
            "PYTHONUNBUFFERED": "1",
            **assignment.env,
            **self._hardware.task_variables(assignment.gpus),
            "POOLDECK_URL": url,
            ATTEMPT_VARIABLE: assignment.attempt,
        }

    def _with_library(self, env: dict[str, str]) -> dict[str, str]:
        return env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(self._library), env.get("PYTHONPATH")]))}


def _without_our_variables() -> dict[str, str]:
    """The join token is among them."""
    return {name: value for name, value in os.environ.items() if not name.startswith("POOLDECK_")}
