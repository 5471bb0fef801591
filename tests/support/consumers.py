"""Runs the server's websocket consumers in the test's process, without a network."""

import json

from asgiref.testing import ApplicationCommunicator
from channels.db import database_sync_to_async

from pooldeck_server.compute.agents import assignment_feed, consumer
from pooldeck_server.compute.entry import consumer as entry_consumer
from pooldeck_server.compute.entry import link
from pooldeck_server.site.sockets import routing, viewer


def read_in_this_thread(monkeypatch):
    """Make the consumers query in the test's thread, since no other thread sees the test's transaction."""
    monkeypatch.setattr("channels.db.close_old_connections", lambda: None)
    for module, name in (
        (consumer, "read"),
        (assignment_feed, "read"),
        (viewer, "read"),
        (entry_consumer, "read"),
        (link, "read"),
        (viewer, "read_low_priority"),
    ):
        monkeypatch.setattr(module, name, lambda query, *arguments: database_sync_to_async(query)(*arguments))


class Socket(ApplicationCommunicator):
    def __init__(self, path, headers):
        super().__init__(routing.router, {"type": "websocket", "path": path, "headers": headers})

    async def is_accepted(self):
        await self.send_input({"type": "websocket.connect"})
        return (await self.receive_output(30))["type"] == "websocket.accept"

    async def ask(self, request):
        await self.send_input({"type": "websocket.receive", "text": json.dumps(request)})

    async def answer(self):
        return json.loads((await self.receive_output(30))["text"])

    async def leave(self):
        await self.send_input({"type": "websocket.disconnect", "code": 1000})
        await self.wait(30)
