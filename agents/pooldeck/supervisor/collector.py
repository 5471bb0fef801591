"""Moves what a task logs from its outbox to the spool, and sends its files."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import threading
import time
from pathlib import Path
from typing import Callable

from pooldeck.errors import PooldeckError
from pooldeck.outbox import tally
from pooldeck.outbox.reader import OutboxReader
from pooldeck.protocol import limits
from pooldeck.protocol.records import Facts
from pooldeck.supervisor.launch import Launch
from pooldeck.supervisor.recorder import Recorder

BUSY_SECONDS = 0.04
IDLE_SECONDS = 0.1
IDLE_AFTER_SECONDS = 3.0
UPLOAD_PAUSE_SECONDS = 0.25
UPLOAD_RETRY_SECONDS = 2.0


class Collector:
    def __init__(self, launch: Launch, recorder: Recorder) -> None:
        self._env = launch.env
        self._patience_seconds = launch.patience_seconds or math.inf
        self._recorder = recorder
        self._position = 0
        self._heard_at = -math.inf
        self._uploads: threading.Thread | None = None
        self._task_has_ended = threading.Event()
        self._refused_files = 0
        self.facts: Facts = {}
        self.due = 0.0
        # Beside the work folder, which the task could replace; and not in /tmp, which may not hold a checkpoint.
        self.folder = Path(f"{launch.work_dir}.outbox")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        # A disk that is full already is no reason to fail here.
        with contextlib.suppress(OSError):
            path = tally.create(self.folder)
            if launch.account:
                os.chown(path, launch.account.uid, launch.account.gid, follow_symlinks=False)
        if launch.account:
            os.chown(self.folder, launch.account.uid, launch.account.gid)

    def collect(self) -> bool:
        """Take one batch, if there is one."""
        reader, now = OutboxReader(self.folder, self._recorder.origin_us), time.monotonic()
        found = reader.read(self._position)
        if found:
            batch, self._position = found.batch, found.end
            # How a task ends is the supervisor's to say.
            batch.ended = None
            if len(json.dumps({**self.facts, **batch.facts})) > limits.FACTS_BYTES:
                batch.facts, batch.dropped = {}, batch.dropped + 1
            self.facts.update(batch.facts)
            self._recorder.add_batch(batch)
            reader.discard_before(self._position)
            self._heard_at = now
        if self._uploads is None and any(self.folder.glob("*.label")):
            self._uploads = threading.Thread(target=self._upload, daemon=True)
            self._uploads.start()
        pause_seconds = BUSY_SECONDS if now - self._heard_at < IDLE_AFTER_SECONDS else IDLE_SECONDS
        self.due = now if found and found.has_more else now + pause_seconds
        return bool(found)

    def finish(self, gives_up: Callable[[], bool]) -> None:
        """Files go before the exit, which ends the token that sends them."""
        self._recorder.flush()
        self._task_has_ended.set()
        while self._uploads and self._uploads.is_alive() and not gives_up():
            self._uploads.join(0.1)
        if lost := self._refused_files + len(list(self.folder.glob("*.label"))) + tally.total(self.folder):
            self._recorder.count_dropped(lost)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _upload(self) -> None:
        # Imported here, so that a task without files neither waits for HTTP nor pays for it.
        from pooldeck.client.api import Api, ApiError
        from pooldeck.client.config import SignIn
        from pooldeck.outbox.uploads import Uploader

        api = Api(SignIn(self._env["POOLDECK_URL"], self._env["POOLDECK_TOKEN"]))
        uploader = Uploader(
            self.folder,
            self._env["POOLDECK_RUN_ID"],
            self._env["POOLDECK_ATTEMPT_ID"],
            self._recorder.origin_us,
            self._count_refusal,
        )
        give_up_at = math.inf
        while time.monotonic() < give_up_at:
            is_last_round = self._task_has_ended.is_set()
            try:
                uploader.send_waiting(api)
            except (PooldeckError, OSError) as error:
                if is_last_round and (
                    isinstance(error, OSError) or (isinstance(error, ApiError) and error.status < 500)
                ):
                    return
                if is_last_round:
                    give_up_at = min(give_up_at, time.monotonic() + self._patience_seconds)
                time.sleep(UPLOAD_RETRY_SECONDS)
                continue
            if is_last_round:
                return
            self._task_has_ended.wait(UPLOAD_PAUSE_SECONDS)

    def _count_refusal(self, _reason: str) -> None:
        self._refused_files += 1
