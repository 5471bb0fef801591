"""Shows the registry's versions as W&B's artifacts. W&B counts from v0, and Pooldeck from 1."""

import base64
import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Iterable
from functools import partial

from django.db import transaction
from django.db.models import Q

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, registry
from pooldeck_server.core import locks
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.integrations.trackers import describing, files
from pooldeck_server.integrations.trackers.requests import field, parse
from pooldeck_server.integrations.wandb import calls, signed_urls
from pooldeck_server.integrations.wandb.calls import Call, Json
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.registry import actions, selectors
from pooldeck_server.tracking.registry.models import Entry, Version
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage.models import Blob
from pooldeck_server.tracking.storage.selectors import open_content

# A version keeps the client's manifest as a file if that names files elsewhere, or none at all.
MANIFEST = "wandb_manifest.json"
# Each of W&B's projects has its own names. This tag says which of them an entry belongs to.
FLOW_TAG = "wandb.project"


def uuid_of(key: str) -> uuid.UUID:
    try:
        return uuid.UUID(key)
    except ValueError:
        raise NotFound("There is no such artifact.") from None


def own(version: Version) -> Json:
    return version.foreign.get("wandb", {})


def type_of(version: Version) -> str:
    return own(version).get("type") or version.entry.kind


def metadata_text(metadata: Json) -> str:
    if len(text := json.dumps(metadata)) > limits.PARAMS_BYTES:
        raise Refused("An artifact's metadata holds up to 1 MB.")
    return text


def _long_name(flow_name: str, name: str) -> str:
    return f"{re.sub('[/:@]', '-', flow_name)}.{name}"[-limits.TITLE_CHARS :]


def _entry(caller: Caller, project: Project, flow_name: str, name: str) -> Entry | None:
    found = selectors.entries(caller).filter(project=project, name__in=[name, _long_name(flow_name, name)])
    fitting = [
        one
        for one in found
        if one.tags.get(FLOW_TAG, flow_name) == flow_name and (one.name == name or FLOW_TAG in one.tags)
    ]
    return max(fitting, key=lambda one: (FLOW_TAG in one.tags, one.kind == registry.MODEL), default=None)


def claim_name(caller: Caller, project: Project, flow_name: str, kind: str, name: str) -> str:
    """Return the entry's name. The second project to use a name gets its own in front."""
    if (entry := _entry(caller, project, flow_name, name)) and entry.kind == kind:
        return entry.name
    entry, is_new = actions.ensure_entry(caller, project, kind, name)
    if not is_new and entry.tags.get(FLOW_TAG) != flow_name:
        entry = actions.ensure_entry(caller, project, kind, _long_name(flow_name, name))[0]
    actions.annotate(caller, entry, tags={FLOW_TAG: flow_name})
    return entry.name


def latest(caller: Caller, project: Project, flow_name: str, name: str) -> Version | None:
    entry = _entry(caller, project, flow_name, name)
    return selectors.of_entry(entry).first() if entry else None


def set_aliases(caller: Caller, version: Version, aliases: Iterable[str]) -> None:
    """`latest` needs no alias here, and characters that an alias cannot have become dashes."""
    for alias in aliases:
        with contextlib.suppress(PooldeckError):
            registry.check_alias(plain := _plain_alias(alias))
            actions.move_alias(caller, version.entry, plain, version, version.run_id)


def _plain_alias(alias: str) -> str:
    return re.sub(r"[^\w.-]", "-", alias, flags=re.ASCII)


def _named(call: Call, text: str) -> Version:
    name, _, alias = text.partition(":")
    if (entry := _entry(call.caller, call.project, call.flow_name, name)) is None:
        raise NotFound(f"Pooldeck has no artifact {name[:80]!r} in {call.project.name}/{call.flow_name[:80]}.")
    which = (
        f":{int(alias[1:]) + 1}"
        if re.fullmatch(r"v[0-9]{1,14}", alias)
        else f"@{_plain_alias(alias) or registry.LATEST}"
    )
    return actions.use(call.caller, entry.kind, entry.name + which, call.project.name).version


def _with_id(call: Call, *names: str) -> Version:
    return first_or_404(
        selectors.versions(call.caller).filter(uuid=uuid_of(call.first(*names))), "There is no such artifact."
    )


def blobs_of(version: Version) -> dict[str, Blob]:
    if version.source:
        raise Refused(f"{version} refers to files at {version.source}. Read it with Pooldeck's `use_dataset`.")
    by_hash = {one.blob.sha256: one.blob for one in version.contents.select_related("blob")}
    return {file.path: by_hash[file.checksum] for file in version.files}


def md5_of(blob: Blob) -> str:
    if "md5" not in blob.digests:
        digest = hashlib.md5(usedforsecurity=False)
        with contextlib.closing(open_content(blob)) as content:
            for piece in iter(partial(content.read, limits.MIB), b""):
                digest.update(piece)
        blob.digests["md5"] = digest.hexdigest()
        Blob.objects.filter(pk=blob.pk).update(digests=blob.digests)
    return base64.b64encode(bytes.fromhex(blob.digests["md5"])).decode()


def manifest_of(version: Version) -> Json:
    blobs = blobs_of(version)
    if own(version).get("has_manifest"):
        return files.read_json(blobs[MANIFEST])
    contents = {
        path: {"digest": md5_of(blob), "size": blob.size_bytes, "birthArtifactID": version.uuid.hex}
        for path, blob in blobs.items()
    }
    return {
        "version": 1,
        "storagePolicy": "wandb-storage-policy-v1",
        "storagePolicyConfig": {"storageLayout": "V2"},
        "contents": contents,
    }


def _message(call: Call, version: Version) -> Json:
    entry, index, key = version.entry, version.number - 1, version.uuid.hex
    flow_name = entry.tags.get(FLOW_TAG) or call.flow_name
    project = {
        "id": flow_name,
        "internalId": flow_name,
        "name": flow_name,
        "entityName": entry.project.name,
        "entity": {"name": entry.project.name},
    }
    short_name = entry.name.removeprefix(_long_name(flow_name, "")) if FLOW_TAG in entry.tags else entry.name
    collection = {"__typename": "ArtifactSequence", "name": short_name, "project": project}
    is_latest = not entry.versions.filter(number__gt=version.number).exists()
    names = [*version.aliases.values_list("name", flat=True), *[registry.LATEST] * is_latest, f"v{index}"]
    url = signed_urls.make(call.request, call.caller, signed_urls.DOWNLOAD, version=version.pk)
    return {
        "__typename": "Artifact",
        "id": key,
        "artifactSequence": collection,
        "versionIndex": index,
        "artifactType": {"name": type_of(version)},
        "description": version.description or None,
        "metadata": own(version).get("metadata"),
        "ttlDurationSeconds": -2,
        "ttlIsInherited": False,
        "tags": [],
        "historyStep": None,
        "state": "COMMITTED",
        "size": version.size_bytes,
        "digest": own(version).get("digest") or version.digest[:32],
        "commitHash": key,
        "fileCount": version.file_count - bool(own(version).get("has_manifest")),
        "createdAt": version.created_at.isoformat(),
        "updatedAt": version.created_at.isoformat(),
        "aliases": [
            {"__typename": "ArtifactAlias", "id": name, "alias": name, "artifactCollection": collection}
            for name in names
        ],
        "currentManifest": {"file": {"directUrl": url}},
    }


def _membership(artifact: Json) -> Json:
    shared = {name: artifact[name] for name in ("id", "versionIndex", "createdAt", "aliases")}
    return {
        "__typename": "ArtifactCollectionMembership",
        **shared,
        "artifactCollection": artifact["artifactSequence"],
        "artifact": artifact,
    }


def by_id(call: Call) -> Json:
    return {"artifact": _message(call, _with_id(call, "id", "artifact_id"))}


def by_name(call: Call) -> Json:
    if "name" not in call.given:
        return by_id(call)
    artifact = _message(call, _named(call, call.get("name", str)))
    return {"project": {"artifact": artifact, "artifactCollectionMembership": _membership(artifact)}}


def of_run(call: Call) -> Json:
    run, way = call.client_run("run", "runName").run, "output" if "outputArtifacts" in call.query else "input"
    chosen = selectors.versions(call.caller).filter(
        Q(run=run) if way == "output" else Q(pk__in=run.version_uses.values("version"))
    )
    page, info = call.page(found := list(chosen.order_by("pk")))
    listed = {"totalCount": len(found), "pageInfo": info, "edges": calls.edges([_message(call, one) for one in page])}
    return {"project": {"run": {"artifacts": listed, f"{way}Artifacts": listed}}}


def type_by_name(call: Call) -> Json:
    found = latest(call.caller, call.project, call.flow_name, call.get("name", str).partition(":")[0])
    return {"project": {"artifact": found and {"artifactType": {"name": type_of(found)}}}}


def file_addresses(call: Call) -> Json:
    is_named = "collection" in call.given
    version = (
        _named(call, f"{call.get('collection', str)}:{call.get('alias', str)}") if is_named else _with_id(call, "id")
    )
    asked = {field(one, "name", str) for one in call.get("entries", list, [])}
    chosen = [
        one
        for one in version.files
        if (not asked or one.path in asked) and not (one.path == MANIFEST and own(version).get("has_manifest"))
    ]
    page, info = (chosen, {"hasNextPage": False, "endCursor": None}) if asked else call.page(chosen)
    sign = partial(signed_urls.make, call.request, call.caller, signed_urls.DOWNLOAD, version=version.pk)
    found = {
        "pageInfo": info,
        "edges": calls.edges(
            [{"__typename": "File", "name": one.path, "directUrl": sign(sha256=one.checksum)} for one in page]
        ),
    }
    if is_named:
        return {
            "project": {
                "artifactCollection": {"__typename": "ArtifactSequence", "artifactMembership": {"files": found}}
            }
        }
    return {"artifact": {"filesByManifestEntries" if asked else "files": found}}


def blob_with_md5(version: Version, md5_hex: str) -> Blob:
    return first_or_404(
        Blob.objects.filter(Q(contents__version=version), digests__md5=md5_hex), f"{version} has no such file."
    )


@transaction.atomic
def use(call: Call) -> Json:
    version, run = _with_id(call, "artifactID"), call.client_run("runName").run
    runs.require_change(call.caller, run, "log to")
    locks.hold(Run, [run.pk])
    if not version.uses.filter(run=run).exists():
        actions.add_use(run.pk, version, f"{version.entry.kind} {version.entry.project.name}/{version}")
    return {"useArtifact": {"artifact": _message(call, version)}}


@transaction.atomic
def update(call: Call) -> Json:
    version, masker = _with_id(call, "artifactID"), secrets.masker(call.project.pk)
    actions.annotate(
        call.caller, version, masker.text(call.get("description", str)) if call.given.get("description") else None
    )
    if text := call.get("metadata", str, ""):
        version.foreign["wandb"] = own(version) | {
            "metadata": metadata_text(describing.masked(masker, parse(text, dict, "metadata")))
        }
        version.save(update_fields=["foreign"])
    artifact = _message(call, version)
    result = {"artifact": artifact, "artifactMembership": _membership(artifact)}
    return {"result": result, "updateArtifact": result}


def add_aliases(call: Call) -> Json:
    version = _with_id(call, "artifactID")
    actions.annotate(call.caller, version)
    set_aliases(
        call.caller, version, [field(one, "alias", str) for one in call.get("aliases", list)[: registry.ALIASES]]
    )
    return {"result": {"success": True}}


def delete_aliases(call: Call) -> Json:
    version = _with_id(call, "artifactID")
    call.caller.require_role(version.entry.project, Role.MEMBER)
    names = [_plain_alias(field(one, "alias", str)) for one in call.get("aliases", list)[: registry.ALIASES]]
    for alias in version.aliases.filter(name__in=names):
        actions.move_alias(call.caller, version.entry, alias.name, None)
    return {"result": {"success": True}}
