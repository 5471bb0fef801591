"""The lock that a relay has while it records to an outbox. A sender waits on it for a killed script's last lines."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from pooldeck.client.file_locks import lock_or_raise

TIMEOUT_SECONDS = 2.0
_NAME = "relay.lock"


def hold(folder: Path) -> int:
    """Return a descriptor that keeps the lock until it is closed, or -1 on failure."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder / _NAME, os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(OSError):
            lock_or_raise(descriptor, is_shared=True)
        return descriptor
    return -1


def wait_for_relay(folder: Path) -> None:
    """Wait until the relay has finished. The wait is limited, since a leftover child keeps the relay alive."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with contextlib.suppress(OSError):
        descriptor = os.open(folder / _NAME, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    return lock_or_raise(descriptor)
                time.sleep(0.01)
        finally:
            os.close(descriptor)
