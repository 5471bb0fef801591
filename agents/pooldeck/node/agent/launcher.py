"""Turns an assignment into a running supervisor."""

import dataclasses
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from pooldeck.client import trust
from pooldeck.client.api import Api
from pooldeck.environments.store import BuiltEnvironment
from pooldeck.node.agent import confinement, containers, isolation, workspace
from pooldeck.node.agent.builds import Worker
from pooldeck.node.agent.hardware import Hardware
from pooldeck.node.agent.home import AgentHome
from pooldeck.node.agent.options import AgentOptions
from pooldeck.node.supervisor import gpu_check, local_projects
from pooldeck.node.supervisor.folder import AttemptFolder
from pooldeck.node.supervisor.launch import Launch
from pooldeck.protocol.accounts import Account
from pooldeck.protocol.messages import ANY_PYTHON, ATTEMPT_VARIABLE, TASK_PYTHON, Assignment, Needs

# These are the only variables that an isolated task inherits from root's environment.
_SHARED_VARIABLES = re.compile("PATH|LANG|LC_ALL|TZ|LD_LIBRARY_PATH|CUDA_HOME|(NCCL|GLOO)_.*")
_FOR_WORKERS = re.compile(
    "POOLDECK_(TORCH.*|CONDA_CHANNEL|ENVIRONMENTS_SIZE)|(PIP|UV|SSL_CERT)_.*|(?i:(https?|no|all)_proxy)|NETRC|TMPDIR"
    "|CONDA_CHANNEL_ALIAS|RATTLER_AUTH_FILE"
)


class Image(NamedTuple):
    id: str
    variables: dict[str, str]


class Prepared(NamedTuple):
    built: BuiltEnvironment | None = None
    image: Image | None = None
    projects: BuiltEnvironment | None = None
    helpers: BuiltEnvironment | None = None


class Launcher:
    def __init__(self, options: AgentOptions, home: AgentHome, hardware: Hardware) -> None:
        self._options = options
        self._home = home
        self._hardware = hardware
        self._library = home.task_library()

    def prepare(self, assignment: Assignment, api: Api) -> Launch:
        """Fetch the task's code. This blocks and may be repeated. `complete` then makes the result runnable."""
        options = self._options
        account = self._account(assignment.unix_account, assignment.user_id)
        work_dir = self._home.work / assignment.attempt
        with tempfile.TemporaryFile(dir=self._home.private) as archive:
            if assignment.code_sha256:
                api.download(f"attempts/{assignment.attempt}/code/", archive)
            workspace.prepare(work_dir, archive if assignment.code_sha256 else None, account)
        env = self._environment(assignment, account, api.url)
        return Launch(
            command=assignment.command,
            work_dir=str(work_dir),
            env=env,
            gpus=[] if options.simulated_gpus else assignment.gpus,
            grace_seconds=assignment.grace_seconds,
            account=account,
            start_in=[assignment.start_in, env["HOME"]] if assignment.start_in else [],
            time_limit_seconds=assignment.time_limit_seconds,
            has_lease=bool(assignment.lease_seconds),
            first_step=assignment.first_step,
            secrets=list(assignment.secrets.values()),
        )

    def _account(self, mapped_name: str, user_id: int) -> Account | None:
        options, homes = self._options, self._home.fallback_homes
        return isolation.account_for(mapped_name, options.task_account, user_id, homes) if options.isolate else None

    def confine(self, launch: Launch, assignment: Assignment) -> Launch:
        hardware = self._hardware
        return confinement.confine(launch, assignment, hardware.cgroups, hardware.hello(), hardware.driver.survey)

    def complete(self, launch: Launch, assignment: Assignment, prepared: Prepared) -> Launch:
        """Return the launch with the task's built environment, its container and its project's secrets added."""
        needs, built, image = assignment.needs or Needs(), prepared.built, prepared.image
        python = built.python if built else "" if image else self._options.python
        variables = (built.variables if built else {}) | needs.variables | ({"PYTHONNOUSERSITE": "1"} if built else {})
        own = (image.variables if image else launch.env) | {
            name: needs.variables[name] for name in ("PATH",) if name in needs.variables
        }
        folders = [str(Path(launch.work_dir, path)) for path in needs.import_paths]
        folders += [str(prepared.helpers.prefix / "site")] if prepared.helpers else []
        folders += [needs.variables.get("PYTHONPATH", "")]
        checks_gpus = assignment.checks_gpus and bool(launch.gpus)
        folders.insert(0, gpu_check.torch_check_folder(self._library) if checks_gpus else "")
        paths = {
            "PATH": [python and str(Path(python).parent)],
            "PYTHONPATH": [*folders, str(self._library) if image else ""],
        }
        variables |= {
            name: os.pathsep.join(filter(None, [*first, own.get(name, os.defpath if name == "PATH" else "")]))
            for name, first in paths.items()
        }
        if prepared.projects:
            variables |= local_projects.variables(launch.work_dir, variables)
            launch = dataclasses.replace(launch, projects=str(prepared.projects.prefix))
        program, *arguments = launch.command
        command = [
            *(([python] if python else ANY_PYTHON) if program == TASK_PYTHON else [program]),
            *arguments,
        ]
        used = list(filter(None, (built, prepared.projects, prepared.helpers)))
        launch = dataclasses.replace(launch, command=command, environment_locks=[str(one.use_file) for one in used])
        if not image:
            # The environment file may not override Pooldeck's own variables, such as the task's GPUs.
            fixed = {name: launch.env[name] for name in (*assignment.env, "CUDA_VISIBLE_DEVICES")}
            env = launch.env | variables | assignment.secrets | fixed
            return dataclasses.replace(launch, env=env, required_gpus=len(launch.gpus) if checks_gpus else 0)
        shared = [str(self._library), *(str(one.prefix) for one in (built, prepared.helpers) if one)]
        return containers.in_container(launch, assignment, self._hardware.engine, image.id, variables, shared)

    def worker_environment(self, account: Account | None) -> dict[str, str]:
        """Return the variables for a build worker, which needs the node's proxies, certificates and mirrors."""
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("POOLDECK_") or _FOR_WORKERS.fullmatch(name)
        }
        if account:
            env = {
                name: value
                for name, value in env.items()
                if _SHARED_VARIABLES.fullmatch(name) or _FOR_WORKERS.fullmatch(name)
            }
            env |= {"USER": account.name, "HOME": str(isolation.home_of(account, self._home.fallback_homes))}
        return self._with_library(env)

    def check_worker(self, gpu_uuid: str) -> tuple[Worker, str]:
        """Return the worker and the Python for a GPU check. With --isolate, it has an account that is no user's."""
        account = self._account("", user_id=0)
        env = self.worker_environment(account) | self._hardware.task_variables([gpu_uuid])
        return Worker(env, account), self._options.python

    def delete_old_libraries(self) -> None:
        self._home.delete_libraries(keep=self._library)

    def spawn(self, folder: AttemptFolder) -> subprocess.Popen[bytes]:
        """Start a supervisor. It loads while the code is fetched, and then reads its launch from stdin."""
        folder.create()
        lock = folder.take_lock()
        assert lock is not None
        try:
            env = self._with_library(_without_our_variables())
            return folder.start_supervisor(env, pass_fds=[lock], start_new_session=True)
        finally:
            os.close(lock)

    def _environment(self, assignment: Assignment, account: Account | None, url: str) -> dict[str, str]:
        env = _without_our_variables()
        if account:
            env = {name: value for name, value in env.items() if _SHARED_VARIABLES.fullmatch(name)}
            home = isolation.home_of(account, self._home.fallback_homes)
            env |= {"USER": account.name, "LOGNAME": account.name, "HOME": str(home)}
        else:
            env["HOME"] = str(Path.home())
        return {
            **self._with_library(env),
            "PYTHONUNBUFFERED": "1",
            **assignment.env,
            **self._hardware.task_variables(assignment.gpus),
            "POOLDECK_URL": url,
            **({trust.VARIABLE: pinned} if (pinned := trust.certificate_for(url)) else {}),
            ATTEMPT_VARIABLE: assignment.attempt,
        }

    def _with_library(self, env: dict[str, str]) -> dict[str, str]:
        return env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(self._library), env.get("PYTHONPATH")]))}


def _without_our_variables() -> dict[str, str]:
    """Return the environment without the POOLDECK_ variables, which include the join token."""
    return {name: value for name, value in os.environ.items() if not name.startswith("POOLDECK_")}
