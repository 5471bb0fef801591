"""The HTTP client that the SDK, the CLI, agents, runners and the Metaflow extension all use to call the server."""

from __future__ import annotations

import http.client
import itertools
import json
import math
import ssl
import time
from contextlib import contextmanager, suppress
from typing import IO, Any, Callable, Iterator, TypeVar
from urllib.parse import quote, urlencode, urlsplit

from pooldeck.client import trust
from pooldeck.client.config import SignIn, is_loopback
from pooldeck.client.routes import route_to
from pooldeck.errors import PooldeckError
from pooldeck.protocol.limits import MIB
from pooldeck.protocol.records import Malformed, parse_object

T = TypeVar("T")

TIMEOUT_SECONDS = 60
# After an upload's last byte, the server is silent while it checks and stores the file. Assume at least this speed.
STORED_BYTES_PER_SECOND = 2_000_000
PAGE_SIZE = 500
_GATEWAY_ERRORS = (502, 503, 504)
_NETWORK_ERRORS = (OSError, http.client.HTTPException)


class Unreachable(PooldeckError):
    """No answer came from Pooldeck; the same request may work later."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem = problem


class ApiError(PooldeckError):
    """The server answered with an error status."""

    def __init__(self, message: str, status: int, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def retry_while_unreachable(
    request: Callable[[], T], on_outage: Callable[[], None] | None = None, patience_seconds: float = math.inf
) -> T:
    """Repeat a request each second until the server answers. `on_outage` is called after the first failure."""
    deadline = time.monotonic() + patience_seconds
    while True:
        try:
            return request()
        except Unreachable:
            if time.monotonic() > deadline:
                raise
        if on_outage:
            on_outage()
            on_outage = None
        time.sleep(1)


def with_query(path: str, /, **query: Any) -> str:
    given = {key: value for key, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}"


def run_path(reference: object) -> str:
    return f"runs/{quote(str(reference).strip().lstrip('#') or '0', safe='', errors='replace')}/"


class Api:
    """Calls one server. A path is relative to /api/v1/, unless it starts with a slash."""

    def __init__(self, sign_in: SignIn, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        if not sign_in.url:
            raise PooldeckError("Not signed in. Start a server with `pooldeck up`, or run `pooldeck login URL`.")
        if not sign_in.token:
            raise PooldeckError(f"No token for {sign_in.url}. Run `pooldeck login {sign_in.url}`.")
        if not (sign_in.token.isascii() and sign_in.token.isprintable()):
            raise PooldeckError("That is not a Pooldeck token. Copy it again from Settings > Tokens.")
        self.url = sign_in.url
        self._token = sign_in.token
        self._timeout_seconds = timeout_seconds
        self.route = route_to(self.url)

    def socket_options(self, path: str) -> dict[str, Any]:
        """Return the arguments for the `connect` functions of the websockets library."""
        return {
            "uri": f"ws{self.url[len('http') :]}/{path}",
            "additional_headers": {"Authorization": f"Bearer {self._token}"},
            "proxy": None if is_loopback(urlsplit(self.url).hostname or "") else True,
            "compression": None,
            **({"ssl": context} if (context := trust.context_for(self.url)) else {}),
        }

    def get(self, path: str, /, **query: Any) -> dict[str, Any]:
        return self.request("GET", with_query(path, **query))

    def collect(self, path: str, limit: int | None = None, page_size: int = PAGE_SIZE, **query: Any) -> dict[str, Any]:
        """Fetch a paged list, up to `limit` items, and return it as one page."""
        results: list[dict[str, Any]] = []
        for number in itertools.count(1):
            page = self.get(path, page=number, page_size=min(limit or page_size, page_size), **query)
            results += page["results"]
            if not page["next"] or (limit and len(results) >= limit):
                break
        return {**page, "previous": None, "results": results[:limit]}

    def post(self, path: str, /, **content: Any) -> dict[str, Any]:
        return self.send("POST", path, {key: value for key, value in content.items() if value is not None})

    def send(self, method: str, path: str, content: dict[str, Any]) -> dict[str, Any]:
        return self.request(method, path, json.dumps(content).encode())

    def request(
        self, method: str, path: str, body: bytes | None = None, parse: Callable[..., Any] = parse_object
    ) -> Any:
        """Send a body that is already encoded as JSON, and return the parsed answer."""
        headers = {} if body is None else {"Content-Type": "application/json"}
        with self._open(method, path, body, headers) as response:
            return self._parsed(response, parse)

    def delete(self, path: str) -> None:
        self.request("DELETE", path, parse=bytes)

    def upload(self, path: str, file: bytes | IO[bytes], size_bytes: int) -> dict[str, Any]:
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size_bytes)}
        with self._open("PUT", path, file, headers, size_bytes / STORED_BYTES_PER_SECOND) as response:
            return self._parsed(response, parse_object)

    def download(self, path: str, file: IO[bytes]) -> None:
        # The writes stay outside `_open`, which would take a full disk for a network error.
        for piece in self._pieces(path):
            file.write(piece)

    def is_up(self) -> bool:
        try:
            self.server_date()
        except PooldeckError:
            return False
        return True

    def server_date(self) -> str:
        """Return the server's clock, as the text of its Date header."""
        with self._open("GET", "/healthz") as response:
            response.read()
            return response.headers.get("Date", "")

    def _pieces(self, path: str) -> Iterator[bytes]:
        with self._open("GET", path) as response:
            yield from iter(lambda: response.read(MIB), b"")
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)

    def _parsed(self, response: http.client.HTTPResponse, parse: Callable[..., Any]) -> Any:
        body = response.read()
        try:
            return {} if response.status == http.HTTPStatus.NO_CONTENT else parse(body)
        except ValueError:
            raise PooldeckError(f"{self.url} does not answer like a Pooldeck server. Check the address.") from None

    @contextmanager
    def _open(
        self,
        method: str,
        path: str,
        body: bytes | IO[bytes] | None = None,
        headers: dict[str, str] | None = None,
        more_seconds: float = 0,
    ) -> Iterator[http.client.HTTPResponse]:
        """Yield a successful response, and raise a PooldeckError for anything else."""
        path = path if path.startswith("/") else f"/api/v1/{path}"
        headers = {"Authorization": f"Bearer {self._token}", "User-Agent": "Pooldeck", **(headers or {})}
        try:
            with self.route.request(method, path, body, headers, self._timeout_seconds + more_seconds) as answer:
                if answer.status < 300:
                    yield answer
                    return
                refusal = self._refusal(answer)
        except _NETWORK_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise Unreachable(f"Cannot reach {self.url} ({cause}).", self._advice_for(error)) from None
        raise refusal

    def _advice_for(self, error: Exception) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"To trust its certificate, run `pooldeck login {self.url}`, or set {trust.VARIABLE}."
        # A server that speaks TLS hangs up on a request in clear.
        if isinstance(error, ConnectionResetError) and self.url.startswith("http:"):
            return f"{self.route.advice} If it speaks TLS now, use https://."
        return self.route.advice

    def _refusal(self, response: http.client.HTTPResponse) -> PooldeckError:
        status, content = f"{response.status} {response.reason}", {}
        with suppress(Malformed, *_NETWORK_ERRORS):
            content = parse_object(response.read())
        if response.status in _GATEWAY_ERRORS and "detail" in content:
            return Unreachable(str(content["detail"]))
        if response.status in _GATEWAY_ERRORS:
            return Unreachable(f"{self.url} is not available ({status}).", "Try again shortly.")
        detail = content.get("detail", f"{self.url} answered {status}. Check the address.")
        return ApiError(str(detail), response.status, str(content.get("code", "")))
