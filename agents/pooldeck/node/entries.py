"""An agent's part in an entry. Each has a connection of its own, so its traffic never delays a heartbeat."""

import contextlib
import dataclasses
import json
import logging
import shutil
import socket
import sysconfig
import threading
from collections.abc import Callable
from typing import Protocol

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from pooldeck.client.api import Api
from pooldeck.errors import PooldeckError
from pooldeck.node.supervisor import entrance
from pooldeck.protocol import entries, tunnel
from pooldeck.protocol.entries import Enter

log = logging.getLogger(__name__)

REMEMBERED = 1000


class Passage(Protocol):
    """A stream of bytes to a supervisor. Its methods raise OSError, or PooldeckError with the cause."""

    def send(self, data: bytes) -> None: ...
    def receive(self) -> bytes: ...
    def close(self) -> None: ...


class LocalPassage:
    def __init__(self, request: Enter) -> None:
        self._socket = entrance.connect(request.attempt)

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def receive(self) -> bytes:
        return self._socket.recv(tunnel.CHUNK_BYTES)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def find_py_spy() -> str:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy") or ""


class Entries:
    def __init__(
        self, open_passage: Callable[[Enter], Passage] = LocalPassage, py_spy: Callable[[], str] = find_py_spy
    ) -> None:
        self._open_passage, self._py_spy = open_passage, py_spy
        self._seen: list[str] = []

    def accept(self, request: Enter, api: Api) -> None:
        if request.id not in self._seen:
            self._seen = [*self._seen[-REMEMBERED:], request.id]
            threading.Thread(target=self._serve, args=(request, api), daemon=True).start()

    def _serve(self, request: Enter, api: Api) -> None:
        try:
            if request.kind == entries.STACKS:
                api.request("POST", f"entries/{request.id}/stacks/", self._stacks(request))
                return
            with connect(**api.socket_options(f"{entries.SOCKET_PATH}{request.id}/")) as server:
                try:
                    self._relay(request, server)
                except (OSError, PooldeckError) as error:
                    server.send(tunnel.refusal(_cause(error)))
        except (OSError, PooldeckError, WebSocketException) as error:
            log.debug("Entry %s has ended: %s", request.id, error)

    def _begin(self, request: Enter, **more: str) -> Passage:
        passage = self._open_passage(request)
        passage.send(json.dumps(dataclasses.asdict(request) | more).encode() + b"\n")
        return passage

    def _stacks(self, request: Enter) -> bytes:
        try:
            with contextlib.closing(self._begin(request, py_spy=self._py_spy())) as passage:
                return b"".join(iter(passage.receive, b"")) or json.dumps({"error": entrance.CLOSED}).encode()
        except (OSError, PooldeckError) as error:
            return json.dumps({"error": _cause(error)}).encode()

    def _relay(self, request: Enter, server: ClientConnection) -> None:
        with contextlib.closing(self._begin(request)) as passage:

            def to_task() -> None:
                with contextlib.suppress(OSError, ValueError, WebSocketException):
                    for message in server:
                        if isinstance(message, bytes):
                            passage.send(message)
                passage.close()

            threading.Thread(target=to_task, daemon=True).start()
            for data in iter(passage.receive, b""):
                server.send(data)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, PooldeckError) else entrance.CLOSED
