import asyncio
import json

import pytest
from asgiref.sync import async_to_sync
from asgiref.testing import ApplicationCommunicator
from channels.db import database_sync_to_async

from pooldeck_server.accounts import actions as accounts
from pooldeck_server.sockets import routing, viewer


@pytest.fixture
def waiting_viewer(cluster, monkeypatch):
    """Opens a socket and sends requests. Its snapshots wait their turn until the event is set."""
    headers = [(b"authorization", f"Bearer {accounts.create_token(cluster.admin, 'page')[1]}".encode())]
    monkeypatch.setattr("channels.db.close_old_connections", lambda: None)
    # In this thread, which alone sees the test's transaction.
    monkeypatch.setattr(viewer, "read", lambda query, *arguments: database_sync_to_async(query)(*arguments))

    async def opened(*requests):
        turn = asyncio.Event()

        async def in_turn(*query):
            await turn.wait()
            return await viewer.read(*query)

        monkeypatch.setattr(viewer, "read_in_turn", in_turn)
        socket = ApplicationCommunicator(routing.router, {"type": "websocket", "path": "/ws/live/", "headers": headers})
        await socket.send_input({"type": "websocket.connect"})
        assert (await socket.receive_output(10))["type"] == "websocket.accept"
        for request in requests:
            await socket.send_input({"type": "websocket.receive", "text": json.dumps(request)})
        return socket, turn

    return opened


async def leave(socket):
    await socket.send_input({"type": "websocket.disconnect", "code": 1000})
    await socket.wait(10)


def test_a_socket_is_read_while_its_snapshots_wait(waiting_viewer):
    """Else its pongs would go unseen, and a busy server would drop it for that."""

    async def play():
        socket, _ = await waiting_viewer({"subscribe": "pools"}, {"subscribe": "runs"})
        await leave(socket)
        assert socket.input_queue.empty()
        assert socket.output_queue.empty()

    async_to_sync(play)()


def test_requests_that_waited_are_answered_in_order(waiting_viewer):
    async def play():
        socket, turn = await waiting_viewer({"subscribe": "pools"}, {"other": "x"}, {"subscribe": "runs"})
        turn.set()
        answers = [json.loads((await socket.receive_output(10))["text"]) for _ in range(3)]
        await leave(socket)
        return [(answer["topic"], answer["type"]) for answer in answers]

    assert async_to_sync(play)() == [("pools", "snapshot"), ("", "refused"), ("runs", "snapshot")]
