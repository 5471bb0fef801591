"""Exports a project's own lock with the tool that made it, in the form of pylock.toml."""

import importlib.util
import re
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from pooldeck.environments import credentials, specs, tools
from pooldeck.environments.reading.project_files import POETRY_LOCK, PYPROJECT, UV_LOCK, Table, read_toml
from pooldeck.environments.settings import Settings
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import Declaration

POETRY = ("poetry>=2.2,<3", "poetry-plugin-export>=1.9,<2")
_LOCK_OPTIONS = {
    "exclude-newer": ("exclude-newer-span", "exclude-newer"),
    "resolution": ("resolution-mode",),
    "prerelease": ("prerelease-mode",),
    "fork-strategy": ("fork-strategy",),
}


def command_to_renew(lock: Path) -> str:
    return {UV_LOCK: "uv lock", POETRY_LOCK: "poetry lock"}.get(lock.name, f"uv export -o {lock.name}")


def out_of_date(lock: Path, detail: str = "") -> PooldeckError:
    return PooldeckError(
        f"{lock.name} is out of date: {detail or f'{PYPROJECT} has changed since'}. "
        f"Run `{command_to_renew(lock)}` in {lock.parent}, and try again."
    )


def export(declared: Declaration, settings: Settings, cache: Path, fetch_python: Callable[[], str]) -> Table:
    """Return the lock's packages for all platforms. Paths are relative to `base`, a key that is added."""
    lock = Path(declared.lock_file)
    if lock.name not in (UV_LOCK, POETRY_LOCK):
        return read_toml(lock) | {"base": lock.parent}
    with tools.scratch_space(cache, [index.url for index in settings.indexes]) as (folder, env):
        # Pooldeck's own settings for uv say where tools come from. They must not reach the user's project.
        tools.write_uv_project(folder, settings.indexes)
        if lock.name == POETRY_LOCK:
            return {"packages": _export_poetry(declared, folder, env), "base": lock.parent}
        return _export_uv(declared, folder, env, fetch_python) | {"base": folder}


def _export_uv(declared: Declaration, folder: Path, env: dict[str, str], fetch_python: Callable[[], str]) -> Table:
    lock, project = Path(declared.lock_file), Path(declared.project_folder)
    content = read_toml(project / PYPROJECT)
    extras = set(map(canonicalize_name, content.get("project", {}).get("optional-dependencies", {})))
    arguments = ["export", "--quiet", "--locked", "--directory", project, "--output-file", folder / "pylock.toml"]
    arguments += [f"--{'extra' if name in extras else 'group'}={name}" for name in declared.extras]
    own, locked = read_toml(lock.parent / PYPROJECT).get("tool", {}).get("uv", {}), read_toml(lock)
    # The lock's author may have had these in their own settings. Without them, uv would call the lock out of date.
    for option, keys in _LOCK_OPTIONS.items():
        given = next(filter(None, map(locked.get("options", {}).get, keys)), None)
        arguments += [f"--{option}={given}"] if given and option not in own else []
    wanted = own.get("required-version", "")
    if wanted and not specs.python_specifier(wanted).contains(tools.uv_version()):
        arguments = ["tool", "run", "--quiet", f"uv{'==' * wanted[0].isdigit()}{wanted}", *arguments]
    # uv needs some Python that the project allows, although it runs nothing in it.
    allowed = SpecifierSet(locked.get("requires-python", ""))
    python = sys.executable if allowed.contains("{}.{}.{}".format(*sys.version_info)) else str(allowed)
    env = {name: value for name, value in env.items() if name != "UV_FROZEN"}
    try:
        try:
            tools.uv(f"Reading {lock.name}", [*arguments, "--python", python], folder, env)
        except PooldeckError as error:
            if not re.search("No interpreter found|Failed to inspect Python interpreter", str(error)):
                raise
            tools.uv(f"Reading {lock.name}", [*arguments, "--python", fetch_python()], folder, env)
    except PooldeckError as error:
        # uv solves again, or at least asks the indexes, only if the lock does not match the project.
        if isinstance(error, tools.Unsolvable) or "needs to be updated" in str(error):
            raise out_of_date(lock) from None
        raise PooldeckError(f"{error}\nSee whether `uv lock` works in {lock.parent}.") from None
    return tomllib.loads((folder / "pylock.toml").read_text())


def _poetry_command(folder: Path, env: dict[str, str]) -> list[str]:
    if importlib.util.find_spec("poetry_plugin_export"):
        return [sys.executable, "-P", "-m", "poetry"]
    tools.uv("Fetching Poetry", ["venv", "--quiet", "--no-project", "--python", sys.executable, "poetry"], folder, env)
    tools.uv("Fetching Poetry", ["pip", "install", "--quiet", "--python", "poetry", *POETRY], folder, env)
    return [str(folder / "poetry/bin/poetry")]


def _export_poetry(declared: Declaration, folder: Path, env: dict[str, str]) -> list[Table]:
    lock = Path(declared.lock_file)
    command = [*_poetry_command(folder, env), "export", "--no-interaction", "--without-hashes", "--without-urls"]
    command += [f"--output={folder / 'exported.txt'}", *_poetry_choices(declared)]
    env = env | {"POETRY_VIRTUALENVS_CREATE": "false", "POETRY_KEYRING_ENABLED": "false"}
    done = subprocess.run(
        command, cwd=lock.parent, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if "changed significantly" in done.stderr:
        raise out_of_date(lock)
    if done.returncode:
        cause = tools.shortened(credentials.scrub(done.stderr or done.stdout))
        raise PooldeckError(f"Poetry cannot export {lock.name}: {cause}\nRun `poetry lock` in {lock.parent}.")
    content = read_toml(lock)
    return [_poetry_entry(line, lock, content) for line in (folder / "exported.txt").read_text().splitlines() if line]


def _poetry_choices(declared: Declaration) -> list[str]:
    """Choose what `poetry install` would: every group that is not optional, and whatever the user has named."""
    content = read_toml(Path(declared.project_folder, PYPROJECT))
    poetry = content.get("tool", {}).get("poetry", {})
    groups = {name: {} for name in content.get("dependency-groups", {})} | poetry.get("group", {})
    groups = ({"dev": {}} if "dev-dependencies" in poetry else {}) | groups
    named = {canonicalize_name(name): name for name in groups}
    chosen = [name for key, name in named.items() if key in declared.extras or not groups[name].get("optional")]
    return [*(f"--with={name}" for name in chosen), *(f"--extras={one}" for one in declared.extras if one not in named)]


def _poetry_entry(line: str, lock: Path, content: Table) -> Table:
    """Join one exported requirement with the files that the lock lists for it."""
    text, _, marker = (part.strip() for part in line.partition(" ; "))
    entry: Table = {"marker": marker} if marker else {}
    if text.startswith("-e file:"):
        return entry | {"name": "", "directory": {"path": unquote(text.removeprefix("-e file://"))}}
    name, version = re.match(r"([\w.-]+)(?:\[.*?\])?(?:==(\S+))?", text).groups()  # type: ignore[union-attr]
    alike = [one for one in content["package"] if canonicalize_name(one["name"]) == canonicalize_name(name)]
    package = next(
        (one for one in alike if one["version"] == version or one.get("source", {}).get("url", "\n") in text), alike[0]
    )
    source, entry = package.get("source", {}), entry | {"name": canonicalize_name(name), "version": package["version"]}
    listed = package.get("files") or content.get("metadata", {}).get("files", {}).get(package["name"], [])
    files = [{"name": one["file"], "hashes": dict([one["hash"].split(":", 1)])} for one in listed]
    inner: dict[str, Any] = {"subdirectory": source["subdirectory"]} if "subdirectory" in source else {}
    if source.get("type") == "git":
        url = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", source["url"])
        return entry | {"vcs": {"url": url, "commit-id": source["resolved_reference"], **inner}}
    if source.get("type") == "directory":
        return entry | {"directory": {"path": source["url"]}}
    if source.get("type") in ("url", "file"):
        where = {"url" if source["type"] == "url" else "path": source["url"]}
        return entry | {"archive": {**where, "hashes": files[0]["hashes"] if files else {}, **inner}}
    if not files:
        raise out_of_date(lock, f"it lists no file for {name}")
    sdists = [{"sdist": one} for one in files if one["name"].endswith((".tar.gz", ".zip"))]
    wheels = [one for one in files if one["name"].endswith(".whl")]
    return entry | {"wheels": wheels, "index": source.get("url", ""), **(sdists[0] if sdists else {})}
