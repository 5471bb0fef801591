"""Serves `mlflow-artifacts:` addresses, which lead to the files of a run, a logged model or a registry's version."""

import contextlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

from django.db.models import Q, QuerySet
from django.utils import timezone

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, media
from pooldeck_server.core.errors import NotFound, Refused, or_not_found
from pooldeck_server.integrations.mlflow import logged_models, reading
from pooldeck_server.integrations.mlflow.calls import Call, Json
from pooldeck_server.integrations.trackers import describing, files, recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.team.audit import recording as audit
from pooldeck_server.tracking.files import actions
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.registry import actions as registry_actions
from pooldeck_server.tracking.registry import selectors as registry
from pooldeck_server.tracking.registry.models import Version
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage.models import Blob

_ADDRESS = re.compile(
    r"/*(?:registry/(\d{1,18})|[^/]+/models/([^/]+)|[^/]+/([^/]+))/artifacts(?:/+(.*?))?/*", re.DOTALL
)
_STEPPED_IMAGE = re.compile(r"images/(.+?)([+%])step\2(-?\d{1,15})\2timestamp\2[^/]*\.png")


@dataclass(frozen=True)
class Place:
    # This is relative to the run's files, or to the version's.
    path: str
    run: Run | None = None
    client_run: ClientRun | None = None
    version: Version | None = None

    def artifacts(self) -> QuerySet[Artifact]:
        """Return the file at the path, or all below it."""
        below = Q(name=self.path) | Q(name__gte=f"{self.path}/", name__lt=f"{self.path}0") if self.path else Q()
        return Artifact.objects.filter(below, run=self.run, kind=Artifact.Kind.FILE)

    def blobs(self) -> tuple[dict[str, Blob], bool]:
        """Return the content of each file, and whether the path is a single one."""
        if self.version is None:
            assert self.run is not None
            return registry_actions.files_under(self.run, self.path)
        by_hash = {one.blob.sha256: one.blob for one in self.version.contents.select_related("blob")}
        return {file.path: by_hash[file.checksum] for file in self.version.files}, self.version.is_file


def place_of(call: Call, address: str) -> Place:
    if not (found := _ADDRESS.fullmatch(address)):
        raise NotFound(f"{address[:200]!r} is no address of a run's or a model's files.")
    path = found[4] or ""
    if found[1]:
        return Place(path, version=registry.version(call.caller, int(found[1])))
    if found[2]:
        model = logged_models.find(call, found[2])
        return Place(f"{logged_models.folder_of(model)}/{path}".rstrip("/"), model.run)
    client_run = reading.find(call, found[3])
    return Place(path, client_run.run, client_run)


def _listed(place: Place) -> list[Json]:
    sizes: Iterable[tuple[str, int]]
    if place.version:
        sizes = ((file.path, file.size_bytes) for file in place.version.files)
    else:
        sizes = place.artifacts().order_by("logged_at").values_list("name", "blob__size_bytes").iterator()
    prefix, entries = f"{place.path}/" if place.path else "", {}
    for path, size_bytes in sizes:
        if path.startswith(prefix):
            name, is_folder, _ = path.removeprefix(prefix).partition("/")
            entries[name] = (
                {"path": name, "is_dir": True}
                if is_folder
                else {"path": name, "is_dir": False, "file_size": size_bytes}
            )
    if place.client_run and not place.path:
        entries.pop(logged_models.FOLDER, None)
    return [entries[name] for name in sorted(entries)]


def list_folder(call: Call) -> Json:
    return {"files": _listed(place_of(call, call.get("path", str, "")))}


def list_of_run(call: Call) -> Json:
    client_run, path = reading.find(call), call.get("path", str, "").strip("/")
    found = [
        one | {"path": f"{path}/{one['path']}".lstrip("/")} for one in _listed(Place(path, client_run.run, client_run))
    ]
    return {"root_uri": reading.info_of(client_run, client_run.run)["artifact_uri"], "files": found}


def content(place: Place) -> Blob:
    if place.version:
        checksum = next((file.checksum for file in place.version.files if file.path == place.path), "")
        found = Blob.objects.filter(sha256=checksum, contents__version=place.version).first()
    else:
        artifact = place.artifacts().filter(name=place.path).select_related("blob").order_by("logged_at").last()
        found = artifact.blob if artifact else None
    return or_not_found(found, f"There is no file {place.path[:200]!r}.")


def writable(call: Call, address: str) -> Place:
    place = place_of(call, address)
    if place.run is None:
        raise Refused("A registered version never changes. Register a new one.")
    runs.require_change(call.caller, place.run, "change the files of")
    return place


def upload(call: Call, place: Place, body: IO[bytes]) -> None:
    assert place.run is not None
    artifact = files.add(call.caller, place.run, place.path, body)
    if place.client_run is None:
        return
    if (image := _STEPPED_IMAGE.fullmatch(place.path)) and artifact.blob.image_type:
        name = re.sub("[~#]", "/", image[1])[: limits.METRIC_NAME_CHARS]
        with contextlib.suppress(PooldeckError):
            files.add_image(call.caller, place.run, name, int(image[3]), artifact.blob)
    elif place.path.endswith(".json") and place.path in reading.tables_of(place.run.pk):
        _show_table(call, place.client_run, artifact)


def show_new_tables(call: Call, client_run: ClientRun) -> None:
    """`log_table` says that a file is a table only after its first upload."""
    shown = client_run.run.media_series.filter(kind=media.TABLE).values_list("name", flat=True)
    paths = reading.tables_of(client_run.run_id) - {f"{name}.json" for name in shown}
    for artifact in client_run.run.artifacts.filter(kind=Artifact.Kind.FILE, name__in=list(paths)[:100]):
        _show_table(call, client_run, artifact)


def _show_table(call: Call, client_run: ClientRun, artifact: Artifact) -> None:
    def record(fresh: ClientRun) -> None:
        assembly = recording.assembly_for(fresh)
        assembly.media(artifact.name.removesuffix(".json"), media.TABLE, recording.last_step(fresh), time.time(), table)
        recording.store(fresh, *assembly.take())

    # The file itself is stored, whether or not it can be shown.
    with contextlib.suppress(PooldeckError):
        if client_run.attempt_id:
            table = files.add_table(call.caller, client_run.run, artifact.blob, describing.masker_for(client_run))
            recording.write(client_run, record)


def delete(call: Call, place: Place) -> None:
    assert place.run is not None
    call.caller.require_person()
    actions.remove(place.run, place.artifacts(), timezone.now())
    audit.record(
        call.caller, audit.Kind.DELETION, f"Deleted the files at {place.path!r} of run {place.run.pk}.", call.project
    )
