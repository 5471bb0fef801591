"""Finds Pooldeck's home folder, and reads and writes the saved sign-in."""

from __future__ import annotations

import ipaddress
import json
import os
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from pooldeck.errors import PooldeckError
from pooldeck.protocol.records import Malformed, load, parse_object


@dataclass(frozen=True)
class SignIn:
    url: str = ""
    token: str = field(default="", repr=False)


def home() -> Path:
    return Path(os.environ.get("POOLDECK_HOME") or "~/.pooldeck").expanduser().absolute()


def clean_url(text: str) -> str:
    url = text.strip().rstrip("/")
    if "://" not in url:
        url = f"http://{url}"
    try:
        parts = urlsplit(url)
        # A socket encodes the host too, and would fail there on an empty or overlong label.
        usable = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.username or any(map(str.isspace, url)) or not url.isascii():
        raise PooldeckError("That is not a server address. Give one like http://127.0.0.1:8600.")
    return parts.geturl()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_sign_in(path: Path) -> SignIn:
    try:
        return load(SignIn, parse_object(path.read_bytes()))
    except FileNotFoundError:
        return SignIn()
    except (OSError, Malformed) as error:
        raise PooldeckError(f"Cannot read {path} ({error}). Delete it and sign in again.") from None


def write_sign_in(path: Path, sign_in: SignIn) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A temporary file is readable by its owner alone, and the rename is atomic.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump(asdict(sign_in), file)
    Path(file.name).replace(path)


def sign_in_path() -> Path:
    return home() / "sign-in.json"


def own_server_sign_in_path() -> Path:
    """Return the path of the admin's sign-in to this home's own server, which `pooldeck login` does not change."""
    return home() / "server" / "sign-in.json"


def own_server_url() -> str:
    """Return the address of a server on this machine that listens on all addresses, as in the Dockerfile."""
    is_plain = os.environ.get("POOLDECK_PLAIN_HTTP", "0").strip() not in ("", "0")
    return f"{'http' if is_plain else 'https'}://127.0.0.1:{os.environ.get('POOLDECK_PORT', '8600')}"


def current_sign_in(url: str | None = None, token: str | None = None) -> SignIn:
    """Use the arguments, then the variables, then the saved sign-in. A saved token goes only to its own server."""
    url, token = url or os.environ.get("POOLDECK_URL"), token or os.environ.get("POOLDECK_TOKEN")
    saved = SignIn() if url and token else read_sign_in(sign_in_path())
    url = clean_url(url) if url else saved.url
    return SignIn(url, (token or (saved.token if url == saved.url else "")).strip())
