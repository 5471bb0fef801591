"""The wheel that nodes install, packed from the running server's own files, from a checkout too."""

import base64
import functools
import hashlib
import importlib.metadata
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from django.conf import settings

import pooldeck
import pooldeck_server

FILE_NAME = f"pooldeck-{pooldeck.__version__}-py3-none-any.whl"
_INFO = f"pooldeck-{pooldeck.__version__}.dist-info"
_WHEEL = b"Wheel-Version: 1.0\nGenerator: pooldeck\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _files() -> Iterator[tuple[str, bytes]]:
    folders = {
        "pooldeck": Path(pooldeck.__file__).parent,
        "pooldeck_server": Path(pooldeck_server.__file__).parent,
        "pooldeck_server/templates": settings.ASSET_DIR / "templates",
        "pooldeck_server/static": settings.ASSET_DIR / "static",
    }
    for prefix, folder in folders.items():
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                yield f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes()
    installed = importlib.metadata.distribution("pooldeck")
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        yield f"{_INFO}/{name}", (installed.read_text(name) or "").encode()
    yield f"{_INFO}/WHEEL", _WHEEL


@functools.cache
def build() -> bytes:
    buffer, record = io.BytesIO(), []
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in dict(_files()).items():
            wheel.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
            record.append(f"{name},sha256={digest},{len(content)}\n")
        wheel.writestr(f"{_INFO}/RECORD", "".join(record) + f"{_INFO}/RECORD,,\n")
    return buffer.getvalue()
