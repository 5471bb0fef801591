"""Converts audio, video and HTML to the content of a file that browsers can show."""

from __future__ import annotations

import io
import os
import wave
from pathlib import Path
from typing import Any

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, media
from pooldeck.protocol.file_types import suffix_of
from pooldeck.sdk import secrets
from pooldeck.sdk.media import images, kinds


def file_of(value: kinds.Media) -> tuple[str, Path | bytes, str]:
    """Return the kind, the content and the suffix."""
    if isinstance(value, kinds.Html):
        return media.HTML, _html(value.html), ".html"
    if isinstance(value, kinds.Image):
        kind, content = media.IMAGE, images.content_of(value.image)
    elif isinstance(value, kinds.Audio):
        kind, content = media.AUDIO, _file(value.audio) or _wave(value.audio, value.sample_rate)
    elif isinstance(value, kinds.Video):
        kind, content = media.VIDEO, _file(value.video) or images.animation(value.video, value.fps)
    else:
        raise PooldeckError(f"A table's cell cannot hold a {type(value).__name__}.")
    _check_size(kind, len(content) if isinstance(content, bytes) else content.stat().st_size, media.CLIP_BYTES)
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        if suffix := suffix_of(file.read(1024), kind):
            return kind, content, suffix
    raise PooldeckError(f"This {kind} is in no format that browsers show, so it is left out. Use `log_file`.")


def _check_size(kind: str, size_bytes: int, most: int) -> None:
    if size_bytes > most:
        raise PooldeckError(f"This {kind} is over {most // limits.MIB:,} MB, so it is left out. Use `log_file`.")


def _file(given: Any) -> Path | bytes | None:
    if isinstance(given, (str, os.PathLike)):
        return Path(given).expanduser()
    return given.getvalue() if isinstance(given, io.BytesIO) else given if isinstance(given, bytes) else None


def _html(given: Any) -> bytes:
    if isinstance(given, os.PathLike):
        _check_size("page", Path(given).stat().st_size, media.HTML_BYTES)
        given = Path(given).read_text("utf-8-sig", "replace")
    render = getattr(given, "to_html", None) or getattr(given, "_repr_html_", None)
    content = secrets.masker.code(render() if render else str(given)).encode(errors="replace")
    _check_size("page", len(content), media.HTML_BYTES)
    return content


def _wave(given: Any, sample_rate: int | None) -> bytes:
    import numpy as np

    if not sample_rate:
        raise PooldeckError("Audio samples need their rate, such as `sample_rate=16000`.")
    samples = np.atleast_1d(images.as_array(given).squeeze())
    # Torch puts the channels first, and other libraries last.
    samples = samples[:, None] if samples.ndim == 1 else samples.T if len(samples) < samples.shape[1] else samples
    if samples.ndim != 2 or samples.shape[1] > 8:
        raise PooldeckError(f"Audio is one clip with up to 8 channels; this has the shape {samples.shape}.")
    if samples.dtype != np.int16:
        values = np.nan_to_num(samples.astype(np.float64), posinf=0, neginf=0)
        samples = (values * (32767 / max(1.0, np.abs(values).max(initial=0)))).round()
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((samples.shape[1], 2, int(sample_rate), 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return buffer.getvalue()
