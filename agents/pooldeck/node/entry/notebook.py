"""The command of a notebook's job. It runs JupyterLab, saves the files that change, and stops when nobody uses it."""

from __future__ import annotations

import contextlib
import http.client
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import pooldeck
from pooldeck.client.api import Api, run_path
from pooldeck.client.config import current_sign_in
from pooldeck.errors import PooldeckError
from pooldeck.monitoring import processes
from pooldeck.protocol import limits
from pooldeck.protocol.entries import NOTEBOOK_SOCKET, NOTEBOOK_TOKEN_VARIABLE
from pooldeck.protocol.units import format_bytes, format_rough
from pooldeck.sdk import withholding

WARNING_SECONDS = 600
SAVE_SECONDS = 60
# A command in a terminal may work for hours without printing. Using this much of a CPU counts as work.
BUSY_CPUS = 0.25
KEPT_FILE_BYTES = limits.GIB


class _Connection(http.client.HTTPConnection):
    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(10)
        self.sock.connect(NOTEBOOK_SOCKET)


def _ask(path: str) -> list[dict[str, Any]]:
    with contextlib.suppress(OSError, ValueError, http.client.HTTPException), contextlib.closing(
        _Connection("localhost")
    ) as connection:
        connection.request("GET", path, headers={"Authorization": f"token {os.environ[NOTEBOOK_TOKEN_VARIABLE]}"})
        return answer if isinstance(answer := json.load(connection.getresponse()), list) else []
    return []


def _start_jupyter(scratch: str) -> subprocess.Popen[bytes]:
    if (found := importlib.util.find_spec("jupyterlab")) is None or found.origin is None:
        sys.exit("PooldeckError: This Python has no JupyterLab. Add jupyterlab to the image, or use --env.")
    env = {**os.environ, "JUPYTER_RUNTIME_DIR": scratch}
    # If Pooldeck has added the package, its pages are beside it and not in Python's own folder.
    if (shared := Path(found.origin).parents[1] / "share/jupyter").is_dir():
        env.update(JUPYTERLAB_DIR=str(shared / "lab"), JUPYTER_PATH=str(shared))
        env.update(JUPYTER_CONFIG_PATH=str(shared.parents[1] / "etc/jupyter"))
    options = [
        *(
            f"--ServerApp.sock={NOTEBOOK_SOCKET}",
            "--KernelManager.transport=ipc",
            "--ServerApp.allow_remote_access=True",
        ),
        *("--no-browser", "--allow-root", "--ServerApp.log_level=WARN", "--LabApp.extension_manager=readonly"),
        *("--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
    ]
    return subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], env=env)


class Files:
    """Stores the files that differ from the uploaded code, as files of the run."""

    def __init__(self) -> None:
        self._run = pooldeck.init(git=False)
        self._saved = self._list()
        self.changed_at = 0.0

    def _list(self) -> dict[Path, tuple[float, int]]:
        found = {}
        for parent, folders, names in os.walk("."):
            is_environment = "pyvenv.cfg" in names
            folders[:] = [one for one in folders if not (is_environment or one.startswith((".", "__pycache__")))]
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                with contextlib.suppress(OSError):
                    if path.is_file() and not path.is_symlink():
                        found[path] = (path.stat().st_mtime, path.stat().st_size)
        return found

    def save(self, is_last: bool = False) -> None:
        """Until the end, save only the notebooks, since other files may be large or half written."""
        changed = {path: state for path, state in self._list().items() if self._saved.get(path) != state}
        self.changed_at = max([self.changed_at, *(min(time.time(), at) for at, _ in changed.values())])
        chosen = sorted(changed, key=lambda path: (path.suffix != ".ipynb", changed[path][1]))
        for count, path in enumerate(path for path in chosen if is_last or path.suffix == ".ipynb"):
            why = withholding.reason(path, path.as_posix())
            why = f"it is over {format_bytes(KEPT_FILE_BYTES)}" if changed[path][1] > KEPT_FILE_BYTES else why
            if count == limits.FILES_IN_FOLDER:
                print(f"The other files stay only in {Path.cwd()} on the node.")
                break
            if why:
                print(f"{path} stays only in {Path.cwd()} on the node: {why}.")
            else:
                self._run.log_file(path, name=path.as_posix())
            self._saved[path] = changed[path]


class Activity:
    def __init__(self, jupyter: subprocess.Popen[bytes]) -> None:
        self._tree = processes.ProcessTree(jupyter.pid, adopts=False)
        self._cpu_seconds, self._read_at = 0.0, time.time()
        self._last = time.time()

    def last(self) -> float:
        """Return when a kernel or a terminal last did something. An open tab alone does not count."""
        now, used = time.time(), sum(one.cpu_seconds for one in self._tree.members())
        sessions = [*_ask("/api/kernels"), *_ask("/api/terminals")]
        is_busy = any(one.get("execution_state") == "busy" for one in sessions)
        if is_busy or used - self._cpu_seconds > BUSY_CPUS * (now - self._read_at):
            self._last = now
        self._cpu_seconds, self._read_at = used, now
        times = (datetime.fromisoformat(one["last_activity"].replace("Z", "+00:00")) for one in sessions)
        self._last = max([self._last, *(moment.timestamp() for moment in times)])
        return self._last


def _report(**news: Any) -> None:
    with contextlib.suppress(PooldeckError):
        Api(current_sign_in(), 10).post(f"{run_path(os.environ['POOLDECK_RUN_ID'])}notebook/idle/", **news)


def _follow(jupyter: subprocess.Popen[bytes], files: Files, idle_seconds: float) -> None:
    activity, is_warned, saved_at = Activity(jupyter), False, time.monotonic()
    warning_seconds = min(WARNING_SECONDS, idle_seconds / 2)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            jupyter.wait(min(10, warning_seconds / 4))
            return
        if is_warned or time.monotonic() > saved_at + SAVE_SECONDS:
            saved_at = time.monotonic()
            files.save()
        left_seconds = max(activity.last(), files.changed_at) + idle_seconds - time.time()
        if left_seconds <= 0 and is_warned:
            print(f"The notebook was idle for {format_rough(idle_seconds)}, so it stops. Its files are with the run.")
            _report(stops_in_seconds=0)
            return
        if is_warned != (is_warned := left_seconds <= warning_seconds):
            print(
                f"The notebook is idle. It stops in {format_rough(warning_seconds)}."
                if is_warned
                else "It is in use again."
            )
            _report(stops_in_seconds=round(warning_seconds) if is_warned else None)


def main(idle_seconds: float) -> None:
    files = Files()
    with tempfile.TemporaryDirectory(prefix="jupyter-") as scratch:
        jupyter = _start_jupyter(scratch)
        signal.signal(signal.SIGTERM, lambda *_: jupyter.terminate())
        print("JupyterLab is starting.")
        try:
            _follow(jupyter, files, idle_seconds)
            code = jupyter.returncode
        finally:
            jupyter.terminate()
            files.save(is_last=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            jupyter.wait(10)
    sys.exit(code if code and code > 0 else 0)


if __name__ == "__main__":
    main(float(sys.argv[1]))
