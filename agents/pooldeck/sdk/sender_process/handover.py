"""Passes a run from a script to its sender process: the name of its folder, and two open descriptors."""

from __future__ import annotations

import os
import socket
import struct

# A sender's failures go to this file in the run's folder.
LOG_NAME = "courier.log"
# Every message has this size, since a stream socket keeps no boundaries.
_NAME_BYTES = 128
_DESCRIPTORS = struct.Struct("2i")
_FLAGS = getattr(socket, "MSG_DONTWAIT", 0) | getattr(socket, "MSG_NOSIGNAL", 0)


def send(channel: socket.socket, name: str, descriptors: tuple[int, int]) -> None:
    """Send a run without waiting, or raise OSError."""
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTORS.pack(*descriptors))
    channel.sendmsg([os.fsencode(name).ljust(_NAME_BYTES)], [rights], _FLAGS)


def receive(channel: socket.socket) -> tuple[str, int, int] | None:
    """Return the next run's name and descriptors, or None if no more can come."""
    name, rights, _, _ = channel.recvmsg(_NAME_BYTES, socket.CMSG_SPACE(_DESCRIPTORS.size))
    if not rights or len(rights[0][2]) < _DESCRIPTORS.size:
        return None
    first, second = _DESCRIPTORS.unpack(rights[0][2])
    return os.fsdecode(name.rstrip()), first, second
