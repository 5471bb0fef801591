"""Keeps a Parquet copy of each table that someone looks at, on this server's disk, for DuckDB to query."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from django.conf import settings

from pooldeck.protocol import limits, media, tables
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.core.errors import Refused
from pooldeck_server.tracking.storage.models import Blob
from pooldeck_server.tracking.storage.stores import copy_out

CACHE_BYTES = 4 * limits.GIB
# A deleted run's rows must not stay here.
UNUSED_FOR = timedelta(hours=1)

_converting = threading.Lock()


def folder() -> Path:
    return Path(settings.BLOB_DIR).with_name("table-cache")


@functools.cache
def _database(spill_folder: Path) -> Any:
    # It takes tens of megabytes, which a server that shows no table need not spend.
    import duckdb

    spill_folder.parent.mkdir(mode=0o700, exist_ok=True)
    config: Any = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    config |= {"memory_limit": "1GB", "threads": min(4, os.cpu_count() or 1), "temp_directory": str(spill_folder)}
    return duckdb.connect(config=config)


@contextlib.contextmanager
def cursor() -> Iterator[Any]:
    import duckdb

    try:
        with _database(folder() / f"spill-{os.getpid()}").cursor() as own:
            yield own
    except duckdb.OutOfMemoryException:
        raise Refused("These tables are too large for that. Compare fewer, or download them as CSV.") from None
    except (duckdb.InvalidInputException, duckdb.ConversionException):
        raise Refused("The table's file is damaged. Log the table again.") from None


def parquet_of(blob: Blob, types: Sequence[str]) -> Path:
    """Return a file with each row's `place`, its cells as the texts c0, c1…, and its numbers as n0, n1…"""
    path = folder() / f"{hashlib.sha256(f'{blob.sha256} {list(types)}'.encode()).hexdigest()}.parquet"
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)
        return path
    if blob.size_bytes > media.TABLE_BYTES:
        raise Refused(f"The table's file is over {media.TABLE_BYTES // limits.GIB} GB, so it cannot be shown.")
    with _converting, cursor() as own, tempfile.TemporaryDirectory(dir=folder()) as scratch:
        if not path.exists():
            evict(time.time())
            source, draft = Path(scratch, "rows"), Path(scratch, "draft")
            copy_out(blob.location, lambda: source.open("wb"))
            own.sql(_conversion(types), params=[str(source)]).write_parquet(str(draft))
            draft.replace(path)
    return path


def _conversion(types: Sequence[str]) -> str:
    texts = [f"cells[{place + 1}] AS c{place}" for place in range(len(types))]
    # NaN is left out, so that it sorts last and satisfies no comparison.
    numbers = [
        f"nullif(TRY_CAST(cells[{place + 1}] AS DOUBLE), 'NaN') AS n{place}"
        for place, kind in enumerate(types)
        if kind == "number"
    ]
    lines = f"read_json_objects(?, format = 'newline_delimited', maximum_object_size = {tables.LINE_BYTES})"
    return f"""
        SELECT row_number() OVER () AS place, {", ".join(texts + numbers)}
        FROM (SELECT unnest(from_json(json, '[["VARCHAR"]]')) AS cells FROM {lines})
    """


def evict(now: float) -> None:
    total_bytes = 0
    with contextlib.suppress(FileNotFoundError):
        for path in sorted(folder().iterdir(), key=lambda one: -one.stat().st_mtime):
            status = path.stat()
            total_bytes += status.st_size
            is_unused = now - status.st_mtime > UNUSED_FOR.total_seconds()
            if path.is_dir():
                # A server that was killed has left this behind.
                if is_unused:
                    shutil.rmtree(path, ignore_errors=True)
            elif is_unused or total_bytes > CACHE_BYTES:
                path.unlink()


@jobs.handler("evict-cached-tables", every=UNUSED_FOR, waits=True)
def evict_unused(job: Slice) -> None:
    evict(job.now.timestamp())
