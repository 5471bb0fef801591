"""Finds credentials in uploaded code, and removes them."""

import contextlib
import hashlib
import io
import shutil
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import IO

from django.conf import settings
from django.db import transaction
from django.db.models import F, Q

from pooldeck.errors import PooldeckError
from pooldeck.protocol import credentials, limits
from pooldeck_server.core import locks
from pooldeck_server.integrations.metaflow.models import StoredFile, Use
from pooldeck_server.integrations.metaflow.reading import content_of
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs.models import Job, Run
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.models import Blob
from pooldeck_server.tracking.storage.selectors import open_content


@dataclass(frozen=True)
class Finding:
    blob: Blob
    runs: list[Run]
    # This maps each path to the reason why it looks like a credential.
    files: dict[str, str]
    # This says why the upload could not be searched.
    error: str = ""


def search(run_numbers: Collection[int] | None = None) -> Iterator[Finding]:
    """Search the code of runs. An upload without a run is skipped: nobody can download it, and it expires in a day."""
    chosen = Run.objects.filter(pk__in=run_numbers) if run_numbers else Run.objects.all()
    for blob_id in list(chosen.exclude(code=None).order_by("code").values_list("code", flat=True).distinct()):
        blob = Blob.objects.select_related("project").filter(pk=blob_id).first()
        if blob is None:
            continue
        files, error = {}, ""
        try:
            with _opened(blob) as archive:
                files = _credentials_in(archive)
        except Exception as failure:
            # The archive comes from a user, and zipfile raises many kinds of error for a bad one.
            error = str(failure)
        if files or error:
            runs = blob.runs.select_related("owner").defer("params", "notes").order_by("pk")
            yield Finding(blob, list(runs), files, error)


@contextlib.contextmanager
def _opened(blob: Blob) -> Iterator[zipfile.ZipFile]:
    with tempfile.TemporaryFile(dir=settings.STATE_DIR) as copy:
        with contextlib.closing(open_content(blob)) as content:
            shutil.copyfileobj(content, copy, limits.MIB)
        with zipfile.ZipFile(copy) as archive:
            members = archive.infolist()
            if len(members) > limits.CODE_FILES or sum(one.file_size for one in members) > limits.CODE_BYTES:
                raise PooldeckError("it is over the size limit")
            yield archive


def _credentials_in(archive: zipfile.ZipFile) -> dict[str, str]:
    found = {}
    for member in archive.infolist():
        if not (member.is_dir() or stat.S_ISLNK(member.external_attr >> 16)):
            with archive.open(member) as content:
                if why := credentials.reason(member.filename, content.read(credentials.HEAD_BYTES)):
                    found[member.filename] = why
    return found


def remove(caller: Caller, finding: Finding, now: datetime) -> bool:
    """Replace the runs' code with a cleaned copy. Return False, and change nothing, if one has an unfinished job."""
    runs = Run.objects.filter(code=finding.blob)
    open_jobs = Job.objects.filter(run__in=runs).exclude(stage=Job.Stage.ENDED)
    if open_jobs.exists():
        return False
    packages = list(_metaflow_packages(finding))
    with tempfile.TemporaryFile(dir=settings.STATE_DIR) as file:
        _copy_without(finding, file)
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        cleaned = storage.store(caller, finding.blob.project, sha256, file)
    with transaction.atomic():
        locks.hold(
            Run,
            {*runs.values_list("pk", flat=True), *Use.objects.filter(file__in=packages).values_list("run", flat=True)},
        )
        if open_jobs.exists():
            return False
        names = ", ".join(list(finding.files)[:10])
        for run in runs.only("warnings"):
            run.warnings.append(f"An admin has removed credentials from its uploaded code: {names}."[:1000])
            run.code = cleaned
            run.save(update_fields=["warnings", "code"])
        finding.blob.code_of_versions.update(code=cleaned)
        storage.release(cleaned)
        for package in packages:
            users = Run.objects.filter(pk__in=Use.objects.filter(file=package).values("run"))
            users.update(artifact_bytes=F("artifact_bytes") - package.size_bytes)
        former = Blob.objects.filter(Q(pk=finding.blob.pk) | Q(pk__in=[one.blob_id for one in packages]))
        StoredFile.objects.filter(pk__in=[one.pk for one in packages]).delete()
        former.update(kept_until=None)
        storage.discard_unused(former, now)
    storage.remove_discarded(now)
    return True


def _copy_without(finding: Finding, file: IO[bytes]) -> None:
    with _opened(finding.blob) as source, zipfile.ZipFile(file, "w") as copy:
        for member in source.infolist():
            if member.filename not in finding.files:
                entry = zipfile.ZipInfo(member.filename)
                entry.external_attr, entry.compress_type = member.external_attr, zipfile.ZIP_DEFLATED
                with source.open(member) as content, copy.open(entry, "w") as target:
                    shutil.copyfileobj(content, target, limits.MIB)


def _metaflow_packages(finding: Finding) -> Iterator[StoredFile]:
    """Yield the affected code packages in Metaflow's datastore. They are named by hash, so they can only be deleted."""
    uses = Use.objects.filter(run__in=[run.pk for run in finding.runs if run.kind == Run.Kind.METAFLOW])
    content = StoredFile.objects.filter(pk__in=uses.values("file"), path__contains="/data/")
    metas = content.filter(size_bytes__lte=limits.CODE_ARCHIVE_BYTES).values_list("pk", "meta")
    for key in [key for key, meta in metas if isinstance(meta, dict) and meta.get("cas_raw")]:
        if (file := content.filter(pk=key).select_related("blob").first()) is None:
            continue
        with (
            contextlib.suppress(tarfile.TarError, EOFError),
            tarfile.open(fileobj=io.BytesIO(content_of(file))) as packed,
        ):
            if not finding.files.keys().isdisjoint(packed.getnames()):
                yield file
