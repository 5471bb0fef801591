"""Encodes PNG by hand, because a training environment may have no imaging library."""

import struct
import zlib
from typing import Any, Sequence

# PNG's colour types, by the number of channels.
COLOUR_TYPES = {1: 0, 3: 2, 4: 6}


def encode(frames: Sequence[Any], frames_per_second: float = 1) -> bytes:
    """Encode arrays of unsigned bytes with the axes row, column and channel. Several give an animated PNG."""
    height, width, channels = frames[0].shape
    parts = [(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, COLOUR_TYPES[channels], 0, 0, 0))]
    parts += [(b"acTL", struct.pack(">II", len(frames), 0))] * (len(frames) > 1)
    delay_ms = min(max(1, round(1000 / frames_per_second)), 65535)
    for index, pixels in enumerate(frames):
        data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels), 1)
        if len(frames) > 1:
            control = struct.pack(">IIIIIHHBB", max(0, 2 * index - 1), width, height, 0, 0, delay_ms, 1000, 0, 0)
            parts.append((b"fcTL", control))
        parts.append((b"fdAT", struct.pack(">I", 2 * index) + data) if index else (b"IDAT", data))
    parts.append((b"IEND", b""))
    chunks = (struct.pack(">I", len(d)) + tag + d + struct.pack(">I", zlib.crc32(tag + d)) for tag, d in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)
