"""Runs a user's command as the task's own process was: in its folder, account, cgroup and container."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import struct
import subprocess
import termios
from typing import Any

from pooldeck.node.supervisor.entrance import Inside, join_task
from pooldeck.protocol import tunnel
from pooldeck.protocol.entries import SHELL, Enter

# A login shell would reset the PATH, and so would many users' start-up files.
_SHELL = [
    "sh",
    "-c",
    r"""export PS1='[task] \w \$ '; command -v bash >/dev/null && exec bash --norc; PS1='$ ' exec sh""",
]
# A process that the command has left in the background may keep its output open.
LAST_OUTPUT_SECONDS = 0.2
HANG_UP_SECONDS = 3


async def _ready(descriptor: int, for_writing: bool = False) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if for_writing else loop.add_reader)(descriptor, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if for_writing else loop.remove_reader)(descriptor)


def _resize(terminal: int, size: Any) -> None:
    with contextlib.suppress(OSError, struct.error, TypeError):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


class Command:
    def __init__(self, inside: Inside, request: Enter) -> None:
        self._inside, self._request, self._has_run = inside, request, False

    def _words(self) -> list[str]:
        request, container = self._request, self._inside.launch.container
        words = _SHELL if request.kind == SHELL else request.command
        if container is None:
            return words
        terminal = ["--tty", f"--env=TERM={request.terminal}"] if request.terminal else []
        return [container.engine, "exec", "--interactive", *terminal, container.name, *container.wrapper, *words]

    def _start(self, size: Any) -> tuple[subprocess.Popen[bytes], int, dict[int, int]]:
        """Return the process, its input, and the kind of frame for each of its outputs."""
        launch, has_terminal = self._inside.launch, bool(self._request.terminal)
        if has_terminal:
            own, theirs = os.openpty()
            _resize(own, size)
            if launch.account and not launch.container:
                os.fchown(theirs, launch.account.uid, -1)
            given, outputs, ends = os.dup(own), {own: tunnel.DATA}, [theirs] * 3
        else:
            (stdin, given), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            outputs, ends = {out: tunnel.DATA, err: tunnel.STDERR}, [stdin, stdout, stderr]

        def prepare() -> None:
            if has_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            join_task(launch, self._inside.work_dir)

        env = {**launch.env, **({"TERM": self._request.terminal} if has_terminal else {})}
        streams: dict[str, Any] = dict(zip(("stdin", "stdout", "stderr"), ends))
        try:
            process = subprocess.Popen(self._words(), env=env, start_new_session=True, preexec_fn=prepare, **streams)
        finally:
            for descriptor in set(ends):
                os.close(descriptor)
        for descriptor in (given, *outputs):
            os.set_blocking(descriptor, False)
        return process, given, outputs

    async def serve(self, channel: tunnel.Channel) -> None:
        details = json.loads((await channel.read())[1])
        # One record stands for one command.
        if self._has_run:
            return await channel.close(error="This entry has been used.")
        self._has_run = True
        try:
            process, given, outputs = self._start(details.get("size"))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            cause = getattr(error, "strerror", None) or error
            return await channel.close(code=127, error=f"Could not start {self._words()[0]!r}: {cause}.")
        exited: asyncio.Future[Any] = asyncio.get_running_loop().run_in_executor(None, process.wait)
        feeding, closed = (
            asyncio.ensure_future(self._feed(channel, given)),
            asyncio.ensure_future(channel.closed.wait()),
        )
        await asyncio.gather(*(self._copy(channel, *output, {exited, closed}) for output in outputs.items()))
        await asyncio.wait({exited, closed}, return_when=asyncio.FIRST_COMPLETED)
        for number in (signal.SIGHUP, signal.SIGKILL):
            if not exited.done():
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, number)
                await asyncio.wait({exited}, timeout=HANG_UP_SECONDS)
        feeding.cancel()
        code = await exited
        return await channel.close(code=code if code >= 0 else 128 - code)

    async def _feed(self, channel: tunnel.Channel, given: int) -> None:
        while (received := await channel.read())[0] != tunnel.CLOSE:
            kind, data = received
            if kind == tunnel.RESIZE:
                _resize(given, json.loads(data))
            elif kind == tunnel.EOF and not self._request.terminal:
                return os.close(given)
            with contextlib.suppress(OSError):
                while kind == tunnel.DATA and data:
                    await _ready(given, for_writing=True)
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(given, data) :]
        return None

    async def _copy(self, channel: tunnel.Channel, output: int, kind: int, ends: set[Any]) -> None:
        with contextlib.suppress(OSError):
            while not channel.closed.is_set():
                ready = asyncio.ensure_future(_ready(output))
                await asyncio.wait({ready, *ends}, return_when=asyncio.FIRST_COMPLETED)
                if not (await asyncio.wait({ready}, timeout=LAST_OUTPUT_SECONDS))[0]:
                    ready.cancel()
                    return
                with contextlib.suppress(BlockingIOError):
                    if not (data := os.read(output, tunnel.CHUNK_BYTES)):
                        return
                    await channel.write(data, kind)
