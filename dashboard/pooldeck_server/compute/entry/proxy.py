"""Serves notebooks under their own host names, by passing requests and websockets through an entry to Jupyter."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any

import h11
from django.conf import settings
from django.http.cookie import parse_cookie
from django.utils import timezone
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from pooldeck.errors import PooldeckError
from pooldeck.protocol import entries, limits, tunnel
from pooldeck.protocol.tunnel import Tunnel, TunnelClosed
from pooldeck_server.compute.entry import actions, link, notebooks
from pooldeck_server.core.sockets.base import read, wait_for_other_servers
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs import task_tokens
from pooldeck_server.tracking.runs.models import Run

COOKIE = "pooldeck_notebook"
UNUSED_SECONDS = 600
MESSAGE_BYTES = 256 * limits.MIB
Headers = list[tuple[bytes, bytes]]
_OF_ONE_HOP = {b"connection", b"keep-alive", b"upgrade", b"expect", b"te", b"date", b"authorization", b"cookie"}
# With these, a notebook could set cookies for its neighbours or the dashboard, or wipe theirs.
_NOT_FOR_BROWSERS = _OF_ONE_HOP | {b"set-cookie", b"clear-site-data", b"transfer-encoding", b"server"}
_SIGN_IN = "This notebook is not open in this browser. Open it from its run's page in Pooldeck."


class _Session:
    """One entry, which carries all of a browser's requests until it ends or is no longer used."""

    def __init__(self, cookie: str, caller: Caller, run: Run) -> None:
        self.token = task_tokens.for_notebook(run)
        self._cookie, self._caller, self._run = cookie, caller, run
        self.tunnel: asyncio.Future[Tunnel] = asyncio.get_running_loop().create_future()
        self.used_at = asyncio.get_running_loop().time()
        self.serving = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            entry = await read(actions.enter, self._caller, self._run, timezone.now(), entries.NOTEBOOK)
            own = link.Link(entry.uuid, is_node=False)
            try:
                await wait_for_other_servers()
                await read(actions.attend, self._caller, entry.uuid, timezone.now())
                await own.wait_for_node(entry)
                await self._carry(own)
            finally:
                own.close("The user has left.")
                await link.record_end(entry)
        except Exception as error:
            if not self.tunnel.done():
                self.tunnel.set_exception(error)

    async def _carry(self, own: link.Link) -> None:
        carrier, loop = Tunnel(own.write), asyncio.get_running_loop()
        self.tunnel.set_result(carrier)

        async def feed() -> None:
            with contextlib.suppress(TunnelClosed):
                async for data in own.pieces():
                    carrier.feed(data)

        def is_wanted() -> bool:
            is_used = bool(carrier.channels) or loop.time() < self.used_at + UNUSED_SECONDS
            return is_used and bool(notebooks.admitted(self._cookie, self._run.uuid.hex, "cookie"))

        parts = [asyncio.create_task(one) for one in (feed(), link.until_forbidden(is_wanted), carrier.closed.wait())]
        try:
            await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for part in parts:
                part.cancel()
            carrier.end("The notebook has stopped, or you may no longer open it.")

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[socket.socket]:
        self.used_at = asyncio.get_running_loop().time()
        channel = await (await asyncio.shield(self.tunnel)).open()
        near, far = socket.socketpair()
        splicing = asyncio.create_task(channel.splice(*await asyncio.open_connection(sock=far)))
        try:
            yield near
        finally:
            splicing.cancel()
            await channel.close()


class NotebookHosts:
    """ASGI middleware. Nothing of the dashboard is ever served under a notebook's host name."""

    def __init__(self, application: Any) -> None:
        self._application = application
        self._sessions: dict[tuple[str, str], _Session] = {}

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = {name: value.decode("latin-1") for name, value in scope.get("headers", ())}
        if not (run_id := notebooks.run_id_of(host := headers.get(b"host", ""))):
            return await self._application(scope, receive, send)
        if scope["path"] == notebooks.ENTER_PATH and scope["type"] == "http":
            return await _sign_in(scope, send, run_id)
        # Jupyter makes no such check of a request with its token, and each of ours has that.
        is_own = headers.get(b"origin", f"//{host}").partition("//")[2] == host
        session = (
            await self._session(parse_cookie(headers.get(b"cookie", "")).get(COOKIE, ""), run_id) if is_own else None
        )
        if session is None:
            return await _refuse(scope, send, 403, _SIGN_IN)
        passed = [(name, value) for name, value in scope["headers"] if name not in _OF_ONE_HOP]
        passed.append((b"authorization", f"token {session.token}".encode()))
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        try:
            async with session.connection() as near:
                await (_request if scope["type"] == "http" else _websocket)(scope, receive, send, near, target, passed)
        except PooldeckError as error:
            await _refuse(scope, send, 503, str(error))
        return None

    async def _session(self, cookie: str, run_id: str) -> _Session | None:
        self._sessions = {key: one for key, one in self._sessions.items() if not one.serving.done()}
        key = (cookie, run_id)
        if key not in self._sessions and (found := await read(notebooks.admitted, cookie, run_id, "cookie")):
            self._sessions[key] = self._sessions.get(key) or _Session(cookie, *found)
        return self._sessions.get(key)


async def _refuse(scope: Any, send: Any, status: int, text: str, headers: Headers | None = None) -> None:
    if scope["type"] == "websocket":
        return await send({"type": "websocket.close"})
    plain = [(b"content-type", b"text/plain; charset=utf-8"), (b"cache-control", b"no-store")]
    await send({"type": "http.response.start", "status": status, "headers": plain + (headers or [])})
    return await send({"type": "http.response.body", "body": text.encode()})


async def _sign_in(scope: Any, send: Any, run_id: str) -> None:
    found = await read(notebooks.admitted, scope["query_string"].decode("latin-1"), run_id, "link")
    if found is None:
        return await _refuse(scope, send, 403, f"That link has expired. {_SIGN_IN}")
    cookie = f"{COOKIE}={notebooks.sign(found[0].user, run_id, 'cookie')}; Path=/; HttpOnly; SameSite=Lax"
    cookie += "; Secure" * (settings.HAS_TLS or scope["scheme"] == "https")
    return await _refuse(scope, send, 303, "", [(b"set-cookie", cookie.encode()), (b"location", b"/lab")])


async def _request(scope: Any, receive: Any, send: Any, near: socket.socket, target: bytes, headers: Headers) -> None:
    reader, writer = await asyncio.open_connection(sock=near)
    client, has_begun = h11.Connection(h11.CLIENT), False
    try:
        writer.write(client.send(h11.Request(method=scope["method"], target=target, headers=headers)))
        message = {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            writer.write(client.send(h11.Data(data=message.get("body", b""))))
            await writer.drain()
        writer.write(client.send(h11.EndOfMessage()))
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                client.receive_data(await reader.read(tunnel.CHUNK_BYTES))
            elif isinstance(event, h11.Response):
                kept = [(name, value) for name, value in event.headers if name not in _NOT_FOR_BROWSERS]
                await send({"type": "http.response.start", "status": event.status_code, "headers": kept})
                has_begun = True
            elif isinstance(event, h11.Data):
                await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
        await send({"type": "http.response.body"})
    except (OSError, RuntimeError, h11.ProtocolError):
        if not has_begun:
            raise PooldeckError(
                "Jupyter did not answer. Its run's page in Pooldeck says whether it has stopped."
            ) from None
    finally:
        writer.close()


async def _websocket(scope: Any, receive: Any, send: Any, near: socket.socket, target: bytes, headers: Headers) -> None:
    await receive()
    texts = {name.decode(): value.decode("latin-1") for name, value in headers}
    options: dict[str, Any] = {
        "additional_headers": {"Authorization": texts["authorization"]},
        "max_size": MESSAGE_BYTES,
    }
    options |= {"subprotocols": scope["subprotocols"] or None, "compression": None, "proxy": None, "max_queue": 1}
    try:
        jupyter = await connect(
            f"ws://{texts['host']}{target.decode('latin-1')}", sock=near, open_timeout=60, **options
        )
    except (OSError, ValueError, WebSocketException):
        near.close()
        return await send({"type": "websocket.close"})
    await send({"type": "websocket.accept", "subprotocol": jupyter.subprotocol})
    downloading = asyncio.create_task(_to_browser(jupyter, send))
    try:
        with contextlib.suppress(WebSocketException):
            while (message := await receive())["type"] == "websocket.receive":
                await jupyter.send(message["bytes"] if message.get("text") is None else message["text"])
    finally:
        downloading.cancel()
        await jupyter.close()


async def _to_browser(jupyter: ClientConnection, send: Any) -> None:
    with contextlib.suppress(OSError):
        with contextlib.suppress(WebSocketException):
            async for message in jupyter:
                await send({"type": "websocket.send", "text" if isinstance(message, str) else "bytes": message})
        await send({"type": "websocket.close"})
