"""Reads Protocol Buffers without their schema or a library, since tasks have only the standard library."""

import struct
from typing import Any, Dict, List, Tuple

from pooldeck.protocol.records import Malformed

_FIXED_BYTES = {1: 8, 5: 4}


def varint(data: bytes, at: int) -> Tuple[int, int]:
    """Return a signed 64-bit number, and the place after it."""
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number - (1 << 64) * (number >= 1 << 63), at + count + 1
    raise Malformed("a number is cut short")


class Message:
    """Has a message's fields by their numbers. The caller must know each one's type."""

    def __init__(self, data: bytes) -> None:
        self._fields: Dict[int, List[Any]] = {}
        at = 0
        while at < len(data):
            key, at = (data[at], at + 1) if data[at] < 0x80 else varint(data, at)
            value: Any
            if key & 7 == 0:
                value, at = varint(data, at)
            else:
                size, at = varint(data, at) if key & 7 == 2 else (_FIXED_BYTES.get(key & 7, -1), at)
                if not 0 <= size <= len(data) - at:
                    raise Malformed("a field is cut short")
                value, at = data[at : at + size], at + size
            self._fields.setdefault(key >> 3, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def integer(self, number: int) -> int:
        return next((one for one in reversed(self._fields.get(number, ())) if isinstance(one, int)), 0)

    def all_bytes(self, number: int) -> List[bytes]:
        return [one for one in self._fields.get(number, ()) if isinstance(one, bytes)]

    def raw(self, number: int) -> bytes:
        return b"".join(self.all_bytes(number)[-1:])

    def text(self, number: int) -> str:
        return self.raw(number).decode(errors="replace")

    def texts(self, number: int) -> List[str]:
        return [one.decode(errors="replace") for one in self.all_bytes(number)]

    def floats(self, number: int, code: str = "d") -> List[float]:
        """Return a repeated field's numbers, packed or not. `code` is that of `struct`."""
        return unpacked(b"".join(self.all_bytes(number)), code)

    def integers(self, number: int) -> List[int]:
        found = [one for one in self._fields.get(number, ()) if isinstance(one, int)]
        packed, at = b"".join(self.all_bytes(number)), 0
        while at < len(packed):
            value, at = varint(packed, at)
            found.append(value)
        return found

    def child(self, number: int) -> "Message":
        return Message(self.raw(number))

    def children(self, number: int) -> "List[Message]":
        return list(map(Message, self.all_bytes(number)))


def unpacked(data: bytes, code: str) -> List[Any]:
    count = len(data) // struct.calcsize(f"<{code}")
    return list(struct.unpack_from(f"<{count}{code}", data))
