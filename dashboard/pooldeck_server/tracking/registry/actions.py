"""Changes the registry. A transaction takes the run's lock, then the blobs', and the entry's last."""

import dataclasses
import json
import uuid
import zlib
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Max, Q
from django.dispatch import Signal
from django.utils import timezone

from pooldeck.protocol import limits, registry
from pooldeck.protocol.records import storable
from pooldeck_server.core import live, locks
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.core.database import batched, filter_in
from pooldeck_server.core.errors import Conflict, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.team.alerts import raising
from pooldeck_server.team.audit import recording as audit
from pooldeck_server.tracking.files import actions as artifacts
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.registry import selectors
from pooldeck_server.tracking.registry.models import Alias, AliasMove, Content, Entry, Use, Version
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.models import Blob

TOPIC = live.RUNS
COPIED_METRICS = 200

# An alias points at another version. Receivers get the `move`, and the `run_id` of the run that moved it, or None.
alias_moved = Signal()


def _hold(entry: Entry) -> None:
    """Lock the entry, by saying that it has changed."""
    if not Entry.objects.filter(pk=entry.pk).update(changed_at=timezone.now()):
        raise Conflict(f"{entry.name} was deleted just now.")
    live.changed(TOPIC)


def ensure_entry(caller: Caller, project: Project, kind: str, name: str) -> tuple[Entry, bool]:
    caller.require_role(project, Role.MEMBER)
    if kind not in registry.NOUNS:
        raise Refused("The registry holds models and data sets.")
    return Entry.objects.get_or_create(project=project, kind=kind, name=registry.check_name(name))


@transaction.atomic
def add_version(
    caller: Caller,
    project: Project,
    new: registry.NewVersion,
    blobs: Mapping[str, Blob],
    run: Run | None,
    **fields: Any,
) -> Version:
    """Add a version, unless its id is known. `blobs` has the content of each path, and is empty for a reference.

    A data set with the content of an earlier version is that version.
    """
    list(map(registry.check_alias, new.aliases))
    files = [registry.File(path, blob.size_bytes, blob.sha256) for path, blob in sorted(blobs.items())] or new.files
    registry.check_files(files)
    locks.hold(Run, [run.pk] if run else [])
    blob_ids = {blob.pk for blob in blobs.values()}
    locks.hold(Blob, [*blob_ids, run.code_id if run else None])
    if len(list(filter_in(Blob.objects.values_list("pk"), "pk", blob_ids))) < len(blob_ids):
        raise Conflict("Some of the files were deleted just now. Log them again.")
    entry, _ = ensure_entry(caller, project, new.kind, new.name)
    _hold(entry)
    if known := Version.objects.filter(uuid=new.id).first():
        if known.entry_id != entry.pk:
            raise Conflict("Another version has that id. Make a new one.")
        return known
    digest = registry.digest_of(files, new.source)
    version = entry.versions.filter(digest=digest).first() if new.kind == registry.DATASET and not fields else None
    if version is None:
        last = Entry.objects.values_list("last_number", flat=True).get(pk=entry.pk)
        # An import keeps the number that the version had.
        if not last < (number := fields.get("number", last + 1)) < 2**31:
            raise Conflict(f"{entry.name} has had a version {number} already. Import into another project.")
        Entry.objects.filter(pk=entry.pk).update(last_number=number)
        version = Version.objects.create(
            **{"uuid": new.id, "entry": entry, "number": number, "creator": caller.user, "run": run, **fields},
            digest=digest,
            manifest=zlib.compress(json.dumps([[one.path, one.size_bytes, one.checksum] for one in files]).encode()),
            file_count=len(files),
            size_bytes=min(sum(one.size_bytes for one in files), limits.INTEGER),
            is_file=new.is_file and len(files) == 1,
            source=new.source,
        )
        Content.objects.bulk_create(Content(version=version, blob_id=key) for key in blob_ids)
        _copy_from_run(version)
    if run and new.kind == registry.DATASET:
        # Whatever the run makes later comes from this data.
        add_use(run.pk, version, f"{entry.kind} {project.name}/{version}")
    for alias in new.aliases:
        move_alias(caller, entry, alias, version, run.pk if run else None)
    live.changed(*([live.run_topic(run.uuid)] if run else []))
    return version


def _copy_from_run(version: Version) -> None:
    if (run := Run.objects.filter(pk=version.run_id or 0).select_related("flow").first()) is None:
        return
    summaries = series.summaries([run], most=COPIED_METRICS)[run.pk]
    # A script inside a task has its code and environment from that task.
    ours = [run.pk, run.parent_id or 0]
    Version.objects.filter(pk=version.pk).update(
        run_number=run.pk,
        run_title=run.title,
        params=run.params,
        metrics={name: summary["last"] for name, summary in summaries.items()},
        commit=run.provenances.exclude(commit="").values_list("commit", flat=True).last() or "",
        code=version.code_id or Run.objects.filter(pk__in=ours).aggregate(code=Max("code"))["code"],
        lock=Run.locks.through.objects.filter(run__in=ours).values_list("lock", flat=True).first(),
    )
    # A version cannot come from a later one.
    used = Use.objects.filter(run__in=ours, version__lt=version.pk).values_list("version", flat=True)
    version.inputs.add(*used)


def handle_ends(ended: Sequence[Run]) -> None:
    for run_id in set(Version.objects.filter(run__in=ended).values_list("run", flat=True)):
        copy_final_metrics.queue(run=run_id)


@jobs.handler("copy-final-metrics")
def copy_final_metrics(job: Slice) -> None:
    """Give a run's last version of each entry the run's final metrics. Earlier ones keep those of their moment."""
    with job.commit():
        locks.hold(Run, [job.arguments["run"]])
        last = Version.objects.filter(run=job.arguments["run"]).values("entry").annotate(last=Max("pk")).values("last")
        for version in Version.objects.filter(pk__in=last).defer("manifest"):
            _copy_from_run(version)
        live.changed(TOPIC)


@transaction.atomic
def add_logged(caller: Caller, run: Run, new: registry.NewVersion) -> Version:
    """Add a version from a script's outbox. Its files have come as attachments, which now leave the run."""
    runs.require_change(caller, run, "add versions to")
    try:
        key = uuid.UUID(new.id)
    except ValueError:
        raise Refused("A version's id is a UUID.") from None
    locks.hold(Run, [run.pk])
    if known := Version.objects.filter(uuid=key, entry__project=run.project_id).first():
        return known
    if new.source:
        if new.kind != registry.DATASET or not new.source.startswith(("file://", "s3://")):
            raise Refused("Only a data set can be a reference, to file:// or s3://.")
        return add_version(caller, run.project, new, {}, run)
    attached = run.artifacts.filter(kind=Artifact.Kind.MEDIA).select_related("blob")
    found = {one.name: one for one in filter_in(attached, "name", [file.attachment for file in new.files])}
    if not new.files or not all(file.attachment in found for file in new.files):
        raise Conflict(f"Not all files of {new.name[:80]!r} have arrived.", registry.INCOMPLETE)
    version = add_version(caller, run.project, new, {file.path: found[file.attachment].blob for file in new.files}, run)
    for some in batched([one.pk for one in found.values()]):
        artifacts.remove(run, Artifact.objects.filter(pk__in=some), timezone.now())
    return version


def files_under(run: Run, path: str) -> tuple[dict[str, Blob], bool]:
    """Return the newest copy of a run's file or of each file in its folder, and whether the path is a file."""
    path = path.strip("/")
    chosen = Q(name=path) | Q(name__gte=f"{path}/", name__lt=f"{path}0") if path else Q()
    found = run.artifacts.filter(chosen, kind=Artifact.Kind.FILE).select_related("blob").order_by("logged_at")
    blobs = {one.name: one.blob for one in found[: 10 * limits.FILES_IN_FOLDER + 1]}
    if not 0 < len(blobs) <= limits.FILES_IN_FOLDER:
        raise Refused(
            f"Run {run.pk} must have 1 to {limits.FILES_IN_FOLDER:,} files under {path[:80]!r}. See its Files."
        )
    if path in blobs:
        return {path.rpartition("/")[2]: blobs[path]}, True
    return {name.removeprefix(f"{path}/"): blob for name, blob in blobs.items()}, False


def register(
    caller: Caller, run: Run, kind: str, name: str, path: str, aliases: Sequence[str] = (), id: uuid.UUID | None = None
) -> Version:
    """Make a version of a file or folder that a run has logged."""
    blobs, is_file = files_under(run, path)
    new = registry.NewVersion(str(id or uuid.uuid4()), kind, name, [], list(aliases), is_file)
    return add_version(caller, run.project, new, blobs, run)


@transaction.atomic
def move_alias(caller: Caller, entry: Entry, name: str, version: Version | None, run_id: int | None = None) -> None:
    """Point an alias at a version, or remove it."""
    caller.require_role(entry.project, Role.MEMBER)
    _hold(entry)
    before = entry.aliases.filter(name=registry.check_alias(name)).values_list("version__number", flat=True).first()
    if before == (after := version.number if version else None):
        return
    if version is None:
        entry.aliases.filter(name=name).delete()
    elif before is None and entry.aliases.count() >= registry.ALIASES:
        raise Conflict(f"{entry.name} has {registry.ALIASES} aliases, which is the most. Remove some.")
    elif not entry.versions.filter(pk=version.pk).exists():
        raise Conflict(f"{version} was deleted just now.")
    else:
        Alias.objects.update_or_create(entry=entry, name=name, defaults={"version": version})
    move = AliasMove.objects.create(entry=entry, alias=name, from_number=before, to_number=after, user=caller.user)
    event = {"project": entry.project.name, "kind": entry.kind, "name": entry.name, "alias": name, "version": after}
    title = f"{entry.name}@{name} {f'is now version {after}' if after else 'was removed'}"
    audit.record(caller, audit.Kind.ALIAS, f"{title}.", entry.project)
    raising.about_alias(entry.project_id, title, f"/models/{entry.pk}/", event | {"previous": before}, move)
    alias_moved.send(AliasMove, move=move, run_id=run_id or (caller.task.run_id if caller.task else None))


def add_use(run_id: int, version: Version, reference: str) -> None:
    Use.objects.bulk_create([Use(run_id=run_id, version=version, reference=reference)], ignore_conflicts=True)


@dataclasses.dataclass(frozen=True)
class Resolved:
    version: Version
    asked: str
    is_recorded: bool


def use(caller: Caller, kind: str, text: str, project: str, run: Run | None = None) -> Resolved:
    """Find the version that a reference means, and record that the given run, or else the caller's task, has used it.

    A given run keeps its first answer, so its ranks and retries agree. A rerun gets what the first run got.
    """
    reference = registry.parse_reference(text)
    entry = selectors.entry_named(caller, reference.project or project, kind, reference.name)
    run = run if run and runs.may_change(caller, run) else None
    run_id, asked = run.pk if run else caller.task.run_id if caller.task else None, selectors.spelled(entry, reference)
    if run_id is None:
        return Resolved(selectors.resolve(entry, reference, []), asked, False)
    with transaction.atomic():
        locks.hold(Run, [run_id])
        pinned_by = selectors.repeated_runs(caller.task.run_id if caller.task else run_id) + [run_id] * bool(run)
        add_use(run_id, version := selectors.resolve(entry, reference, pinned_by), asked)
        live.changed(TOPIC)
    return Resolved(version, asked, bool(run))


def add_reported_uses(run: Run, uses: Sequence[registry.UsedVersion]) -> None:
    readable = selectors.versions(Caller(run.owner))
    for one in uses[: registry.ALIASES]:
        if version := readable.filter(pk=one.version or 0).first():
            add_use(run.pk, version, one.reference[:1000])


@transaction.atomic
def share(caller: Caller, entry: Entry, names: Collection[str]) -> None:
    """Set the other projects that may read an entry."""
    caller.require_role(entry.project, Role.ADMIN)
    projects = list(Project.objects.filter(name__in=[name.lower() for name in names]))
    if unknown := sorted({name.lower() for name in names}.difference(project.name for project in projects)):
        raise Refused(f"There is no project {unknown[0][:80]!r}.")
    _hold(entry)
    audit.record(
        caller,
        audit.Kind.RIGHTS,
        f"Shared {entry.name} with {', '.join(map(str, projects)) or 'no project'}.",
        entry.project,
    )
    entry.readers.set(project for project in projects if project != entry.project)


def annotate(
    caller: Caller, owner: Entry | Version, description: str | None = None, tags: Mapping[str, Any] = {}
) -> None:
    """Change a description, and add tags. A tag whose value is None is removed."""
    entry = owner if isinstance(owner, Entry) else owner.entry
    caller.require_role(entry.project, Role.MEMBER)
    with transaction.atomic():
        _hold(entry)
        owner.refresh_from_db(fields=["tags", "description"])
        owner.tags = {key: value for key, value in {**owner.tags, **tags}.items() if value is not None}
        owner.description = owner.description if description is None else storable(description)
        if len(owner.description) > limits.NOTES_CHARS or len(json.dumps(owner.tags)) > limits.PARAMS_BYTES:
            raise Refused(f"A description has up to {limits.NOTES_CHARS:,} characters, and tags up to 1 MB.")
        owner.save(update_fields=["tags", "description"])


@transaction.atomic
def delete_version(caller: Caller, version: Version, now: datetime) -> None:
    caller.require_person()
    caller.require_role(version.entry.project, Role.MEMBER if version.creator_id == caller.user.pk else Role.ADMIN)
    _hold(version.entry)
    if alias := version.aliases.values_list("name", flat=True).first():
        raise Conflict(f"The alias {alias} points at {version}. Move or remove it first.")
    blob_ids = [*version.contents.values_list("blob", flat=True), version.code_id or 0]
    audit.record(caller, audit.Kind.DELETION, f"Deleted the version {version}.", version.entry.project)
    Version.objects.filter(pk=version.pk).delete()
    for some in batched(blob_ids):
        storage.discard_unused(Blob.objects.filter(pk__in=some), now)


@transaction.atomic
def delete_entry(caller: Caller, entry: Entry, now: datetime) -> None:
    caller.require_person()
    is_shared_work = entry.versions.exclude(creator=caller.user).exists()
    caller.require_role(entry.project, Role.ADMIN if is_shared_work else Role.MEMBER)
    _hold(entry)
    entry.aliases.all().delete()
    for version in selectors.of_entry(entry):
        delete_version(caller, version, now)
    audit.record(caller, audit.Kind.DELETION, f"Deleted {entry.name} from the registry.", entry.project)
    entry.delete()
