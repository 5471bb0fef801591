"""The layout of a backup, which is a ZIP file. docs/guides/backups.md describes its members."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck.protocol.records import Malformed, load, parse_object

FORMAT = 1
MANIFEST = "backup.json"
SECRET_KEY = "secret-key"
CERTIFICATE = "tls.pem"
SQLITE = "pooldeck.sqlite3"
TABLES = "tables/"
FILES = "blobs/"
S3_FILES = "s3/"


@dataclass(frozen=True)
class Manifest:
    format: int
    version: str
    made_at: str
    # This is "sqlite" or "postgresql".
    database: str
    # Each applied migration is listed as APP.NAME.
    migrations: list[str]
    key_digest: str
    # For PostgreSQL, these give the columns of each table and the last value of each sequence.
    columns: dict[str, list[str]] = field(default_factory=dict)
    sequences: dict[str, int] = field(default_factory=dict)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    """Open a backup, after verifying the checksum of every member."""
    try:
        with zipfile.ZipFile(path) as archive:
            with archive.open(MANIFEST) as member:
                content = parse_object(member.read(limits.MIB).decode())
            if content.get("format") != FORMAT:
                raise PooldeckError(f"{path} is from a newer Pooldeck. Upgrade this one, then restore it.")
            manifest = load(Manifest, content)
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} is damaged")
            yield archive, manifest
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, Malformed, UnicodeError, NotImplementedError) as error:
        cause = str(error).strip('"')
        raise PooldeckError(f"{path} is not a whole Pooldeck backup ({cause}). Use another copy.") from None
