"""A process's way to the server. Writes wait for company, and inside a run any outage is waited out."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import ssl
import sys
import threading
import time
from typing import Any, Callable, TypeVar
from urllib.parse import quote, urlsplit

import requests
from metaflow.exception import MetaflowException

from metaflow_extensions.pooldeck import settings
from pooldeck.client.config import is_loopback
from pooldeck.protocol import steps

T = TypeVar("T")

WAIT_SECONDS = 0.5
PENDING_CHARS = 1_000_000
# Before a run has begun, its user would rather hear at once that the server is down.
BRIEF_PATIENCE_SECONDS = 3.0
LONGEST_PAUSE_SECONDS = 2.0
TIMEOUT_SECONDS = (10, 120)
# A server that shuts down may answer 500 once; one that always does is broken.
FAULTS = 3
_OUTAGES = (502, 503, 504, 507)


class LinkError(MetaflowException):
    headline = "Pooldeck"

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class _Outage(Exception):
    pass


def quoted(*parts: object) -> str:
    return "/".join(quote(str(part), safe="") for part in parts)


def encoded(content: Any) -> bytes:
    return json.dumps(
        content, default=lambda value: vars(value) if dataclasses.is_dataclass(value) else str(value)
    ).encode()


class Link:
    def __init__(self, project: str) -> None:
        self.project = project
        self.url = f"{settings.current.url}/metaflow/{quoted(project)}"
        self.flow = self.run = ""
        self.patience_seconds = float("inf") if settings.TASK_VARIABLE in os.environ else BRIEF_PATIENCE_SECONDS
        self._begin_in_this_process()
        os.register_at_fork(after_in_child=self._begin_in_this_process)
        atexit.register(self._flush_at_exit)

    def _begin_in_this_process(self) -> None:
        self._session = requests.Session()
        self._session.headers["Authorization"] = f"Bearer {settings.current.token}"
        # A company's proxy cannot reach this machine's loopback.
        self._session.trust_env = not is_loopback(urlsplit(self.url).hostname or "")
        # requests would trust only its own list; the rest of Pooldeck goes by SSL_CERT_FILE, or the system's.
        self._session.verify = ssl.get_default_verify_paths().cafile or True
        # Or an entry in ~/.netrc would replace the token.
        self._session.auth = lambda request: request
        self._lock = threading.RLock()
        self._pending, self._pending_chars = steps.Exchange(), 0
        self._timer: threading.Timer | None = None
        self._batches = False

    def enter(self, flow: str, run: str) -> None:
        """This process works for that run from now on."""
        with self._lock:
            self.flush()
            self.flow, self.run, self._batches = flow, run, True
            self.patience_seconds = float("inf")

    def write(self, file: steps.FileWrite) -> None:
        self._add(lambda pending: pending.files.append(file), len(file.content) + len(file.path) + 500)

    def note(self, flow: str, run: str, note: steps.TaskNote) -> None:
        if (flow, run) == (self.flow, self.run):
            self._add(lambda pending: pending.notes.append(note), len(encoded(note)) + 500)
        else:
            self.call("exchange", steps.Exchange(flow, run, notes=[note]))

    def describe(self, graph: list[steps.GraphStep], locks: list[int]) -> None:
        def add(pending: steps.Exchange) -> None:
            pending.graph.extend(graph)
            pending.locks.extend(locks)

        self._add(add, len(encoded(graph)))

    def expect(self, step: str, count: int) -> None:
        self._add(lambda pending: pending.expected.update({step: count}), 1)

    def _add(self, change: Callable[[steps.Exchange], None], chars: int) -> None:
        with self._lock:
            if self._pending_chars + chars > PENDING_CHARS:
                self.flush()
            change(self._pending)
            self._pending_chars += chars
            if not self._batches:
                self.flush()
            elif self._timer is None:
                self._timer = threading.Timer(WAIT_SECONDS, self._flush_in_background)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        if self._pending_chars:
            self.exchange()

    def exchange(self, **question: Any) -> dict[str, Any]:
        """Writes that fail stay pending, so that no later call can succeed without them."""
        with self._lock:
            sent = dataclasses.replace(self._pending, flow=self.flow, run=self.run, **question)
            answer = self.call("exchange", {name: value for name, value in vars(sent).items() if value})
            self._pending, self._pending_chars = steps.Exchange(), 0
            if self._timer:
                self._timer.cancel()
                self._timer = None
            return answer

    def _flush_in_background(self) -> None:
        with contextlib.suppress(LinkError):
            self.flush()

    def _flush_at_exit(self) -> None:
        """Whatever others rely on has been flushed by now."""
        self.patience_seconds = BRIEF_PATIENCE_SECONDS
        with contextlib.suppress(KeyboardInterrupt):
            self._flush_in_background()

    def call(self, route: str, content: Any) -> Any:
        return self.request("POST", route, lambda response: response.json(), data=encoded(content))

    def request(self, method: str, route: str, read: Callable[[requests.Response], T], **options: Any) -> T:
        """`read` is part of each try, since a download may break off."""
        started, pause_seconds, faults, has_told = time.monotonic(), 0.02, 0, False
        while True:
            try:
                return self._try(method, route, read, options)
            except (_Outage, requests.RequestException) as error:
                cause = str(error) if isinstance(error, _Outage) else f"Cannot reach {settings.current.url}."
            except LinkError as error:
                cause, faults = str(error), faults + 1
                if error.status != 500 or faults >= FAULTS:
                    raise
            waited_seconds = time.monotonic() - started
            if waited_seconds > self.patience_seconds:
                raise LinkError(
                    f"{cause} Start `pooldeck up` there, or set {settings.MODE_VARIABLE}=off to do without it."
                )
            if waited_seconds > 2 * BRIEF_PATIENCE_SECONDS and not has_told:
                has_told = True
                print(f"pooldeck: {cause} The flow waits, and goes on when the server is back.", file=sys.stderr)
            time.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, LONGEST_PAUSE_SECONDS)

    def _try(self, method: str, route: str, read: Callable[[requests.Response], T], options: dict[str, Any]) -> T:
        if hasattr(options.get("data"), "seek"):
            options["data"].seek(0)
        url = settings.current.url + route if route.startswith("/") else f"{self.url}/{route}"
        with self._session.request(method, url, **{"timeout": TIMEOUT_SECONDS, "stream": True, **options}) as response:
            if response.ok and "json" not in response.headers.get("Content-Type", "") and method == "POST":
                raise LinkError(f"{settings.current.url} does not answer like a Pooldeck server. Check the address.")
            if response.ok:
                return read(response)
            problem = {
                "detail": f"{settings.current.url} answered {response.status_code} {response.reason}.",
                "code": "",
            }
            with contextlib.suppress(ValueError, TypeError):
                problem.update(response.json())
            if response.status_code in _OUTAGES:
                raise _Outage(problem["detail"])
            raise LinkError(problem["detail"], response.status_code, problem["code"])


@functools.lru_cache(maxsize=None)
def link_to(project: str) -> Link:
    return Link(project)
