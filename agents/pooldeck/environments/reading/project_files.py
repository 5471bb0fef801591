"""Finds what belongs to a project: its own lock file, its workspace, and the folders that its lock installs."""

import re
import tomllib
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from pooldeck.environments.reading.text import Unreadable, read_text
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import FILE_BYTES, LOCK_BYTES

Table = dict[str, Any]
UV_LOCK, POETRY_LOCK, PYLOCK = "uv.lock", "poetry.lock", "pylock.toml"
PYPROJECT = "pyproject.toml"


def parse_toml(path: Path, text: str) -> Table:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if conflict := re.search(r"^<{7} ", text, re.MULTILINE):
            number = text.count("\n", 0, conflict.start()) + 1
            raise Unreadable(path, number, "it has a merge conflict. Resolve that first.") from None
        line = re.search(r" \(at line (\d+).*", str(error))
        cause = str(error).replace(line[0], "") if line else str(error)
        raise Unreadable(path, int(line[1]) if line else None, f"it is not TOML: {cause}.") from None


def read_toml(path: Path) -> Table:
    return parse_toml(path, read_text(path, LOCK_BYTES if is_lock(path) else FILE_BYTES))


def is_lock(path: Path) -> bool:
    return bool(re.fullmatch(r"uv\.lock|poetry\.lock|pylock(\.[^.]+)?\.toml", path.name.lower()))


def workspace_of(folder: Path) -> tuple[Path, list[Path]]:
    """Return the root of the uv workspace that a project belongs to, and all its members."""
    for root in (folder, *folder.parents):
        if not (root / PYPROJECT).is_file():
            continue
        workspace = read_toml(root / PYPROJECT).get("tool", {}).get("uv", {}).get("workspace")
        if workspace is not None:
            members, excluded = (
                {path.resolve() for pattern in workspace.get(key, []) for path in _matches(root, pattern)}
                for key in ("members", "exclude")
            )
            found = [root, *sorted(path for path in members - excluded - {root} if (path / PYPROJECT).is_file())]
            return (root, found) if folder in found else (folder, [folder])
        # As in uv, the nearest project above decides.
        if root != folder:
            break
    return folder, [folder]


def _matches(root: Path, pattern: str) -> list[Path]:
    return list(root.glob(pattern)) if re.search(r"[*?\[]", pattern) else [root / pattern]


def member_named(folder: Path, name: str) -> Path | None:
    for member in workspace_of(folder)[1]:
        if canonicalize_name(read_toml(member / PYPROJECT).get("project", {}).get("name", "")) == name:
            return member
    return None


def lock_of(folder: Path) -> Path | None:
    """Return the lock of the project in a folder. A pylock.toml beside another lock is usually that one's export."""
    has_project = (folder / PYPROJECT).is_file()
    own = [workspace_of(folder)[0] / UV_LOCK, folder / POETRY_LOCK] if has_project else []
    if len(found := list(filter(Path.is_file, own))) > 1:
        raise PooldeckError(f"{folder} has both {UV_LOCK} and {POETRY_LOCK}. Name one, as in `--env {UV_LOCK}`.")
    return next(filter(Path.is_file, [*found, folder / PYLOCK]), None)


def folders_in(lock: Path, content: Table) -> list[Path]:
    """Return every local project that a lock names, whichever extras are chosen."""
    places = [entry.get("directory", {}).get("path") for entry in content.get("packages", [])]
    for source in (entry.get("source", {}) for entry in content.get("package", [])):
        places += [source.get(key) for key in ("editable", "directory", "virtual")]
        places += [source.get("url")] if source.get("type") == "directory" else []
    return list(dict.fromkeys((lock.parent / place).resolve() for place in places if place))
