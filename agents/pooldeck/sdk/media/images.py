"""Converts an array, a tensor, a PIL image or a figure to the bytes of an image file."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

from pooldeck.errors import PooldeckError
from pooldeck.protocol import png

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def content_of(image: Any) -> Path | bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, (str, os.PathLike)):
        return Path(image).expanduser()
    buffer = io.BytesIO()
    if hasattr(image, "savefig"):
        image.savefig(buffer, format="png")
    elif hasattr(image, "getbands"):
        (image if image.mode in _PNG_MODES else image.convert("RGB")).save(buffer, format="PNG", compress_level=1)
    elif hasattr(image, "shape"):
        return png.encode([_as_bytes(_channels_last(as_array(image)))])
    else:
        raise PooldeckError(
            f"A {type(image).__name__} is no image. Give an array, a tensor, a PIL image, a figure or a path."
        )
    return buffer.getvalue()


def is_batch(image: Any) -> bool:
    return isinstance(image, (list, tuple)) or len(getattr(image, "shape", ())) == 4


def animation(frames: Any, frames_per_second: float) -> bytes:
    import numpy as np

    # All frames are scaled together, or the brightness would flicker.
    return png.encode(_as_bytes(np.stack([_channels_last(as_array(frame)) for frame in frames])), frames_per_second)


def as_array(values: Any) -> Any:
    import numpy as np  # A user who has an array has NumPy.

    if hasattr(values, "detach"):
        # NumPy has no bfloat16.
        values = (values.float() if values.is_floating_point() else values).detach().cpu().numpy()
    return np.asarray(values)


def _channels_last(given: Any) -> Any:
    pixels = given
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    elif pixels.ndim == 3 and pixels.shape[2] not in png.COLOUR_TYPES:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in png.COLOUR_TYPES or not pixels.size:
        raise PooldeckError(f"An image is H×W, H×W×C or C×H×W, with 1, 3 or 4 channels; this is {given.shape}.")
    return pixels


def _as_bytes(pixels: Any) -> Any:
    import numpy as np

    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= (255 if pixels.dtype.kind in "iu" else 1):
        low, high = 0, 255 if pixels.dtype.kind in "iu" else 1
    return ((values - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)
