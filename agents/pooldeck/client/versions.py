"""Fetches versions from the registry into a cache that all of an account's processes on a machine share."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Callable

from pooldeck.client import file_locks, references
from pooldeck.client.api import Api, retry_while_unreachable, with_query
from pooldeck.client.hashing import sha256_of
from pooldeck.errors import PooldeckError
from pooldeck.protocol import registry
from pooldeck.protocol.records import load
from pooldeck.protocol.units import parse_bytes

DEFAULT_CACHE_SIZE = "50GB"
PATIENCE_SECONDS = 60

# Each open file holds a lock that keeps its version in the cache while this process lives.
_in_use: dict[Path, IO[bytes]] = {}


def resolve(api: Api, kind: str, reference: str, project: str | None = None, run: str | None = None) -> dict[str, Any]:
    registry.parse_reference(reference)
    query = {"kind": kind, "reference": reference, "project": project or os.environ.get("POOLDECK_PROJECT"), "run": run}
    return retry_while_unreachable(lambda: api.post("registry/uses/", **query), None, PATIENCE_SECONDS * bool(run))


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pooldeck", "registry")
    return Path(os.environ.get("POOLDECK_CACHE") or usual).expanduser()


def fetch(api: Api, version: dict[str, Any]) -> Path:
    """Return the version's file or folder, checked against its hashes."""
    files, source = _files_of(version), version["source"]
    entry = cache_folder() / registry.digest_of(files, source)
    is_in_place = source.startswith(references.FOLDER)
    folder = references.path_of(source) if is_in_place else entry / "files"
    result = folder / files[0].path if version["is_file"] else folder
    try:
        entry.mkdir(mode=0o700, parents=True, exist_ok=True)
        if entry not in _in_use:
            _in_use[entry] = (entry / "in-use").open("a+b")
            file_locks.lock(_in_use[entry], is_shared=True)
        with (entry / "stamp").open("a+") as stamp:
            # The first rank downloads, and the others wait here.
            file_locks.lock(stamp)
            stamp.seek(0)
            if stamp.read() != _stamp_of(result):
                if is_in_place:
                    references.verify(folder, files, not version["is_file"])
                else:
                    _make_room(sum(file.size_bytes for file in files))
                    _remove(folder)
                    download(api, version, folder, is_read_only=True)
                stamp.truncate(0)
                stamp.write(_stamp_of(result))
        os.utime(entry)
    except OSError as error:
        raise PooldeckError(
            f"Cannot fetch {version['reference']} ({error}). POOLDECK_CACHE names its folder."
        ) from None
    return result


def _files_of(version: dict[str, Any]) -> list[registry.File]:
    files = [load(registry.File, one) for one in version["files"]]
    registry.check_files(files)
    return files


def _stamp_of(path: Path) -> str:
    return hashlib.sha256(ascii(references.stamp_of(path)).encode()).hexdigest()


def download(api: Api, version: dict[str, Any], folder: Path, is_read_only: bool = False) -> None:
    files, source = _files_of(version), version["source"]

    def from_server(file: registry.File, target: IO[bytes]) -> None:
        api.download(with_query(f"registry/versions/{version['id']}/content/", sha256=file.checksum), target)

    def from_folder(file: registry.File, target: IO[bytes]) -> None:
        with (references.path_of(source) / file.path).open("rb") as original:
            shutil.copyfileobj(original, target)

    with contextlib.ExitStack() as stack:
        is_in_s3 = source.startswith(references.S3)
        copy = (
            stack.enter_context(references.bucket_reader(source))
            if is_in_s3
            else from_folder
            if source
            else from_server
        )
        pool = stack.enter_context(ThreadPoolExecutor(references.THREADS))
        list(pool.map(lambda file: _save(file, folder / file.path, copy, is_read_only), files))


def _save(file: registry.File, path: Path, copy: Callable[..., None], is_read_only: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")

    def write() -> None:
        with draft.open("wb") as target:
            copy(file, target)

    try:
        retry_while_unreachable(write, None, PATIENCE_SECONDS)
        is_hashed = not file.checksum.startswith("etag:")
        if draft.stat().st_size != file.size_bytes or (is_hashed and sha256_of(draft) != file.checksum):
            raise PooldeckError(f"{file.path} does not match its hash. Try again, or ask an admin to restore it.")
        if is_read_only and os.name == "posix":
            draft.chmod(0o400)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _make_room(size_bytes: int) -> None:
    """Remove the versions that were used longest ago. One that a running process has used stays."""
    room_bytes = parse_bytes(os.environ.get("POOLDECK_CACHE_SIZE") or DEFAULT_CACHE_SIZE) - size_bytes
    for folder in sorted(cache_folder().glob("*/files"), key=lambda one: -one.parent.stat().st_mtime):
        with contextlib.suppress(OSError), (folder.parent / "in-use").open("a+b") as lock:
            held_bytes = sum(size for _, size, _ in references.stamp_of(folder))
            if held_bytes > room_bytes and file_locks.try_lock(lock):
                _remove(folder)
            else:
                room_bytes -= held_bytes
