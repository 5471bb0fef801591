"""Serves an agent's websocket. Each message is answered after its commit. Heartbeats go first, to keep leases."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable
from datetime import datetime
from functools import partial
from typing import Any

from django.utils import timezone

from pooldeck.protocol import health, messages
from pooldeck.protocol.records import Malformed
from pooldeck_server.compute.agents import assignment_feed, batches, handlers, liveness
from pooldeck_server.compute.entry.actions import node_topic
from pooldeck_server.core import writer
from pooldeck_server.core.errors import Refused
from pooldeck_server.core.sockets.answers import Answers
from pooldeck_server.core.sockets.base import CLOSE_TRY_AGAIN, Consumer, read
from pooldeck_server.fleet.pools.models import Node
from pooldeck_server.tracking.runs import locking
from pooldeck_server.tracking.runs.identity import identify

log = logging.getLogger(__name__)

# With this many messages unanswered, the socket is no longer read, which slows the agent down.
UNANSWERED_MESSAGES = 64
# Above this rate from all agents, small batches wait a moment to be stored together. That leaves time for pages.
BUSY_BATCHES_PER_SECOND = 50
# After this long, an agent is made to connect again, and then repeats the batches that had no room.
STALL_SECONDS = 60
TEXT_MESSAGE_CHARS = 512 * 1024
_HANDLERS: dict[type, Callable[..., None]] = {
    health.Conditions: handlers.handle_conditions,
    health.Checked: handlers.handle_check,
}

_batch_times: deque[float] = deque(maxlen=BUSY_BATCHES_PER_SECOND)


def _is_busy() -> bool:
    """Count one more batch, and say whether they now come fast enough to be worth gathering."""
    _batch_times.append(now := time.monotonic())
    return len(_batch_times) == BUSY_BATCHES_PER_SECOND and now - _batch_times[0] < 1


async def _writer_key(attempt_id: str) -> int | None:
    return locking.known_writer_key(attempt_id) or await read(locking.writer_key, attempt_id)


class AgentConsumer(Consumer):
    peer = "agent"
    link: handlers.Link | None = None

    async def connect(self) -> None:
        node = await read(identify, self.header(b"authorization"))
        if not isinstance(node, Node) or self.header(b"origin"):
            await self.close()
            return
        self.link = handlers.Link(node.pk, node.credential_digest, liveness.new_connection())
        self._hello: messages.Hello | None = None
        self._closing = False
        self._stalled: set[str] = set()
        self._unanswered, self._unanswered_statuses = Answers(UNANSWERED_MESSAGES), Answers(UNANSWERED_MESSAGES)
        self._greeted = asyncio.Event()
        await self.accept()
        self.listen(node_topic(node.pk), self._pass_on)
        for work in (
            self._answer(self._unanswered),
            self._answer(self._unanswered_statuses),
            self._send_assignments(self.link),
        ):
            self.in_background(work)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self._closing or not self.link:
            return
        try:
            if text_data is None:
                await self._take_batch(batches.Sent.read(self.link.node_id, bytes_data or b"", timezone.now()))
            else:
                await self._handle_text(self.link, text_data, timezone.now())
        except Malformed:
            await self._submit(partial(batches.count_unreadable, self.link.node_id), self.link.writer_key)

    async def disconnect(self, code: int) -> None:
        if self.link:
            writer.submit(partial(handlers.handle_disconnect, self.link), self.link.writer_key)

    def _pass_on(self, message: str) -> None:
        """Send a request for an entry. The topic's message is one that the agent reads as it is."""
        self._tasks = [task for task in self._tasks if not task.done()]
        self.in_background(self.send(message))

    async def _submit(self, work: Callable[[], Any], key: Hashable) -> None:
        await self._unanswered.put(writer.submit(work, key))

    async def _take_batch(self, sent: batches.Sent) -> None:
        key = await _writer_key(sent.attempt)
        if sent.batch.routine:
            await self._unanswered.put(writer.submit_shared(batches.handle_batches, sent, key, may_wait=_is_busy()))
        else:
            await self._submit(partial(batches.handle_batch, sent), key)

    async def _handle_text(self, link: handlers.Link, text: str, now: datetime) -> None:
        message = messages.loads(text if len(text) <= TEXT_MESSAGE_CHARS else "")
        if isinstance(message, messages.Hello):
            self._hello = message
        elif isinstance(message, messages.Status) and self._hello:
            # A hello takes effect with the status after it, so that no task is placed before outside use is known.
            work, self._hello = partial(handlers.handle_hello, link, self._hello, message, now), None
            await self._unanswered_statuses.put(writer.submit(work, link.writer_key))
        elif isinstance(message, messages.Status):
            beat = handlers.Heartbeat(link, message, now)
            await self._unanswered_statuses.put(
                writer.submit_shared(handlers.handle_statuses, beat, link.writer_key, may_wait=True)
            )
        elif isinstance(message, messages.Missing):
            # This must follow the attempt's batches.
            key = await _writer_key(message.attempt)
            await self._submit(partial(handlers.handle_missing, link, message, now), key)
        elif handle := _HANDLERS.get(type(message)):
            await self._submit(partial(handle, link, message, now), link.writer_key)

    async def _answer(self, pending: Answers) -> None:
        try:
            while True:
                result = await pending.get()
                if isinstance(result, messages.Ack | messages.Heard):
                    await self.send(messages.dumps(result))
                elif isinstance(result, handlers.Greeted):
                    await self.send(messages.dumps(result.heard))
                    self._greeted.set()
                elif isinstance(result, batches.NotStored) and result.attempt not in self._stalled:
                    if not result.no_room:
                        # On its next connection, the agent starts again from the last batch that is stored.
                        await self.close(CLOSE_TRY_AGAIN)
                        return
                    self._stall(result)
        except Refused as refusal:
            await self._refuse(refusal)
        finally:
            # Unblock a `receive` that is waiting for space in the queue.
            self._closing = True
            pending.close()

    def _stall(self, refusal: batches.NotStored) -> None:
        """Stop acknowledging an attempt whose batch could not be stored. The node's other attempts continue."""
        log.error("%s", refusal.no_room)
        self._stalled.add(refusal.attempt)
        self.in_background(self._close_later())

    async def _close_later(self) -> None:
        await asyncio.sleep(STALL_SECONDS)
        await self.close(CLOSE_TRY_AGAIN)

    async def _send_assignments(self, link: handlers.Link) -> None:
        await self._greeted.wait()
        try:
            await assignment_feed.follow(link, lambda wanted: self.send(messages.dumps(wanted)))
        except Refused as refusal:
            await self._refuse(refusal)

    async def _refuse(self, refusal: Refused) -> None:
        if refusal.code == handlers.GIVEN_UP:
            await self.close(CLOSE_TRY_AGAIN)
        if refusal.code == handlers.NODE_REMOVED:
            # Have the agent stop its tasks, since their output can no longer be stored.
            await self.send(messages.dumps(messages.Wanted([])))
        await self.close(messages.CLOSE_REFUSED, str(refusal))
