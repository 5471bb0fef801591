"""One process's part in one attempt."""

from __future__ import annotations

import dataclasses
import os
import threading
from pathlib import Path
from typing import Any, Callable

from pooldeck.errors import PooldeckError
from pooldeck.outbox import files, layout
from pooldeck.outbox.layout import COUNTED_METRICS, METRICS, now_ns
from pooldeck.outbox.writer import OutboxWriter, points_packer
from pooldeck.protocol.batch import Ended
from pooldeck.protocol.limits import INTEGER
from pooldeck.protocol.names import check_file_name
from pooldeck.sdk import console, values
from pooldeck.sdk.courier_link import CourierLink

LOOK_EVERY_US = 3_000_000
PACKERS = 256


class Session:
    """In a pool there is no courier: the task's supervisor reads the outbox, and its exit ends the attempt."""

    def __init__(self, folder: Path, defers: bool, courier: CourierLink | None = None, origin_us: int = 0) -> None:
        self.writer = OutboxWriter(folder)
        self.defers = defers
        self.is_over = False
        self.last_step = -1
        # Until the script gives a step, they count from the end of the run's earlier attempts.
        self._kind = COUNTED_METRICS
        self._courier = courier
        self._origin_us = origin_us
        self._pid = os.getpid()
        # The first look comes soon, to pass on that the server is missing.
        self._look_at_us = layout.now_us() + LOOK_EVERY_US // 3
        self._packers: dict[tuple[str, ...], tuple[Callable[..., bytes], bytes]] = {}
        self._looking = threading.Lock()

    @property
    def is_own(self) -> bool:
        """False in a forked worker, which logs to the run but does not end it."""
        return self._pid == os.getpid()

    @property
    def step_is_counted(self) -> bool:
        return self._kind == COUNTED_METRICS

    @property
    def is_delivered(self) -> bool:
        return self.is_over and (self._courier is None or self._courier.is_done)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"last_step": self.last_step, "_kind": self._kind, "is_over": self.is_over}
        return Session, (self.writer.folder, self.defers), state

    def log(self, metrics: Any, step: Any) -> None:
        """Between two steps of training the processor's caches go cold, and each function called here costs
        microseconds. So names that have passed their checks before go straight to their packer.
        """
        if type(step) is int and -INTEGER <= step <= INTEGER:
            self._kind = METRICS
        else:
            step = self._next_step(step)
        self.last_step, now_us = step, now_ns() // 1000
        try:
            pack, tail = self._packers[tuple(metrics)]
            payload = pack(self._kind, len(metrics), now_us, step, *metrics.values()) + tail
        except Exception:
            self._log_checked(step, metrics)
        else:
            self.writer.append(payload, len(metrics))
        if now_us > self._look_at_us:
            self.look()

    def _next_step(self, given: Any) -> int:
        step = None if given is None else values.step_of(given)
        if step is None:
            return min(self.last_step + 1, INTEGER)
        self._kind = METRICS
        return step

    def _log_checked(self, step: int, metrics: Any) -> None:
        self._check_open()
        if not hasattr(metrics, "items"):
            raise PooldeckError('`log` takes a dict, such as {"loss": 0.42}.')
        found = values.metrics_of(metrics)
        is_plain = all(type(name) is str and isinstance(value, (float, int)) for name, value in metrics.items())
        if is_plain and 0 < len(found) <= layout.RECORD_NAMES and list(found) == list(metrics):
            if len(self._packers) >= PACKERS:
                self._packers.clear()
            self._packers[tuple(found)] = points_packer(list(found))
        self.writer.points(self._kind, step, list(found), list(found.values()))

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
        self._look_at_us = layout.now_us() + LOOK_EVERY_US
        if self._courier and self.is_own and self._looking.acquire(False):
            try:
                self._courier.look()
            finally:
                self._looking.release()

    def end(self, ended: Ended) -> None:
        if self.is_over or not self.is_own:
            return
        self.is_over = True
        self._packers.clear()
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
