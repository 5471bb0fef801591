"""Serves both websockets of an entry: the user's, and that of the node's agent."""

from typing import Any

from django.utils import timezone

from pooldeck.protocol import entries
from pooldeck.protocol.tunnel import TunnelClosed
from pooldeck_server.compute.entry import actions, link
from pooldeck_server.compute.entry.models import Entry
from pooldeck_server.core.sockets.base import Consumer, read, wait_for_other_servers
from pooldeck_server.fleet.pools.models import LoginAgent, Node
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs.identity import identify
from pooldeck_server.tracking.runs.selectors import may_enter

CLOSE_NORMAL = 1000


class EntryConsumer(Consumer):
    peer = "entry"
    _link: link.Link | None = None
    _entry: Entry | None = None
    _is_open = False

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._link:
                self._link.close("The user has left." if self._entry else "The task or its agent has ended.")
            if self._entry:
                await link.record_end(self._entry)

    async def connect(self) -> None:
        entry_id, now = self.scope["url_route"]["kwargs"]["id"], timezone.now()
        # No page needs this socket, so a cookie never opens it.
        peer = None if self.header(b"origin") else await read(identify, self.header(b"authorization"))
        if isinstance(peer, Node | LoginAgent) and await read(actions.answer, peer, entry_id, now):
            self._link = link.Link(entry_id, is_node=True)
        elif isinstance(peer, Caller) and (entry := await read(actions.attend, peer, entry_id, now)):
            self._link, self._entry = link.Link(entry_id, is_node=False), entry
        else:
            await self.close()
            return
        await wait_for_other_servers()
        await self.accept()
        if self._entry:
            self.in_background(self._watch_access(self._entry))
        else:
            self._link.begin()
            self._is_open = True
        self.in_background(self._deliver(self._link))

    async def _deliver(self, own: link.Link) -> None:
        try:
            if self._entry:
                await own.wait_for_node(self._entry)
                self._is_open = True
                await self.send(entries.READY)
            async for data in own.pieces():
                if self._is_open:
                    await self.base_send({"type": "websocket.send", "bytes": data})
        except TunnelClosed as closed:
            await self._end(str(closed))

    async def _watch_access(self, entry: Entry) -> None:
        def is_allowed() -> bool:
            caller = identify(self.header(b"authorization"))
            return isinstance(caller, Caller) and may_enter(caller, entry.run)

        await link.until_forbidden(is_allowed)
        await self._end("You may no longer enter this run.")

    async def _end(self, reason: str) -> None:
        self._is_open = False
        await self.close(CLOSE_NORMAL, reason)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self._link and self._is_open and bytes_data:
            await self._link.write(bytes_data)
