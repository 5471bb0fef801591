"""Chooses the files of an upload, and records why each other file is left out."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pooldeck.cli.upload import ignoring
from pooldeck.cli.upload.ignoring import GitFailed, Patterns, Repository, Status
from pooldeck.client import config
from pooldeck.errors import PooldeckError
from pooldeck.protocol import credentials, limits
from pooldeck.protocol.records import storable
from pooldeck.protocol.units import format_bytes
from pooldeck.sdk import withholding
from pooldeck.sdk.withholding import IGNORE_FILE

IGNORED = "git ignores it"
OUTSIDE = "it is outside this folder"
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclass
class Upload:
    """The files to upload. Names are relative to the root and use slashes. In `left_out`, a folder's ends in one."""

    root: Path
    files: dict[str, Path] = field(default_factory=dict)
    # This maps each symbolic link to its target.
    links: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    # What the user should read before the job is queued.
    notices: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return sorted([*self.files, *self.links])

    def why_missing(self, name: str) -> str:
        """Return why a file, or a folder above it, was left out. Return "" if it was not."""
        parts = name.split("/")
        candidates = (name, *("/".join(parts[:count]) + "/" for count in range(len(parts), 0, -1)))
        return "" if name in self.files else next(filter(None, map(self.left_out.get, candidates)), "")


class _TooLarge(PooldeckError):
    """The upload is over a limit."""


@dataclass(frozen=True)
class _Rules:
    git: Repository | Patterns
    own: Patterns
    # Why this folder is left out. It is walked only for the files that a `!` line in .pooldeckignore includes.
    inherited_reason: str = ""


def select(root: Path) -> Upload:
    root = root.resolve()
    if root == config.home().resolve():
        raise PooldeckError(
            "This folder is POOLDECK_HOME, which holds secrets. Submit from another, or use --no-upload."
        )
    try:
        return _Selector(root).run()
    except OSError as error:
        raise PooldeckError(f"Cannot read this folder: {error}. List that path in {IGNORE_FILE}.") from None


class _Selector:
    def __init__(self, root: Path) -> None:
        self._upload = Upload(root)
        self._state = config.home().resolve()
        self._total_bytes = 0
        # The folders whose content is uploaded, each with its name in the upload.
        self._mounts = {root: ""}
        self._found_links: list[tuple[str, Path]] = []
        self._withheld: list[str] = []

    def run(self) -> Upload:
        self._walk_from(self._upload.root, "")
        # Links are followed last, so that a link to a large folder cannot use up the limit before the code is in.
        while self._found_links:
            self._add_link(*self._found_links.pop(0))
        upload = self._upload
        for name, target in upload.links.items():
            leads_to = os.path.normpath(Path(name).parent / target)
            if why := upload.why_missing(leads_to):
                upload.notices.append(f"The link {name} leads to {leads_to}, which is left out: {why}.")
        if self._withheld:
            upload.notices.insert(0, withholding.notice({name: upload.left_out[name] for name in self._withheld}))
        return upload

    def _walk_from(self, folder: Path, prefix: str) -> None:
        own = ignoring.inherited(IGNORE_FILE, folder, Patterns())
        self._walk(folder, prefix, _Rules(self._ask_git(folder, prefix), own))

    def _ask_git(self, folder: Path, prefix: str) -> Repository | Patterns:
        top = ignoring.repository_root(folder)
        if top is None:
            return ignoring.patterns_of_git(folder)
        try:
            repository = Repository(folder)
        except GitFailed as error:
            self._upload.notices.append(
                f"Files in {top} that match an ignore pattern are left out even if they are tracked, because {error}"
            )
            return ignoring.patterns_of_git(folder)
        # git would list nothing in a folder that it ignores, but the user has asked for this one.
        if not repository.tracked and folder != top and ignoring.is_ignored_by_git(folder):
            return ignoring.patterns_of_git(folder)
        for name in repository.tracked:
            if not os.path.lexists(folder / name):
                self._upload.left_out[prefix + name] = "it is tracked, but deleted or not checked out"
        return repository

    def _walk(self, folder: Path, prefix: str, rules: _Rules) -> None:
        rules = replace(rules, git=rules.git.entering(folder), own=rules.own.with_file(folder / IGNORE_FILE))
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name == ".git":
                continue
            path, name, is_folder = Path(entry), prefix + entry.name, entry.is_dir(follow_symlinks=False)
            status = rules.git.status(path, is_folder)
            why = self._reason_to_leave(path, is_folder, status, rules)
            if is_folder:
                self._add_folder(path, f"{name}/", status, why, rules)
            elif why:
                self._upload.left_out[name] = why
            elif entry.is_symlink():
                self._found_links.append((_checked(name), path))
            elif entry.is_file():
                self._add_file(name, path, status is Status.TRACKED)
            else:
                self._upload.left_out[name] = "it is no regular file"

    def _reason_to_leave(self, path: Path, is_folder: bool, status: Status, rules: _Rules) -> str:
        is_listed = rules.own.ignores(path, is_folder)
        if path == self._state:
            return "it is POOLDECK_HOME, which holds secrets"
        if is_listed:
            return f"{IGNORE_FILE} lists it"
        if is_folder and status is not Status.TRACKED:
            if path.name == "__pycache__":
                return "it holds compiled Python"
            if any(os.path.lexists(path / mark) for mark in _ENVIRONMENT_MARKS):
                return "it is a Python environment, which works only where it was made"
        if is_listed is False:
            return ""
        return rules.inherited_reason or (IGNORED if status is Status.IGNORED else "")

    def _add_folder(self, path: Path, prefix: str, status: Status, why: str, rules: _Rules) -> None:
        if why and (path == self._state or not rules.own.reincludes_below(path)):
            # git never lists an empty folder, so do not report one as ignored.
            if why != IGNORED or not _is_empty(path):
                self._upload.left_out[prefix] = why
        elif status is Status.TRACKED and _is_empty(path):
            self._upload.left_out[prefix] = "it is empty, like a submodule that is not checked out"
        elif not why and (path / ".git").exists():
            self._walk(path, prefix, _Rules(self._ask_git(path, prefix), rules.own))
        else:
            self._walk(path, prefix, replace(rules, inherited_reason=why))

    def _add_file(self, name: str, path: Path, is_tracked: bool) -> None:
        upload = self._upload
        if not is_tracked and (why := withholding.reason(path, name)):
            upload.left_out[name] = why
            self._withheld.append(name)
            return
        if is_tracked and credentials.has_credentials_name(name) and withholding.reason(path, name):
            upload.notices.append(
                f"{name} looks like credentials, but git tracks it, so it is sent and the project's viewers can "
                f"read it. List it in {IGNORE_FILE} to keep it here."
            )
        upload.files[_checked(name)], upload.sizes[name] = path, path.stat().st_size
        self._total_bytes += upload.sizes[name]
        if self._total_bytes > limits.CODE_BYTES or len(upload.files) + len(self._found_links) > limits.CODE_FILES:
            raise _TooLarge(_over_the_limit(upload))

    def _add_link(self, name: str, path: Path) -> None:
        upload, written, target = self._upload, path.readlink(), Path(os.path.realpath(path))
        inside = next((one for one in self._mounts if target.is_relative_to(one)), None)
        if inside:
            place = self._mounts[inside] + target.relative_to(inside).as_posix()
            upload.links[name] = os.path.relpath(place, Path(name).parent)
        elif why := self._reason_not_to_follow(written, target) or self._follow(name, target):
            # Keep the link, since it works on nodes that share this machine's disks.
            upload.links[name] = str(written if written.is_absolute() or not target.exists() else target)
            upload.notices.append(f"The link {name} works only on nodes that have {upload.links[name]}: {why}.")
        elif name not in upload.left_out:
            upload.notices.append(f"The link {name} leads out of this folder, so a copy of {target} is sent for it.")

    def _reason_not_to_follow(self, written: Path, target: Path) -> str:
        top = ignoring.repository_root(self._upload.root)
        if written.is_absolute() and not (top and target.is_relative_to(top)):
            return OUTSIDE
        if not (target.is_file() or target.is_dir()):
            return "it leads to no file or folder here"
        if self._upload.root.is_relative_to(target):
            return "it leads to a folder above this one"
        if target.is_relative_to(self._state) or any((target / mark).exists() for mark in _ENVIRONMENT_MARKS):
            return "what it leads to is never uploaded"
        return "git ignores what it leads to" if ignoring.is_ignored_by_git(target) else ""

    def _follow(self, name: str, target: Path) -> str:
        """Add everything that a link leads to. If that fails, add nothing and return the reason."""
        upload = self._upload
        growing: list[Any] = [upload.files, upload.sizes, upload.left_out, upload.notices]
        growing += [self._found_links, self._withheld]
        lengths, total_bytes = list(map(len, growing)), self._total_bytes
        try:
            if target.is_dir():
                self._walk_from(target, f"{name}/")
                self._mounts[target] = f"{name}/"
            else:
                self._add_file(name, target, is_tracked=False)
        except (_TooLarge, OSError) as error:
            for collection, length in zip(growing, lengths, strict=True):
                while len(collection) > length:
                    collection.popitem() if isinstance(collection, dict) else collection.pop()
            self._total_bytes = total_bytes
            return f"what it leads to {'cannot be read' if isinstance(error, OSError) else 'is too large to upload'}"
        return ""


def require_within_limits(upload: Upload) -> None:
    if sum(upload.sizes.values()) > limits.CODE_BYTES or len(upload.names) > limits.CODE_FILES:
        raise PooldeckError(_over_the_limit(upload))


def _is_empty(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and next(folder.iterdir(), None) is None


def _checked(name: str) -> str:
    if storable(name) != name:
        raise PooldeckError(f"The name {name!r} is not UTF-8. Rename the file, or list it in {IGNORE_FILE}.")
    return name


def _over_the_limit(upload: Upload) -> str:
    bytes_by_entry = Counter[str]()
    for name, size in upload.sizes.items():
        bytes_by_entry[name.partition("/")[0]] += size
    largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in bytes_by_entry.most_common(3))
    return (
        f"This folder is over the upload limit of {format_bytes(limits.CODE_BYTES)} or {limits.CODE_FILES:,} files; "
        f"largest so far: {largest}. List data in .gitignore or {IGNORE_FILE}, or use --no-upload."
    )
