"""Delivers a run from a thread of its own script. Windows cannot hand descriptors to a sender process."""

from __future__ import annotations

import _thread
import contextlib
import shutil
import threading
import time

from pooldeck.client import config
from pooldeck.client.api import Api, Unreachable
from pooldeck.delivery import backlog, local_run
from pooldeck.delivery.local_run import Address
from pooldeck.delivery.script_connection import ScriptConnection, belongs_to
from pooldeck.delivery.script_loop import ScriptLoop
from pooldeck.errors import PooldeckError
from pooldeck.protocol.records import Malformed
from pooldeck.sdk.notices import notify
from pooldeck.sdk.sender_process.link import TIMEOUT_SECONDS, create_local_run

PAUSE_SECONDS = 0.25


class SenderThread:
    """Has the methods of `SenderLink`. If the script is killed, the next script or `pooldeck sync` ends its run."""

    def __init__(self, address: Address) -> None:
        self.run, self._lock = create_local_run(address)
        self.is_done = self.awaits_status = self._is_cancelled = False
        self._is_over, self._has_sent = threading.Event(), threading.Event()
        self._is_settled = threading.Event()
        self._deadline = 0.0
        threading.Thread(target=self._deliver, daemon=True, name="pooldeck-sender").start()

    def poll(self) -> None:
        pass

    def release(self, await_status: bool = False) -> None:
        """With `await_status`, the run stays open until the next call, since the script may yet fail."""
        self.awaits_status = await_status
        if not await_status:
            self._is_settled.set()
        self._is_over.set()

    def leave_end_to_exit(self) -> bool:
        return False

    def wait(self) -> None:
        self._note_progress(0)
        while not (self.is_done or (self.awaits_status and self._has_sent.is_set())):
            if time.monotonic() > self._deadline:
                notify(
                    f"The server is slow to answer. The run is saved in {self.run.folder.parent}; "
                    "`pooldeck sync` delivers it."
                )
                return
            time.sleep(0.02)

    def _note_progress(self, more_seconds: float) -> None:
        self._deadline = time.monotonic() + TIMEOUT_SECONDS + more_seconds

    def _deliver(self) -> None:
        try:
            with self._lock, self.run.claim(wait=True) or contextlib.nullcontext():
                hooks = {"on_cancel": self._interrupt, "on_notice": notify, "before_end": self._await_exit}
                error = ScriptLoop(self.run, self._is_over, PAUSE_SECONDS, connect=self._connect, **hooks).deliver()  # type: ignore[arg-type]
            if error:
                notify(f"{error} The run is saved in {self.run.folder.parent}; `pooldeck sync` delivers it.")
            elif not self.run.exists():
                # Its locks were open until now, which kept them from being deleted.
                shutil.rmtree(self.run.folder, ignore_errors=True)
        finally:
            self.is_done = True

    def _connect(self) -> ScriptConnection:
        api = Api(config.current_sign_in())
        if not belongs_to(self.run, api, asked=False):
            raise PooldeckError(
                f"This run is for {self.run.accepted_by() or self.run.address().url}. Sign in there again."
            )
        # Earlier runs go first, since this one may resume one of them.
        earlier = [
            other for other in local_run.waiting() if other.folder < self.run.folder and not other.is_claimed_here()
        ]
        with contextlib.suppress(Unreachable, OSError, Malformed):
            for _ in backlog.deliver(earlier, api, notify, asked=False):
                self._note_progress(0)
        return ScriptConnection(self.run, api, notify, self._note_progress)

    def _await_exit(self, connection: ScriptConnection) -> None:
        if not self._is_settled.is_set():
            connection.send_all()
            self._has_sent.set()
            self._is_settled.wait()

    def _interrupt(self) -> None:
        if not self._is_cancelled and not self._is_over.is_set():
            self._is_cancelled = True
            _thread.interrupt_main()
