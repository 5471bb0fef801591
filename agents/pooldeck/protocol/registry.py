"""The names, references and manifests of the registry's models and data sets."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import List, NamedTuple, Optional, Sequence

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck.protocol.names import check_file_name, one_line

MODEL, DATASET = "model", "dataset"
NOUNS = {MODEL: "model", DATASET: "data set"}
LATEST = "latest"
# A file of this kind holds a `NewVersion`. The server makes a version of it, and does not store the file.
VERSION_FILE = "version"
# This error code says that a version names files which have not arrived.
INCOMPLETE = "incomplete_version"

REFERENCED_FILES = 200_000
MANIFEST_BYTES = 64 * limits.MIB
ALIASES = 100


class Reference(NamedTuple):
    project: str
    name: str
    # It has either an alias or a number.
    alias: str
    number: int


def check_name(name: str) -> str:
    if (
        not 0 < len(name) <= limits.TITLE_CHARS
        or name != one_line(name)
        or set(name) & set("/:@")
        or not name.strip(".")
    ):
        raise PooldeckError(f"{name[:80]!r} is no name. Use up to {limits.TITLE_CHARS} characters, without / : or @.")
    return name


def check_alias(alias: str) -> str:
    if not re.fullmatch(r"(?!v?\d+\Z)\w[\w.-]{0,99}", alias, re.ASCII) or alias.lower() == LATEST:
        raise PooldeckError(
            f"{alias[:80]!r} is no alias. Use up to 100 letters, digits, dots, dashes and underscores. "
            f"Numbers and {LATEST} already mean versions."
        )
    return alias


def parse_reference(text: str) -> Reference:
    """Read `[project/]name[@alias | :number]`. W&B's `name:v3` and `name:alias` are refused, as its numbers differ."""
    found = re.fullmatch(r"(?:([^/:@]+)/)?([^/:@]+)(?:@([^/:@]+)|:0*([1-9][0-9]{0,14}))?", text.strip())
    if not found:
        raise PooldeckError(f"{text[:80]!r} names no version. Write NAME@ALIAS or NAME:3, perhaps after PROJECT/.")
    return Reference(
        (found[1] or "").lower(), check_name(found[2]), found[3] or ("" if found[4] else LATEST), int(found[4] or 0)
    )


@dataclass(frozen=True)
class File:
    path: str
    size_bytes: int = 0
    # This is a SHA-256, or "etag:…" for an object in S3.
    checksum: str = ""
    # While a version is on its way, this names the run's attachment with the content.
    attachment: str = ""


@dataclass(frozen=True)
class NewVersion:
    id: str
    kind: str
    name: str
    files: List[File]
    aliases: List[str] = field(default_factory=list)
    # A version that was made from one file is used as that file, and any other as a folder.
    is_file: bool = False
    # For a reference, this is the file:// or s3:// address that the paths are relative to.
    source: str = ""


@dataclass(frozen=True)
class UsedVersion:
    reference: str
    version: Optional[int] = None


def check_files(files: Sequence[File]) -> None:
    paths = {check_file_name(file.path) for file in files}
    # In this order, a folder's name comes just before its files.
    ordered = sorted(f"{path}/" for path in paths)
    has_folder = any(map(str.startswith, ordered[1:], ordered))
    if not 0 < len(paths) == len(files) <= REFERENCED_FILES or has_folder:
        raise PooldeckError(f"A version has 1 to {REFERENCED_FILES:,} files, each with a path of its own.")


def digest_of(files: Sequence[File], source: str) -> str:
    listed = sorted((file.path, file.size_bytes, file.checksum) for file in files)
    return hashlib.sha256(json.dumps([source, listed]).encode()).hexdigest()
