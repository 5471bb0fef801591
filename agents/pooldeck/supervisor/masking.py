"""Takes a project's secrets out of a task's output, however that is cut into writes."""

from __future__ import annotations

import re
from typing import Iterable

from pooldeck.protocol.limits import SHORTEST_SECRET_CHARS

MASK = b"[secret]"


class Masker:
    """A secret of several lines is masked line by line, since programs indent and prefix them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        # The longest first, in case one begins with another.
        self._values = sorted((line.encode() for line in lines if len(line) >= SHORTEST_SECRET_CHARS), key=len)[::-1]
        self._pattern = re.compile(b"|".join(map(re.escape, self._values)))
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Holds back an end that may be the start of a secret."""
        if not self._values:
            return data
        data = self._held + data
        last_line = max(data.rfind(b"\n") + 1, len(data) - len(self._values[0]))
        cut = min(_start_of_unfinished(value, data, last_line) for value in self._values)
        for found in self._pattern.finditer(data, max(0, last_line - len(self._values[0]))):
            if found.start() < cut < found.end():
                cut = found.start()
        self._held = data[cut:]
        return self._pattern.sub(MASK, data[:cut])

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return held and self._pattern.sub(MASK, held)

    def whole(self, text: str) -> str:
        return (self.feed(text.encode(errors="replace")) + self.finish()).decode()


def _start_of_unfinished(value: bytes, data: bytes, start: int) -> int:
    place = data.find(value[:1], max(start, len(data) - len(value) + 1))
    while place >= 0 and not value.startswith(data[place:]):
        place = data.find(value[:1], place + 1)
    return len(data) if place < 0 else place
