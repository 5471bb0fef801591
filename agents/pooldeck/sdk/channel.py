"""A task's line to its supervisor."""

from __future__ import annotations

import json
import os
import socket
from typing import Any

SOCKET_VARIABLE = "POOLDECK_TASK_SOCKET"


class TaskChannel:
    """Does nothing outside a task or once the supervisor has gone: reporting never ends the work."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(os.environ[SOCKET_VARIABLE])
        except (KeyError, OSError):
            self._socket.close()

    def log(self, metrics: dict[str, float], step: int) -> None:
        self._send({"step": step, "metrics": metrics})

    def state(self, **facts: str | float | bool | None) -> None:
        """Record single values about the attempt, such as the device that it used."""
        self._send({"facts": facts})

    def _send(self, report: dict[str, Any]) -> None:
        try:
            self._socket.sendall(json.dumps(report).encode() + b"\n")
        except OSError:
            self._socket.close()
