"""Lists and reads data sets that stay where they are: in a folder, or under an S3 prefix."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Iterator
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pooldeck.client.hashing import sha256_of
from pooldeck.errors import PooldeckError
from pooldeck.protocol.registry import REFERENCED_FILES, File

FOLDER, S3 = "file://", "s3://"
THREADS = 8


def path_of(source: str) -> Path:
    parts = urlsplit(source, allow_fragments=False)
    if parts.netloc not in ("", "localhost"):
        raise PooldeckError(f"{source[:80]} is no absolute path. Write three slashes, as in file:///data/train.")
    return Path(url2pathname(parts.path))


def files_in(folder: Path, most: int) -> list[Path]:
    """List a folder's files, also behind links, as in Hugging Face's cache."""
    found = list(itertools.islice(_walk(folder, set()), most + 1))
    if not 0 < len(found) <= most:
        raise PooldeckError(f"{folder} must hold 1 to {most:,} files. Pack many small ones into archives.")
    return sorted(found)


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            yield from _walk(path, above | {real}) if path.is_dir() else [path] * path.is_file()


def describe(source: str) -> tuple[str, list[File], bool]:
    """Return the address that the paths are relative to, the files, and whether `source` is itself a file."""
    if source.startswith(S3):
        return _describe_bucket(source)
    path = path_of(source)
    folder, paths = (path.parent, [path]) if path.is_file() else (path, files_in(path, REFERENCED_FILES))
    with ThreadPoolExecutor(THREADS) as pool:
        pairs = zip(paths, pool.map(sha256_of, paths))
        files = [File(one.relative_to(folder).as_posix(), one.stat().st_size, checksum) for one, checksum in pairs]
    return folder.as_uri(), files, path.is_file()


@contextlib.contextmanager
def _s3() -> Iterator[Any]:
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise PooldeckError("A data set in S3 needs boto3. Run `pip install boto3`.") from None
    try:
        yield boto3.session.Session().client("s3")
    except (BotoCoreError, ClientError) as error:
        if "PreconditionFailed" in str(error):
            raise PooldeckError(
                "An object has changed in S3 since it was registered. Log the data set again."
            ) from None
        raise PooldeckError(f"S3 failed: {error}. Check the address and your AWS credentials.") from None


def _describe_bucket(source: str) -> tuple[str, list[File], bool]:
    bucket, _, key = source[len(S3) :].partition("/")
    prefix = f"{key.rstrip('/')}/".lstrip("/")
    with _s3() as client:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        objects = (one for page in pages for one in page.get("Contents", ()) if not one["Key"].endswith("/"))
        found = [(one["Key"], one["Size"], one["ETag"]) for one in itertools.islice(objects, REFERENCED_FILES + 1)]
        if is_file := not found:
            head, prefix = client.head_object(Bucket=bucket, Key=key), key[: key.rfind("/") + 1]
            found = [(key, head["ContentLength"], head["ETag"])]
    return (
        f"{S3}{bucket}/{prefix}",
        [File(name[len(prefix) :], size, f"etag:{tag}") for name, size, tag in found],
        is_file,
    )


@contextlib.contextmanager
def bucket_reader(source: str) -> Iterator[Any]:
    """Yield a function that copies an object into a file, provided that it has not changed."""
    bucket, _, prefix = source[len(S3) :].partition("/")
    with _s3() as client:

        def copy(file: File, target: IO[bytes]) -> None:
            answer = client.get_object(Bucket=bucket, Key=prefix + file.path, IfMatch=file.checksum[len("etag:") :])
            shutil.copyfileobj(answer["Body"], target)

        yield copy


def verify(folder: Path, files: list[File], is_whole: bool) -> None:
    """Raise PooldeckError unless the folder still has these files and, with `is_whole`, no others."""

    def has_changed(file: File) -> bool:
        path = folder / file.path
        return not path.is_file() or path.stat().st_size != file.size_bytes or sha256_of(path) != file.checksum

    with ThreadPoolExecutor(THREADS) as pool:
        changed = [file.path for file, is_changed in zip(files, pool.map(has_changed, files)) if is_changed]
    if is_whole and not changed:
        present = {os.path.relpath(path, folder).replace(os.sep, "/") for path in _walk(folder, set())}
        changed = sorted(present.difference(file.path for file in files))
    if changed:
        raise PooldeckError(
            f"{folder} is not as it was registered: {changed[0]} is changed, new or missing, as are "
            f"{len(changed) - 1:,} more files. Restore it, or log the data set again."
        )


def stamp_of(path: Path) -> list[tuple[str, int, int]]:
    """Return something that changes when a file, or any file in a folder, does."""
    paths = [path] if path.is_file() else sorted(_walk(path, set())) if path.is_dir() else []
    return [(str(one), (status := one.stat()).st_size, status.st_mtime_ns) for one in paths]
