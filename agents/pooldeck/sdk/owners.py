"""The sessions that report how their run ended: a script's own run, and a pool task's run that it has joined."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from pathlib import Path

from pooldeck.client import systems
from pooldeck.delivery import slurm_jobs
from pooldeck.delivery.local_run import Address
from pooldeck.delivery.outbox import layout, task_outbox
from pooldeck.monitoring.outcome import TERMINATED
from pooldeck.protocol.batch import Ended, is_success
from pooldeck.protocol.tracking import Opening
from pooldeck.sdk import exit_status, exits
from pooldeck.sdk.sender_process.link import SenderLink
from pooldeck.sdk.session import Session


def _sender_thread(address: Address) -> SenderLink:
    # Elsewhere a script need not load the HTTP client.
    from pooldeck.sdk.sender_thread import SenderThread

    return SenderThread(address)  # type: ignore[return-value]


class ScriptSession(Session):
    def __init__(self, opening: Opening, url: str, may_resume: bool = True) -> None:
        origin_us = layout.now_us()
        # A pool's task has a supervisor, which knows more about its end than Slurm does.
        job = self._slurm_job = None if task_outbox.own_folder() else slurm_jobs.current()
        address = Address(opening, url, origin_us, job, may_resume=may_resume)
        self._sender = _sender_thread(address) if systems.IS_WINDOWS else SenderLink(address)
        super().__init__(self._sender.run.folder, bool(opening.rank or opening.joins), opening.rank)
        self.origin_us, self.run_id = origin_us, opening.run
        self._polling = threading.Lock()
        self._is_provisional = self._end_needs_status = self._has_waited = False

    @property
    def is_delivered(self) -> bool:
        return self.is_over and not self._is_provisional and (self._has_waited or self._sender.is_done)

    def poll(self) -> None:
        super().poll()
        if self.is_own and not self._has_waited and self._polling.acquire(False):
            try:
                self._sender.poll()
            finally:
                self._polling.release()

    def _report(self, ended: Ended | None, is_provisional: bool) -> None:
        ended = ended or (None if exit_status.is_possible() else exits.UNKNOWN)
        self._is_provisional = bool(is_provisional and ended and is_success(ended))
        if ended and ended.reason == TERMINATED and (job := self._slurm_job):
            status = slurm_jobs.ask([job], slurm_jobs.LAST_QUERY_SECONDS).get(job)
            ended = (status and status.end_of(job, 0)) or ended
        try:
            self._note(ended)
            self._sender.run.finished.touch()
        finally:
            self._sender.release(await_status=self._is_provisional or self._end_needs_status)

    def revise(self, ended: Ended | None) -> None:
        if not (self._is_provisional and self.is_own):
            return
        self._is_provisional = False
        # The local run may have been delivered and removed meanwhile, after an outage.
        with contextlib.suppress(OSError), contextlib.closing(self.writer):
            is_failure = ended is not None and ended.reason != "cancelled" and not is_success(ended)
            if is_failure or (ended is None and exit_status.is_possible()):
                self._note(ended)
        if not self._end_needs_status:
            self._has_waited = self._has_waited and not self._sender.awaits_status
            self._sender.release()

    def wait(self) -> None:
        if not self.is_own:
            return
        try:
            # Wait only once, so that the script's exit does not wait again after `finish` has.
            if not self._has_waited:
                self._has_waited = True
                with self._polling:
                    self._sender.wait()
        finally:
            if self._end_needs_status:
                self._end_needs_status = False
                with contextlib.suppress(OSError):
                    self._sender.leave_end_to_exit()

    def _note(self, ended: Ended | None) -> None:
        elapsed_seconds = (layout.now_us() - self.origin_us) / 1e6
        if ended:
            self.writer.note("ended", vars(dataclasses.replace(ended, elapsed_seconds=elapsed_seconds)))
        else:
            ends = {"0": exits.end_for_code(0), "1": exits.end_for_exit_text()}
            timed = {key: dataclasses.replace(one, elapsed_seconds=elapsed_seconds) for key, one in ends.items()}
            self._sender.run.write_ends(timed)
            self._end_needs_status = True


class TaskSession(Session):
    """A session in a pool's task. The task's exit ends the run, and this adds what the exit status cannot tell."""

    def __init__(self, folder: Path, defers: bool, rank: int) -> None:
        super().__init__(folder, defers, rank, shares_outbox=True)
        self._is_provisional = False
        task_outbox.write_outcome(folder, rank, None)

    @property
    def is_delivered(self) -> bool:
        return self.is_over and not self._is_provisional

    def _report(self, ended: Ended | None, is_provisional: bool) -> None:
        self._is_provisional = bool(is_provisional and ended and is_success(ended))
        self._write(ended)

    def revise(self, ended: Ended | None) -> None:
        if self._is_provisional and self.is_own:
            self._is_provisional = False
            if ended is None or ended.reason in ("raised", "exited"):
                self._write(ended)

    def _write(self, ended: Ended | None) -> None:
        if known := ended or (exits.end_for_exit_text() if exits.has_exit_text() else None):
            with contextlib.suppress(OSError):
                task_outbox.write_outcome(self.writer.folder, self.rank, known)
