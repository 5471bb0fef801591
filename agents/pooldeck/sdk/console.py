"""Records a script's output in its runs.

What Python prints is copied inside this process, and still goes straight to the terminal. What C code and subprocesses
write to descriptors 1 and 2 passes through a relay process. Python waits for the relay's backlog before it prints,
which keeps the two in order.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import threading
from collections import deque
from typing import Any

from pooldeck.client import systems
from pooldeck.delivery.outbox.writer import OutboxWriter
from pooldeck.sdk import secrets
from pooldeck.sdk.notices import warn_once
from pooldeck.sdk.relay_link import DESCRIPTORS, RelayLink
from pooldeck.sdk.relay_recording import transcript_to
from pooldeck.sdk.stream_taps import FileTap, TextTap, leads_to

# At most this many pieces of a line are buffered until the line ends or is flushed.
_MAX_PIECES = 100


def _is_partial_line(data: bytes) -> bool:
    return 0 < len(data) < 1000 and b"\n" not in data and b"\r" not in data


class _Log:
    """Records what this process prints for one run."""

    def __init__(self, writer: OutboxWriter, pid: int, thread: threading.Thread) -> None:
        self.writer, self.pid, self.thread = writer, pid, thread
        self._transcript = transcript_to(writer, secrets.masker)
        self._lock = threading.RLock()
        self._waiting: deque[tuple[str, bytes] | None] = deque()
        self._is_busy = self._has_ended = False
        self._ends_with_worker = pid == os.getpid()

    def write(self, stream: str, data: bytes) -> None:
        if not self._ends_with_worker and (util := sys.modules.get("multiprocessing.util")):
            # A forked worker exits through os._exit, and runs only multiprocessing's finalizers.
            self._ends_with_worker = True
            util.Finalize(None, self.finish, exitpriority=-100)
        self._take((stream, data))

    def finish(self) -> None:
        self._take(None)

    def _take(self, piece: tuple[str, bytes] | None) -> None:
        """Queue and record a piece. If a signal handler or a finalizer prints meanwhile, its text waits in
        the queue."""
        with self._lock:
            self._waiting.append(piece)
            if self._is_busy or (piece and len(self._waiting) < _MAX_PIECES and _is_partial_line(piece[1])):
                return
            try:
                self._is_busy = True
                while self._waiting:
                    piece = self._waiting.popleft()
                    while piece and self._waiting and (following := self._waiting[0]) and following[0] == piece[0]:
                        piece = (piece[0], piece[1] + following[1])
                        self._waiting.popleft()
                    self._record(piece)
            finally:
                self._is_busy = False

    def _record(self, piece: tuple[str, bytes] | None) -> None:
        try:
            if piece is None:
                self._has_ended = True
                self._transcript.finish()
            elif not self._has_ended:
                stream, data = piece
                self._transcript.write(stream, data)
        except Exception:  # Ctrl-C may have left the transcript inconsistent, and printing must never fail.
            self._transcript = transcript_to(self.writer, secrets.masker)


# The open runs, oldest first. The tuple is replaced and never mutated, so that printing needs no lock to read it.
_logs: tuple[_Log, ...] = ()
_taps: list[FileTap | TextTap] = []
# The last link is the one in use. A forked worker has its parent's links before its own.
_links: list[RelayLink] = []
_lock = threading.RLock()
_is_relinking = False


def send_to(writer: OutboxWriter) -> None:
    """Record output to this run until `stop_sending_to`. `_log_for` chooses among several open runs."""
    global _logs
    with _lock:
        _tap_streams()
        _keep_fsync_working()
        _logs = (*_logs, _Log(writer, os.getpid(), threading.current_thread()))
        _relink()


def stop_sending_to(writer: OutboxWriter) -> None:
    """Stop recording to a run. When this returns, all earlier output is in the run's outbox."""
    global _logs
    if not (ended := [log for log in _logs if log.writer is writer]):
        return
    for stream in (sys.stdout, sys.stderr):
        # A stream that the script has substituted for ours may still have buffered text.
        with contextlib.suppress(Exception):
            if not getattr(stream, "write_through", False):
                stream.flush()
    with _lock:
        _logs = tuple(log for log in _logs if log.writer is not writer)
        _relink()
    for log in ended:
        log.finish()


def _log_for(thread: threading.Thread) -> _Log | None:
    """Choose the newest run that this thread started, or else the main thread's newest, or else the newest of all."""
    logs = _logs
    if len(logs) < 2:
        return logs[0] if logs else None
    pid, main = os.getpid(), threading.main_thread()
    return max(reversed(logs), key=lambda log: (log.pid == pid, log.thread is thread, log.thread is main))


def _record(stream: str, data: bytes) -> None:
    if _logs and (log := _log_for(threading.current_thread())):
        log.write(stream, data)


def _relay_destination(descriptor: int) -> io.FileIO | None:
    for link in _links[-1:]:
        link.catch_up()
        return link.destination_of(descriptor)
    return None


def _tap_streams() -> None:
    for name, descriptor in DESCRIPTORS.items():
        for stream in (getattr(sys, name), getattr(sys, f"__{name}__")):
            with contextlib.suppress(AttributeError, ValueError, OSError):
                if not leads_to(stream, descriptor):
                    if stream is getattr(sys, name) and not any(tap.target is stream for tap in _taps):
                        _taps.append(TextTap(name, stream, _record))
                elif type(stream) is io.TextIOWrapper and not _is_notebook():
                    # Text then reaches the buffer at once, in the thread that wrote it.
                    stream.reconfigure(write_through=True)
                    if not any(tap.target is stream.buffer for tap in _taps):
                        _taps.append(FileTap(name, stream, _record, _relay_destination))


@functools.lru_cache(maxsize=None)
def _keep_fsync_working() -> None:
    """Patch `os.fsync` to sync the real output file. Cluster scripts do that, and it fails on the relay's pipe."""
    earlier = os.fsync

    @functools.wraps(earlier)
    def fsync(fd: Any) -> None:
        number = fd.fileno() if hasattr(fd, "fileno") else fd
        earlier((number in DESCRIPTORS.values() and _relay_destination(number)) or fd)

    os.fsync = fsync


def _is_notebook() -> bool:
    """Detect a notebook. Its kernel reads the descriptors itself, and writes to the streams that we already tap."""
    return "ipykernel.zmqshell" in sys.modules and not leads_to(sys.stdout, 1)


def _relink() -> None:
    """Point the relay at the current run. This loops, because a finalizer may end a run in the middle of it."""
    global _is_relinking
    if _is_relinking:
        return
    try:
        _is_relinking, linked = True, None
        while linked is not _logs:
            linked = _logs
            _link_to(_log_for(threading.main_thread()))
    finally:
        _is_relinking = False
    for tap in _taps:
        if isinstance(tap, FileTap):
            with contextlib.suppress(ValueError):
                tap.redirect()


def _link_to(log: _Log | None) -> None:
    link = _links[-1] if _links else None
    has_own_link = link is not None and link.pid == os.getpid()
    if log is None or log.pid != os.getpid():
        if link and has_own_link:
            link.close()
            _links.pop()
    elif link and has_own_link:
        link.record_to(log.writer.folder)
    elif not (_is_notebook() or systems.IS_WINDOWS):
        try:
            _links.append(RelayLink(log.writer.folder, link))
        except (OSError, RuntimeError) as error:
            warn_once(f"The output of C code and subprocesses is not recorded: {error}", about="relay")


def _send_secret_to_relays(secret: str) -> None:
    for link in _links:
        link.send_secret(secret)


def _after_fork() -> None:
    """Reset in a forked child. Unfinished lines belong to the parent, and another thread may have held a lock."""
    global _logs, _lock, _is_relinking
    _lock, _is_relinking = threading.RLock(), False
    _logs = tuple(_Log(log.writer, log.pid, log.thread) for log in _logs)


systems.after_fork(_after_fork)
secrets.listeners.append(_send_secret_to_relays)
