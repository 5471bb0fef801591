from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import IO
from uuid import UUID

from django.db import transaction
from django.db.models import Count, F, Q, QuerySet, Sum
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck.protocol.names import check_file_name
from pooldeck.protocol.tracking import NO_IMAGE
from pooldeck_server.core import live, locks
from pooldeck_server.core.database import batched
from pooldeck_server.core.errors import Conflict, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.audit import recording as audit
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.models import Blob

ARTIFACTS_PER_RUN = 1_000_000


@dataclass(frozen=True)
class NewArtifact:
    name: str
    sha256: str
    kind: str = Artifact.Kind.FILE
    step: int | None = None
    caption: str = ""
    full_name: str = ""
    # These give the time at which it was logged. Arrival order cannot be used, since uploads differ in length.
    attempt: UUID | None = None
    elapsed_seconds: float = 0


def add(caller: Caller, run: Run, new: NewArtifact, content: IO[bytes] | None) -> Artifact:
    """Add a file, replacing an older one of the same name and step. Without `content`, reuse the project's blob."""
    runs.require_change(caller, run, "add files to")
    check_file_name(new.name)
    check_file_name(new.full_name or new.name)
    if new.kind == Artifact.Kind.IMAGE and new.step is None:
        raise Refused("An image needs a step.")
    if run.artifact_count >= ARTIFACTS_PER_RUN:
        raise Conflict(f"The run has {ARTIFACTS_PER_RUN:,} files and images, which is the most. Delete some.")
    attempt = run.attempts.filter(uuid=new.attempt).first() if new.attempt else None
    logged_at = attempt.origin + timedelta(seconds=new.elapsed_seconds) if attempt else timezone.now()
    attach = partial(_attach, caller, run, new, logged_at)
    if content is not None:
        return storage.store_and_use(caller, run.project, new.sha256, content, attach)
    if blob := storage.reserve_existing(run.project, new.sha256):
        return attach(blob)
    raise storage.NoSuchContent("The project has no content with that hash. Send it with PUT.")


def _attach(caller: Caller, run: Run, new: NewArtifact, logged_at: datetime, blob: Blob) -> Artifact:
    if new.kind == Artifact.Kind.IMAGE and not blob.image_type:
        raise Refused(f"{new.name!r} is no PNG, JPEG, GIF, WebP, BMP or SVG image. Log it as a file.", NO_IMAGE)
    with transaction.atomic():
        locks.hold(Run, [run.pk])
        # The run may have been deleted during the upload.
        runs.bare_run(caller, str(run.uuid))
        fields = {"kind": new.kind, "name": new.name, "step": new.step, "full_name": new.full_name}
        return _save_or_replace(Artifact(run=run, blob=blob, caption=new.caption, logged_at=logged_at, **fields))


def _save_or_replace(artifact: Artifact) -> Artifact:
    """Save an artifact, with its run's lock held.

    If two sources use one name, the newer file gets it and the other gets its full name.
    """
    alike = artifact.run.artifacts.filter(kind=artifact.kind, step=artifact.step).select_related("blob")
    holder = alike.filter(name=artifact.name).first()
    if holder and "" not in (holder.full_name, artifact.full_name) and holder.full_name != artifact.full_name:
        if holder.blob_id == artifact.blob_id:
            return holder
        if artifact.name != artifact.full_name and (
            holder.name == holder.full_name or holder.logged_at > artifact.logged_at
        ):
            artifact.name = artifact.full_name
        else:
            moved = holder.full_name
            # If the script has already given that name to another file, that file keeps it.
            while alike.filter(name=moved).exists():
                moved = f"{holder.pk}/{moved}"[: limits.FILE_NAME_CHARS]
            alike.filter(pk=holder.pk).update(name=moved)
    copies = Q(name=artifact.name)
    if artifact.full_name:
        copies |= Q(name=artifact.full_name, full_name=artifact.full_name)
    earlier = list(alike.filter(copies).order_by("-logged_at"))
    if earlier and earlier[0].logged_at > artifact.logged_at:
        return earlier[0]
    alike.filter(pk__in=[one.pk for one in earlier[1:]]).delete()
    artifact.pk = earlier[0].pk if earlier else None
    storage.release(artifact.blob)
    artifact.save()
    replaced_bytes = sum(one.blob.size_bytes for one in earlier)
    _update_totals(artifact.run, 1 - len(earlier), artifact.blob.size_bytes - replaced_bytes)
    if earlier:
        storage.discard_unused(Blob.objects.filter(pk__in=[one.blob_id for one in earlier]), timezone.now())
    return artifact


def delete(caller: Caller, artifact: Artifact) -> None:
    caller.require_person()
    runs.require_change(caller, artifact.run, "delete files of")
    remove(artifact.run, Artifact.objects.filter(pk=artifact.pk), timezone.now())
    text = f"Deleted the file {artifact.name} of run {artifact.run_id}."
    audit.record(caller, audit.Kind.DELETION, text, artifact.run.project)
    storage.remove_discarded(timezone.now(), most=10)


@transaction.atomic
def remove(run: Run, artifacts: QuerySet[Artifact], now: datetime) -> None:
    locks.hold(Run, [run.pk])
    totals = artifacts.aggregate(count=Count("pk"), size=Sum("blob__size_bytes", default=0))
    blob_ids = list(artifacts.values_list("blob_id", flat=True).distinct())
    artifacts.delete()
    _update_totals(run, -totals["count"], -totals["size"])
    for some in batched(blob_ids):
        storage.discard_unused(Blob.objects.filter(pk__in=some), now)


def _update_totals(run: Run, count: int, size_bytes: int) -> None:
    totals = {"artifact_count": F("artifact_count") + count, "artifact_bytes": F("artifact_bytes") + size_bytes}
    Run.objects.filter(pk=run.pk).update(**totals)
    live.changed(live.run_topic(run.uuid))
