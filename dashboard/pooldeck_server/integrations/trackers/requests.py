"""Reads clients' requests. Their routes are plain Django views, since neither protocol is REST as DRF has it."""

import base64
import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.views.decorators.csrf import csrf_exempt

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck.protocol.records import Malformed, storable
from pooldeck_server.core import database
from pooldeck_server.core.api.base import spooled_body
from pooldeck_server.core.errors import Refused, status_of
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs.identity import identify

T = TypeVar("T")
View = Callable[..., HttpResponseBase]

# W&B's client sends up to 10 MB of lines at once, and escaping them makes that larger.
BODY_BYTES = 32 * limits.MIB
_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
    bool: "true or false",
}


class UnknownToken(Refused):
    status = 401
    code = "not_authenticated"


def caller_with(authorization: str) -> Caller | None:
    """Accept a token as a bearer's or as a password. Older W&B clients insist on a dash in it."""
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            token = base64.b64decode(token).decode().partition(":")[2]
    identity = identify(f"Bearer {token.replace('-', '')}".encode(errors="replace"))
    return identity if isinstance(identity, Caller) else None


def require_caller(request: HttpRequest, advice: str) -> Caller:
    if (caller := caller_with(request.headers.get("Authorization", ""))) is None:
        raise UnknownToken(f"Pooldeck does not know that token. {advice}")
    return caller


def json_body(request: HttpRequest) -> dict[str, Any]:
    return parse(spooled_body(request).read(BODY_BYTES) or b"{}", dict, "The request")


def parse(text: str | bytes, kind: type[T], what: str) -> T:
    # Both clients write NaN and Infinity, which orjson refuses.
    try:
        if isinstance(value := json.loads(text), kind):
            return value
    except (ValueError, RecursionError):
        pass
    raise Refused(f"{what} must be JSON that holds {_KINDS[kind]}.")


def field(given: Any, name: str, kind: type[T], default: T | None = None) -> T:
    """Return a field of a request, which is required unless it has a default. Numbers may be quoted."""
    value = given.get(name) if isinstance(given, dict) else None
    if value is None:
        if default is None:
            raise Refused(f"Missing value for required parameter '{name}'.")
        return default
    if kind in (int, float) and type(value) in (str, int):
        with contextlib.suppress(ValueError, OverflowError):
            value = kind(value)  # type: ignore[call-arg]
    if type(value) is not kind or (isinstance(value, int) and abs(value) >= 2**63):
        raise Refused(f"Invalid value for parameter '{name}': give {_KINDS[kind]}.")
    return storable(value) if isinstance(value, str) else value  # type: ignore[return-value]


def json_response(content: Any, status: int = 200) -> HttpResponse:
    return HttpResponse(json.dumps(content, separators=(",", ":")), "application/json", status)


def absolute_url(request: HttpRequest, path: str) -> str:
    """Return an address that this client can reach. A task may use another than the public one."""
    public = settings.PUBLIC_ORIGIN
    is_public = public and request.get_host() == public.partition("://")[2]
    return public + path if is_public else request.build_absolute_uri(path)


def guarded(error_response: Callable[[int, str, str], HttpResponse]) -> Callable[[View], View]:
    """Wrap a view that checks its own token. `error_response` gets the status, the code and the message."""

    def wrap(view: View) -> View:
        @csrf_exempt
        @login_not_required
        @functools.wraps(view)
        def handle(request: HttpRequest, **parts: str) -> HttpResponseBase:
            try:
                return view(request, **parts)
            except (PooldeckError, Malformed) as error:
                status = status_of(error) if isinstance(error, PooldeckError) else Refused.status
                return error_response(status, getattr(error, "code", Refused.code), storable(str(error)))
            except database.OUTAGES as error:
                database.log_failure("A tracker's request failed", error)
                return error_response(503, "storage", "The server cannot use its database. Try again shortly.")

        return handle

    return wrap
