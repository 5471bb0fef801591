"""Recognises the files that browsers show by their first bytes, since a name may be missing or wrong."""

import re

from pooldeck.protocol.media import AUDIO, IMAGE, VIDEO

_ANIMATED = {".png": rb"\x89PNG", ".gif": b"GIF8", ".webp": b"RIFF....WEBP"}
_STARTS = {
    IMAGE: {
        **_ANIMATED,
        ".jpg": rb"\xff\xd8\xff",
        # Text may also start with "BM", so the size of the header is checked too.
        ".bmp": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
        ".svg": rb"[\xef\xbb\xbf\s]*(<svg|(<\?xml|<!DOCTYPE svg).*<svg)",
    },
    AUDIO: {
        ".wav": b"RIFF....WAVE",
        ".mp3": rb"ID3|\xff[\xe0-\xff]",
        ".ogg": b"OggS",
        ".flac": b"fLaC",
        ".m4a": b"....ftyp",
        ".webm": rb"\x1a\x45\xdf\xa3",
    },
    VIDEO: {**_ANIMATED, ".mp4": b"....ftyp", ".webm": rb"\x1a\x45\xdf\xa3", ".ogv": b"OggS"},
}
MEDIA_TYPES = {
    **{f".{name}": f"image/{name}" for name in ("png", "gif", "webp", "bmp")},
    **{f".{name}": f"audio/{name}" for name in ("wav", "ogg", "flac")},
    ".jpg": "image/jpeg",
    ".svg": "image/svg+xml",
    ".mp3": "audio/mpeg",
    ".m4a": "audio/mp4",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
    ".ogv": "video/ogg",
}


def suffix_of(head: bytes, kind: str) -> str:
    """Return the suffix for an image, audio or video, or an empty string."""
    return next((suffix for suffix, start in _STARTS[kind].items() if re.match(start, head, re.DOTALL)), "")
