"""Packs the working folder for `submit`, leaving out what git would."""

import contextlib
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec
from rich.console import Console
from rich.progress import Progress

from pooldeck.client import config
from pooldeck.client.api import Api, ApiError
from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck.protocol.records import storable
from pooldeck.protocol.units import format_bytes

IGNORE_FILES = (".gitignore", ".pooldeckignore")
NEVER_UPLOADED = (".git", "__pycache__")


@dataclass(frozen=True)
class Rules:
    folder: Path
    spec: GitIgnoreSpec

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        return self.spec.check_file(path.relative_to(self.folder).as_posix() + "/" * is_folder).include


def _read_rules(folder: Path, names: tuple[str, ...] = IGNORE_FILES) -> list[Rules]:
    rules = []
    for file in filter(Path.is_file, (folder / name for name in names)):
        text = file.read_text("utf-8-sig", "surrogateescape")
        if "\0" in text:
            raise PooldeckError(f"{file} is not UTF-8 (it looks like UTF-16), so git ignores it too. Save it as UTF-8.")
        try:
            rules.append(Rules(folder, GitIgnoreSpec.from_lines(text.split("\n"))))
        except ValueError as error:
            raise PooldeckError(f"{file}: {error}. Correct or remove that line.") from None
    return rules


def _inherited_rules(root: Path) -> list[Rules]:
    """Those of the repository around `root`, except any that ignore `root` itself: it was asked for."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return []
    rules = _read_rules(top, (".git/info/exclude",))
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules += _read_rules(folder)
    return [rule for rule in rules if rule.folder == root or not rule.verdict(root, True)]


def _is_ignored(path: Path, is_folder: bool, rules: list[Rules]) -> bool:
    verdicts = (rule.verdict(path, is_folder) for rule in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _walk(folder: Path, rules: list[Rules], state: Path) -> Iterator[Path]:
    rules = rules + _read_rules(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path, is_folder = Path(entry), entry.is_dir(follow_symlinks=False)
        if entry.name in NEVER_UPLOADED or _is_ignored(path, is_folder, rules):
            continue
        if not is_folder:
            if entry.is_symlink() or entry.is_file():
                yield path
        # Pooldeck's own state holds secrets, and a virtual environment works only where it was made.
        elif path != state and not (path / "pyvenv.cfg").exists():
            yield from _walk(path, rules, state)


def list_files(root: Path) -> list[Path]:
    state = config.home().resolve()
    if root == state:
        raise PooldeckError(
            "This folder is POOLDECK_HOME, which holds secrets. Submit from another, or use --no-upload."
        )
    files: list[Path] = []
    total_bytes, bytes_by_entry = 0, Counter[str]()
    for path in _walk(root, _inherited_rules(root), state):
        files.append(path)
        size = path.lstat().st_size
        total_bytes += size
        bytes_by_entry[path.relative_to(root).parts[0]] += size
        if total_bytes > limits.CODE_BYTES or len(files) > limits.CODE_FILES:
            largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in bytes_by_entry.most_common(3))
            raise PooldeckError(
                f"This folder is over the upload limit of {format_bytes(limits.CODE_BYTES)} or "
                f"{limits.CODE_FILES:,} files; largest so far: {largest}. "
                "List data in .gitignore or .pooldeckignore, or use --no-upload."
            )
    return files


def _add(archive: zipfile.ZipFile, root: Path, path: Path) -> None:
    name = path.relative_to(root).as_posix()
    if storable(name) != name:
        raise PooldeckError(f"The name {name!r} is not UTF-8. Rename the file, or list it in .pooldeckignore.")
    # With no date and two modes, the same files always give the same archive.
    member = zipfile.ZipInfo(name)
    if path.is_symlink():
        member.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(member, str(path.readlink()))
        return
    member.external_attr = (stat.S_IFREG | (0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644)) << 16
    member.compress_type = zipfile.ZIP_DEFLATED
    with path.open("rb") as source, archive.open(member, "w") as target:
        shutil.copyfileobj(source, target)


def _pack(root: Path, file: IO[bytes], progress: Progress) -> int:
    try:
        files = list_files(root)
        with zipfile.ZipFile(file, "w") as archive:
            for path in progress.track(files, description="Packing"):
                _add(archive, root, path)
    except OSError as error:
        raise PooldeckError(f"Cannot pack this folder: {error}. List that path in .pooldeckignore.") from None
    return len(files)


def upload(api: Api, project: str, root: Path) -> tuple[str, int]:
    """Return the archive's SHA-256 and its number of files. One that the server has is not sent again."""
    progress = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with tempfile.TemporaryFile() as file, contextlib.nullcontext() if progress.disable else progress:
        file_count, size_bytes = _pack(root, file, progress), file.tell()
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        route = f"projects/{project}/code/{sha256}/"
        try:
            api.get(route)
        except ApiError as error:
            if error.code != "no_such_code":
                raise
            file.seek(0)
            api.upload(route, progress.wrap_file(file, size_bytes, description="Uploading"), size_bytes)
    return sha256, file_count
