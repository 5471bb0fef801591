"""Solves a declaration into a lock for a target, which may be unlike this machine."""

import os
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pooldeck.client.hashing import sha256_of
from pooldeck.environments import (
    credentials,
    lock_selection,
    project_locks,
    pypi_solving,
    specs,
    targets,
    tools,
    torch_builds,
    torch_detection,
)
from pooldeck.environments.settings import Settings
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import (
    PROJECT_FILES,
    PROJECTS,
    PYPI,
    Declaration,
    Index,
    Lock,
    Package,
    Target,
    digest,
)
from pooldeck.protocol.records import load
from pooldeck.sdk.provenance import run_git

# A fingerprint is the same wherever the files are.
_PLACES = ("origin", "lock_file", "project_folder", "own_projects")
# These count only if they are set, so that stored locks keep their fingerprints.
_OPTIONAL = ("lock_sha256", "extras", "build_settings")
_VERSIONED_BY_GIT = re.compile(rb"setuptools.scm|scm_version|hatch-vcs|dynamic.versioning|[\"']scm[\"']|\bpbr\b")


def fingerprint(declared: Declaration, settings: Settings) -> str:
    """Hash every input that affects the lock, except the target and what the indexes offer today."""
    folders = [*_folders(declared), *map(Path, declared.own_projects)]
    projects: list[object] = [file.read_bytes() for folder in folders for file in _project_files(folder)]
    if declared.lock_file:
        projects += [declared.files, os.path.relpath(declared.project_folder)]
    if folders:
        projects += [list(map(os.path.relpath, folders)), _version_from_git(folders)]
    projects += [sha256_of(path) for path in _local_files(declared)]
    extras = [folder.partition("[")[2] for folder in declared.folders]
    essence = replace(credentials.without_credentials(declared), name="", files={}, notices=[], folders=[])
    fields = {
        name: value
        for name, value in asdict(essence).items()
        if name not in _PLACES and (value or name not in _OPTIONAL)
    }
    channel = credentials.scrub(settings.channel)
    return digest([digest(fields), projects, extras, channel, settings.takes_from_pypi and bool(declared.conda)])


def with_own_python(declared: Declaration) -> Declaration:
    """Make the declaration bring its own Python, since a container cannot use the node's."""
    return declared if declared.conda else replace(declared, conda=[_python_spec(declared.python, "")])


def solve(declared: Declaration, target: Target, settings: Settings, cache: Path) -> Lock:
    empty = Lock(fingerprint(declared, settings), target, image=declared.image, variables=declared.variables)
    if declared.image:
        return empty
    solver = _Solver(declared, target, settings, cache)
    lock, folders = solver.adopt(empty) if declared.lock_file else solver.solve(empty)
    folders = list(dict.fromkeys([*folders, *map(Path, declared.own_projects)]))
    _require_projects(folders)
    builds = {key: value for key, value in declared.build_settings.items() if key != "dependency-metadata"}
    projects = list(map(os.path.relpath, folders))
    lock = replace(lock, projects=projects, project_version=_version_from_git(folders), build_settings=builds)
    return credentials.without_credentials(replace(lock, notices=lock.notices + _notices(declared, lock)))


class _Solver:
    def __init__(self, declared: Declaration, target: Target, settings: Settings, cache: Path) -> None:
        self._declared, self._target, self._settings, self._cache = declared, target, settings, cache

    def solve(self, empty: Lock) -> tuple[Lock, list[Path]]:
        declared, lock = self._declared, replace(empty, python=self._target.python)
        _require_projects(_folders(declared))
        if declared.conda or not (lock.python and specs.python_specifier(declared.python).contains(lock.python)):
            lock = self._with_conda(lock, declared.conda or [_python_spec(declared.python, lock.python)])
        declared = replace(declared, pypi=[*declared.pypi, *lock.from_pypi])
        if not (declared.pypi or declared.folders):
            return lock, []
        found = self._from_pypi(declared, lock)
        return replace(lock, packages=lock.packages + found.packages), found.folders

    def _with_conda(self, lock: Lock, wanted: list[str]) -> Lock:
        with tools.scratch_space(self._cache, self._declared.channels) as (_, env):
            request = {"declared": replace(self._declared, conda=wanted), "target": lock.target}
            request |= {"settings": self._settings, "cache": self._cache}
            answer = tools.run_worker("The conda solver", "solve-conda", request, env)
        conda = load(list[Package], answer["packages"])
        python = next(package.version for package in conda if package.name == "python")
        return replace(lock, python=python, packages=conda, from_pypi=answer["from_pypi"], notices=answer["notices"])

    def _from_pypi(self, declared: Declaration, lock: Lock) -> pypi_solving.Solution:
        provided = {} if declared.lock_file else _provided(lock.packages)
        return pypi_solving.solve(declared, self._target, lock.python, provided, self._settings, self._cache)

    def adopt(self, empty: Lock) -> tuple[Lock, list[Path]]:
        """Take the packages from the project's own lock. Only the Python is chosen here."""
        declared, target, name = self._declared, self._target, Path(self._declared.lock_file).name
        exported = project_locks.export(declared, self._settings, self._cache, self._fetch_python)
        try:
            chosen = lock_selection.best(exported, declared, target)
            lock_selection.require_coverage(chosen, declared, target)
            lock = replace(empty, python=chosen.python)
            if declared.conda or chosen.python != target.python:
                lock = self._with_conda(lock, [_python_spec(declared.python, chosen.python)])
                chosen = lock_selection.select(exported, declared, target, lock.python)
            if name.endswith(".toml"):
                lock_selection.require_current(chosen, declared, target)
            folders = [
                pypi_solving.path_in(exported["base"], one["directory"]) for one in chosen.entries if "directory" in one
            ]
            packages = self._packages([one for one in chosen.entries if "directory" not in one], exported["base"], lock)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            renew = project_locks.command_to_renew(Path(declared.lock_file))
            raise PooldeckError(f"{name} has an entry of the wrong form ({error!r}). Run `{renew}`.") from None
        return replace(lock, packages=lock.packages + sorted(packages, key=lambda one: one.name)), folders

    def _packages(self, entries: list[dict[str, Any]], base: Path, lock: Lock) -> list[Package]:
        """Make a package of each entry. Poetry lists only the names of files, so their URLs are asked for."""
        declared, packages = self._declared, []
        wanted = Declaration(declared.kind, "", lock_file=declared.lock_file, options=["--no-deps"])
        for entry in entries:
            file = next(iter(entry["wheels"]), entry.get("sdist"))
            if not file or file.keys() & {"url", "path"}:
                packages.append(pypi_solving.package_of(entry, declared, lock.python, [], base))
                continue
            wanted.pypi.append(f"{entry['name']}==={entry['version']}")
            wanted.hashes[entry["name"]] = list(filter(None, [file["hashes"].get("sha256")]))
            if index := entry.get("index"):
                wanted.sources[entry["name"]] = index
                wanted.indexes.append(Index(index, "explicit"))
        return packages + (self._from_pypi(wanted, lock).packages if wanted.pypi else [])

    def _fetch_python(self) -> str:
        here = Lock("", replace(targets.this_machine(), cuda=""))
        lock = self._with_conda(here, [_python_spec(self._declared.python, "")])
        request = {"lock": lock, "store": self._cache.parent, "python": sys.executable}
        return str(
            self._cache.parent / tools.run_worker("Fetching Python", "build", request, dict(os.environ)) / "bin/python"
        )


def _python_spec(declared: str, preferred: str) -> str:
    """Return a conda spec for the allowed Python version that is nearest to `preferred`."""
    specifier = specs.python_specifier(declared)
    minor = specs.allowed_pythons(specifier, preferred)[0].rpartition(".")[0]
    patches = [patch for patch in specs.PYTHON_PATCHES if specifier.contains(f"{minor}.{patch}")]
    if len(patches) == len(specs.PYTHON_PATCHES):
        return f"python={minor}"
    return f"python>={minor}.{patches[0]},<={minor}.{patches[-1]}"


def _require_projects(folders: list[Path]) -> None:
    if len(folders) > PROJECTS:
        raise PooldeckError(f"An environment has up to {PROJECTS} local projects. Depend on fewer.")
    for folder in folders:
        if not _project_files(folder):
            raise PooldeckError(f"{folder} has no pyproject.toml or setup.py. If it is a git submodule, check it out.")


def _local_files(declared: Declaration) -> list[Path]:
    """Return the wheels and archives on this machine that the declaration names."""
    urls = (found[0] for text in declared.pypi if (found := re.search(r"(?<![+\w])file://[^\s;]+", text)))
    return [path for url in urls if (path := Path(unquote(urlsplit(url).path))).is_file()]


def _version_from_git(folders: list[Path]) -> str:
    """Return the latest tag, if a project would ask git for its version. The nodes have no .git folder to ask."""
    for folder in folders:
        if any(_VERSIONED_BY_GIT.search(file.read_bytes()) for file in _project_files(folder)):
            tag = run_git(folder, "describe", "--tags", "--abbrev=0") or b""
            return found[0].decode() if (found := re.search(rb"\d+(\.\d+)+((a|b|rc)\d+)?", tag)) else ""
    return ""


def _provided(conda: list[Package]) -> dict[str, str]:
    provided = {}
    for package in conda:
        if "python" in map(specs.conda_name, package.details.get("depends", [])):
            try:
                name = canonicalize_name({"pytorch": "torch"}.get(package.name, package.name), validate=True)
                provided[str(name)] = str(Version(package.version))
            except (InvalidVersion, ValueError):
                continue
    return provided


def _folders(declared: Declaration) -> list[Path]:
    """Return the paths of the declaration's local projects, without their [extras]."""
    return [Path(folder.partition("[")[0]) for folder in declared.folders]


def _project_files(folder: Path) -> list[Path]:
    return [file for name in PROJECT_FILES if (file := folder / name).is_file()]


def _notices(declared: Declaration, lock: Lock) -> list[str]:
    notices = []
    if on_disk := [
        package.name for package in lock.packages if package.url.startswith("file:") and "path" not in package.details
    ]:
        notices.append(
            f"Nodes need the same paths as this machine for these, which are files on it: {', '.join(on_disk[:10])}."
        )
    asked = [variant for one in declared.indexes if (variant := torch_builds.variant_of_index(one.url))]
    torch = torch_detection.in_lock(lock)
    if asked and not declared.lock_file and torch.origin == PYPI and torch.variant not in asked:
        notices.append(
            f"The {asked[0]} index has no torch that fits the other lines for {targets.describe(lock.target)}, so the "
            f"lock has {torch} from elsewhere."
        )
    return notices
