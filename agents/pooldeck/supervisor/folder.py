"""The folder through which an agent and a supervisor deal with each other, across restarts."""

import contextlib
import fcntl
import os
import signal
from pathlib import Path
from typing import Optional

# From the agent. A SIGTERM, as at shutdown, stops the task in the same way, but is no cancellation.
CANCEL_SIGNAL = signal.SIGUSR1


class AttemptFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = path / "lock"
        self._pid = path / "pid"
        self._doorbell = path / "doorbell"
        self.supervisor_log = path / "supervisor.log"

    def create(self) -> None:
        self.path.mkdir(mode=0o700)
        os.mkfifo(self._doorbell, 0o600)

    def take_lock(self) -> Optional[int]:
        """A supervisor inherits the lock and holds it for life, which no reused pid can imitate."""
        descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def is_supervised(self) -> bool:
        descriptor = self.take_lock()
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is None

    def write_pid(self) -> None:
        self._pid.write_text(str(os.getpid()))

    def read_pid(self) -> Optional[int]:
        """None until the supervisor is about to start the task."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(self._pid.read_text())
        return None

    def open_doorbell(self) -> int:
        """The supervisor writes a byte here after each batch, so the agent need not poll."""
        # Read and write: neither side then blocks or fails while the other is away.
        return os.open(self._doorbell, os.O_RDWR | os.O_NONBLOCK)
