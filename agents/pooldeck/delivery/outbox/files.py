"""Keeps files and images in an outbox. Each has a content file, and then a label that marks it as complete."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from pooldeck.delivery.outbox import layout
from pooldeck.protocol import limits

# This much disk is left free for the script's own checkpoints.
SPARE_DISK_BYTES = limits.GIB // 4


@dataclass(frozen=True)
class Label:
    name: str
    kind: str
    logged_us: int
    step: Optional[int] = None  # noqa: UP045 (read at run time, on Python 3.8)
    step_is_counted: bool = False
    caption: str = ""
    # The lowest step that a counted step may become.
    floor: int = 0
    # The name to use if a file from another folder or process already has `name`.
    full_name: str = ""
    # The content's size, which shows whether a power cut has truncated it.
    size_bytes: int = 0


def stage(folder: Path, label: Label, source: Path | bytes, is_final: bool = False) -> Path:
    """Copy a file into the outbox, since a script may overwrite it before it is sent. A final file is hard-linked.

    Return the label's path, which exists until the file is delivered.
    """
    size_bytes = len(source) if isinstance(source, bytes) else source.stat().st_size
    if size_bytes > limits.FILE_BYTES:
        raise OSError(errno.EFBIG, f"It is over {limits.FILE_BYTES // limits.GIB} GB")
    content = folder / f"{layout.now_us():020}-{os.getpid()}-{threading.get_ident()}.content"
    draft = content.with_suffix(".draft")
    try:
        if is_final and isinstance(source, Path):
            with contextlib.suppress(OSError):  # The source may be on another disk.
                os.link(source, content)
        if not content.exists():
            _copy(source, content, size_bytes)
        draft.write_text(json.dumps({**dataclasses.asdict(label), "size_bytes": content.stat().st_size}))
        draft.rename(content.with_suffix(".label"))
    except BaseException:
        discard(content)
        raise
    return content.with_suffix(".label")


def _copy(source: Path | bytes, content: Path, size_bytes: int) -> None:
    if size_bytes + SPARE_DISK_BYTES > shutil.disk_usage(content.parent).free:
        raise OSError(errno.ENOSPC, f"The disk of {content.parent} has no room for a copy")
    if isinstance(source, bytes):
        content.write_bytes(source)
    else:
        shutil.copyfile(source, content)


def waiting(folder: Path) -> list[Path]:
    """Return the labels of the files that wait to be sent, oldest first."""
    return sorted(path for path in folder.glob("*.label") if path.is_file())


def discard(path: Path) -> None:
    for suffix in (".label", ".draft", ".content"):
        path.with_suffix(suffix).unlink(missing_ok=True)
