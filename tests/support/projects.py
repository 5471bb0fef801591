"""Writes small projects, and locks them with the real uv and Poetry."""

import os
import subprocess
import sys
import textwrap

from uv import find_uv_bin

HATCH = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
BUILD_TOOLS = (
    *("hatchling", "editables", "packaging", "pathspec", "pluggy", "tomlkit", "trove-classifiers"),
    *("setuptools", "poetry-core"),
)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def project(name, *dependencies, more="", build=HATCH):
    head = f'[project]\nname = "{name}"\nversion = "1.0"\nrequires-python = ">=3.9"'
    return f"{build}{head}\ndependencies = {list(dependencies)}\n{more}\n"


def uv_index(packages):
    return f'[[tool.uv.index]]\nurl = "{packages.url}/simple"\ndefault = true\n'


def _run(command, folder):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("UV_", "PIP_", "VIRTUAL_ENV"))}
    env |= {"UV_NO_CACHE": "1", "UV_PYTHON": sys.executable, "POETRY_CACHE_DIR": str(folder.parent / "poetry-cache")}
    env |= {"POETRY_VIRTUALENVS_CREATE": "false", "POETRY_KEYRING_ENABLED": "false"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + done.stdout


def uv(folder, *arguments):
    _run([find_uv_bin(), *arguments], folder)


def poetry(folder, *arguments):
    _run([sys.executable, "-m", "poetry", *arguments], folder)
