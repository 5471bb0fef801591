"""Writes a consistent backup while servers keep running."""

import contextlib
import dataclasses
import json
import os
import sqlite3
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connection

from pooldeck import __version__
from pooldeck.delivery.syncing import sync_path
from pooldeck.errors import PooldeckError
from pooldeck_server.core.database import is_postgres, rows
from pooldeck_server.core.errors import NotFound
from pooldeck_server.core.replicas.membership import key_digest
from pooldeck_server.site.backups import archive as members
from pooldeck_server.site.backups import s3_files, tables
from pooldeck_server.tracking.storage.stores import S3_SCHEME, copy_out

KEPT_BEFORE_MIGRATIONS = 3
_MIGRATIONS = "SELECT app || '.' || name FROM django_migrations ORDER BY 1"
_LOCATIONS = "SELECT location FROM storage_blob"


@dataclass(frozen=True)
class BackupResult:
    path: str
    size_bytes: int
    runs: int
    files: int
    # This counts how many of `files` came from S3.
    files_in_s3: int
    missing_files: list[str]
    has_secret_key: bool


@dataclass(frozen=True)
class _Snapshot:
    migrations: list[str]
    locations: list[str]
    runs: int

    @classmethod
    def read(cls, query: Callable[[str], Iterable[Any]]) -> "_Snapshot":
        columns = [[value for (value,) in query(sql)] for sql in (_MIGRATIONS, _LOCATIONS)]
        ((runs,),) = query("SELECT COUNT(*) FROM runs_run")
        return cls(columns[0], columns[1], runs)


def has_data() -> bool:
    return (is_postgres() or settings.SQLITE_FILE.exists()) and {"runs_run", "storage_blob"} <= set(
        connection.introspection.table_names()
    )


def name_at(now: datetime, prefix: str = "pooldeck") -> str:
    return f"{prefix}-{now:%Y%m%d-%H%M%S}.zip"


def before_migration(now: datetime) -> Path:
    """Back up the database before a migration. Files are left out, since no migration changes them."""
    settings.BACKUP_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = settings.BACKUP_DIR / name_at(now, "before-migration")
    migrations = [name for (name,) in rows(_MIGRATIONS)]
    earlier = sorted(settings.BACKUP_DIR.glob("before-migration-*.zip"))
    _write(path, now, with_files=False)
    # A migration that fails at every start must not rotate out the backups from before it.
    if earlier and _migrations_in(earlier[-1]) == migrations and earlier[-1] != path:
        earlier.pop().unlink()
    for old in earlier[: -KEPT_BEFORE_MIGRATIONS + 1]:
        old.unlink()
    return path


def _migrations_in(path: Path) -> list[str]:
    with contextlib.suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(members.MANIFEST))["migrations"]
    return []


def back_up(path: Path, now: datetime, with_files: bool) -> BackupResult:
    if path.is_dir():
        path /= name_at(now)
    if path.exists():
        raise PooldeckError(f"{path} exists. Give a new name, or a folder.")
    return _write(path.absolute(), now, with_files)


def _write(path: Path, now: datetime, with_files: bool) -> BackupResult:
    """Write the backup atomically, readable only by its owner."""
    with tempfile.TemporaryDirectory(prefix=".unfinished-backup-", dir=path.parent) as folder:
        unfinished = Path(folder, "backup.zip")
        unfinished.touch(0o600)
        with unfinished.open("wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
                snapshot, missing = _fill(archive, Path(folder), now, with_files)
                has_key = members.SECRET_KEY in archive.namelist()
            file.flush()
            os.fsync(file.fileno())
        unfinished.rename(path)
    sync_path(path.parent)
    held = set(snapshot.locations).difference(missing) if with_files else set()
    in_s3 = sum(location.startswith(S3_SCHEME) for location in held)
    return BackupResult(str(path), path.stat().st_size, snapshot.runs, len(held), in_s3, missing, has_key)


def _fill(archive: zipfile.ZipFile, scratch: Path, now: datetime, with_files: bool) -> tuple[_Snapshot, list[str]]:
    # Most files are copied before the snapshot, which shortens the time in which a deleted run could lose its files.
    if with_files:
        _add_files(archive, [location for (location,) in rows(_LOCATIONS)])
    layout: tuple[dict[str, list[str]], dict[str, int]] = ({}, {})
    if is_postgres():
        with tables.snapshot():
            snapshot, layout = _Snapshot.read(rows), tables.dump(archive)
    else:
        snapshot = _copy_sqlite(scratch / members.SQLITE)
    missing = _add_files(archive, snapshot.locations) if with_files else []
    if not is_postgres():
        archive.write(scratch / members.SQLITE, members.SQLITE)
    if not settings.IS_SECRET_KEY_GIVEN:
        archive.writestr(members.SECRET_KEY, settings.SECRET_KEY)
    # Nodes have pinned it, and would not trust a restored server with a new one.
    if (certificate := settings.STATE_DIR / members.CERTIFICATE).exists():
        archive.write(certificate, members.CERTIFICATE)
    made = (members.FORMAT, __version__, now.isoformat(timespec="seconds"), connection.vendor)
    manifest = members.Manifest(*made, snapshot.migrations, key_digest(), *layout)
    archive.writestr(members.MANIFEST, json.dumps(dataclasses.asdict(manifest), indent=1))
    return snapshot, missing


def _copy_sqlite(path: Path) -> _Snapshot:
    with connection.wrap_database_errors, contextlib.closing(sqlite3.connect(path)) as copy:
        connection.ensure_connection()
        connection.connection.backup(copy)
        if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))
        return _Snapshot.read(copy.execute)


def _add_files(archive: zipfile.ZipFile, locations: list[str]) -> list[str]:
    """Add files to the archive, and return the locations that are missing from their store."""
    missing, added = [], set(archive.namelist())
    for location in locations:
        is_in_s3 = location.startswith(S3_SCHEME)
        # Files are not compressed, because most bytes are checkpoints, which do not shrink.
        entry = zipfile.ZipInfo(s3_files.member_of(location) if is_in_s3 else members.FILES + location)
        if entry.filename not in added:
            try:
                copy_out(location, partial(archive.open, entry, "w", force_zip64=True))
            except NotFound:
                missing.append(location)
    return missing
