"""The disk format of outboxes and spools: checksummed records, appended to numbered segment files.

A position names a place among them. It is a segment's number × 2³², plus an offset in that segment.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
import time
from os import SEEK_CUR, lseek, write
from pathlib import Path
from typing import BinaryIO, Iterator
from zlib import crc32

from pooldeck.client import systems
from pooldeck.protocol import limits

# A record that starts past this offset is void. Its writer notices that, and repeats it in a later segment.
# This rule lets many processes share a segment, and move on to the next one, without a lock.
SEGMENT_BYTES = 16 * limits.MIB
MAX_SEGMENTS = 640
SPAN = 2**32

# The last byte is the version. A later version keeps the frame, so that this reader can pass its records on.
MAGIC = b"\xf7PD1"
FRAME = struct.Struct("<4sII")  # The magic, the payload's length and its CRC-32.

_ANY_VERSION = MAGIC[:-1]
_pack_frame = FRAME.pack
# The longer reads are for one large record, or for finding the record after a torn one.
_READ_SIZES = (limits.MIB // 16, limits.MIB // 2, 4 * limits.MIB, 32 * limits.MIB)
# While the folder is full, listing it again for every record would cost more than writing did.
_FULL_PAUSE_SECONDS = 1.0


class Segments:
    """The segment files in one folder, as an outbox has them. `spool.Spool` changes what differs for a spool."""

    DIGITS, SUFFIX = 8, ".records"
    # A task may put anything in its outbox, so a segment that cannot be read counts as damage.
    DAMAGE: type[OSError] = OSError

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, number: int) -> Path:
        return self.folder / f"{number:0{self.DIGITS}}{self.SUFFIX}"

    def numbers(self) -> list[int]:
        """List the segments. Readers poll this, and `Path.glob` would take five times as long."""
        try:
            names = os.listdir(self.folder)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []
        stems = (name[: self.DIGITS] for name in names if name[self.DIGITS :] == self.SUFFIX)
        return sorted(int(stem) for stem in stems if stem.isascii() and stem.isdecimal())

    def discard_before(self, position: int) -> None:
        for number in self.numbers():
            if number < position // SPAN:
                with contextlib.suppress(OSError):
                    self.path(number).unlink()

    def records(self, position: int) -> Iterator[tuple[int, bytes]]:
        """Yield each record from `position` on, as the position after it and its payload.

        An empty payload stands for a stretch that was skipped, because it is damaged or already deleted.
        """
        while True:
            # Listed before the read: once a later segment exists, this one has every record that it ever will.
            later = [number for number in self.numbers() if number > position // SPAN]
            for start, end, payload in self._read_segment(*divmod(position, SPAN)):
                if start > position:
                    yield start, b""
                yield end, payload
                position = end
            if not later:
                return
            if position % SPAN < SEGMENT_BYTES:
                yield later[0] * SPAN, b""
            position = later[0] * SPAN

    def find_records(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """Yield each whole record's start, end and payload. Skip what a full disk or a power cut has torn."""
        start = data.find(_ANY_VERSION)
        while start >= 0:
            end, payload = record_at(data, start)
            if payload:
                yield start, end, payload
            start = data.find(_ANY_VERSION, end if payload else start + 1)

    def _read_segment(self, number: int, offset: int) -> Iterator[tuple[int, int, bytes]]:
        with contextlib.suppress(self.DAMAGE), open_owned_file(self.path(number)) as file:
            sizes = iter(_READ_SIZES)
            while size := next(sizes, 0):
                file.seek(offset)
                data, base, end = file.read(size), number * SPAN + offset, 0
                for start, end, payload in self.find_records(data):
                    if offset + start >= SEGMENT_BYTES:
                        return
                    yield base + start, base + end, payload
                if len(data) < size:
                    return
                if end:
                    offset, sizes = offset + end, iter(_READ_SIZES)


def record_at(data: bytes, start: int) -> tuple[int, bytes]:
    """Return the end and the payload of the record that starts there. The payload is empty if no whole one does.

    The payload of another version keeps its magic in front, so that it is not taken for a known kind of record.
    """
    if start + FRAME.size <= len(data):
        magic, length, checksum = FRAME.unpack_from(data, start)
        end = start + FRAME.size + length
        if (
            end <= len(data)
            and magic.startswith(_ANY_VERSION)
            and crc32(payload := data[end - length : end]) == checksum
        ):
            return end, payload if magic == MAGIC else magic + payload
    return start, b""


class SegmentWriter:
    """Appends records to the newest segment. Several processes may each have one, but threads must take turns."""

    def __init__(self, segments: Segments, first_number: int = 0, is_alone: bool = False) -> None:
        """With `is_alone`, this is the folder's only writer, so it can truncate a record that a full disk tore."""
        self._segments, self._number, self._is_alone = segments, first_number, is_alone
        self._descriptor: int | None = None
        self._full_until = 0.0

    def append(self, payload: bytes, over_limit: bool = False) -> None:
        """Append a record, or raise OSError. Every `log` call comes here, so it must stay cheap."""
        record = _pack_frame(MAGIC, len(payload), crc32(payload)) + payload
        while True:
            descriptor = self._open_newest(over_limit) if self._descriptor is None else self._descriptor
            written = write(descriptor, record)
            start = lseek(descriptor, 0, SEEK_CUR) - written
            if written < len(record):
                if self._is_alone:
                    os.ftruncate(descriptor, start)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if start < SEGMENT_BYTES:
                return
            self.close()
            self._number += 1

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open_newest(self, over_limit: bool) -> int:
        while over_limit or time.monotonic() >= self._full_until:
            numbers = self._segments.numbers()
            self._number = max([self._number, *numbers])
            if len(numbers) >= MAX_SEGMENTS and not over_limit:
                self._full_until = time.monotonic() + _FULL_PAUSE_SECONDS
                break
            descriptor = systems.open_to_append(self._segments.path(self._number))
            # If this process was paused just now, it may have recreated a segment that is already delivered.
            if max(self._segments.numbers(), default=0) <= self._number:
                self._descriptor = descriptor
                return descriptor
            os.close(descriptor)
        raise OSError(errno.EDQUOT, "Too much is waiting for the server")


def open_owned_file(path: Path) -> BinaryIO:
    """Open only a plain file of the folder's owner. A supervisor may be root, and its task may plant links."""
    foreign = FileNotFoundError(errno.ENOENT, "Not a file of this outbox", str(path))
    if path.is_symlink():
        raise foreign
    descriptor = os.open(path, os.O_RDONLY | systems.PLAIN_FILE)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or path.parent.stat().st_uid not in (status.st_uid, systems.user_id()):
        os.close(descriptor)
        raise foreign
    return os.fdopen(descriptor, "rb")
