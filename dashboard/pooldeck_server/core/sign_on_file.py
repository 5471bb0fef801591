"""Reads the file that names the OpenID providers. docs/guides/sign-on.md has its format."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pooldeck.client import config
from pooldeck.errors import PooldeckError
from pooldeck.protocol.names import clean_name
from pooldeck.protocol.records import Malformed, load
from pooldeck_server.core import configuration

_ROLES = ("viewer", "member", "admin")


@dataclass(frozen=True)
class Provider:
    issuer: str
    client_id: str
    client_secret: str = field(default="", repr=False)
    label: str = ""
    scopes: str = "openid email profile"
    domains: list[str] = field(default_factory=list)
    groups_claim: str = "groups"
    admin_groups: list[str] = field(default_factory=list)
    # This has each group's roles, by project. Everyone who may sign in is in the group "*".
    groups: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class SignOn:
    passwords: bool = True
    providers: dict[str, Provider] = field(default_factory=dict)


def read(name: str) -> SignOn:
    if not (path := configuration.text(name)):
        return SignOn()
    try:
        given = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
        found = load(SignOn, given)
        _refuse_unknown(given, SignOn)
        for key, provider in found.providers.items():
            _refuse_unknown(given["providers"][key], Provider)
            _check(key, provider)
        if not (found.passwords or found.providers):
            raise PooldeckError("without passwords, it needs a provider")
    except (OSError, ValueError, Malformed, PooldeckError) as error:
        raise PooldeckError(
            f"Cannot use {path}, which {name} names: {str(error).rstrip('.')}. docs/guides/sign-on.md has the format."
        ) from None
    return found


def _refuse_unknown(given: dict[str, Any], kind: Any) -> None:
    # A misspelt `domains` must not let everyone in.
    if unknown := sorted(given.keys() - kind.__dataclass_fields__.keys()):
        raise PooldeckError(f"there is no key `{unknown[0]}`. The keys are {', '.join(kind.__dataclass_fields__)}")


def _check(key: str, provider: Provider) -> None:
    if clean_name(key, "provider") != key:
        raise PooldeckError(f"write the provider's name {key} in lower case")
    issuer = urlsplit(provider.issuer)
    if not (issuer.scheme == "https" or (issuer.scheme == "http" and config.is_loopback(issuer.hostname or ""))):
        raise PooldeckError(f"the issuer of {key} must start with https://")
    if not (provider.domains or provider.admin_groups or provider.groups.keys() - {"*"}):
        raise PooldeckError(f"{key} needs `domains` or a group, or anyone with an account there could sign in")
    for roles in provider.groups.values():
        for project, role in roles.items():
            clean_name(project, "project")
            if role.lower() not in _ROLES:
                raise PooldeckError(f"the role in {project} is one of {', '.join(_ROLES)}, not {role[:40]!r}")
