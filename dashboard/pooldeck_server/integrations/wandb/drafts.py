"""Takes an artifact's manifest and files, and makes a version of them. A table's artifact only serves its run."""

import base64
import uuid
from functools import partial
from typing import IO

from django.db import transaction
from django.utils import timezone

from pooldeck.protocol import limits, registry
from pooldeck.protocol.names import check_file_name
from pooldeck_server.core import locks
from pooldeck_server.core.database import batched, first_or_404
from pooldeck_server.core.errors import Conflict, NotFound, Refused
from pooldeck_server.integrations.trackers import describing, files
from pooldeck_server.integrations.trackers.requests import field, parse
from pooldeck_server.integrations.wandb import calls, media, signed_urls, versions
from pooldeck_server.integrations.wandb.calls import Call, Json
from pooldeck_server.integrations.wandb.models import Draft, DraftFile
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.files import actions as artifacts
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.registry import actions as registry_actions
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.models import Blob

TABLE_TYPE = "run_table"


def find(caller: Caller, key: str) -> Draft:
    visible = Draft.objects.filter(caller.sees("client_run__flow__project"), client_run__run__deleted_at=None)
    draft = first_or_404(
        visible.filter(uuid=versions.uuid_of(key)).select_related("client_run__run__project", "client_run__flow"),
        "There is no such artifact.",
    )
    runs.require_change(caller, draft.client_run.run, "add artifacts to")
    return draft


def _aliases(call: Call) -> list[str]:
    return [field(one, "alias", str) for one in call.get("aliases", list, [])[: registry.ALIASES]]


@transaction.atomic
def create(call: Call) -> Json:
    client_run = call.client_run("runName")
    runs.require_change(call.caller, client_run.run, "add artifacts to")
    if client_run.pk is None:
        raise Refused("W&B's client can add artifacts only to the runs that it has made.")
    name = call.first("artifactCollectionName") or str("".join(map(str, call.get("artifactCollectionNames", list)[:1])))
    masker, metadata = describing.masker_for(client_run), parse(call.get("metadata", str, "") or "{}", dict, "metadata")
    given = {
        "name": registry.check_name(name),
        "type": call.get("artifactTypeName", str)[:128],
        "digest": call.get("digest", str)[:128],
    }
    given |= describing.masked(
        masker, {"description": call.get("description", str, "")[: limits.NOTES_CHARS], "aliases": _aliases(call)}
    )
    given["metadata"] = versions.metadata_text(describing.masked(masker, metadata))
    locks.hold(Run, [client_run.run_id])
    client_id = call.get("clientID", str, "")[:128] or uuid.uuid4().hex
    draft = client_run.drafts.filter(client_id=client_id).first() or client_run.drafts.create(
        client_id=client_id, given=given
    )
    latest = versions.latest(call.caller, call.project, call.flow_name, name) if given["type"] != TABLE_TYPE else None
    if latest and versions.type_of(latest) != given["type"]:
        raise Refused(f"The artifact {name} has the type {versions.type_of(latest)}. Give this one another name.")
    key, is_known = draft.uuid.hex, draft.is_committed
    if latest and not is_known and versions.own(latest).get("digest") == given["digest"]:
        # Nothing has changed, so it is the same version.
        versions.set_aliases(call.caller, latest, given["aliases"])
        draft.given, draft.is_committed, is_known = {"same_as": latest.uuid.hex}, True, True
        draft.save()
    sequence = {"id": name, "latestArtifact": latest and {"id": latest.uuid.hex, "versionIndex": latest.number - 1}}
    artifact = {
        "id": draft.given.get("same_as", key),
        "state": "COMMITTED" if is_known else "PENDING",
        "artifactSequence": sequence,
    }
    return {"createArtifact": {"artifact": artifact}}


def id_for_client(call: Call) -> Json:
    visible = Draft.objects.filter(call.caller.sees("client_run__flow__project"), client_id=call.get("clientID", str))
    draft = visible.order_by("pk").last()
    return {"clientIDMapping": draft and {"serverID": draft.given.get("same_as", draft.uuid.hex)}}


def _address(call: Call, draft: Draft, path: str, md5: str = "") -> Json:
    url = signed_urls.make(call.request, call.caller, signed_urls.UPLOAD, draft=draft.uuid.hex, path=path, md5=md5)
    return {"id": draft.uuid.hex, "uploadUrl": url, "uploadHeaders": []}


def manifest_address(call: Call) -> Json:
    if call.first("manifestType", "type") not in ("", "FULL"):
        raise Refused("Pooldeck takes no incremental or distributed artifacts. Log a whole one.")
    draft = find(call.caller, call.get("artifactID", str))
    return {"createArtifactManifest": {"artifactManifest": {"id": draft.uuid.hex, "file": _address(call, draft, "")}}}


def file_addresses(call: Call) -> Json:
    given, nodes = call.get("artifactFiles", list), []
    if not 0 < len(given) <= limits.FILES_IN_FOLDER:
        raise Refused(f"An artifact has up to {limits.FILES_IN_FOLDER:,} files. Put them in an archive.")
    draft = find(call.caller, field(given[0], "artifactID", str))
    for one in given:
        path = check_file_name(field(one, "name", str))
        nodes.append(_address(call, draft, path, field(one, "md5", str, "")[:64]))
        nodes[-1] |= {
            "name": path,
            "displayName": path,
            "storagePath": path,
            "uploadMultipartUrls": None,
            "artifact": {"id": draft.uuid.hex},
        }
    return {"createArtifactFiles": {"files": {"edges": calls.edges(nodes)}}}


def receive(caller: Caller, draft: Draft, path: str, md5: str, body: IO[bytes]) -> None:
    digest = files.digest_of(body, "md5")
    if md5 and md5 != base64.b64encode(bytes.fromhex(digest)).decode():
        raise Refused(f"{path[:200]} does not match its hash. It may have changed while it was sent.")

    @transaction.atomic
    def attach(blob: Blob) -> None:
        locks.hold(Run, [draft.client_run.run_id])
        if not Draft.objects.filter(pk=draft.pk, is_committed=False).exists():
            return
        if draft.files.count() > limits.FILES_IN_FOLDER:
            raise Refused(f"An artifact has up to {limits.FILES_IN_FOLDER:,} files. Put them in an archive.")
        storage.release(blob)
        Blob.objects.filter(pk=blob.pk).update(digests=blob.digests | {"md5": digest})
        former = list(draft.files.filter(path=path).values_list("blob", flat=True))
        DraftFile.objects.update_or_create(draft=draft, path=path, defaults={"blob": blob})
        storage.discard_unused(Blob.objects.filter(pk__in=former), timezone.now())

    storage.store_and_use(caller, draft.client_run.run.project, files.digest_of(body, "sha256"), body, attach)


def commit(call: Call) -> Json:
    draft = find(call.caller, call.get("artifactID", str))
    if not draft.is_committed:
        blobs = {one.path: one.blob for one in draft.files.select_related("blob")}
        if "" not in blobs:
            raise Conflict("The artifact's manifest has not arrived. Log it again.")
        contents = field(files.read_json(manifest := blobs.pop("")), "contents", dict)
        if draft.given["type"] == TABLE_TYPE:
            _add_to_run(call.caller, draft, blobs)
        _finish(call.caller, draft, contents, blobs, manifest)
        media.settle(call.caller, draft.client_run)
    return {"commitArtifact": {"artifact": {"id": draft.uuid.hex, "digest": draft.given.get("digest")}}}


def _add_to_run(caller: Caller, draft: Draft, blobs: dict[str, Blob]) -> None:
    for path, blob in blobs.items():
        new = artifacts.NewArtifact(f"{media.folder_of(draft.client_id)}/{path}", blob.sha256, Artifact.Kind.MEDIA)
        artifacts.add(caller, draft.client_run.run, new, None)


@transaction.atomic
def _finish(caller: Caller, draft: Draft, contents: Json, blobs: dict[str, Blob], manifest: Blob) -> None:
    locks.hold(Run, [draft.client_run.run_id])
    if not Draft.objects.filter(pk=draft.pk, is_committed=False).update(is_committed=True, given={}):
        return
    if draft.given["type"] != TABLE_TYPE:
        _add_version(caller, draft, contents, blobs, manifest)
    draft.files.all().delete()
    for some in batched([manifest.pk, *(blob.pk for blob in blobs.values())]):
        storage.discard_unused(Blob.objects.filter(pk__in=some), timezone.now())


def _add_version(caller: Caller, draft: Draft, contents: Json, blobs: dict[str, Blob], manifest: Blob) -> None:
    given, run, flow_name = draft.given, draft.client_run.run, draft.client_run.flow.name
    references = {path: entry for path, entry in contents.items() if field(entry, "ref", str, "")}
    wanted = {path: field(entry, "digest", str) for path, entry in contents.items() if path not in references}
    # A new draft of an earlier version sends only the files that have changed.
    earlier = versions.latest(caller, run.project, flow_name, given["name"]) if wanted.keys() - blobs.keys() else None
    by_digest = {versions.md5_of(blob): blob for blob in versions.blobs_of(earlier).values()} if earlier else {}
    if missing := [path for path, digest in wanted.items() if path not in blobs and digest not in by_digest]:
        raise NotFound(f"The artifact's file {missing[0][:200]} has not arrived. Log it again.")
    stored = {path: blobs.get(path) or by_digest[digest] for path, digest in wanted.items()}
    own = {
        "type": given["type"],
        "digest": given["digest"],
        "metadata": given["metadata"],
        "has_manifest": bool(references or not stored),
    }
    kind = registry.MODEL if given["type"] == "model" else registry.DATASET
    name = versions.claim_name(caller, run.project, flow_name, kind, given["name"])
    add = partial(
        registry_actions.add_version, caller, run.project, registry.NewVersion(str(draft.uuid), kind, name, [])
    )
    version = add(
        stored | ({versions.MANIFEST: manifest} if own["has_manifest"] else {}),
        run,
        description=given["description"],
        foreign={"wandb": own},
    )
    versions.set_aliases(caller, version, given["aliases"])
