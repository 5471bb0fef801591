"""Helps to test the limits in docs/reference/limits.md."""

import re
import socket

from pooldeck.protocol.limits import MIB
from tests import ROOT

SPARE_BYTES = 300 * MIB


def rows_without_a_case(sections, *known):
    """Return the rows in these sections that begin with none of the known words."""
    parts = dict(part.split("\n", 1) for part in (ROOT / "docs/reference/limits.md").read_text().split("\n## ")[1:])
    rows = [row for name in sections for row in re.findall(r"^\| (?!What \|)(.+?) \|", parts[name], re.MULTILINE)]
    return [row for row in rows if not row.startswith(known)]


def claimed_status(site, method, path, size_bytes):
    """Announce a body and send none, so an answer shows that the server did not wait for it."""
    head = f"{method} {path} HTTP/1.1\r\nHost: deck\r\nAuthorization: Bearer {site.token}\r\n"
    with socket.create_connection(("127.0.0.1", site.port), timeout=60) as link:
        link.sendall(f"{head}Content-Length: {size_bytes}\r\n\r\n".encode())
        return int(link.recv(100).split()[1])
