"""Chooses the certificate with which the server speaks TLS. This module must not import Django."""

import base64
import contextlib
import datetime
import ipaddress
import os
import socket
import ssl
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from pooldeck.client import config
from pooldeck.errors import PooldeckError
from pooldeck_server.core import configuration

LIFE = datetime.timedelta(days=20 * 365)


def files_for(host: str) -> tuple[Path, Path] | None:
    """Return the certificate and its key, or None for plain HTTP."""
    given, key = configuration.text("POOLDECK_TLS_CERTIFICATE"), configuration.text("POOLDECK_TLS_KEY")
    is_plain = bool(configuration.number("POOLDECK_PLAIN_HTTP", 0, lowest=0))
    if is_plain and given:
        raise PooldeckError("Give either a certificate or --plain-http.")
    if key and not given:
        raise PooldeckError("A key needs its certificate. Add --certificate.")
    if not given and (is_plain or config.is_loopback(host)):
        return None
    if configuration.public_url("POOLDECK_PUBLIC_URL").startswith("http:"):
        raise PooldeckError(
            "POOLDECK_PUBLIC_URL starts with http://, but the server would speak TLS. "
            "Use https://, or add --plain-http."
        )
    own = config.home() / "server" / "tls.pem"
    if not given and not own.exists():
        _make(own)
    return (Path(given).expanduser(), Path(key or given).expanduser()) if given else (own, own)


def _make(path: Path) -> None:
    """Pooldeck's own clients pin it, and ignore its names. Those are for the other trackers' clients."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    public_host = (
        configuration.public_url("POOLDECK_PUBLIC_URL").partition("://")[2].partition("/")[0].partition(":")[0]
    )
    names = {"localhost", socket.gethostname(), socket.getfqdn(), public_host}
    addresses = {one.address for own in psutil.net_if_addrs().values() for one in own if one.family == socket.AF_INET}
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"Pooldeck {os.urandom(4).hex()}")])
    alternatives: list[x509.GeneralName] = [x509.DNSName(name) for name in sorted(names) if name and name.isascii()]
    alternatives += [x509.IPAddress(ipaddress.ip_address(one)) for one in sorted({*addresses, "127.0.0.1", "::1"})]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + LIFE)
        .add_extension(x509.SubjectAlternativeName(alternatives), critical=False)
        # Whoever trusts it must not thereby trust its key for other sites.
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    draft = path.with_suffix(".draft")
    draft.touch(0o600)
    draft.write_bytes(certificate.public_bytes(serialization.Encoding.PEM) + secret)
    draft.replace(path)


def describe(certificate: Path, key: Path) -> tuple[str, bool]:
    """Return the certificate as clients pin it, and whether an authority of this machine vouches for it."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        server.load_cert_chain(certificate, key, password="")
        own = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
    except (OSError, ValueError) as error:
        raise PooldeckError(
            f"Cannot use {certificate} and {key} ({getattr(error, 'strerror', None) or error}). "
            "Give a certificate with its chain, and its key without a password, both as PEM."
        ) from None
    if own.not_valid_after_utc < datetime.datetime.now(datetime.UTC):
        raise PooldeckError(f"{certificate} expired on {own.not_valid_after_utc:%Y-%m-%d}. Renew it.")
    return base64.b64encode(own.public_bytes(serialization.Encoding.DER)).decode(), _is_vouched_for(server)


def _is_vouched_for(server: ssl.SSLContext) -> bool:
    """Such a certificate is not pinned, since each renewal would lock out every node."""
    client, (up, down) = ssl.create_default_context(), (ssl.MemoryBIO(), ssl.MemoryBIO())
    client.check_hostname = False
    sides = [client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)]
    try:
        for side in 3 * sides:
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError:
        return False
    return True
