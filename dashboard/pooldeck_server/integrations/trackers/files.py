"""Stores the files that clients send without a hash, and turns some of them into media."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Callable
from typing import IO, Any

from django.conf import settings

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, media, tables
from pooldeck.protocol.masking import Masker
from pooldeck.protocol.records import storable
from pooldeck_server.core.errors import Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.files import actions as artifacts
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage.models import Blob
from pooldeck_server.tracking.storage.selectors import open_content

# A JSON file is read whole, which takes several times its size in memory.
JSON_BYTES = 64 * limits.MIB


def digest_of(content: IO[bytes], kind: str) -> str:
    content.seek(0)
    return hashlib.file_digest(content, kind).hexdigest()  # type: ignore[call-overload]


def add(caller: Caller, run: Run, name: str, content: IO[bytes], kind: str = Artifact.Kind.FILE) -> Artifact:
    return artifacts.add(caller, run, artifacts.NewArtifact(name, digest_of(content, "sha256"), kind), content)


def add_image(caller: Caller, run: Run, name: str, step: int, blob: Blob, caption: str = "") -> None:
    new = artifacts.NewArtifact(name, blob.sha256, Artifact.Kind.IMAGE, step, caption[: limits.CAPTION_CHARS])
    artifacts.add(caller, run, new, None)


def read_json(blob: Blob) -> Any:
    if blob.size_bytes > JSON_BYTES:
        raise Refused(f"A table or a manifest has up to {JSON_BYTES // limits.MIB} MB.")
    with contextlib.closing(open_content(blob)) as content:
        try:
            return json.loads(content.read())
        except (ValueError, RecursionError):
            raise Refused("That file holds no JSON.") from None


def add_table(
    caller: Caller, run: Run, blob: Blob, masker: Masker, attached: Callable[[Any], Any] = lambda _: None
) -> media.Table:
    """Store a copy of a table, which both clients write as `columns` and `data`. Return the content of its record."""
    given = read_json(blob)
    columns, rows = (given.get(key) for key in ("columns", "data")) if isinstance(given, dict) else (None, None)
    if not (isinstance(columns, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows)):
        raise PooldeckError("That file holds no table.")
    writer = tables.Writer(
        list(map(str, columns)),
        lambda cell: attached(cell) or json.dumps(cell, ensure_ascii=False),
        lambda text: storable(masker.code(text))[: media.CELL_CHARS],
    )
    with tempfile.TemporaryFile(dir=settings.STATE_DIR) as copy:
        table = writer.write(rows, copy, f"{blob.sha256[:24]}.jsonl")
        add(caller, run, table.file, copy, Artifact.Kind.MEDIA)
    return table
