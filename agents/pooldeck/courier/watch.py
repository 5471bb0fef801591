"""Watches the script that started this courier: its readings, and how it ends."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from collections import deque

from pooldeck.courier import readings
from pooldeck.courier.parcel import Parcel
from pooldeck.outbox import layout
from pooldeck.outbox.writer import OutboxWriter
from pooldeck.protocol.batch import Ended
from pooldeck.supervisor import outcome

LOOK_SECONDS = 0.2
CANCEL_GRACE_SECONDS = 30


class ScriptWatch:
    def __init__(self, parcel: Parcel, script_pid: int) -> None:
        self._parcel = parcel
        self._pid = script_pid
        self._origin_us = parcel.address().origin_us
        self._writer = OutboxWriter(parcel.folder)
        self._cancelled_at: float | None = None
        self.is_over = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._wait_for_end, daemon=True).start()
        readings.start(self._pid, self._writer, self.is_over)

    def cancel(self) -> None:
        """As Ctrl-C would. A script that carries on is never killed: this is not our machine."""
        if self._cancelled_at is None and not self.is_over.is_set() and os.getppid() == self._pid:
            self._cancelled_at = self._elapsed_seconds()
            os.kill(self._pid, signal.SIGINT)

    def _wait_for_end(self) -> None:
        """`finish` writes a byte to our stdin. That pipe's end proves less: forked workers keep it open."""
        oom_kills, is_closed = deque([outcome.oom_kills()], maxlen=10), False
        while True:
            has_gone = os.getppid() != self._pid
            if select.select([0], [], [], 0 if has_gone else LOOK_SECONDS)[0]:
                if os.read(0, 1):
                    break
                has_gone = True
            oom_kills.append(outcome.oom_kills())
            elapsed = self._elapsed_seconds()
            if has_gone:
                self._note_end(self._parcel.abrupt_end(elapsed, oom_kills[-1] > oom_kills[0]))
                break
            if self._cancelled_at and elapsed > self._cancelled_at + CANCEL_GRACE_SECONDS and not is_closed:
                self._note_end(Ended("cancelled", elapsed))
                is_closed = True
        self.is_over.set()

    def _note_end(self, ended: Ended) -> None:
        with contextlib.suppress(OSError):
            self._writer.note("ended", vars(ended))

    def _elapsed_seconds(self) -> float:
        return (layout.now_us() - self._origin_us) / 1e6
