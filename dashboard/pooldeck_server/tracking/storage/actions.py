import contextlib
import hashlib
import logging
import secrets
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import IO, TypeVar

from django.conf import settings
from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from pooldeck.errors import PooldeckError
from pooldeck.protocol.file_types import MEDIA_TYPES, suffix_of
from pooldeck.protocol.media import IMAGE
from pooldeck_server.core import locks
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.core.database import batched, release_connection
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.tracking.storage.models import Blob, Discard
from pooldeck_server.tracking.storage.selectors import is_in_store
from pooldeck_server.tracking.storage.stores import s3, store_at

log = logging.getLogger(__name__)
T = TypeVar("T")

# An unused blob is kept this long, so that its upload can finish and its run can be created.
RESERVATION = timedelta(days=1)
# An image is recognised by this many of its first bytes.
HEAD_BYTES = 1024
REMOVED_AT_ONCE = 200
STORE_OUTAGE_PAUSE = timedelta(seconds=2)
_STORE_RETRIES = 5


class NoSuchContent(NotFound):
    code = "no_such_content"


def store(caller: Caller, project: Project, sha256: str, content: IO[bytes]) -> Blob:
    """Store a seekable file as a blob, atomically. The blob is protected from cleanup for a day or until `release`."""
    caller.require_role(project, Role.MEMBER)
    content.seek(0)
    image_type = image_type_of(content.read(HEAD_BYTES))
    content.seek(0)
    release_connection()
    if hashlib.file_digest(content, "sha256").hexdigest() != sha256:  # type: ignore[call-overload]
        raise Refused("The upload does not match its hash. Send it again.")
    size_bytes = content.seek(0, 2)
    content.seek(0)
    former = _reserve(project, sha256)
    if former and is_in_store(former):
        return former
    location = new_location(project.pk, sha256)
    unfinished = Discard.objects.create(location=location, due_at=timezone.now() + RESERVATION)
    release_connection()
    try:
        store_at(location).write(location, content)
        with transaction.atomic():
            new = Blob(project=project, sha256=sha256, size_bytes=size_bytes, location=location, image_type=image_type)
            blob = register(new, former.location if former else "")
            Discard.objects.filter(pk=unfinished.pk).delete()
    except Exception:
        Discard.objects.filter(pk=unfinished.pk).update(due_at=timezone.now())
        empty_trash.queue()
        raise
    return blob


def new_location(project_id: int, sha256: str) -> str:
    """Return a place for new content. Its random suffix keeps the removal of an earlier copy from deleting this one."""
    return "/".join(filter(None, [settings.STORAGE, str(project_id), sha256[:2], f"{sha256}-{secrets.token_hex(4)}"]))


def store_and_use(caller: Caller, project: Project, sha256: str, content: IO[bytes], use: Callable[[Blob], T]) -> T:
    """Store a file, and call `use` to add a reference to it. If the blob is deleted in between, start again."""
    for _ in range(_STORE_RETRIES):
        with contextlib.suppress(NoSuchContent):
            return use(store(caller, project, sha256, content))
    return use(store(caller, project, sha256, content))


def register(new: Blob, missing_location: str) -> Blob:
    """Save and reserve a blob whose content is verified and stored. Call this in a transaction.

    If another upload was first, its copy stays and this one is discarded. `missing_location` names a copy to replace.
    """
    same = Blob.objects.filter(project=new.project_id, sha256=new.sha256)
    kept_until = timezone.now() + RESERVATION
    # The update takes the blob's lock. It finds no row if the blob is new, or was deleted just now.
    while not same.update(kept_until=kept_until):
        Blob.objects.bulk_create([new], ignore_conflicts=True)
    blob = same.get()
    if blob.location != new.location:
        kept, spare = (new, blob) if blob.location == missing_location else (blob, new)
        discard([Discard(location=spare.location)])
        blob.location, blob.digests = kept.location, blob.digests | new.digests
        blob.save(update_fields=["location", "digests"])
    return blob


def reserve_existing(project: Project, sha256: str) -> Blob | None:
    """Return the project's blob with this hash, if any, and protect it from cleanup until the caller can use it."""
    blob = _reserve(project, sha256)
    return blob if blob and is_in_store(blob) else None


def _reserve(project: Project, sha256: str) -> Blob | None:
    blobs = project.blobs.filter(sha256=sha256)
    return blobs.first() if blobs.exists() and blobs.update(kept_until=timezone.now() + RESERVATION) else None


def release(blob: Blob) -> None:
    """Lock a blob and end its protection from cleanup. Call this in the transaction that adds a reference to it.

    Raise NoSuchContent if the blob is gone. Senders of one hash share one protection, which the first of them ends.
    """
    if not Blob.objects.filter(pk=blob.pk).update(kept_until=None):
        raise NoSuchContent("The uploaded content was deleted just now. Send it again.")


def image_type_of(head: bytes) -> str:
    return MEDIA_TYPES.get(suffix_of(head, IMAGE), "")


@transaction.atomic
def discard_unused(blobs: QuerySet[Blob], now: datetime) -> None:
    """Delete those of `blobs` that nothing references, and queue their content for removal.

    This never waits for a lock, so the caller may hold any. A blob that is locked is checked after the commit.
    """
    for some in batched(list(blobs.values_list("pk", flat=True))):
        free = list(Blob.objects.filter(pk__in=some).select_for_update(skip_locked=True).values_list("pk", flat=True))
        _delete_unused(free, now)
        for busy in set(some).difference(free):
            transaction.on_commit(lambda pk=busy: _discard_when_free(pk, now), robust=True)  # type: ignore[misc]


@transaction.atomic
def _discard_when_free(blob_id: int, now: datetime) -> None:
    locks.hold(Blob, [blob_id])
    _delete_unused([blob_id], now)


def _delete_unused(locked_ids: list[int], now: datetime) -> None:
    unused = Blob.objects.filter(pk__in=locked_ids).exclude(kept_until__gt=now)
    for relation in Blob._meta.related_objects:
        users = relation.related_model._base_manager.filter(**{relation.field.name: OuterRef("pk")})
        unused = unused.exclude(Exists(users))
    if locations := dict(unused.values_list("pk", "location")):
        discard([Discard(location=location, due_at=now) for location in locations.values()])
        Blob.objects.filter(pk__in=locations).delete()


def discard(contents: list[Discard]) -> None:
    """Queue content for removal from its store. Call this in the transaction that gives it up."""
    if contents:
        Discard.objects.bulk_create(contents)
        empty_trash.queue()


@jobs.handler("remove-discarded-files", every=timedelta(minutes=10), waits=True)
def empty_trash(job: Slice) -> None:
    now = max(job.now, timezone.now())
    count = remove_discarded(now, REMOVED_AT_ONCE)
    if Discard.objects.filter(due_at__lte=now).exists():
        job.again(job.now if count else timezone.now() + STORE_OUTAGE_PAUSE)


def remove_discarded(now: datetime, most: int = 10_000) -> int:
    """Remove queued content from its store, and return the count. A failed removal is retried later."""
    removed = []
    due = list(Discard.objects.filter(due_at__lte=now).order_by("due_at")[:most])
    release_connection()
    for one in due:
        try:
            if one.multipart_id:
                s3().abort(one.location, one.multipart_id)
            store_at(one.location).remove(one.location)
        except (PooldeckError, OSError) as error:
            log.warning("Could not remove %s, and will try again: %s", one.location, error)
            Discard.objects.filter(pk=one.pk).update(due_at=now + timedelta(hours=1))
            break
        removed.append(one.pk)
    for some in batched(removed):
        Discard.objects.filter(pk__in=some).delete()
    return len(removed)
