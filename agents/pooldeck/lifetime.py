"""Child processes that end with their parent, even one that was killed."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TIED_VARIABLE = "POOLDECK_ENDS_WITH_PARENT"


@contextmanager
def tied_child(module: str, arguments: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Run `python -m module`. The child holds one end of a pipe that only this process keeps open."""
    # -P: a module in the user's working folder must not stand in for one of ours.
    command = [sys.executable, "-P", "-m", module, *arguments]
    env = {**os.environ, **env, _TIED_VARIABLE: "1"}
    # In its own session, so that Ctrl-C reaches only the parent, which may need it for a last request.
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True) as child:
        try:
            yield child
        finally:
            child.terminate()
            child.wait()


def end_with_parent() -> None:
    """In a tied child, raise SIGTERM once the parent has gone."""

    def wait_for_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(_TIED_VARIABLE, None):
        threading.Thread(target=wait_for_parent, daemon=True).start()
