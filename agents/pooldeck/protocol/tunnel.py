"""Carries many channels over one stream of bytes, between a user and a task. The server only passes the bytes on.

A sender may be one window ahead of its receiver on each channel. So a slow reader stalls no other channel, and nothing
in between has to buffer more than that.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import struct
from typing import Any, Awaitable, Callable

from pooldeck.errors import PooldeckError

OPEN, DATA, STDERR, EOF, RESIZE, CREDIT, CLOSE = range(7)
CHUNK_BYTES = 64 * 1024
WINDOW_BYTES = 4 * CHUNK_BYTES
MAX_CHANNELS = 128
# A CLOSE on this channel ends the tunnel, and says why.
WHOLE = 0
_HEADER = struct.Struct(">BII")


class TunnelClosed(PooldeckError):
    pass


def frame(kind: int, channel: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, channel, len(payload)) + payload


def refusal(reason: str) -> bytes:
    return frame(CLOSE, WHOLE, json.dumps({"error": reason}).encode())


class Channel:
    def __init__(self, tunnel: Tunnel, number: int) -> None:
        self._tunnel, self._number = tunnel, number
        self._frames: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        self._credit_bytes, self._has_credit = WINDOW_BYTES, asyncio.Event()
        self._unread_bytes = self._owed_bytes = 0
        self.closed = asyncio.Event()
        # The other end's last words: an exit `code` or an `error`.
        self.outcome: dict[str, Any] = {}

    async def read(self) -> tuple[int, bytes]:
        """Return the next frame's kind and payload. Calling this again confirms that the last one was dealt with."""
        if self._owed_bytes >= CHUNK_BYTES:
            owed, self._owed_bytes = self._owed_bytes, 0
            self._unread_bytes -= owed
            await self.signal(CREDIT, owed)
        kind, payload = await self._frames.get()
        self._owed_bytes += len(payload) if kind in (DATA, STDERR) else 0
        return kind, payload

    async def write(self, data: bytes, kind: int = DATA) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            piece = data[start : start + CHUNK_BYTES]
            while self._credit_bytes < len(piece) and not self.closed.is_set():
                self._has_credit.clear()
                await self._has_credit.wait()
            if self.closed.is_set():
                raise BrokenPipeError
            self._credit_bytes -= len(piece)
            await self._tunnel.send(frame(kind, self._number, piece))

    async def signal(self, kind: int, content: Any = None) -> None:
        if not self.closed.is_set():
            await self._tunnel.send(frame(kind, self._number, json.dumps(content).encode()))

    async def close(self, **outcome: Any) -> None:
        await self.signal(CLOSE, outcome)
        self.take(CLOSE, b"{}")

    def take(self, kind: int, payload: bytes) -> None:
        if self.closed.is_set():
            return
        if kind == CREDIT:
            self._credit_bytes += json.loads(payload)
            self._has_credit.set()
            return
        self._unread_bytes += len(payload) if kind in (DATA, STDERR) else 0
        if self._unread_bytes > WINDOW_BYTES or self._frames.qsize() > 2 * WINDOW_BYTES:
            raise ValueError("too much was sent")
        if kind == CLOSE:
            self.outcome = dict(json.loads(payload))
            self._tunnel.channels.pop(self._number, None)
            self.closed.set()
            self._has_credit.set()
        self._frames.put_nowait((kind, payload))

    async def splice(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Join the channel to a socket until both directions have ended."""

        async def upload() -> None:
            try:
                while data := await reader.read(CHUNK_BYTES):
                    await self.write(data)
                await self.signal(EOF)
            except OSError:
                await self.close()

        uploading = asyncio.ensure_future(upload())
        try:
            with contextlib.suppress(OSError, RuntimeError):
                while (received := await self.read())[0] not in (EOF, CLOSE):
                    writer.write(received[1])
                    await writer.drain()
                if received[0] == EOF:
                    writer.write_eof()
                    closing = asyncio.ensure_future(self.closed.wait())
                    await asyncio.wait([uploading, closing], return_when=asyncio.FIRST_COMPLETED)
                    closing.cancel()
        finally:
            uploading.cancel()
            writer.close()
            await self.close()


class Tunnel:
    """The user's end opens channels, and the task's end serves each with `serve`."""

    def __init__(
        self, send: Callable[[bytes], Awaitable[None]], serve: Callable[[Channel], Awaitable[None]] | None = None
    ) -> None:
        self._send, self._serve = send, serve
        self._sending = asyncio.Lock()
        self._buffer, self._last_number = bytearray(), WHOLE
        self.channels: dict[int, Channel] = {}
        self.serving: set[asyncio.Future[None]] = set()
        self.closed = asyncio.Event()
        self.reason = ""

    async def send(self, data: bytes) -> None:
        try:
            async with self._sending:
                await self._send(data)
        except OSError:
            self.end("The connection was lost.")

    async def open(self, **details: Any) -> Channel:
        if self.closed.is_set():
            raise TunnelClosed(self.reason)
        self._last_number = number = self._last_number + 1
        channel = self.channels[number] = Channel(self, number)
        await self.send(frame(OPEN, number, json.dumps(details).encode()))
        return channel

    def feed(self, data: bytes) -> None:
        self._buffer += data
        try:
            while len(self._buffer) >= _HEADER.size and not self.closed.is_set():
                kind, number, length = _HEADER.unpack_from(self._buffer)
                if length > CHUNK_BYTES:
                    raise ValueError("a frame is too long")
                if len(self._buffer) < (end := _HEADER.size + length):
                    return
                payload = bytes(self._buffer[_HEADER.size : end])
                del self._buffer[:end]
                self._take(kind, number, payload)
        except (ValueError, TypeError, LookupError) as error:
            self.end(f"The other end sent something unreadable ({error}). Use the server's version of Pooldeck.")

    def _take(self, kind: int, number: int, payload: bytes) -> None:
        if number == WHOLE:
            self.end(str(json.loads(payload)["error"]))
        elif kind == OPEN and self._serve and number not in self.channels:
            channel = self.channels[number] = Channel(self, number)
            channel.take(OPEN, payload)
            is_full = len(self.channels) > MAX_CHANNELS
            work = (
                channel.close(error=f"Over {MAX_CHANNELS} connections are open.") if is_full else self._serve(channel)
            )
            self.serving.add(task := asyncio.ensure_future(work))
            task.add_done_callback(self.serving.discard)
        elif number in self.channels:
            self.channels[number].take(kind, payload)

    def end(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.closed.set()
        for channel in list(self.channels.values()):
            channel.take(CLOSE, json.dumps({"error": self.reason}).encode())
