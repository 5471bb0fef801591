"""Turns a pipe's bytes into lines, as a terminal would leave them."""

from __future__ import annotations

import codecs

from pooldeck.protocol.limits import LOG_LINE_CHARS

_CURSOR_UP = "\x1b[A"


class LineAssembler:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""

    @property
    def open_line(self) -> str:
        return _last_drawing(self._pending)

    def feed(self, data: bytes) -> list[str]:
        """Return the lines that `data` completes. A line over the limit is split, not cut."""
        text = self._pending + self._decoder.decode(data)
        *complete, pending = text.split("\n")
        if _CURSOR_UP in text:
            # A nested progress bar steps down with a newline, redraws its line, and steps back up.
            complete = [line for line in complete if not (line.endswith(_CURSOR_UP) and "\r" in line)]
        if "\r" in text:
            complete = [_last_drawing(line) for line in complete]
            pending = _compact(pending)
        if max(map(len, complete), default=0) > LOG_LINE_CHARS:
            complete = [piece for line in complete for piece in _pieces(line)]
        if len(_last_drawing(pending)) > LOG_LINE_CHARS:
            *full, rest = _pieces(_last_drawing(pending))
            pending = rest + ("\r" if pending.endswith("\r") else "")
            complete += full
        self._pending = pending
        return complete

    def finish(self) -> list[str]:
        last = self.open_line + self._decoder.decode(b"", final=True)
        self._pending = ""
        return _pieces(last) if last else []


def _last_drawing(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def _compact(line: str) -> str:
    """Forget overdrawn text, but keep the carriage returns on either side of what shows."""
    drawn = line.rstrip("\r")
    return drawn[max(0, drawn.rfind("\r")) :] + ("\r" if drawn != line else "")


def _pieces(line: str) -> list[str]:
    return [line[start : start + LOG_LINE_CHARS] for start in range(0, len(line) or 1, LOG_LINE_CHARS)]
