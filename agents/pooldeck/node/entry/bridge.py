"""Joins stdin and stdout to a supervisor's entrance. A login node's agent runs this on a compute node, with srun.

srun passes output on line by line, and a site may add lines of its own. So each piece is a marked line of Base64.
"""

from __future__ import annotations

import base64
import contextlib
import os
import socket
import sys
import threading

from pooldeck.node.supervisor import entrance

MARK = b"pooldeck:"
# This keeps a line below the size at which srun would split it.
PIECE_BYTES = 48 * 1024


def as_line(data: bytes) -> bytes:
    return MARK + base64.b64encode(data) + b"\n"


def from_line(line: bytes) -> bytes | None:
    return base64.b64decode(line[len(MARK) :]) if line.startswith(MARK) else None


def _upload(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for line in sys.stdin.buffer:
            connection.sendall(from_line(line) or b"")
        connection.shutdown(socket.SHUT_WR)


def main(attempt: str) -> None:
    try:
        connection = entrance.connect(attempt)
    except OSError:
        sys.exit(entrance.CLOSED)
    threading.Thread(target=_upload, args=(connection,), daemon=True).start()
    with contextlib.suppress(OSError):
        while data := connection.recv(PIECE_BYTES):
            sys.stdout.buffer.write(as_line(data))
            sys.stdout.buffer.flush()
    # The thread may be blocked on stdin, which a normal exit would wait for.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
