"""Credentials in URLs serve the command that has read them, and go no further."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any, TypeVar
from urllib.parse import unquote

from pooldeck.protocol.records import load

T = TypeVar("T")

# The `git@` of an ssh address is no secret.
_LOGIN = re.compile(r"(?<=://)(?!git@)[^\s/?#\"']{1,4000}@")
_CHANNEL_TOKEN = re.compile(r"(://[^\s/]{1,300})/t/[\w-]{1,500}(?=/)")
_QUERY_TOKEN = re.compile(
    r"(?<=[?&])([\w-]{0,40}(?:token|key|sig|signature|password|secret|credential)=)[^\s&#\"']+", re.I
)
_LOGIN_AND_HOST = re.compile(r"https?://([^\s/?#:]{0,4000}):?([^\s/?#]{0,4000})@([^\s/:@]+)")


def scrub(text: str) -> str:
    return _QUERY_TOKEN.sub(r"\1", _CHANNEL_TOKEN.sub(r"\1", _LOGIN.sub("", text)))


def public(record: T) -> T:
    """A declaration or lock as it may be stored and shown."""

    def scrubbed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: scrubbed(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(scrubbed, value))
        return scrub(value) if isinstance(value, str) else value

    return load(type(record), scrubbed(dataclasses.asdict(record)))  # type: ignore[call-overload]


def logins(texts: Iterable[str]) -> dict[str, tuple[str, str]]:
    """By host."""
    found = (match for text in texts for match in _LOGIN_AND_HOST.finditer(text))
    return {match[3]: (unquote(match[1]), unquote(match[2])) for match in found}


def as_netrc(by_host: dict[str, tuple[str, str]]) -> str:
    entries = by_host.items()
    return "".join(
        f"machine {host} login {json.dumps(one[0])} password {json.dumps(one[1])}\n" for host, one in entries
    )
