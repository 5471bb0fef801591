"""Keeps the credentials in index and channel URLs out of everything that is stored or shown."""

import base64
import dataclasses
import json
import os
import re
import urllib.request
from collections.abc import Iterable
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from pooldeck.protocol.records import load
from pooldeck.protocol.secret_names import is_secret_name

T = TypeVar("T")

# The `git@` of an ssh address is no secret.
_LOGIN = re.compile(r"(?<=://)(?!git@)[^\s/?#\"']{1,4000}@")
_CHANNEL_TOKEN = re.compile(r"(://[^\s/]{1,300})/t/[\w-]{1,500}(?=/)")
_QUERY_TOKEN = re.compile(
    r"(?<=[?&])([\w-]{0,40}(?:token|key|sig|signature|password|secret|credential)=)[^\s&#\"']+", re.I
)
_LOGIN_AND_HOST = re.compile(r"https?://([^\s/?#:]{0,4000}):?([^\s/?#]{0,4000})@([^\s/:@]+)")
_MIN_SECRET_CHARS = 8

_placeholders: dict[str, str] = {}


def expand_variables(text: str) -> str:
    """Replace each ${VARIABLE} that is set. If a name looks secret, `scrub` later restores its placeholder."""

    def value_of(found: re.Match[str]) -> str:
        value = os.environ.get(found[1], found[0])
        if is_secret_name(found[1]) and len(value) >= _MIN_SECRET_CHARS:
            _placeholders[value] = found[0]
        return value

    return re.sub(r"\$\{(\w+)\}", value_of, text)


def without_login(url: str) -> str:
    return _LOGIN.sub("", url)


def scrub(text: str) -> str:
    text = without_login(text)
    for value, placeholder in _placeholders.items():
        text = text.replace(value, placeholder)
    return _QUERY_TOKEN.sub(r"\1", _CHANNEL_TOKEN.sub(r"\1", text))


def without_credentials(record: T) -> T:
    """Return a declaration or lock without its credentials, so that it can be stored and shown."""

    def scrubbed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: scrubbed(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(scrubbed, value))
        return scrub(value) if isinstance(value, str) else value

    return load(type(record), scrubbed(dataclasses.asdict(record)))  # type: ignore[call-overload]


def logins(texts: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the user name and password that the URLs in `texts` have for each host."""
    found = (match for text in texts for match in _LOGIN_AND_HOST.finditer(text))
    return {match[3]: (unquote(match[1]), unquote(match[2])) for match in found}


def authorize(request: urllib.request.Request, texts: Iterable[str]) -> None:
    """Add the login that one of the URLs in `texts` has for the request's host."""
    if login := logins(texts).get(urlsplit(request.full_url).hostname or ""):
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(':'.join(login).encode()).decode()}")


def as_netrc(by_host: dict[str, tuple[str, str]]) -> str:
    entry = "machine {} login {} password {}\n"
    return "".join(entry.format(host, *map(json.dumps, login)) for host, login in by_host.items())
