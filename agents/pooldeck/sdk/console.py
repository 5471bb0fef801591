"""Copies what Python writes to stdout and stderr.

The streams' own methods are wrapped, which also catches logging handlers made earlier. The file descriptors
are left alone, so the terminal stays a terminal and no pipe can block or break the script.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any

from pooldeck.outbox.writer import OutboxWriter
from pooldeck.sdk import secrets
from pooldeck.supervisor.lines import LineAssembler

_taps: list[_Tap] = []


def send_to(writer: OutboxWriter) -> None:
    if not _taps:
        os.register_at_fork(after_in_child=_forget_unfinished_lines)
        # IPython wraps `write` for each cell, and removes our wrapper with its own.
        if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
            shell.events.register("pre_run_cell", _wrap_again)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not any(tap.stream is stream for tap in _taps):
            with contextlib.suppress(AttributeError):
                _taps.append(_Tap(name, stream))
    _wrap_again()
    for tap in _taps:
        tap.switch_to(writer)


def stop_sending_to(writer: OutboxWriter) -> None:
    for tap in _taps:
        if tap.writer is writer:
            tap.switch_to(None)


def _wrap_again(*_: object) -> None:
    for tap in _taps:
        tap.wrap()


def _forget_unfinished_lines() -> None:
    for tap in _taps:
        tap.reset()


class _Tap:
    def __init__(self, name: str, stream: Any) -> None:
        self.stream = stream
        self.writer: OutboxWriter | None = None
        self._name = name
        self._wrapper: Any = None
        self._flush = stream.flush
        self.reset()
        stream.flush = self.flush

    def wrap(self) -> None:
        inner = self.stream.write

        def write(text: Any) -> Any:
            result = inner(text)
            # An earlier wrapper of ours may still lie under someone else's.
            if self.writer and write is self._wrapper and isinstance(text, str):
                with self._lock, contextlib.suppress(OSError):
                    self._record(self._assembler.feed(text.encode(errors="replace")), show_open_line="\r" in text)
            return result

        if inner is not self._wrapper:
            self.stream.write = self._wrapper = write

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._assembler = LineAssembler()
        self._shown = ""

    def switch_to(self, writer: OutboxWriter | None) -> None:
        with self._lock, contextlib.suppress(OSError):
            try:
                self._record(self._assembler.finish(), show_open_line=True)
            finally:
                self.writer = writer

    def flush(self) -> None:
        self._flush()
        if self.writer:
            with self._lock, contextlib.suppress(OSError):
                self._record([], show_open_line=True)

    def _record(self, lines: list[str], show_open_line: bool) -> None:
        if self.writer is None:
            return
        if lines:
            self.writer.lines(self._name, secrets.masked_lines(lines))
        if (show_open_line or (lines and self._shown)) and self._assembler.open_line != self._shown:
            self._shown = self._assembler.open_line
            self.writer.open_line(self._name, secrets.masked_lines([self._shown])[0])
