"""Follows the event files that a script writes while it runs, and puts what they hold into its outbox."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from pooldeck.client import systems
from pooldeck.delivery.outbox import files, layout
from pooldeck.delivery.outbox.writer import OutboxWriter, points_packer
from pooldeck.protocol import file_types, limits, media
from pooldeck.protocol.assembly import is_metric_name
from pooldeck.protocol.masking import MASK, Masker
from pooldeck.protocol.records import storable
from pooldeck.tensorboard import folders
from pooldeck.tensorboard.event_files import EventReader
from pooldeck.tensorboard.summaries import OTHER, PARAMS, SCALAR, Item

# A script that follows its own files leaves this mark in its task's outbox, so that the supervisor does not.
OWN_MARK = "follows-tensorboard"
READ_EVERY_SECONDS = 0.5
SEARCHED_ENTRIES = 100_000
FOLLOWED_FILES = 1000
# A search waits this many times as long as the last one took, and at least a second.
_SEARCH_PAUSE = 200
# A file server's clock may be this far behind this machine's.
_CLOCK_MARGIN_SECONDS = 60


class _Followed:
    def __init__(self, top: Path, is_new: bool) -> None:
        self.top, self.is_new, self.reader = top, is_new, EventReader()
        self.placement: folders.Placement | None = None


class Follower:
    """Calls `deliver` on its own thread, so that a hung disk stalls nothing else.

    Events from before its start are left out, and so are files that `owner` does not own.
    """

    def __init__(self, tops: Sequence[Path], deliver: Callable[[list[Item]], None], owner: int | None = None) -> None:
        self._tops, self._deliver, self._owner = tops, deliver, owner
        self._since = time.time()
        self._files: dict[Path, _Followed] = {}
        self._first_run: Path | None = None
        self._is_over = threading.Event()
        self.thread = threading.Thread(target=self._follow, daemon=True, name="pooldeck-tensorboard")

    def stop(self) -> None:
        """Have the thread read what is left, and end."""
        self._is_over.set()

    def _follow(self) -> None:
        search_at = 0.0
        while True:
            is_last = self._is_over.wait(READ_EVERY_SECONDS if self._files else max(1.0, search_at - time.monotonic()))
            if is_last or time.monotonic() >= search_at:
                began = time.monotonic()
                self._search()
                search_at = time.monotonic() + min(60.0, max(1.0, _SEARCH_PAUSE * (time.monotonic() - began)))
            for path, followed in self._files.items():
                with contextlib.suppress(OSError):
                    self._read(path, followed)
            if is_last:
                return

    def _search(self) -> None:
        for top in self._tops:
            for path in (path for path in folders.find(top, SEARCHED_ENTRIES) if path not in self._files):
                with contextlib.suppress(OSError):
                    if (
                        len(self._files) < FOLLOWED_FILES
                        and path.lstat().st_mtime > self._since - _CLOCK_MARGIN_SECONDS
                    ):
                        self._files[path] = _Followed(top, _second_in_name(path) > self._since)

    def _read(self, path: Path, followed: _Followed) -> None:
        with self._open(path) as file:
            while (items := followed.reader.read(file)) is not None:
                if items and followed.placement is None:
                    followed.placement = folders.place(path, followed.top, items[0])
                # A script may give its events any time, so all of a new file counts.
                if items := items if followed.is_new else [item for item in items if item.time >= self._since]:
                    self._deliver(self._named(items, followed))

    def _open(self, path: Path) -> BinaryIO:
        file = os.fdopen(
            os.open(
                path,
                os.O_RDONLY | systems.PLAIN_FILE,
            ),
            "rb",
        )
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or self._owner not in (None, status.st_uid):
            file.close()
            raise PermissionError(path)
        return file

    def _named(self, items: list[Item], followed: _Followed) -> list[Item]:
        """If a script writes several runs, the later ones get their folders in front of their names."""
        assert followed.placement is not None
        folder = followed.placement.run_folder
        self._first_run = self._first_run or folder
        prefix = "" if folder == self._first_run else f"{folder.relative_to(followed.top).as_posix()}/".lstrip("./")
        named = [item._replace(tag=prefix + followed.placement.name_of(item.tag)) for item in items]
        return [
            item._replace(value={prefix[:-1]: item.value}) if prefix and item.kind == PARAMS else item for item in named
        ]


def _second_in_name(path: Path) -> int:
    found = re.search(r"tfevents\.([0-9]{1,12})\.", path.name)
    return int(found[1]) if found else 0


def masked_params(params: dict[str, Any], masker: Masker) -> dict[str, Any]:
    def plain(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return masked_params(value, masker)
        if isinstance(value, str):
            return MASK if masker.learn(name, value) else storable(masker.text(value))
        return value if math.isfinite(value) else json.dumps(value)

    return {storable(name): plain(name, value) for name, value in params.items()}


def media_of(item: Item, masker: Masker) -> Any:
    """Return the content of the item's record. A clip's names the attachment that the caller must store."""
    if item.kind == media.TEXT:
        return media.Text(storable(masker.code(item.value))[: media.TEXT_CHARS], is_markdown=True)
    if item.kind == media.AUDIO:
        return media.Clip(
            hashlib.sha256(item.value).hexdigest()[:24] + (file_types.suffix_of(item.value[:64], media.AUDIO) or ".wav")
        )
    return item.value


def write(writer: OutboxWriter, items: list[Item], masker: Masker, prefix: str = "") -> None:
    """An item that cannot be written is counted, as any lost record is."""
    now_us, now = layout.now_us(), time.time()
    for item in items:
        name, at_us = prefix + item.tag, now_us - (int(min(now - item.time, 1e6) * 1e6) if item.time < now else 0)
        with contextlib.suppress(OSError):
            if item.kind == PARAMS:
                writer.note("description", {"params": masked_params(item.value, masker), "defers": True})
            elif item.kind == OTHER:
                continue
            elif not is_metric_name(name) or abs(item.step) > limits.INTEGER:
                writer.note("dropped", 1)
            elif item.kind == SCALAR:
                pack, tail = points_packer([name])
                writer.append(pack(layout.METRICS, 1, at_us, item.step, item.value) + tail, 1)
            elif item.kind == media.IMAGE:
                files.stage(writer.folder, files.Label(file_name(name), media.IMAGE, at_us, item.step), item.value)
            else:
                content = media_of(item, masker)
                if item.kind == media.AUDIO:
                    files.stage(writer.folder, files.Label(content.file, media.ATTACHMENT, at_us), item.value)
                writer.media({"name": name, "kind": item.kind, "step": (item.step, False, 0), "content": content})


def file_name(tag: str) -> str:
    return "/".join(part for part in tag.split("/") if part.strip(".")) or "image"
