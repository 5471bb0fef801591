"""Splits an event file into records. Each is a length, its checksum, an event, and that one's checksum."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable
from typing import BinaryIO

from pooldeck.protocol import limits
from pooldeck.protocol.protobuf import varint
from pooldeck.protocol.records import Malformed
from pooldeck.tensorboard.summaries import SCALAR, Item, items_of

SLICE_BYTES = limits.MIB // 2
RECORD_BYTES = 256 * limits.MIB
_HEAD, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_DOUBLE, _FLOAT = struct.Struct("<d").unpack, struct.Struct("<f").unpack
# Nearly all records are one scalar with a short tag. This reads them several times as fast as `items_of`.
_ONE_SCALAR = re.compile(
    rb"\t(.{8})(?:\x10([\x80-\xff]{0,9}[\0-\x7f]))?\*(.)\n(.)\n(.)(.*)\x15(.{4})", re.DOTALL
).fullmatch
# A length below 2³² ends in four zeros, which finds the places where a record may start.
_MAY_START = re.compile(rb"(?=.{4}\0{4})(?!\0{8})", re.DOTALL)


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith((".profile-empty", ".sagemaker-uploaded"))


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    return crc ^ 0xFFFFFFFF


def masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def _length_in(head: bytes) -> int | None:
    """Return the length of the record that begins with these 12 bytes, or None if none does."""
    length, checksum = _HEAD.unpack(head)
    return length if length <= RECORD_BYTES and masked(crc32c(head[:8])) == checksum else None


@functools.lru_cache(maxsize=4096)
def _step_in(data: bytes | None) -> int:
    return varint(data, 0)[0] if data else 0


class EventReader:
    """Reads on from where it stopped, so a file may still be growing.

    `crc` checks each event. Without it only the lengths are checked, since pure Python would be too slow for more.
    """

    def __init__(self, crc: Callable[[bytes], int] | None = None) -> None:
        self.offset = 0
        self.damaged_count = 0
        self._crc = crc
        self._plugins: dict[str, str] = {}
        self._is_in_damage = False

    def read(self, file: BinaryIO) -> list[Item] | None:
        """Return the items of the next slice, or None if no whole record is left."""
        file.seek(self.offset)
        data = file.read(SLICE_BYTES)
        if len(data) >= 12 and (length := _length_in(data[:12])) and length + 16 > len(data):
            data += file.read(length + 16 - len(data))
        items: list[Item] = []
        at = 0
        while at + 12 <= len(data):
            if (length := _length_in(data[at : at + 12])) is None:
                self._note_damage()
                found = _MAY_START.search(data, at + 1)
                at = found.start() if found else len(data) - 11
            elif at + length + 16 > len(data):
                break
            else:
                self._decode(data[at + 12 : at + 12 + length], _CHECKSUM.unpack_from(data, at + 12 + length)[0], items)
                at += length + 16
        self.offset += at
        return items if at else None

    def _note_damage(self) -> None:
        self.damaged_count += not self._is_in_damage
        self._is_in_damage = True

    def _decode(self, record: bytes, checksum: int, items: list[Item]) -> None:
        if self._crc and masked(self._crc(record)) != checksum:
            self._note_damage()
            return
        self._is_in_damage = False
        if found := _ONE_SCALAR(record):
            time, step, summary_size, value_size, tag_size, tag, value = found.groups()
            if summary_size[0] - 9 == value_size[0] - 7 == tag_size[0] == len(tag) < 119:
                items.append(
                    Item(
                        SCALAR,
                        tag.decode(errors="replace"),
                        _step_in(step),
                        _DOUBLE(time)[0],
                        _FLOAT(value)[0],
                    )
                )
                return
        try:
            items += items_of(record, self._plugins)
        except Malformed:
            self._note_damage()
