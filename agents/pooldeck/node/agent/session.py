"""Runs one websocket connection to the server."""

import asyncio

from websockets.asyncio.client import ClientConnection

from pooldeck.client.api import Api
from pooldeck.node.agent import network
from pooldeck.node.agent.attempts import Attempts
from pooldeck.node.agent.checks import Checks
from pooldeck.node.agent.hardware import Hardware
from pooldeck.protocol import messages
from pooldeck.protocol.health import Conditions

HEARTBEAT_SECONDS = 1.0


class Session:
    def __init__(
        self, socket: ClientConnection, api: Api, hardware: Hardware, attempts: Attempts, checks: Checks
    ) -> None:
        self._socket = socket
        self._api = api
        self._hardware = hardware
        self._attempts = attempts
        self._checks = checks
        self._hello: messages.Hello | None = None
        self._conditions = Conditions()
        self._sent_results: set[tuple[str, int]] = set()
        self._interfaces = network.interfaces(first=socket.local_address[0])
        self.accepted = asyncio.Event()

    async def run(self) -> None:
        """Exchange messages until something fails, and then raise the first error."""
        await self._send_status()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen())
                group.create_task(self._send_heartbeats())
                group.create_task(self._send_spools(group))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _listen(self) -> None:
        while True:
            message = messages.loads(await self._socket.recv(decode=True))
            if isinstance(message, messages.Wanted):
                self._checks.reconcile(message)
                self._attempts.reconcile(message, self._api)
                self.accepted.set()
            elif isinstance(message, messages.Ack):
                self._attempts.acknowledge(message)
            elif isinstance(message, messages.Enter):
                self._attempts.entries.accept(message, self._api)
            elif isinstance(message, messages.Heard):
                self._attempts.renew_leases(message.sent_at)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._send_status()
            await self._send_health()

    async def _send_health(self) -> None:
        if (conditions := Conditions(self._hardware.driver.conditions)) != self._conditions:
            self._conditions = conditions
            await self._socket.send(messages.dumps(conditions))
        results = dict(self._checks.results)
        for key in results.keys() - self._sent_results:
            await self._socket.send(messages.dumps(results[key]))
        self._sent_results = set(results)

    async def _send_status(self) -> None:
        status = await self._hardware.status()
        if (hello := self._hardware.hello(self._interfaces)) != self._hello:
            self._hello = hello
            await self._socket.send(messages.dumps(hello))
        await self._socket.send(messages.dumps(status))

    async def _send_spools(self, group: asyncio.TaskGroup) -> None:
        await self.accepted.wait()
        sending: dict[str, asyncio.Task[None]] = {}
        while True:
            await self._attempts.changed.wait()
            self._attempts.changed.clear()
            active = self._attempts.active
            for attempt in sending.keys() - active.keys():
                sending.pop(attempt).cancel()
            for attempt in active.keys() - sending.keys():
                # A status is sent before the exit, so that the scheduler knows whether the GPU's memory is free again.
                work = active[attempt].send_spool(
                    self._attempts.stored_seq(attempt), self._socket.send, self._send_status
                )
                sending[attempt] = group.create_task(work)
            for missing in list(self._attempts.missing()):
                await self._socket.send(messages.dumps(missing))
