"""Sends the files that wait in an outbox. Sending one twice is harmless."""

from __future__ import annotations

import hashlib
import os
import threading
from pathlib import Path
from typing import Any, BinaryIO, Callable

from pooldeck.client import parts
from pooldeck.client.api import STORED_BYTES_PER_SECOND, Api, ApiError, Unreachable, with_query
from pooldeck.client.backoff import Backoff
from pooldeck.client.shared_files import list_names
from pooldeck.delivery.outbox import files
from pooldeck.delivery.segments import open_owned_file
from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck.protocol.records import Malformed, load, parse_object
from pooldeck.protocol.registry import INCOMPLETE
from pooldeck.protocol.tracking import NO_IMAGE
from pooldeck.protocol.uploads import MAX_WHOLE_BYTES, WRONG_HASH

# Below this, sending the content costs less than asking whether the server has it.
ASK_FIRST_BYTES = 256 * 1024
# After one of these statuses, no other file would be accepted either.
_REFUSALS_OF_ALL = (401, 403, 404, 429)
PAUSE_SECONDS = 0.25
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 2.0, 60.0
MAX_KNOWN_HASHES = 1000

_known_hashes: dict[tuple[int, ...], str] = {}


def keep_sending(
    send_waiting: Callable[[], None], is_over: threading.Event, pause_seconds: float = PAUSE_SECONDS
) -> None:
    """Send files as they appear, until `is_over` is set. The caller then sends what is left."""
    backoff = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
    while not is_over.is_set():
        try:
            send_waiting()
        except (PooldeckError, OSError):
            is_over.wait(backoff.next_seconds())
        else:
            backoff.reset()
            is_over.wait(pause_seconds)


class _Watched:
    """Wraps a file and reports each read, with the seconds that the server may then need to store the file."""

    def __init__(self, file: BinaryIO, on_progress: Callable[[float], None]) -> None:
        self._file = file
        self._on_progress = on_progress

    def read(self, _size: int = 0) -> bytes:
        # http.client would ask for 8 KB at a time.
        piece = self._file.read(limits.MIB // 4)
        self._on_progress(0 if piece else self._file.tell() / STORED_BYTES_PER_SECOND)
        return piece


def _sha256_of(watched: _Watched, status: os.stat_result) -> str:
    """Hash a file. A large one is hashed only once, so that its upload resumes at once after a failure."""
    key = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    if known := _known_hashes.get(key):
        return known
    digest = hashlib.sha256()
    for piece in iter(watched.read, b""):
        digest.update(piece)
    if len(_known_hashes) >= MAX_KNOWN_HASHES:
        _known_hashes.clear()
    if status.st_size > MAX_WHOLE_BYTES:
        _known_hashes[key] = digest.hexdigest()
    return digest.hexdigest()


class Uploader:
    def __init__(
        self,
        folder: Path,
        run_id: str,
        attempt_id: str,
        origin_us: int,
        on_loss: Callable[[str], None],
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._folder = folder
        self._run_id, self._route = run_id, f"runs/{run_id}/artifacts/"
        self._attempt_id, self._origin_us = attempt_id, origin_us
        self._on_loss = on_loss
        self._on_progress = on_progress

    def send_waiting(self, api: Api, first_step: int = 0) -> None:
        """Delete each file once the server has it. Raise PooldeckError if any is left."""
        failure: PooldeckError | None = None
        for path in files.waiting(self._folder):
            try:
                with open_owned_file(path) as label, open_owned_file(path.with_suffix(".content")) as content:
                    self._send(api, load(files.Label, parse_object(label.read(limits.MIB))), content, first_step)
            except (FileNotFoundError, Malformed) as error:
                # If the label has gone too, a sender on another host has delivered the file.
                if path.name in list_names(self._folder):
                    self._on_loss(f"A logged file could not be read back: {error}.")
            except (ApiError, Unreachable) as error:
                if isinstance(error, ApiError) and error.status in _REFUSALS_OF_ALL:
                    raise
                # Nothing before it is waiting, so what it lacks is lost and will never come.
                if isinstance(error, ApiError) and error.code == INCOMPLETE and not failure:
                    self._on_loss(f"A version could not be registered: {error}")
                    files.discard(path)
                    continue
                # A proxy may hang up on one large file. If that happens twice, the server is down.
                if isinstance(error, Unreachable) and isinstance(failure, Unreachable):
                    raise
                failure = error
                continue
            files.discard(path)
        if failure:
            raise failure

    def _send(self, api: Api, label: files.Label, content: BinaryIO, first_step: int) -> None:
        watched, status = _Watched(content, self._on_progress), os.fstat(content.fileno())
        size_bytes = status.st_size
        if size_bytes < label.size_bytes:
            raise Malformed(f"{label.name!r} was cut short, as by a power cut")
        step = label.step
        if step is not None and label.step_is_counted:
            step = min(max(step + first_step, label.floor), limits.INTEGER)
        fields = {
            "name": label.name,
            "full_name": label.full_name or None,
            "kind": label.kind,
            "sha256": _sha256_of(watched, status),
            "step": step,
            "caption": label.caption or None,
            "attempt": self._attempt_id,
            "elapsed_seconds": max(0, label.logged_us - self._origin_us) / 1e6,
        }
        try:
            if size_bytes > MAX_WHOLE_BYTES:
                parts.send_artifact(api, self._run_id, content, size_bytes, fields, lambda _: self._on_progress(0))
            elif not (size_bytes >= ASK_FIRST_BYTES and self._link(api, fields)):
                content.seek(0)
                api.upload(with_query(self._route, **fields), watched, size_bytes)  # type: ignore[arg-type]
        except ApiError as error:
            if error.code == WRONG_HASH:
                _known_hashes.clear()
            # The server has the content by now, so store an image that it cannot show as a plain file.
            if error.code != NO_IMAGE or not self._link(api, {**fields, "kind": "file"}):
                raise

    def _link(self, api: Api, fields: dict[str, Any]) -> bool:
        """Add a file whose content the server already has. Return False if it does not have it."""
        try:
            api.post(self._route, **fields)
        except ApiError as error:
            if error.code != "no_such_content":
                raise
            return False
        return True
