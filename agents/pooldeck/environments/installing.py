"""Installs a lock's packages into a folder, and reports progress on stderr."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pooldeck.environments import credentials, locking, settings, source_builds, targets, tools
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import CONDA, PYPI, REQUIREMENTS, Declaration, Lock, Package
from pooldeck.protocol.units import counted, format_bytes

_SHELL_VARIABLES = ("PATH", "PWD", "OLDPWD", "SHLVL", "_")
_ACTIVATE = 'for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script" >&2; done; exec "$0" -Ic "$1"'
_PRINT_VARIABLES = r"import os; print(*map('='.join, os.environ.items()), sep='\0', end='')"


def log(text: str) -> None:
    print(credentials.scrub(text), file=sys.stderr, flush=True)


def install(
    lock: Lock, prefix: Path, cache: Path, python: str, secrets: Sequence[str], locks: Sequence[int], code: Path | None
) -> dict[str, str]:
    """Install the lock at `prefix`, and return the environment variables that its tasks need.

    `python` is this machine's interpreter, and `secrets` are URLs that may contain credentials. `code` is the folder
    with the run's code, which may have some of the packages' files.
    """
    own = settings.current()
    lock = replace(lock, packages=[replace(one, url=credentials.expand_variables(one.url)) for one in lock.packages])
    conda = [package for package in lock.packages if package.kind == CONDA] or _python_for(lock, python, own, cache)
    pypi = [package for package in lock.packages if package.kind == PYPI]
    with tools.scratch_space(cache, [*secrets, *tools.known_logins()]) as (folder, env):
        if conda:
            log(f"Installing {_amount(conda, 'conda package')}.")
            request = {"packages": conda, "prefix": prefix, "cache": cache}
            tools.run_worker("The conda installer", "install-conda", request, env, locks)
        else:
            making = ["venv", "--quiet", "--no-project", "--python", python, prefix]
            tools.uv("Making the environment", making, folder, env, locks)
        source_builds.add_site_hook(prefix)
        variables = _activation(prefix) if conda else {"VIRTUAL_ENV": str(prefix)}
        # Wheels go first, since a package that is built from source may import them.
        wheels = [package for package in pypi if package.url.partition("?")[0].endswith(".whl")]
        for some, noun in ((wheels, "PyPI package"), ([one for one in pypi if one not in wheels], "source package")):
            if some:
                log(f"Installing {_amount(some, noun)}.")
                tools.write_pylock(folder, [_pylock_entry(package, code) for package in some])
                what, arguments = "Installing the PyPI packages", ["-r", "pylock.toml"]
                source_builds.install(what, arguments, lock, prefix, folder, env | variables, locks)
    return variables


def _amount(packages: list[Package], noun: str) -> str:
    sizes = [package.size_bytes or 0 for package in packages]
    return counted(len(packages), noun) + (f" ({format_bytes(sum(sizes))})" if all(sizes) else "")


def _python_for(lock: Lock, python: str, own: settings.Settings, cache: Path) -> list[Package]:
    """Return the conda packages that provide the lock's Python, or none if `python` has the right version."""
    minor, version = ".".join(lock.python.split(".")[:2]), f"Python {sys.version}"
    if python != sys.executable:
        version = subprocess.run([python, "-V"], capture_output=True, text=True, check=False).stdout
    if version.startswith(f"Python {minor}."):
        return []
    log(f"This machine has no Python {minor}, so that comes from {own.channel}.")
    declared = Declaration(REQUIREMENTS, "", conda=[f"python={minor}"])
    return locking.solve(declared, replace(targets.this_machine(), cuda=""), own, cache).packages


def _pylock_entry(package: Package, code: Path | None) -> dict[str, Any]:
    form, entry = package.details.get("form", "wheel"), {"name": package.name}
    inner = {"subdirectory": name} if (name := package.details.get("subdirectory")) else {}
    if form == "vcs":
        return entry | {"vcs": {"type": "git", "url": package.url, "commit-id": package.commit, **inner}}
    file = {"url": package.url, "hashes": {"sha256": package.sha256} if package.sha256 else {}, **inner}
    if package.url.startswith("file:"):
        file["path"] = unquote(file.pop("url").removeprefix("file://"))
        if code and (uploaded := code / package.details.get("path", "")).is_file():
            file["path"] = str(uploaded)
    return entry | {"version": package.version} | ({"wheels": [file]} if form == "wheel" else {form: file})


def _activation(prefix: Path) -> dict[str, str]:
    """Return the variables that `conda activate` would set, so that tasks need not run it."""
    base = {"CONDA_PREFIX": str(prefix), "PATH": f"{prefix}/bin:{os.defpath}", "LC_ALL": "C.UTF-8"}
    if not any(prefix.glob("etc/conda/activate.d/*.sh")):
        return {"CONDA_PREFIX": str(prefix)}
    command = ["bash", "-c", _ACTIVATE, str(prefix / "bin/python"), _PRINT_VARIABLES]
    output = subprocess.run(command, env=base, stdout=subprocess.PIPE, text=True, check=False).stdout
    pairs = (entry.partition("=")[::2] for entry in output.split("\0") if entry)
    return {name: value for name, value in pairs if name not in (*_SHELL_VARIABLES, "LC_ALL")}


def install_conda(packages: list[Package], prefix: Path, cache: Path) -> None:
    """Install conda packages with rattler. This runs in a worker process."""
    import asyncio

    import rattler
    from rattler import exceptions

    def record(package: Package) -> rattler.RepoDataRecord:
        details, sha256 = dict(package.details), bytes.fromhex(package.sha256) or None
        details["noarch"] = details.get("noarch") or None
        build = rattler.BuildString(package.build)
        inner = rattler.PackageRecord(
            package.name, package.version, build, sha256=sha256, size=package.size_bytes, **details
        )
        return rattler.RepoDataRecord(inner, package.url.rpartition("/")[2], package.url, package.source)

    options: dict[str, Any] = {"execute_link_scripts": True, "client": rattler.Client.authenticated_client()}
    try:
        asyncio.run(
            rattler.install(list(map(record, packages)), prefix, cache / "conda", show_progress=False, **options)
        )
    except (exceptions.InstallerError, exceptions.IoError, exceptions.LinkError) as error:
        raise PooldeckError(f"Installing the conda packages failed: {tools.shortened(str(error))}") from None
    for package in packages:
        log(f" + {package.name}={package.version}={package.build}")
