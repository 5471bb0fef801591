"""Replaces a stopped server's data with a backup. The old data is moved aside, never deleted."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
import zipfile
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath

from django.conf import settings
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader

from pooldeck.client import config
from pooldeck.delivery.syncing import sync_path
from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck_server.core.database import is_postgres
from pooldeck_server.core.replicas.membership import key_digest
from pooldeck_server.site.backups import archive as members
from pooldeck_server.site.backups import s3_files, tables
from pooldeck_server.tracking.storage.stores import DiskStore

_LAST_RUN = "SELECT COALESCE(MAX(seq), 0) FROM sqlite_sequence WHERE name = 'runs_run'"


@dataclass(frozen=True)
class RestoreResult:
    made_at: str
    files: int
    borrowed_files: int
    replaced_data: str | None


def restore(path: Path, may_replace: bool, now: datetime) -> RestoreResult:
    with members.opened(path) as (archive, manifest):
        _require_compatible(path, archive, manifest)
        _require_empty_target(may_replace)
        files = _unpack_files(archive)
        aside = settings.STATE_DIR / f"replaced-{now:%Y%m%d-%H%M%S-%f}"
        with (
            tempfile.TemporaryDirectory(prefix=".restoring-", dir=settings.STATE_DIR) as folder,
            s3_files.copied(archive) as copies,
        ):
            staged = [_unpack(archive, name, Path(folder)) for name in _state_members(archive)]
            if is_postgres():
                with transaction.atomic(), connection.cursor() as cursor:
                    tables.fill(archive, manifest)
                    borrowed = s3_files.repoint(cursor, "%s", copies, manifest.migrations)
            else:
                borrowed = _adapt_sqlite(Path(folder, members.SQLITE), copies, manifest.migrations)
            had_data = not is_postgres() and settings.SQLITE_FILE.exists()
            _swap(staged, aside)
    return RestoreResult(manifest.made_at, files + len(copies), borrowed, str(aside) if had_data else None)


def _require_compatible(path: Path, archive: zipfile.ZipFile, manifest: members.Manifest) -> None:
    known = {".".join(key) for key in MigrationLoader(None).disk_migrations or ()}
    if set(manifest.migrations) - known:
        raise PooldeckError(f"{path} is from a newer Pooldeck ({manifest.version}). Upgrade this one, then restore it.")
    if manifest.database != connection.vendor:
        raise PooldeckError(
            f"{path} holds SQLite's data. Restore it without POOLDECK_DATABASE_URL; `move-to-postgres` then moves it."
            if is_postgres()
            else f"{path} holds PostgreSQL's data. Set POOLDECK_DATABASE_URL to a new, empty database."
        )
    brings_key = members.SECRET_KEY in archive.namelist() and not settings.IS_SECRET_KEY_GIVEN
    if not brings_key and key_digest() != manifest.key_digest:
        advice = "Unset it" if members.SECRET_KEY in archive.namelist() else "Set it to the one that its server had"
        raise PooldeckError(f"{path} needs another POOLDECK_SECRET_KEY to read its secrets. {advice}.")


def _require_empty_target(may_replace: bool) -> None:
    if is_postgres():
        if connection.introspection.table_names():
            raise PooldeckError("That PostgreSQL database has tables. Set POOLDECK_DATABASE_URL to a new, empty one.")
    elif settings.SQLITE_FILE.exists() and not may_replace:
        raise PooldeckError(
            f"{config.home()} has a server's data. Add --replace to move it aside, or set another POOLDECK_HOME."
        )


def _state_members(archive: zipfile.ZipFile) -> list[str]:
    """List the members to put in the state folder. The database is last, so that it appears only after the rest."""
    keys = [name for name in (members.SECRET_KEY, members.CERTIFICATE) if name in archive.namelist()]
    return keys + [members.SQLITE] * (not is_postgres())


def _unpack_files(archive: zipfile.ZipFile) -> int:
    """Unpack the files among the existing ones. That is safe, since files never change and names are never reused."""
    entries = [entry for entry in archive.infolist() if entry.filename.startswith(members.FILES) and not entry.is_dir()]
    locations = [entry.filename.removeprefix(members.FILES) for entry in entries]
    for location in map(PurePosixPath, locations):
        if location.is_absolute() or ".." in location.parts:
            raise zipfile.BadZipFile(f"{location} lies outside its folder")
    for entry, name in zip(entries, locations, strict=True):
        path = Path(settings.BLOB_DIR, name)
        if not path.exists() or path.stat().st_size != entry.file_size:
            with archive.open(entry) as content:
                DiskStore().write(name, content)
    return len(entries)


def _unpack(archive: zipfile.ZipFile, name: str, folder: Path) -> Path:
    with archive.open(name) as member, (folder / name).open("wb") as file:
        shutil.copyfileobj(member, file, limits.MIB)
        file.flush()
        os.fsync(file.fileno())
    return folder / name


def _adapt_sqlite(path: Path, copies: dict[str, str], migrations: list[str]) -> int:
    """Update the restored database for this server, and return how many S3 files it borrows."""
    try:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            # Run numbers issued since the backup are not reused, so that old links cannot lead to other runs.
            last = max(_last_run_number(), database.execute(_LAST_RUN).fetchone()[0])
            database.execute("DELETE FROM sqlite_sequence WHERE name = 'runs_run'")
            database.execute("INSERT INTO sqlite_sequence VALUES ('runs_run', ?)", [last])
            return s3_files.repoint(database.cursor(), "?", copies, migrations)
    except sqlite3.DatabaseError as error:
        raise zipfile.BadZipFile(error) from None


def _last_run_number() -> int:
    """Return the last run number of the database being replaced, or 0 if that is damaged or missing."""
    address = f"{settings.SQLITE_FILE.absolute().as_uri()}?mode=ro"
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(address, uri=True)) as former:
        return int(former.execute(_LAST_RUN).fetchone()[0])
    return 0


def _swap(staged: list[Path], aside: Path) -> None:
    # The pattern also matches the database's write-ahead log and its index.
    for old in [old for new in staged for old in settings.STATE_DIR.glob(f"{new.name}*")]:
        aside.mkdir(exist_ok=True)
        old.rename(aside / old.name)
    for new in staged:
        new.rename(settings.STATE_DIR / new.name)
    sync_path(settings.STATE_DIR)
