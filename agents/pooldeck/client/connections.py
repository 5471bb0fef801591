"""HTTP connections to one server, which are kept open between requests."""

from __future__ import annotations

import base64
import contextlib
import http.client
import os
import select
import ssl
import time
import weakref
from typing import IO, Iterator, NamedTuple, cast
from urllib.parse import SplitResult, unquote, urlsplit

from pooldeck.client import systems, trust
from pooldeck.client.config import is_loopback

CONNECT_SECONDS = 10
# Servers and proxies close idle connections, usually after a minute or more. A firewall may do so silently.
IDLE_SECONDS = 30
_BLOCK_BYTES = 256 * 1024
_CLASSES = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class _Idle(NamedTuple):
    connection: http.client.HTTPConnection
    pid: int
    since: float

    @property
    def is_usable(self) -> bool:
        """A forked child must not share its parent's socket, and a readable socket was closed by the server."""
        if self.pid != os.getpid() or time.monotonic() > self.since + IDLE_SECONDS:
            return False
        if systems.IS_WINDOWS:
            return not select.select([self.connection.sock], [], [], 0)[0]
        poll = select.poll()
        poll.register(self.connection.sock, select.POLLIN)
        return not poll.poll(0)


class ConnectionPool:
    """Each request has a connection to itself, so threads can share a pool. Redirects are not followed."""

    def __init__(self, url: str) -> None:
        self._url, self._server = url, urlsplit(url)
        self._proxy = _proxy_for(self._server)
        # A proxy relays plain HTTP itself, and needs the whole URL for that. HTTPS passes through a tunnel.
        is_relayed = self._proxy is not None and self._server.scheme == "http"
        self._prefix = url if is_relayed else self._server.path
        self._headers = _proxy_login(self._proxy) if self._proxy and is_relayed else {}
        self._idle: list[_Idle] = []
        weakref.finalize(self, _close_all, self._idle).atexit = False

    @contextlib.contextmanager
    def request(
        self, method: str, path: str, body: bytes | IO[bytes] | None, headers: dict[str, str], timeout_seconds: float
    ) -> Iterator[http.client.HTTPResponse]:
        """Yield the response. Its connection is used again if the caller reads the whole body."""
        connection, is_reusable = self._take_idle() or self._new_connection(), False
        try:
            if connection.sock is None:
                connection.timeout = min(timeout_seconds, CONNECT_SECONDS)
                connection.connect()
            connection.sock.settimeout(timeout_seconds)
            # A server that refuses an upload may hang up before the end of it. Its answer says why.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                connection.request(method, self._prefix + path, body, {**self._headers, **headers})
            with connection.getresponse() as response:
                yield response
                is_reusable = response.isclosed() and not response.will_close
        finally:
            if is_reusable:
                self._idle.append(_Idle(connection, os.getpid(), time.monotonic()))
            else:
                connection.close()

    def probe(self) -> None:
        """Raise an error unless the server can be reached. This sends no token, and waits for no busy server."""
        if self._proxy is None:
            with contextlib.closing(self._new_connection()) as connection:
                connection.timeout = CONNECT_SECONDS
                connection.connect()
            return
        with self.request("GET", "/healthz", None, {}, CONNECT_SECONDS) as response:
            if response.status != http.HTTPStatus.OK:
                raise OSError(f"the proxy answered {response.status}")

    def _take_idle(self) -> http.client.HTTPConnection | None:
        # A list's pop is atomic. A lock could be held at a fork, and then never be released in the child.
        with contextlib.suppress(IndexError):
            while not (idle := self._idle.pop()).is_usable:
                idle.connection.close()
            return idle.connection
        return None

    def peer_certificate(self, context: ssl.SSLContext | None) -> bytes:
        """Connect with this context or the machine's own, and send nothing."""
        with contextlib.closing(self._connection_with(context)) as connection:
            connection.timeout = CONNECT_SECONDS
            connection.connect()
            return cast("ssl.SSLSocket", connection.sock).getpeercert(binary_form=True) or b""

    def _new_connection(self) -> http.client.HTTPConnection:
        return self._connection_with(trust.context_for(self._url))

    def _connection_with(self, context: ssl.SSLContext | None) -> http.client.HTTPConnection:
        server, peer = self._server, self._proxy or self._server
        kind = _CLASSES.get("https" if server.scheme == "https" else peer.scheme)
        if kind is None:
            raise http.client.InvalidURL(f"a {peer.scheme} proxy is not supported")
        connection = kind(
            peer.netloc.rpartition("@")[2], blocksize=_BLOCK_BYTES, **({"context": context} if context else {})
        )
        if self._proxy and server.scheme == "https":
            connection.set_tunnel(server.netloc, headers=_proxy_login(self._proxy))
        return connection


def _proxy_for(server: SplitResult) -> SplitResult | None:
    """Return the proxy that the environment names. A proxy cannot reach this machine's loopback."""
    if is_loopback(server.hostname or ""):
        return None
    import urllib.request

    proxy = urllib.request.getproxies().get(server.scheme)
    if not proxy or urllib.request.proxy_bypass(server.netloc):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def _close_all(idle: list[_Idle]) -> None:
    for one in idle:
        one.connection.close()
