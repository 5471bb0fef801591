"""Turns an assignment into a launch, in the container that the engine has started."""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from pooldeck.client.api import Api, retry_while_unreachable, run_path
from pooldeck.client.config import SignIn
from pooldeck.node.runner.building import with_environment
from pooldeck.node.supervisor import gpu_check, kept_output
from pooldeck.node.supervisor.code import unpack
from pooldeck.node.supervisor.launch import Launch
from pooldeck.protocol.engines import WORK_VARIABLE
from pooldeck.protocol.jobs import RESUMES_VARIABLE
from pooldeck.protocol.messages import ATTEMPT_VARIABLE, TASK_PYTHON, Assignment, GpuInfo, Needs

AMD_DEVICE = Path("/dev/kfd")


def prepare(
    root: Path,
    library: Path,
    assignment: Assignment,
    gpus: list[GpuInfo],
    patience_seconds: float,
    built: dict[str, Any] | None = None,
) -> Launch:
    """`root` is a folder for this attempt, and `library` is the runner's. `built` is an environment made elsewhere."""
    work_dir, needs = Path(os.environ.get(WORK_VARIABLE) or root, "work"), assignment.needs or Needs()
    work_dir.mkdir()
    api = Api(SignIn(os.environ["POOLDECK_URL"], assignment.env["POOLDECK_TOKEN"]))
    run_id, gang = assignment.env["POOLDECK_RUN_ID"], assignment.gang
    if assignment.code_sha256:
        retry_while_unreachable(lambda: _fetch_code(api, run_id, work_dir), None, patience_seconds)
    env = {name: value for name, value in os.environ.items() if not name.startswith("POOLDECK_RUNNER_")}
    if assignment.gpu_count:
        # Slurm and YARN number GPUs as NVML does.
        env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if not os.access(env.get("HOME", ""), os.W_OK):
        env["HOME"] = tempfile.mkdtemp(prefix="home-", dir=root)
    if gang and gang.resumes and kept_output.is_needed(gang):
        output = Path(env["HOME"], gang.output_path[2:])
        # A run's own files come first, since they are the newer ones.
        for source in filter(None, (run_id, assignment.env.get(RESUMES_VARIABLE))):
            restore = functools.partial(kept_output.restore, output, gang.rank, api, source)
            retry_while_unreachable(restore, None, patience_seconds)
    # Slurm also hands out AMD's GPUs, about which CUDA knows nothing.
    checks_gpus = assignment.checks_gpus and bool(gpus or not AMD_DEVICE.exists())
    folders = [*(str(work_dir / path) for path in needs.import_paths), str(library / "lib"), env.get("PYTHONPATH")]
    folders.insert(0, needs.variables.get("PYTHONPATH"))
    folders.insert(0, gpu_check.torch_check_folder(library / "lib") if checks_gpus else None)
    env.update({"PYTHONUNBUFFERED": "1", **needs.variables, **assignment.secrets, **assignment.env})
    env.update({ATTEMPT_VARIABLE: assignment.attempt, "PYTHONPATH": os.pathsep.join(filter(None, folders))})
    command = assignment.command
    if needs.lock_key or needs.any_torch or built:
        lock = needs.lock if needs.lock_key else 0
        request = {"root": str(root), "lock": lock, "kept": [*assignment.env, *needs.variables], "built": built}
        request.update(code=assignment.code_sha256 and str(work_dir), code_sha256=assignment.code_sha256)
        request.update(projects_digest=needs.projects_digest, helpers=needs.helpers)
        # The supervisor should know these where it can, since it gives them to each entry too.
        env = with_environment(env, built, [*assignment.env, *needs.variables], str(work_dir)) if built else env
        command = [sys.executable, "-m", "pooldeck.node.runner.building", json.dumps(request), *command]
    return Launch(
        command=[sys.executable, *command[1:]] if command[0] == TASK_PYTHON else command,
        work_dir=str(work_dir),
        env=env,
        gpus=[gpu.uuid for gpu in gpus] if assignment.gpu_count else [],
        grace_seconds=assignment.grace_seconds,
        start_in=[assignment.start_in, env["HOME"]] if assignment.start_in else [],
        time_limit_seconds=assignment.time_limit_seconds,
        has_lease=bool(assignment.lease_seconds),
        keeps_output=kept_output.is_needed(gang),
        first_step=assignment.first_step,
        patience_seconds=patience_seconds,
        required_gpus=assignment.gpu_count if checks_gpus else 0,
        secrets=list(assignment.secrets.values()),
    )


def _fetch_code(api: Api, run_id: str, work_dir: Path) -> None:
    with tempfile.TemporaryFile(dir=work_dir.parent) as archive:
        api.download(f"{run_path(run_id)}code/", archive)
        unpack(archive, work_dir)
