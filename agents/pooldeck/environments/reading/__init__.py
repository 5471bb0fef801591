"""Reads a user's environment file into a Declaration, with no network. The result may contain credentials."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

from pooldeck.environments import specs
from pooldeck.environments.reading import project_files
from pooldeck.environments.reading.origin import origin_of
from pooldeck.environments.reading.text import Unreadable, read_text
from pooldeck.errors import PooldeckError
from pooldeck.protocol import environments
from pooldeck.protocol.environments import Declaration

_FILE_SUFFIXES = (".txt", ".in", ".yml", ".yaml", ".toml", ".py", ".lock")


def read(argument: str) -> Declaration:
    """Read a file, a file with [extras] or a [step] after its name, or the name of an image."""
    chosen = None if Path(argument).exists() else re.fullmatch(r"(.+)\[([^\[\]]*)\]", argument)
    # Path.expanduser would raise for the home of an unknown account.
    path = Path(os.path.expanduser(chosen[1] if chosen else argument))  # noqa: PTH111
    parts = [part.strip() for part in chosen[2].split(",") if part.strip()] if chosen else []
    if path.is_dir():
        raise PooldeckError(f"{path} is a folder. Name the file in it, such as {path / 'requirements.txt'}.")
    if not path.exists():
        is_file_name = path.suffix.lower() in _FILE_SUFFIXES
        if re.search("[:/]", argument) and not is_file_name and environments.is_image(argument):
            return Declaration(environments.IMAGE, argument, image=argument)
        raise PooldeckError(
            f"There is no file {path}. Name a requirements file, a conda file, a pyproject.toml, a flow, or an image "
            "with its tag."
        )
    declared = _read_project(path, parts) if _is_of_project(path) else _read_file(path, parts)
    # A project has one history, whether its lock or its pyproject.toml is named.
    path = path.with_name(next(iter(declared.files), path.name)) if project_files.is_lock(path) else path
    if len(declared.pypi) + len(declared.conda) + len(declared.constraints) > environments.PACKAGES:
        raise PooldeckError(f"{path} names more than {environments.PACKAGES:,} packages. Name only what you import.")
    if not (declared.pypi or declared.conda or declared.folders or declared.lock_file or declared.own_projects):
        declared.notices.append(f"{path.name} names no packages.")
    declared = replace(declared, python=_python(declared, path))
    name = f"{path.absolute().parent.name}/{path.name}" + (f"[{','.join(parts)}]" if parts else "")
    # A flow's name is unique in its project, so it needs no origin.
    origin = "" if declared.name else origin_of(path)
    return replace(declared, name=declared.name or name, origin=origin, notices=list(dict.fromkeys(declared.notices)))


def own_project(folder: Path) -> tuple[str, str]:
    """Return the file that `submit` takes as `--env` here, and its lock's name. Both are "" without a lock."""
    try:
        lock = project_files.lock_of(folder.resolve())
    except (TypeError, AttributeError, ValueError) as error:
        raise Unreadable(folder / project_files.PYPROJECT, None, f"a value has the wrong form ({error}).") from None
    if lock is None:
        return "", ""
    return project_files.PYPROJECT if (folder / project_files.PYPROJECT).is_file() else lock.name, lock.name


def local_projects(declared: Declaration) -> list[str]:
    """Return the projects that the file itself names, from the current folder. The solver may find more."""
    folders = [*declared.own_projects, *(folder.partition("[")[0] for folder in declared.folders)]
    return list(dict.fromkeys(map(os.path.relpath, folders)))


def _python(declared: Declaration, path: Path) -> str:
    """Apply .python-version. With a project's own lock it narrows the declared versions, as it does in uv."""
    places = [path, *([Path(declared.lock_file)] if declared.lock_file else [])]
    pinned = next(filter(Path.is_file, (place.with_name(".python-version") for place in places)), None)
    version = pinned and re.search(r"^\s*(?:cpython[@-])?(3\.\d+)", read_text(pinned), re.MULTILINE)
    if not version or (declared.python and not declared.lock_file):
        return declared.python
    if not declared.python:
        return version[1]
    both = specs.python_specifier(declared.python) & specs.python_specifier(version[1])
    return str(both) if any(both.contains(f"{version[1]}.{patch}") for patch in range(30)) else declared.python


def _is_of_project(path: Path) -> bool:
    return project_files.is_lock(path) or path.name == project_files.PYPROJECT


def _read_project(path: Path, parts: list[str]) -> Declaration:
    from pooldeck.environments.reading import pyproject

    folder = path.absolute().parent.resolve()
    project = path.with_name(project_files.PYPROJECT)
    try:
        lock = folder / path.name if project_files.is_lock(path) else project_files.lock_of(folder)
        if lock is None:
            return pyproject.read(path, parts)
        if not (content := project_files.read_toml(lock)):
            raise Unreadable(lock, None, "it is empty, as a failed export leaves it. Make it again.")
        folders = project_files.folders_in(lock, content)
        is_pylock = lock.suffix == ".toml"
        if is_pylock and not (project.is_file() and pyproject.lists_dependencies(project)):
            declared = Declaration(environments.PYPROJECT, "", content.get("requires-python", ""), extras=parts)
        else:
            declared = pyproject.read(project, parts, lock)
        specs.python_specifier(declared.python)
    except (TypeError, AttributeError, ValueError) as error:
        raise Unreadable(path, None, f"a value has the wrong form ({error}). Correct it, or lock again.") from None
    # uv's lock says by itself whether the project is installed.
    own = [] if lock.name == project_files.UV_LOCK else declared.own_projects
    return replace(
        declared,
        lock_file=str(lock),
        lock_sha256=hashlib.sha256(lock.read_bytes()).hexdigest(),
        project_folder=str(folder),
        own_projects=own,
        folders=[str(one) for one in folders if one.is_dir()],
    )


def _read_file(path: Path, parts: list[str]) -> Declaration:
    # Each reader is imported when it is needed, since its parser takes a while to load.
    suffix = path.suffix.lower()
    if suffix == ".toml":
        from pooldeck.environments.reading import pyproject

        return pyproject.read(path, parts)
    if suffix == ".py":
        from pooldeck.environments.reading import decorators

        return decorators.read(path, parts)
    if parts:
        raise PooldeckError(f"Only a pyproject.toml has extras, and only a flow steps. Leave out [{','.join(parts)}].")
    if suffix in (".yml", ".yaml"):
        from pooldeck.environments.reading import conda

        return conda.read(path)
    from pooldeck.environments.reading import requirements

    return requirements.read(path)
