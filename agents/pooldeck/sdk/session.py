"""A session is one process's part in one attempt. It writes what the script logs to the outbox."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any, Callable, Iterable

from pooldeck.delivery.outbox import files, layout
from pooldeck.delivery.outbox.layout import COUNTED_METRICS, FLOORED_METRICS, METRICS, now_ns
from pooldeck.delivery.outbox.writer import OutboxWriter, by_record, points_packer
from pooldeck.errors import PooldeckError
from pooldeck.protocol.batch import Ended, is_success
from pooldeck.protocol.limits import FILE_NAME_CHARS, INTEGER, METRIC_NAME_CHARS
from pooldeck.protocol.names import check_file_name, one_line
from pooldeck.protocol.ranked import with_rank
from pooldeck.sdk import console, sources, stop_signals, values
from pooldeck.sdk.notices import report
from pooldeck.sdk.steps import MediaSteps, Step

POLL_EVERY_US = 3_000_000
MAX_PACKERS = 256


class Session:
    """A session that logs but cannot end its run, as in a spawned worker. `sdk/owners.py` has those that can."""

    def __init__(self, folder: Path, defers: bool, rank: int = 0, shares_outbox: bool = False) -> None:
        self.writer = OutboxWriter(folder)
        self.defers = defers
        self.is_over = False
        self.start_folder = Path(os.sep)
        with contextlib.suppress(OSError):  # The working folder may have been deleted.
            self.start_folder = Path.cwd()
        self.origin_us = layout.now_us()
        # When a metric was last logged, or 0 if none has been.
        self.logged_us = 0
        self.media_steps = MediaSteps()
        # This has the label of the last version that was logged, by its kind and name.
        self.versions_on_their_way: dict[tuple[str, str], Path] = {}
        self.before_end: list[Callable[[], None]] = []
        self.rank, self._shares_outbox = rank, shares_outbox
        # The number of calls without a step, and the step after the highest so far. Neither ever decreases.
        self._counted = self._floor = 0
        # The step of the latest call, if the script gave it.
        self._given: int | None = None
        self._pid = os.getpid()
        # The first poll comes early, so that a missing server is reported soon.
        self._poll_at_us = self.origin_us + POLL_EVERY_US // 3
        self._packers: dict[tuple[str, ...], tuple[Callable[..., bytes], bytes]] = {}

    @property
    def is_own(self) -> bool:
        """Return False in a worker process, which logs to the run but does not end it."""
        return self._pid == os.getpid()

    @property
    def is_delivered(self) -> bool:
        return self.is_over

    @property
    def latest_step(self) -> Step:
        if self._given is not None:
            return Step(self._given)
        return Step(max(0, self._counted - 1), True, max(0, self._floor - 1))

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: vars(self)[name] for name in ("_counted", "_floor", "_given", "is_over", "start_folder", "_pid")}
        return Session, (self.writer.folder, self.defers, self.rank, self._shares_outbox), state

    def continue_from(self, earlier: Session) -> None:
        """Continue the step numbers of an earlier session that wrote to the same attempt."""
        self._counted, self._floor, self._given = earlier._counted, earlier._floor, earlier._given
        self.media_steps = earlier.media_steps

    def log(self, metrics: Any, step: Any) -> None:
        """Write one step's metrics to the outbox.

        The CPU's caches go cold between training steps, so each function call here costs microseconds. Names that have
        been checked before therefore go straight to their cached packer.
        """
        if step is not None and not (type(step) is int and -INTEGER <= step <= INTEGER):
            step = values.step_of(step)
        self._given = step
        self.logged_us = now_us = now_ns() // 1000
        if step is not None:
            kind = METRICS
            if step >= self._floor:
                self._floor = step + 1
        else:
            kind, step, floor = COUNTED_METRICS, self._counted, self._floor
            self._counted = step + 1
            if floor > step:
                self._floor = floor + 1
                self._log_checked(FLOORED_METRICS, step, metrics, min(floor, INTEGER))
                return
        try:
            pack, tail = self._packers[tuple(metrics)]
            payload = pack(kind, len(metrics), now_us, step, *metrics.values()) + tail
        except Exception:
            if records := self._wide_records(kind, step, metrics):
                self.writer.append_all(records)
            else:
                self._log_checked(kind, step, metrics)
        else:
            self.writer.append(payload, len(metrics))
        if now_us > self._poll_at_us:
            self.poll()

    def _wide_records(self, kind: int, step: int, metrics: Any) -> list[tuple[bytes, int]] | None:
        """Pack a step that needs several records, if each has a cached packer."""
        try:
            packers = [self._packers[keys] for keys in by_record(tuple(metrics))]
            return [
                (pack(kind, len(some), self.logged_us, step, *some) + tail, len(some))
                for (pack, tail), some in zip(packers, by_record(tuple(metrics.values())))
            ]
        except Exception:
            return None

    def _log_checked(self, kind: int, step: int, metrics: Any, floor: int = 0) -> None:
        self.check_open()
        if not hasattr(metrics, "items"):
            raise PooldeckError('`log` takes a dict, such as {"loss": 0.42}.')
        others: dict[str, Any] = {}
        found = values.metrics_of(metrics, others)
        names = self._ranked(found)
        is_plain = all(type(name) is str and isinstance(value, (float, int)) for name, value in metrics.items())
        if not floor and is_plain and list(found) == list(metrics):
            if len(self._packers) + len(found) // layout.RECORD_NAMES >= MAX_PACKERS:
                self._packers.clear()
            self._packers.update(zip(by_record(tuple(found)), map(points_packer, by_record(names))))
        self.writer.points(kind, step, names, list(found.values()), floor)
        for name, value in others.items():
            self.log_media(name, value, Step(step, kind != METRICS, floor))
        if floor and self.logged_us > self._poll_at_us:
            self.poll()

    def _ranked(self, names: Iterable[str]) -> list[str]:
        return [with_rank(name, self.rank) for name in names] if self._shares_outbox else list(names)

    def add_points(self, metrics: dict[str, float], step: Step) -> None:
        """Write metrics without counting a step, for what is logged beside the script's own calls."""
        found = values.metrics_of(metrics, {})
        kind = FLOORED_METRICS if step.floor else COUNTED_METRICS if step.is_counted else METRICS
        self.writer.points(kind, step.number, self._ranked(found), list(found.values()), step.floor)

    def log_media(self, name: str, value: Any, step: Step | None) -> None:
        # Most scripts log only numbers, and need not load this.
        from pooldeck.sdk.media import recording

        try:
            recording.record(self, name, value, step)
        except Exception as error:
            report(f"Logging {name[:80]!r}", error)

    def add_media(self, name: str, kind: str, content: Any, step: Step | None) -> None:
        """Write a record whose content is one of the dataclasses of `protocol.media`."""
        if not 0 < len(name) <= METRIC_NAME_CHARS:
            raise PooldeckError(f"{name[:80]!r} is left out: a name has 1 to {METRIC_NAME_CHARS} characters.")
        at = self.media_steps.place(name, step, self.latest_step)
        own_name = f"rank-{self.rank}/{name}" if self.rank else name
        self.writer.media({"name": own_name, "kind": kind, "step": at, "content": content})

    def describe(self, **description: Any) -> None:
        self.check_open()
        self.writer.note("description", {**description, "defers": self.defers})

    def stage(self, label: files.Label, source: Path | bytes, is_final: bool = False) -> Path:
        self.check_open()
        check_file_name(label.name)
        # A worker's files, such as checkpoints, count as the run's. Its images are kept apart from other workers'.
        worker = f"worker-{os.getpid()}" if label.kind == "image" and not self.is_own else ""
        parts = (f"rank-{self.rank}" if self.rank else "", worker, label.full_name or label.name)
        full_name = one_line("/".join(filter(None, parts)))[-FILE_NAME_CHARS:].lstrip("/")
        try:
            return files.stage(self.writer.folder, dataclasses.replace(label, full_name=full_name), source, is_final)
        except OSError as error:
            self.writer.note("dropped", 1)
            raise PooldeckError(f"{label.name!r} is not logged: {error.strerror or error}.") from None

    def poll(self) -> None:
        self._poll_at_us = layout.now_us() + POLL_EVERY_US
        sources.catch_up(self)

    def end(self, ended: Ended | None, is_provisional: bool = False) -> None:
        """End the run. With None, the exit status decides how. A provisional success stands unless `revise`
        undoes it."""
        if self.is_over or not self.is_own:
            return
        while self.before_end:
            self.before_end.pop()()
        sources.catch_up(self, is_last=True)
        self.is_over = True
        self._packers.clear()
        console.stop_sending_to(self.writer)
        if ended is None or is_success(ended):
            ended = stop_signals.end_since(self.origin_us) or ended
        try:
            self._report(ended, is_provisional)
        finally:
            self.writer.close()

    def revise(self, ended: Ended | None) -> None:
        """Settle a provisional end. `ended` is how the script later ended, or None to let its exit status decide."""

    def wait(self) -> None:
        """Wait while the remaining records are sent."""

    def _report(self, ended: Ended | None, is_provisional: bool) -> None:
        pass

    def check_open(self) -> None:
        if self.is_over:
            raise PooldeckError("The run has finished, so this is not logged. `pooldeck.init(id=run.id)` resumes it.")
