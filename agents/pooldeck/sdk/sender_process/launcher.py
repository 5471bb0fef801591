"""Starts a script's sender process and hands it each run. Runs share it, since Python is slow to start."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from pooldeck.client import config, systems
from pooldeck.sdk.descriptors import identity
from pooldeck.sdk.sender_process import handover

# The script may have found this package through its own changes to sys.path.
_START = "import sys; sys.path.append(sys.argv[1]); from pooldeck.sdk.sender_process import main; main.main()"


class _Sender:
    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self._circumstances = _circumstances(folder, env)
        library = str(Path(__file__).resolve().parents[3])
        self._socket, theirs = socket.socketpair()
        self._identity = identity(self._socket.fileno())
        with theirs, (folder / handover.LOG_NAME).open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, library, str(folder.parent), str(os.getpid())],
                # In this folder, none of the user's modules can shadow one of Python's.
                cwd=folder.parent,
                env=env,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=log,
                # This protects the sender from Ctrl-C, and from a launcher that kills the script's group.
                start_new_session=True,
            )
        _processes[:] = [*(one for one in _processes if one.poll() is None), process]

    def take(self, folder: Path, env: dict[str, str], descriptors: tuple[int, int]) -> bool:
        """Hand over a run. Return False if this sender has gone, is stuck, or was started with other settings."""
        if self._circumstances != _circumstances(folder, env) or not self._is_intact():
            return False
        try:
            handover.send(self._socket, folder.name, descriptors)
        except OSError:
            return False
        return True

    def dismiss(self) -> None:
        """Let the sender exit once its runs are delivered."""
        if self._is_intact():
            self._socket.close()
        else:
            self._socket.detach()

    def _is_intact(self) -> bool:
        """Return False if the script has closed our descriptor, and may have used its number again."""
        return identity(self._socket.fileno()) == self._identity


def _circumstances(folder: Path, env: dict[str, str]) -> object:
    """Return what a sender takes from its script. The variables choose its server, token, proxy and GPUs."""
    return folder.parent, env, os.geteuid()


_current: _Sender | None = None
_processes: list[subprocess.Popen[bytes]] = []
_lock = threading.RLock()


def hand_over(folder: Path, descriptors: tuple[int, int]) -> None:
    """Have a sender deliver the local run in `folder`, and talk to the script over those descriptors.

    If none can be started, nobody else has the descriptors. The caller then sees what it would of a sender that died.
    """
    global _current
    home = {"POOLDECK_HOME": str(config.home())} if os.environ.get("POOLDECK_HOME") else {}
    env = {**os.environ, **home}
    with _lock, contextlib.suppress(OSError):
        if _current and _current.take(folder, env, descriptors):
            return
        _dismiss()
        _current = _Sender(folder, env)
        _current.take(folder, env, descriptors)


def _dismiss() -> None:
    global _current
    sender, _current = _current, None
    if sender:
        sender.dismiss()


def _let_go() -> None:
    """Forget the senders. They outlive this process on purpose, so Python must not warn that they still run."""
    _dismiss()
    while _processes:
        _processes.pop().returncode = 0


def _after_fork() -> None:
    """Give a forked child its own sender, since a sender watches only the process that started it."""
    global _lock
    _lock = threading.RLock()
    _let_go()


atexit.register(_let_go)
systems.after_fork(_after_fork)
