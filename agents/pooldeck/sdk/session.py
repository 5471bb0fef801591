"""One process's part in one attempt."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from pathlib import Path
from typing import Any

from pooldeck.errors import PooldeckError
from pooldeck.outbox import files, layout
from pooldeck.outbox.writer import OutboxWriter
from pooldeck.protocol import limits
from pooldeck.protocol.batch import Ended
from pooldeck.protocol.names import check_file_name
from pooldeck.sdk import console
from pooldeck.sdk.courier_link import CourierLink

LOOK_SECONDS = 1.0


class Session:
    """In a pool there is no courier: the task's supervisor reads the outbox, and its exit ends the attempt."""

    def __init__(self, folder: Path, defers: bool, courier: CourierLink | None = None, origin_us: int = 0) -> None:
        self.writer = OutboxWriter(folder)
        self.defers = defers
        self.is_over = False
        self.last_step = -1
        # Until the script gives a step, they count from the end of the run's earlier attempts.
        self.step_is_counted = True
        self._courier = courier
        self._origin_us = origin_us
        self._pid = os.getpid()
        self._look_at = 0.0
        self._looking = threading.Lock()

    @property
    def is_own(self) -> bool:
        """False in a forked worker, which logs to the run but does not end it."""
        return self._pid == os.getpid()

    @property
    def is_delivered(self) -> bool:
        return self.is_over and (self._courier is None or self._courier.is_done)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"last_step": self.last_step, "step_is_counted": self.step_is_counted, "is_over": self.is_over}
        return Session, (self.writer.folder, self.defers), state

    def log(self, metrics: dict[str, float], step: int | None) -> None:
        self._check_open()
        if step is None:
            step = min(self.last_step + 1, limits.INTEGER)
        else:
            self.step_is_counted = False
        self.last_step = step
        kind = layout.COUNTED_METRICS if self.step_is_counted else layout.METRICS
        self.writer.points(kind, step, list(metrics), list(metrics.values()))
        self.look()

    def describe(self, **description: Any) -> None:
        self._check_open()
        self.writer.note("description", {**description, "defers": self.defers})

    def stage(self, label: files.Label, source: Path | bytes) -> None:
        self._check_open()
        check_file_name(label.name)
        try:
            files.stage(self.writer.folder, label, source)
        except OSError as error:
            self.writer.note("dropped", 1)
            raise PooldeckError(f"{label.name!r} is not logged: {error.strerror or error}.") from None

    def look(self) -> None:
        if self._courier and time.monotonic() > self._look_at and self.is_own and self._looking.acquire(False):
            try:
                self._look_at = time.monotonic() + LOOK_SECONDS
                self._courier.look()
            finally:
                self._looking.release()

    def end(self, ended: Ended) -> None:
        if self.is_over or not self.is_own:
            return
        self.is_over = True
        console.stop_sending_to(self.writer)
        try:
            if self._courier:
                elapsed_seconds = (layout.now_us() - self._origin_us) / 1e6
                self.writer.note("ended", vars(dataclasses.replace(ended, elapsed_seconds=elapsed_seconds)))
        finally:
            self.writer.close()
            if self._courier:
                self._courier.release()

    def wait(self) -> None:
        if self._courier and self.is_own:
            with self._looking:
                self._courier.wait()
            # It has had its time; the script's exit need not wait for it again.
            self._courier = None

    def _check_open(self) -> None:
        if self.is_over:
            raise PooldeckError("The run has finished, so this is not logged. `pooldeck.init(id=run.id)` resumes it.")
