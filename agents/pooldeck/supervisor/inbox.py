"""The Unix socket on which a task's processes report metrics and facts, one JSON object a line."""

from __future__ import annotations

import json
import os
import selectors
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Any

from pooldeck.protocol import limits
from pooldeck.protocol.batch import Facts
from pooldeck.protocol.records import Malformed, load, parse_object, storable
from pooldeck.supervisor.launch import Account
from pooldeck.supervisor.recorder import Recorder

REPORT_BYTES = 512 * 1024
CONNECTIONS = 512
METRIC_NAMES = 100_000


class Inbox:
    def __init__(self, selector: selectors.BaseSelector, recorder: Recorder, account: Account | None) -> None:
        self._selector = selector
        self._recorder = recorder
        self._unfinished: dict[socket.socket, bytes] = {}
        self._next_step = 0
        self._names: set[str] = set()
        self.facts: Facts = {}
        # Not in the work folder or $TMPDIR: a socket's path may be only about 100 bytes long.
        self._folder = tempfile.mkdtemp(prefix="pooldeck-", dir="/tmp")
        self.path = f"{self._folder}/task.sock"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.path)
        self._listener.listen(CONNECTIONS)
        self._listener.setblocking(False)
        if account:
            os.chown(self.path, account.uid, account.gid)
            Path(self.path).chmod(0o600)
            Path(self._folder).chmod(0o711)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        if len(self._unfinished) >= CONNECTIONS:
            connection.close()
            self._recorder.count_dropped(1)
            return
        self._unfinished[connection] = b""
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._receive(connection))

    def _receive(self, connection: socket.socket) -> None:
        data = connection.recv(64 * 1024)
        if not data:
            self._selector.unregister(connection)
            del self._unfinished[connection]
            connection.close()
            return
        *reports, rest = (self._unfinished[connection] + data).split(b"\n")
        # What is cut off here makes the report unreadable, and so counted as dropped.
        self._unfinished[connection] = rest if len(rest) <= REPORT_BYTES else b"!"
        for report in reports:
            try:
                self._take(parse_object(report))
            except Malformed:
                self._recorder.count_dropped(1)

    def _take(self, report: dict[str, Any]) -> None:
        if "facts" in report:
            facts = {**self.facts, **load(Facts, report["facts"])}
            if len(json.dumps(facts)) > limits.FACTS_BYTES:
                raise Malformed("too many facts")
            self.facts = facts
            self._recorder.add_facts(facts)
        if "metrics" in report:
            self._take_metrics(report["metrics"], load(int, report.get("step", self._next_step)))

    def _take_metrics(self, metrics: Any, step: int) -> None:
        if not isinstance(metrics, dict):
            raise Malformed("metrics are not an object")
        values = {
            storable(name): float(value) for name, value in metrics.items() if _is_number(value) and self._admits(name)
        }
        self._next_step = min(step + 1, limits.INTEGER)
        self._recorder.add_metrics(step, values)
        if len(values) < len(metrics):
            self._recorder.count_dropped(len(metrics) - len(values))

    def _admits(self, name: str) -> bool:
        if len(self._names) < METRIC_NAMES and 0 < len(name) <= limits.METRIC_NAME_CHARS:
            self._names.add(name)
        return name in self._names


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024)
