"""Translates the values in W&B's history that are no numbers. Their files come by another way, before or after."""

import json
import re
from functools import partial
from typing import Any

from django.db.models import Exists, OuterRef

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, media, tables
from pooldeck.protocol.assembly import Assembly, is_metric_name
from pooldeck.protocol.masking import Masker
from pooldeck.protocol.records import Malformed, load, storable
from pooldeck_server.integrations.trackers import describing, files, recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import field
from pooldeck_server.integrations.wandb.calls import Json
from pooldeck_server.integrations.wandb.models import WaitingMedia
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.media.selectors import attachments

_CLIPS = {"audio-file": media.AUDIO, "video-file": media.VIDEO, "html-file": media.HTML}
_LISTS = {"audio": "audio", "videos": "videos", "html": "html"}
_IN_ARTIFACT = re.compile(r"wandb-client-artifact://([^/:]+)/(.+)")
# Files below these folders belong to media that Pooldeck shows. Others, such as 3D objects, are the run's plain files.
FOLDERS = ("media/images/", "media/audio/", "media/videos/", "media/html/", "media/table/")


def folder_of(client_id: str) -> str:
    """Return where the files of a table's artifact lie among the run's attachments."""
    return f"tables/{client_id[:32]}"


class Collector:
    def __init__(self, client_run: ClientRun, assembly: Assembly, masker: Masker) -> None:
        self._client_run, self._assembly, self._masker = client_run, assembly, masker
        self._waiting: list[WaitingMedia] = []

    def add(self, name: str, step: int, at: float, value: Any) -> None:
        try:
            if not is_metric_name(name):
                raise Malformed("no name")
            self._add(name, step, at, value)
        except (PooldeckError, Malformed, TypeError, ArithmeticError):
            self._assembly.drop()

    def _text(self, text: Any, most: int) -> str:
        return storable(self._masker.code(str(text or "")))[:most]

    def _add(self, name: str, step: int, at: float, value: Any) -> None:
        kind = field(value, "_type", str, "")
        wait = partial(WaitingMedia, client_run=self._client_run, step=step, time=at)
        if not kind:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            self._assembly.media(name, media.TEXT, step, at, media.Text(self._text(text, media.TEXT_CHARS)))
        elif kind == "histogram":
            self._assembly.media(name, media.HISTOGRAM, step, at, _histogram(value))
        elif kind in _CLIPS:
            clip = media.Clip(_path(value), self._text(value.get("caption"), limits.CAPTION_CHARS))
            self._assembly.media(name, _CLIPS[kind], step, at, clip)
        elif kind in _LISTS:
            for index, one in enumerate(field(value, _LISTS[kind], list)[: media.IMAGES_IN_LIST]):
                if field(one, "_type", str) in _CLIPS:
                    self._add(f"{name}/{index}", step, at, one)
        elif kind == "image-file":
            caption = self._text(value.get("caption"), limits.CAPTION_CHARS)
            self._waiting.append(wait(kind=media.IMAGE, name=name, path=_path(value), caption=caption))
        elif kind == "images/separated":
            captions = field(value, "captions", list, [])
            for index, path in enumerate(field(value, "filenames", list)[: media.IMAGES_IN_LIST]):
                caption = self._text(captions[index] if index < len(captions) else "", limits.CAPTION_CHARS)
                self._waiting.append(
                    wait(kind=media.IMAGE, name=f"{name}/{index}", path=_path({"path": path}), caption=caption)
                )
        elif kind.endswith("table-file"):
            whole = _IN_ARTIFACT.fullmatch(field(value, "artifact_path", str, "")[:2000])
            path = f"{folder_of(whole[1])}/{whole[2]}" if whole else _path(value)
            self._waiting.append(wait(kind=media.TABLE, name=name, path=path, fallback_path=_path(value)))
        elif not value.get("path"):
            self._assembly.drop()

    def save(self) -> None:
        WaitingMedia.objects.bulk_create(self._waiting)


def _path(value: Json) -> str:
    return field(value, "path", str).replace("\\", "/")[: limits.FILE_NAME_CHARS]


def _histogram(value: Json) -> media.Histogram:
    counts, edges = field(value, "values", list), value.get("bins")
    if edges is None:
        packed = field(value, "packedBins", dict)
        edges = [field(packed, "min", float), field(packed, "min", float) + field(packed, "size", float) * len(counts)]
    checked = load(media.Histogram, {"counts": counts, "edges": edges})
    return media.Histogram.of_bins(checked.counts, checked.all_edges())


def settle(caller: Caller, client_run: ClientRun, is_last: bool = False) -> None:
    """Show the images and tables whose files have come. Call this outside a transaction, after either has changed."""
    arrived = Artifact.objects.filter(run=client_run.run_id, kind=Artifact.Kind.MEDIA, step=None)
    is_ready = Exists(arrived.filter(name=OuterRef("path")))
    for one in client_run.waiting_media.filter(
        is_ready | Exists(arrived.filter(name=OuterRef("fallback_path"))) if is_last else is_ready
    ):
        found = attachments(client_run.run_id, [one.path, one.fallback_path])
        blob, table = (found.get(one.path) or found[one.fallback_path]).blob, None
        try:
            if one.kind == media.IMAGE:
                files.add_image(caller, client_run.run, one.name, one.step, blob, one.caption)
                WaitingMedia.objects.filter(pk=one.pk).delete()
                continue
            cells = (
                partial(_cell, "/".join(one.path.split("/")[:2]))
                if one.path in found and one.path != one.fallback_path
                else lambda _: None
            )
            table = files.add_table(caller, client_run.run, blob, describing.masker_for(client_run), cells)
        except PooldeckError as error:
            if getattr(error, "status", 400) >= 500:
                raise
        recording.write(client_run, partial(_record, one, table))


def _cell(folder: str, cell: Any) -> tables.Attached | None:
    kind = cell.get("_type") if isinstance(cell, dict) and isinstance(cell.get("path"), str) else None
    own = media.IMAGE if kind == "image-file" else _CLIPS.get(str(kind))
    return tables.Attached(own, f"{folder}/{cell['path']}") if own else None


def _record(one: WaitingMedia, table: media.Table | None, client_run: ClientRun) -> None:
    # Two requests may have found it ready. Only the one that removes it stores it.
    if WaitingMedia.objects.filter(pk=one.pk).delete()[0]:
        assembly = recording.assembly_for(client_run)
        if table:
            assembly.media(one.name, media.TABLE, one.step, one.time, table)
        else:
            assembly.drop()
        recording.store(client_run, *assembly.take())
