"""Imports a folder of TensorBoard's event files. Each file is an attempt, so a restart replaces what it repeats."""

import dataclasses
import hashlib
import sys
import time
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c

from pooldeck.client.api import with_query
from pooldeck.importing.target import Target
from pooldeck.protocol import limits, media
from pooldeck.protocol.assembly import Assembly, is_metric_name
from pooldeck.protocol.batch import Batch, Ended, Envelope, encode
from pooldeck.protocol.masking import Masker
from pooldeck.protocol.names import one_line
from pooldeck.tensorboard import folders, following
from pooldeck.tensorboard.event_files import EventReader
from pooldeck.tensorboard.summaries import OTHER, PARAMS, SCALAR, Item

_NAMESPACE = uuid.UUID("7d1c1f0e-52a1-4c8e-9a3b-6f1f2f7e0b11")


@dataclasses.dataclass(frozen=True)
class _EventFile:
    path: Path
    placement: folders.Placement
    # These do not change when the file grows, or when its folder is moved.
    identity: str
    started_at: float


def _describe(path: Path, top: Path) -> _EventFile | None:
    reader, first = EventReader(google_crc32c.value), None
    with path.open("rb") as file:
        while first is None and (items := reader.read(file)) is not None:
            first = next(iter(items), None)
    if first is None:
        if reader.damaged_count:
            raise ValueError("it holds no readable event")
        return None
    placement = folders.place(path, top, first)
    identity = ascii([path.name, placement.name_of(first.tag), first.step, first.time])
    return _EventFile(path, placement, identity, first.time if 0 < first.time < 1e11 else path.stat().st_mtime)


def import_all(target: Target, top: Path, flow: str | None, only: Path | None = None) -> None:
    by_run = defaultdict(list)
    for path in [only] if only else folders.find(top, sys.maxsize):
        with target.isolated("event files", path):
            if found := _describe(path, top):
                by_run[found.placement.run_folder].append(found)
    for folder, files in by_run.items():
        # The run's own folder comes first, since the files of the others only join it.
        files.sort(key=lambda one: (one.path.parent != folder, one.started_at))
        run = {
            "run": str(uuid.uuid5(_NAMESPACE, f"{target.project} {files[0].identity}")),
            "flow": one_line(flow or top.name)[: limits.TITLE_CHARS] or "tensorboard",
        }
        name, problem_count = (
            folder.relative_to(top).as_posix() if folder != top else top.name,
            target.left_out["event files"],
        )
        for one in files:
            with target.isolated("event files", one.path):
                is_guest = one.path.parent != files[0].path.parent
                _Import(target, one, run, one.path.parent.name[-limits.TITLE_CHARS :] if is_guest else "").send(
                    name if one is files[0] else None
                )
        target.count("runs", target.left_out["event files"] - problem_count < len(files))


class _Import:
    def __init__(self, target: Target, file: _EventFile, run: dict[str, str], joined_name: str) -> None:
        self._target, self._file, self._run = target, file, run["run"]
        self._attempt = str(uuid.uuid5(uuid.UUID(self._run), file.identity))
        self._assembly, self._masker, self._names = Assembly(file.started_at), Masker(), {}  # type: ignore[var-annotated]
        opening = {
            **run,
            "attempt": self._attempt,
            "project": target.project,
            "host": "",
            "started_at": file.started_at,
        }
        opening |= {"joins": bool(joined_name), "joined_name": joined_name}
        self._receipt = target.call(lambda api: api.post("attempts/", sent_at=time.time(), **opening))

    def send(self, name: str | None) -> None:
        """The server keeps the offset that each batch reaches, so an import goes on where it was stopped."""
        reader, last_time, stored = (
            EventReader(google_crc32c.value),
            self._file.started_at,
            self._receipt.get("position", 0),
        )
        if name and not stored:
            self._assembly.describe(name=one_line(name)[-limits.TITLE_CHARS :], tags=["imported"])
        with self._file.path.open("rb") as file:
            while (items := reader.read(_Until(file, stored) if reader.offset < stored else file)) is not None:  # type: ignore[arg-type]
                last_time = max(last_time, *(item.time for item in items if item.time < 1e11), 0)
                self._count(items)
                if reader.offset > stored and self._target.api:
                    self._add(items)
                    self._flush(reader.offset)
            is_cut = file.seek(0, 2) > reader.offset
        self._target.lose(
            "damaged parts",
            f"{self._file.path}: some of its records are damaged or cut short.",
            reader.damaged_count + is_cut,
        )
        if not self._receipt.get("ended"):
            self._put(
                Batch(ended=Ended("exited", max(1, self._assembly.time_ms(last_time)) / 1000, 0)),
                max(stored, reader.offset),
            )

    def _count(self, items: list[Item]) -> None:
        others = [item for item in items if item.kind != SCALAR]
        self._target.count("points", len(items) - len(others))
        for item in others:
            if item.kind == OTHER:
                self._target.lose(
                    "values of other kinds",
                    f"{self._file.path}: {item.tag[:80]!r} is of a kind that Pooldeck cannot show.",
                )
            else:
                self._target.count("sets of parameters" if item.kind == PARAMS else "media")

    def _add(self, items: list[Item]) -> None:
        for item in items:
            name = self._names.get(item.tag) or self._names.setdefault(item.tag, self._file.placement.name_of(item.tag))
            if item.kind == SCALAR:
                self._assembly.point(name, item.step, item.time, item.value)
            elif item.kind == PARAMS:
                self._assembly.describe(params=following.masked_params(item.value, self._masker))
            elif item.kind != OTHER:
                with self._target.isolated("media", f"{self._file.path}: {name[:80]}"):
                    self._add_media(name, item)

    def _add_media(self, name: str, item: Item) -> None:
        if not is_metric_name(name):
            raise ValueError("its name is too long")
        if item.kind == media.IMAGE:
            self._upload(item, name=following.file_name(name), kind=media.IMAGE, step=item.step)
            return
        content = following.media_of(item, self._masker)
        if item.kind == media.AUDIO:
            self._upload(item, name=content.file, kind=media.ATTACHMENT)
        self._assembly.media(name, item.kind, item.step, item.time, content)

    def _upload(self, item: Item, **fields: Any) -> None:
        when = {"attempt": self._attempt, "elapsed_seconds": self._assembly.time_ms(item.time) / 1000}
        path = with_query(
            f"runs/{self._run}/artifacts/", sha256=hashlib.sha256(item.value).hexdigest(), **when, **fields
        )
        self._target.call(lambda api: api.upload(path, item.value, len(item.value)))

    def _flush(self, offset: int) -> None:
        batches = list(self._assembly.take()) or [Batch()]
        for batch in batches:
            self._target.lose("points", f"{self._file.path}: some names or steps are beyond the limits.", batch.dropped)
            self._put(batch, offset if batch is batches[-1] else self._receipt["position"])

    def _put(self, batch: Batch, offset: int) -> None:
        last = self._receipt.get("seq", 0)
        message = Envelope(self._attempt, last + 1, last).wrap(encode(batch))
        path = with_query(f"attempts/{self._attempt}/batches/", position=offset)
        self._receipt = self._target.call(lambda api: api.upload(path, message, len(message)))


@dataclasses.dataclass(frozen=True)
class _Until:
    """Shows a file as it was when an earlier import stopped, so that no slice has both old and new records."""

    file: BinaryIO
    end: int

    def seek(self, offset: int) -> None:
        self.file.seek(offset)

    def read(self, size: int) -> bytes:
        return self.file.read(max(0, min(size, self.end - self.file.tell())))
