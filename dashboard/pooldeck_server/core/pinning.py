"""Words the commands with which other machines pin this server's certificate."""

import base64
import hashlib

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from django.conf import settings

from pooldeck.client import trust


def variables() -> dict[str, str]:
    return {trust.VARIABLE: settings.PINNED_CERTIFICATE} if settings.PINNED_CERTIFICATE else {}


def curl_options() -> str:
    """With both, curl trusts this key and no authority."""
    if not settings.PINNED_CERTIFICATE:
        return ""
    key = x509.load_der_x509_certificate(base64.b64decode(settings.PINNED_CERTIFICATE)).public_key()
    encoded = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return f"-k --pinnedpubkey sha256//{base64.b64encode(hashlib.sha256(encoded).digest()).decode()} "


def login_command(url: str) -> str:
    pinned = settings.PINNED_CERTIFICATE
    return f"pooldeck login {url}" + (f" --fingerprint {trust.fingerprint(pinned)}" if pinned else "")
