"""Builds a task's environment inside the container, and then executes the task's command in it.

The builder is not task-side code, so it is downloaded, with its tools, only for tasks that need it.
"""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from pooldeck import __version__
from pooldeck.client.api import Api
from pooldeck.client.config import current_sign_in
from pooldeck.errors import PooldeckError
from pooldeck.node.supervisor import local_projects
from pooldeck.protocol.environments import projects_key
from pooldeck.protocol.messages import TASK_PYTHON

# This maps each tool's import name to its name on PyPI.
_TOOLS = {
    "packaging": "packaging",
    "poetry": "poetry-core",
    "pynvml": "nvidia-ml-py",
    "rattler": "py-rattler",
    "uv": "uv",
    "yaml": "pyyaml",
}


def _fetch_builder(api: Api, folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder.parent) as wheel:
        api.download(f"install/pooldeck-{__version__}-py3-none-any.whl", wheel)
        zipfile.ZipFile(wheel).extractall(folder)
    if all(map(importlib.util.find_spec, _TOOLS)):
        return
    metadata = next(folder.glob("pooldeck-*.dist-info/METADATA")).read_text()
    wanted = re.findall(rf"^Requires-Dist: ((?:{'|'.join(_TOOLS.values())})[<>=]\S*)$", metadata, re.MULTILINE)
    print("Installing the tools that build its environment.", file=sys.stderr, flush=True)
    quiet = ["--quiet", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *quiet, "--target", str(folder), *wanted]
    if subprocess.call(command, env={**os.environ, "PIP_ROOT_USER_ACTION": "ignore"}):
        raise PooldeckError("pip could not install those tools. The image needs pip, and a package index within reach.")


def _run_worker(folder: Path, verb: str, request: dict[str, Any]) -> Any:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pooldeck.environments", verb],
        input=json.dumps(request).encode(),
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": str(folder)},
        check=False,
    )
    answer = json.loads(done.stdout or "{}")
    if "result" not in answer:
        raise PooldeckError(answer.get("error", "The build of the environment was killed. Ask for more memory."))
    return answer["result"]


def _build(request: dict[str, Any]) -> dict[str, Any]:
    root, lock = Path(request["root"]), request["lock"]
    if sys.hexversion < 0x030B0000:
        lack = "An environment" if lock else "The image has no torch, which"
        raise PooldeckError(f"{lack} is built in the container, and that needs an image with Python 3.11 or later.")
    api, folder = Api(current_sign_in()), root / "builder"
    _fetch_builder(api, folder)
    store = str(Path(os.environ.get("POOLDECK_HOME") or root, "environments"))
    wanted = {"lock": api.get(f"locks/{lock}/")["lock"]} if lock else {"version": platform.python_version()}
    wanted.update(store=store, python=sys.executable, code=request["code"], code_sha256=request["code_sha256"])
    key = _run_worker(folder, "build" if lock else "torch", wanted)
    built = _run_worker(folder, "find", {"store": store, "key": key})
    if request["projects_digest"] and request["code"]:
        built["projects"] = str(Path(store, projects_key(key, request["projects_digest"], request["code_sha256"])))
    if request["helpers"]:
        asked = {"store": store, "python": built["python"], "names": request["helpers"]}
        built["helpers"] = str(Path(store, _run_worker(folder, "helpers", asked)))
    return built


def with_environment(env: dict[str, str], built: dict[str, Any], kept: list[str], work_dir: str) -> dict[str, str]:
    """Return a task's variables with those of its built environment. The names in `kept` keep their values."""
    env = {**env, **{name: value for name, value in built["variables"].items() if name not in kept}}
    env.update(PATH=f"{Path(built['python']).parent}{os.pathsep}{env.get('PATH', os.defpath)}")
    env.update({"PYTHONNOUSERSITE": "1"} if built["variables"] else {})
    if built.get("helpers"):
        env["PYTHONPATH"] += f"{os.pathsep}{Path(built['helpers'], 'site')}"
    return {**env, **(local_projects.variables(work_dir, env) if built.get("projects") else {})}


def main() -> None:
    request, (program, *arguments) = json.loads(sys.argv[1]), sys.argv[2:]
    python, env = sys.executable, dict(os.environ)
    try:
        if request["lock"] or request["helpers"] or not importlib.util.find_spec("torch"):
            built = request["built"] or _build(request)
            if not Path(built["python"]).exists():
                raise PooldeckError(
                    f"The environment's Python, {os.path.realpath(built['python'])}, is missing on this node. "
                    "Install the agent with a Python that the compute nodes share."
                )
            python = built["python"]
            env = env if request["built"] else with_environment(env, built, request["kept"], request["code"])
            if built.get("projects"):
                local_projects.copy_into(request["code"], built["projects"])
        program = python if program == TASK_PYTHON else program
        os.execvpe(program, [program, *arguments], env)
    except (PooldeckError, OSError) as error:
        subject = "" if isinstance(error, PooldeckError) else f"Could not start {program}: "
        sys.exit(f"PooldeckError: {subject}{' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
