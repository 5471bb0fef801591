"""Claims the server's port and locks its folder. This module must not import Django."""

import errno
import fcntl
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from pooldeck.client import config, trust
from pooldeck.errors import PooldeckError
from pooldeck_server.site.process import tls


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    # This is the server's URL from the local machine.
    url: str
    # These are the certificate and its key, unless the server speaks plain HTTP.
    tls_files: tuple[Path, Path] | None = None


def claim(host: str, port: int) -> Listener:
    lock_folder("Use it, or set another POOLDECK_HOME.")
    certificate, is_vouched_for = tls.describe(*tls_files) if (tls_files := tls.files_for(host)) else ("", False)
    os.environ["POOLDECK_SERVES_TLS"] = "1" if tls_files else ""
    os.environ["POOLDECK_PINNED_CERTIFICATE"] = "" if is_vouched_for else certificate
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise PooldeckError(f"Port {port} is taken. Stop what is using it, or choose another port.") from None
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise PooldeckError(f"Cannot listen on {host}:{port} ({cause}). Choose another host or port.") from None
    # Accepted sockets inherit this. Without it, a small message can wait 40 ms for the previous one's ACK.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port = listening.getsockname()[:2]
    # The "Add a node" page uses this to say whether other machines can reach the server.
    os.environ["POOLDECK_HOST"] = address
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    url = f"{'https' if tls_files else 'http'}://{f'[{address}]' if ':' in address else address}:{port}"
    # No authority's certificate names this address, so commands on this machine pin whichever it is.
    trust.pin(url, certificate)
    return Listener(listening, url, tls_files)


def lock_folder(advice: str) -> None:
    saved = config.own_server_sign_in_path()
    saved.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        # The file is never closed, so the lock lasts as long as the process.
        fcntl.flock(os.open(saved.with_name("lock"), os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        where = config.read_sign_in(saved).url or "another address"
        raise PooldeckError(f"A server already runs from {config.home()}, at {where}. {advice}") from None
