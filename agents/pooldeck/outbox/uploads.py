"""Sends the files that wait in an outbox. Sending one twice is harmless."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import BinaryIO, Callable

from pooldeck.client.api import STORED_BYTES_PER_SECOND, Api, ApiError, with_query
from pooldeck.outbox import files, layout
from pooldeck.protocol import limits
from pooldeck.protocol.records import Malformed, load, parse_object

# Below this, sending the content costs less than asking whether the server has it.
ASK_FIRST_BYTES = 256 * 1024
_REFUSED_FOR_GOOD = (400, 409, 413)


class _Watched:
    """A file that says when it is read, and how much longer than usual the next news may take."""

    def __init__(self, file: BinaryIO, on_progress: Callable[[float], None]) -> None:
        self._file = file
        self._on_progress = on_progress

    def read(self, _size: int = 0) -> bytes:
        # http.client would ask for 8 KB at a time.
        piece = self._file.read(limits.MIB // 4)
        self._on_progress(0 if piece else self._file.tell() / STORED_BYTES_PER_SECOND)
        return piece


class Uploader:
    def __init__(
        self,
        folder: Path,
        run_id: str,
        attempt_id: str,
        origin_us: int,
        on_refusal: Callable[[str], None],
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._folder = folder
        self._route = f"runs/{run_id}/artifacts/"
        self._attempt_id, self._origin_us = attempt_id, origin_us
        self._on_refusal = on_refusal
        self._on_progress = on_progress

    def send_waiting(self, api: Api, first_step: int = 0) -> None:
        """Raises PooldeckError if the server cannot take a file now. That one and the later ones stay."""
        for path in files.waiting(self._folder):
            try:
                with layout.open_own(path) as label, layout.open_own(path.with_suffix(".content")) as content:
                    self._send(api, load(files.Label, parse_object(label.read(limits.MIB))), content, first_step)
            except (FileNotFoundError, Malformed) as error:
                self._on_refusal(f"A logged file could not be read back: {error}.")
            except ApiError as error:
                if error.status not in _REFUSED_FOR_GOOD:
                    raise
                self._on_refusal(f"The server refused a file: {error}")
            files.discard(path)

    def _send(self, api: Api, label: files.Label, content: BinaryIO, first_step: int) -> None:
        digest, watched = hashlib.sha256(), _Watched(content, self._on_progress)
        for piece in iter(watched.read, b""):
            digest.update(piece)
        size_bytes = content.tell()
        content.seek(0)
        fields = {
            "name": label.name,
            "kind": label.kind,
            "sha256": digest.hexdigest(),
            "step": None if label.step is None else label.step + (first_step if label.step_is_counted else 0),
            "caption": label.caption or None,
            "attempt": self._attempt_id,
            "elapsed_seconds": max(0, label.logged_us - self._origin_us) / 1e6,
        }
        if size_bytes >= ASK_FIRST_BYTES:
            try:
                api.post(self._route, **fields)
                return
            except ApiError as error:
                if error.code != "no_such_content":
                    raise
        api.upload(with_query(self._route, **fields), watched, size_bytes)  # type: ignore[arg-type]
