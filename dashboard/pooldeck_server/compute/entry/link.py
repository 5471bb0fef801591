"""Joins the two ends of an entry, which may be connected to different servers, by way of live topics."""

import asyncio
import base64
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from typing import Any
from uuid import UUID

import orjson
from django.utils import timezone

from pooldeck.protocol.tunnel import MAX_CHANNELS, WINDOW_BYTES, TunnelClosed
from pooldeck_server.compute.entry import actions
from pooldeck_server.compute.entry.models import ANSWER_TIME, Entry
from pooldeck_server.core import live
from pooldeck_server.core.sockets import fan_out
from pooldeck_server.core.sockets.base import read, wait_for_other_servers

PING_SECONDS = 10
SILENT_SECONDS = 4 * PING_SECONDS
# Two ends that keep to their windows never have more than this under way, counted in Base64.
MAX_BACKLOG_CHARS = 2 * MAX_CHANNELS * WINDOW_BYTES


class Link:
    """One end. Messages are numbered, since one that is lost between two servers must end the entry."""

    def __init__(self, entry_id: UUID, is_node: bool) -> None:
        own, other = ("node", "user") if is_node else ("user", "node")
        self._to = f"entry/{entry_id}/{other}"
        self._numbers, self._expected = itertools.count(), itertools.count()
        self._inbox: asyncio.Queue[str] = asyncio.Queue()
        self._backlog_chars = 0
        self._unfollow = fan_out.follow(f"entry/{entry_id}/{own}", self._take)
        self._pinging: asyncio.Task[None] | None = None

    def _take(self, message: str) -> None:
        self._backlog_chars += len(message)
        # What is dropped here shows as a missing number.
        if self._backlog_chars <= MAX_BACKLOG_CHARS:
            self._inbox.put_nowait(message)
        else:
            self._backlog_chars -= len(message)

    def _send(self, **content: str) -> None:
        number = next(self._numbers)
        live.send(self._to, lambda: {"number": number, **content})

    async def _receive(self, seconds: float) -> dict[str, Any]:
        async with asyncio.timeout(seconds):
            text = await self._inbox.get()
        self._backlog_chars -= len(text)
        message = orjson.loads(text)
        if message["number"] != next(self._expected):
            raise TunnelClosed("Some of the data was lost on its way. Connect again.")
        if "close" in message:
            raise TunnelClosed(message["close"])
        return message

    async def _ping(self) -> None:
        while True:
            self._send()
            await asyncio.sleep(PING_SECONDS)

    def begin(self) -> None:
        self._pinging = asyncio.create_task(self._ping())

    async def wait_for_node(self, entry: Entry) -> None:
        """Ask the node until it answers. Each end subscribes before the other sends anything."""
        for _ in range(ANSWER_TIME.seconds):
            actions.ask_node(entry)
            with contextlib.suppress(TimeoutError):
                await self._receive(1)
                await wait_for_other_servers()
                return self.begin()
        raise TunnelClosed("The node's agent did not answer. It may be too old for this: upgrade it.")

    async def write(self, data: bytes) -> None:
        self._send(data=base64.b64encode(data).decode())
        # Heartbeats share this event loop.
        await asyncio.sleep(0)

    async def pieces(self) -> AsyncIterator[bytes]:
        """Yield what the other end sends, and then raise TunnelClosed."""
        while True:
            try:
                message = await self._receive(SILENT_SECONDS)
            except TimeoutError:
                raise TunnelClosed("The other end has gone silent. Connect again.") from None
            if "data" in message:
                yield base64.b64decode(message["data"])

    def close(self, reason: str) -> None:
        self._send(close=reason)
        self._unfollow()
        if self._pinging:
            self._pinging.cancel()


async def until_forbidden(is_allowed: Callable[[], bool], every_seconds: float = 15) -> None:
    """Return once a user has lost the right to be in a task, as when their token is revoked."""
    changed = asyncio.Event()
    unfollow = fan_out.follow(live.ACCESS, lambda _: changed.set())
    try:
        while await read(is_allowed):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), every_seconds)
            changed.clear()
    finally:
        unfollow()


async def record_end(entry: Entry) -> None:
    await asyncio.shield(read(actions.end, entry, timezone.now()))
