"""The relay process. It copies a script's descriptors 1 and 2 to their original destination, and records the text.

A thread could not do this: it would die in a crash, and it would deadlock with C code that prints while it holds the
GIL. This module imports little, so that it starts copying within milliseconds.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys

from pooldeck.sdk.relay_commands import RECORD_TO, STOP

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pooldeck.sdk.relay_recording import Recording
    from pooldeck.sdk.relay_terminal import Terminal

# The file shared with the script has a counter, which is odd during a round of copying, and then one of these states.
COUNT_BYTES = 8
NOTHING_SEEN, NOTHING_BUFFERED, MAY_HAVE_BAR, EXITED = range(4)

ROUND_BYTES = 128 * 1024
MAX_RESTARTS = 20


def copy(source: int, destination: int) -> bytes | None:
    """Copy the waiting data and return it, or None at end of file. Data is returned even if it cannot be written."""
    data = b""
    while len(data) < ROUND_BYTES:
        try:
            piece = os.read(source, ROUND_BYTES)
        except BlockingIOError:
            break
        except OSError:  # A pseudo-terminal ends with EIO.
            piece = b""
        if not piece:
            return data or None
        data += piece
        while piece:
            try:
                piece = piece[os.write(destination, piece) :]
            except BlockingIOError:
                wait([destination], None, select.POLLOUT)
            except OSError:
                break
    return data


def wait(descriptors: list[int], seconds: float | None, event: int = 0) -> bool:
    """Return whether the event occurred. select() would fail in a process with over a thousand open files."""
    poll, event = select.poll(), event or select.POLLIN
    for descriptor in descriptors:
        poll.register(descriptor, event)
    return any(events & event for _, events in poll.poll(None if seconds is None else 1000 * seconds))


class Relay:
    def __init__(self, script_pid: int, commands: int, shared: int, lock: int, channels: list[str]) -> None:
        self._commands, self._shared, self._lock = commands, shared, lock
        self._channels: dict[str, tuple[int, int]] = {}
        self._unfinished_command = b""
        self._waiting_commands: list[bytes] = []
        self._recording: Recording | None = None
        # The first count that is published must be even, and must not claim a round that was never made.
        self._count = (int.from_bytes(os.pread(shared, COUNT_BYTES, 0), "little") - 1) | 1
        self._state = NOTHING_SEEN
        self._terminals: list[Terminal] = []
        for stream, source, destination, terminal_path in (channel.split(",") for channel in channels):
            self._channels[stream] = int(source), int(destination)
            if terminal_path:
                from pooldeck.sdk import relay_terminal

                self._terminals.append(
                    relay_terminal.Terminal(int(source), terminal_path, int(destination), script_pid)
                )

    def run(self) -> None:
        # A replacement relay must first be told which run to record to.
        wait([self._commands], 0.5)
        while self._channels:
            self._publish()
            sources = [source for source, _ in self._channels.values()]
            pause_seconds = min((terminal.pause_seconds for terminal in self._terminals), default=None)
            wait(sources if self._commands < 0 else [*sources, self._commands], pause_seconds)
            self._publish()
            self._round()
        if self._recording:
            self._recording.handle_command(STOP, b"")
        for terminal in self._terminals:
            terminal.restore()
        self._state = EXITED
        self._publish()

    def _publish(self) -> None:
        self._count += 1
        os.pwrite(self._shared, self._count.to_bytes(COUNT_BYTES, "little") + bytes([self._state]), 0)

    def _round(self) -> None:
        for terminal in self._terminals:
            terminal.follow()
        pieces = {stream: copy(*ends) for stream, ends in self._channels.items()}
        for stream in [stream for stream, data in pieces.items() if data is None]:
            _close_destination(self._channels.pop(stream)[1])
        # Commands are read after the output, so that every command sent before that output applies to it.
        self._read_commands()
        has_output = any(pieces.values())
        if self._recording is None:
            if not has_output and sum(command[:1] == RECORD_TO for command in self._waiting_commands) < 2:
                return
            # Most scripts print only from Python, and never pay for this import.
            from pooldeck.sdk import relay_recording

            self._recording = relay_recording.Recording(self._lock)
        for command in self._waiting_commands:
            self._recording.handle_command(command[:1], command[1:])
        self._waiting_commands.clear()
        for stream, data in pieces.items():
            if data:
                self._recording.write(stream, data)
        self._state = MAY_HAVE_BAR if self._recording.may_have_bar else NOTHING_BUFFERED

    def _read_commands(self) -> None:
        if self._commands >= 0 and wait([self._commands], 0, select.POLLIN | select.POLLHUP):
            data = os.read(self._commands, ROUND_BYTES)
            *whole, self._unfinished_command = (self._unfinished_command + data).split(b"\n")
            self._waiting_commands += whole
            self._commands = self._commands if data else -1


def _close_destination(destination: int) -> None:
    """Close a destination, so that a reader of stdout sees its end even while a child still has stderr open."""
    if not os.isatty(destination):
        os.dup2(0, destination)


def _stand_by(worker_life: int, channels: list[str]) -> None:
    """Wait until the working relay process has exited."""
    destinations = {int(words[1]): int(words[2]) for words in (channel.split(",") for channel in channels)}
    poll = select.poll()
    for descriptor in (worker_life, *destinations):
        poll.register(descriptor, select.POLLHUP)
    while worker_life not in (ended := dict(poll.poll())):
        for source in ended:
            poll.unregister(source)
            _close_destination(destinations[source])


def main() -> None:
    """Run until the last process that could write to the relay has exited. SIGTERM, SIGINT and SIGHUP are ignored."""
    script_pid, commands, shared, life, lock = map(int, sys.argv[2:7])
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Fork away from the script, so that the relay is not in its readings and its `wait` does not wait for the relay.
    if os.fork():
        os._exit(0)
    # This process stands by and replaces the working one if that dies, because the script may be unable to by then.
    for _ in range(MAX_RESTARTS):
        worker_life, held_by_worker = os.pipe()
        if not (worker := os.fork()):
            Relay(script_pid, commands, shared, lock, sys.argv[7:]).run()
            os._exit(0)
        if lock >= 0:
            os.close(lock)
            lock = -1
        os.close(held_by_worker)
        _stand_by(worker_life, sys.argv[7:])
        os.close(worker_life)
        if not os.waitpid(worker, 0)[1]:
            break
        with contextlib.suppress(OSError):
            os.write(life, b".")
    os._exit(0)
