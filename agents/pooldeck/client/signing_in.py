"""Does the two things that `pooldeck login` needs before it has a token: trust the server, and ask the browser."""

from __future__ import annotations

import base64
import json
import socket
import ssl
import sys
import time
from typing import Any, Callable
from urllib.parse import urlsplit

from pooldeck import browser
from pooldeck.client import trust
from pooldeck.client.api import Api, retry_while_unreachable
from pooldeck.client.config import SignIn
from pooldeck.client.connections import ConnectionPool
from pooldeck.errors import PooldeckError

POLL_SECONDS = 1.0


def settle_trust(url: str, fingerprint: str, notify: Callable[[str], None]) -> None:
    """Pin the server's certificate, if nothing vouches for it but the user. No token is sent before that."""
    wanted = fingerprint.strip().lower().replace(":", "")
    if not url.startswith("https:"):
        if wanted:
            raise PooldeckError("A fingerprint needs an address that starts with https://.")
        return
    if not wanted and _is_trusted(url, trust.context_for(url)):
        trust.pin(url, trust.certificate_for(url))
        return
    if not wanted and _is_trusted(url, None):
        trust.pin(url, "")
        return
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    certificate = base64.b64encode(_shake_hands(url, unchecked)).decode()
    shown, where = trust.fingerprint(certificate), f"{url}/settings/tokens/"
    if wanted and wanted != shown:
        raise PooldeckError(f"{url} has a certificate with another fingerprint, {shown}. Ask its admin why.")
    if not wanted:
        news = "is not the one that this machine knows" if trust.certificate_for(url) else "comes from no authority"
        notify(f"The certificate of {url} {news}. Its fingerprint is\n  {shown}")
        if not (
            sys.stdin.isatty() and input(f"Is that what `pooldeck up` and {where} show? [y/N] ").lower().startswith("y")
        ):
            raise PooldeckError(f"Nothing was sent. Copy the command with --fingerprint from {where}.")
    trust.pin(url, certificate)


def _shake_hands(url: str, context: ssl.SSLContext | None) -> bytes:
    try:
        return ConnectionPool(url).peer_certificate(context)
    except ssl.SSLCertVerificationError:
        raise
    except OSError as error:
        raise PooldeckError(f"Cannot reach {url} ({error.strerror or error}). Check the address.") from None


def _is_trusted(url: str, context: ssl.SSLContext | None) -> bool:
    try:
        _shake_hands(url, context)
    except ssl.SSLCertVerificationError:
        return False
    return True


def with_scheme(text: str) -> str:
    """An address without a scheme means HTTPS, unless the server there speaks only plain HTTP."""
    if "://" in text:
        return text
    url = f"https://{text.strip()}"
    try:
        urlsplit(url).port  # noqa: B018 (it raises for a bad port)
        _is_trusted(url, None)
    except (PooldeckError, ValueError):
        return text
    return url


def token_by_browser(url: str, notify: Callable[[str], None]) -> str:
    # These two routes ignore the token.
    api = Api(SignIn(url, "none"))
    login = api.post("logins/", machine=socket.gethostname()[:60])
    link = f"{url}/sign-in/device/?code={login['code']}"
    notify(f"Open {link} in any browser, and confirm the code {login['code']}.")
    browser.open_link(link)
    body = json.dumps({"secret": login["secret"]}).encode()
    while True:
        answer: Any = retry_while_unreachable(lambda: api.request("POST", "logins/token/", body), None, 60)
        if answer["token"]:
            return answer["token"]
        time.sleep(POLL_SECONDS)
