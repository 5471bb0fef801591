"""Pins the certificate of a server that no authority vouches for. A certificate travels as its DER form in base64."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import os
import ssl
from pathlib import Path

from pooldeck.client import config
from pooldeck.errors import PooldeckError

VARIABLE = "POOLDECK_CERTIFICATE"
# This is ssl.VERIFY_X509_PARTIAL_CHAIN, which Python 3.8 lacks. It lets a certificate stand without its issuer.
_PARTIAL_CHAIN = 0x80000


def _path(url: str) -> Path:
    return config.home() / "certificates" / hashlib.sha256(url.encode()).hexdigest()[:16]


def certificate_for(url: str) -> str:
    if not url.startswith("https:"):
        return ""
    given = os.environ.get(VARIABLE, "").strip()
    if given and os.environ.get("POOLDECK_URL", url).strip().rstrip("/") == url:
        return given
    with contextlib.suppress(OSError, RuntimeError):
        return _path(url).read_text()
    return ""


def pin(url: str, certificate: str) -> None:
    """Trust only this certificate at that address from now on. With none, trust the machine's authorities again."""
    if certificate:
        _path(url).parent.mkdir(parents=True, exist_ok=True)
        _path(url).write_text(certificate)
    else:
        _path(url).unlink(missing_ok=True)


def fingerprint(certificate: str) -> str:
    return hashlib.sha256(base64.b64decode(certificate)).hexdigest()


def context_for(url: str) -> ssl.SSLContext | None:
    certificate = certificate_for(url)
    return _pinning(certificate) if certificate else None


@functools.lru_cache(maxsize=4)
def _pinning(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=base64.b64decode(certificate))
    except (ValueError, ssl.SSLError):
        raise PooldeckError(
            f"The pinned certificate is damaged. Set {VARIABLE} anew, or run `pooldeck login`."
        ) from None
    # Only one key is trusted, so the name by which the server is reached does not matter.
    context.check_hostname = False
    context.verify_flags |= _PARTIAL_CHAIN
    return context


def bundle_with(certificate: str, own_path: str | None) -> str:
    """Return the machine's authorities and the certificate, for programs that cannot pin one."""
    usual = ssl.get_default_verify_paths().cafile
    paths = [own_path, usual, "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"]
    found = next((Path(path) for path in paths if path and Path(path).is_file()), None)
    return f"{found.read_text('latin-1') if found else ''}\n{ssl.DER_cert_to_PEM_cert(base64.b64decode(certificate))}"
