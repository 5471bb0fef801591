"""Builds the projects in a run's code. They are stored apart from the environment, so new code never rebuilds that.

Each project is installed in editable mode, from a copy of the code. What is kept is a folder `site`, with the metadata
and commands, and a folder `generated`, with the files that the build added to the code. A task gets a copy of both.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from pooldeck.environments import source_builds, tools
from pooldeck.environments.installing import log
from pooldeck.environments.store import BuiltEnvironment, Store
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import PROJECT_FILES, WORK_DIR_MARK, Lock, digest, place_in_upload, projects_key

# Many repositories have a build system only because a template put it there.
_NO_PACKAGE = re.compile(
    r"No file/folder found for package|Multiple top-level (packages|modules) discovered|does not contain any element"
    r"|Unable to determine which files to ship|Expected a Python module at|Readme path .* does not exist"
)
# An upload has no .git folder from which these tools could read a version.
_VERSION_VARIABLES = (
    *("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION", "PBR_VERSION"),
    *("POETRY_DYNAMIC_VERSIONING_BYPASS", "UV_DYNAMIC_VERSIONING_BYPASS"),
)


def build(lock: Lock, store: Store, code: Path, code_sha256: str) -> BuiltEnvironment:
    """Return all of a lock's projects as one entry. Only those whose own files have changed are built again."""
    if (base := store.find(lock.key)) is None:
        raise PooldeckError("The environment was removed as soon as it was built. Submit the run again.")
    source_builds.add_site_hook(base.prefix)
    parts = []
    for place in map(place_in_upload, lock.projects):
        # The Estimator uploads only the modules that it needs.
        if any((code / place / name).is_file() for name in PROJECT_FILES):
            key = digest([lock.key, lock.project_version, place, _content_hash(code / place)])
            builder = _Builder(lock, base, store, code, place)
            parts.append(store.find(key) or store.ensure(key, builder.fill, log, is_project=True))

    def fill(prefix: Path, locks: Sequence[int]) -> dict[str, str]:
        _begin(prefix, base)
        for built in parts:
            for part in ("site", "generated"):
                shutil.copytree(built.prefix / part, prefix / part, symlinks=True, dirs_exist_ok=True)
        return {}

    key = projects_key(lock.key, lock.projects_digest, code_sha256)
    return store.find(key) or store.ensure(key, fill, log, is_project=True)


def _begin(prefix: Path, base: BuiltEnvironment) -> None:
    for name in ("bin", "site", "generated"):
        (prefix / name).mkdir(parents=True)
    # Through this link, the store sees whether the environment still exists.
    (prefix / "bin/python").symlink_to(base.python)


def _files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        # Cargo and other tools mark their caches, which can be far larger than what they build.
        folders[:] = [one for one in folders if one != "__pycache__" and not Path(parent, one, "CACHEDIR.TAG").exists()]
        found += [Path(parent, name) for name in names]
    return sorted(found)


def _content_hash(folder: Path) -> str:
    total = hashlib.sha256()
    for path in _files(folder):
        content = os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes()
        total.update(b"%s\0%d\0%s" % (os.fsencode(path.relative_to(folder)), len(content), content))
    return total.hexdigest()


class _Builder:
    def __init__(self, lock: Lock, base: BuiltEnvironment, store: Store, code: Path, place: str) -> None:
        self._lock, self._base, self._store, self._code, self._place = lock, base, store, code, place

    def fill(self, prefix: Path, locks: Sequence[int]) -> dict[str, str]:
        started, source = time.monotonic(), prefix / "source"
        name = "the project" if self._place == "." else f"the project in {self._place}"
        _begin(prefix, self._base)
        log(f"Installing {name}.")
        shutil.copytree(self._code, source, symlinks=True)
        before = {path: path.lstat().st_mtime_ns for path in _files(source)}
        try:
            self._install(source / self._place, prefix / "site", locks)
        except tools.BuildFailed as error:
            if not (found := _NO_PACKAGE.search(str(error))):
                raise
            log(f"There is no package to install in {name} ({found[0]}), so it runs from its folder alone.")
        for path in _files(source):
            if before.get(path) != path.lstat().st_mtime_ns:
                (target := prefix / "generated" / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
        shutil.rmtree(source)
        for pattern in ("*.pth", "*.py", "*.dist-info/direct_url.json"):
            for path in (prefix / "site").glob(pattern):
                path.write_bytes(path.read_bytes().replace(os.fsencode(source.resolve()), WORK_DIR_MARK))
        log(f"Installed {name} in {time.monotonic() - started:.1f} s.")
        return {}

    def _install(self, project: Path, site: Path, locks: Sequence[int]) -> None:
        settings = project / "pyproject.toml"
        # Meson's editable packages compile at each import, with tools that are gone by then.
        mode = [] if settings.is_file() and b"mesonpy" in settings.read_bytes() else ["--editable"]
        arguments = ["--no-deps", "--no-sources", "--link-mode=copy", "--target", site, *mode, project.resolve()]
        with tools.scratch_space(self._store.cache, tools.known_logins()) as (folder, env):
            env = dict.fromkeys(_VERSION_VARIABLES, self._lock.project_version or "0.0.0") | env | self._base.variables
            source_builds.install(
                "Installing the project", arguments, self._lock, self._base.prefix, folder, env, locks
            )
