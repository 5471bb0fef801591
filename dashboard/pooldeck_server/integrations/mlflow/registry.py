"""MLflow's registered models are the registry's models. A version's stage is kept for MLflow alone."""

import re
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from pooldeck.protocol import registry
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.integrations.mlflow import artifacts, filters, logged_models, reading
from pooldeck_server.integrations.mlflow.calls import ALREADY_EXISTS, Call, Json, as_ms, as_pairs, key_of, pair_of
from pooldeck_server.integrations.trackers import describing
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.registry import actions, selectors
from pooldeck_server.tracking.registry.models import Entry, Version

STAGES = {name.lower(): name for name in ("None", "Staging", "Production", "Archived")}
_TIMES = {"creation_timestamp": "creation_timestamp"} | dict.fromkeys(
    ("last_updated_timestamp", "timestamp"), "last_updated_timestamp"
)
_OF_VERSIONS = {
    "name": "name",
    "run_id": "run_id",
    "source_path": "source",
    "version_number": "number",
    "model_id": "model_id",
    **_TIMES,
}


def _entries(call: Call) -> QuerySet[Entry]:
    return call.project.entries.filter(kind=registry.MODEL).order_by("name")


def _entry(call: Call, name: str = "") -> Entry:
    name = name or call.get("name", str)
    return first_or_404(_entries(call).filter(name=name), f"Registered Model with name={name[:80]} not found.")


def _version(call: Call) -> Version:
    return selectors.version_in(_entry(call), number=call.get("version", int))


def _own(version: Version) -> Json:
    return version.foreign.get("mlflow", {})


def _version_message(version: Version) -> Json:
    own = _own(version)
    return {
        "name": version.entry.name,
        "version": str(version.number),
        "creation_timestamp": as_ms(version.created_at),
        "last_updated_timestamp": own.get("changed_ms") or as_ms(version.created_at),
        "current_stage": own.get("stage", "None"),
        "description": version.description,
        "source": own.get("source") or _address(version),
        "run_id": own.get("run_id") if own else version.run and version.run.uuid.hex,
        "run_link": own.get("run_link"),
        "model_id": own.get("model_id"),
        "status": "READY",
        "tags": as_pairs(version.tags),
        "aliases": [alias.name for alias in version.aliases.all()],
    }


def _address(version: Version) -> str:
    return f"mlflow-artifacts:/registry/{version.pk}/artifacts"


def _latest(entry: Entry, stages: Iterable[str]) -> list[Json]:
    by_stage = {_own(one).get("stage", "None"): one for one in selectors.of_entry(entry).reverse()}
    return [_version_message(by_stage[stage]) for stage in stages if stage in by_stage]


def _entry_message(entry: Entry, is_whole: bool = True) -> Json:
    message = {"name": entry.name, "description": entry.description, "tags": as_pairs(entry.tags)}
    message |= {"creation_timestamp": as_ms(entry.created_at), "last_updated_timestamp": as_ms(entry.changed_at)}  # type: ignore[dict-item]
    if not is_whole:
        return message
    aliases = [
        {"alias": name, "version": str(number)} for name, number in entry.aliases.values_list("name", "version__number")
    ]
    return message | {"latest_versions": _latest(entry, STAGES.values()), "aliases": aliases}


def _annotate(call: Call, owner: Entry | Version, tags: dict[str, str]) -> None:
    masker = secrets.masker(call.project.pk)
    description = masker.text(call.get("description", str)) if call.given.get("description") is not None else None
    actions.annotate(call.caller, owner, description, describing.masked(masker, tags))


@transaction.atomic
def create(call: Call) -> Json:
    entry, is_new = actions.ensure_entry(call.caller, call.project, registry.MODEL, call.get("name", str))
    if not is_new:
        raise Refused(f"Registered Model (name={entry.name}) already exists.", ALREADY_EXISTS)
    _annotate(call, entry, call.pairs("tags"))
    return get(call)


def get(call: Call) -> Json:
    return {"registered_model": _entry_message(_entry(call))}


def update(call: Call) -> Json:
    _annotate(call, _entry(call), {})
    return get(call)


@transaction.atomic
def rename(call: Call) -> Json:
    entry, name = _entry(call), registry.check_name(call.get("new_name", str))
    has_others = entry.versions.exclude(creator=call.caller.user).exists()
    call.caller.require_role(call.project, Role.ADMIN if has_others else Role.MEMBER)
    if _entries(call).filter(name=name).exists():
        raise Refused(f"Registered Model (name={name}) already exists.", ALREADY_EXISTS)
    Entry.objects.filter(pk=entry.pk).update(name=name, changed_at=timezone.now())
    return {"registered_model": _entry_message(_entry(call, name))}


def delete(call: Call) -> Json:
    actions.delete_entry(call.caller, _entry(call), timezone.now())
    return {}


def search(call: Call) -> Json:
    brief = [_entry_message(entry, False) | {"entry": entry} for entry in _entries(call)]
    found = filters.select(
        brief, call.get("filter", str, ""), call.texts("order_by"), filters.of_messages({"name": "name", **_TIMES})
    )
    page, more = call.page(found, 100)
    return {"registered_models": [_entry_message(one["entry"]) for one in page], **more}


def _stage(text: str) -> str:
    if text.lower() not in STAGES:
        raise Refused(f"Invalid Model Version stage: {text[:80]}. Use one of {', '.join(STAGES.values())}.")
    return STAGES[text.lower()]


def latest_versions(call: Call) -> Json:
    return {"model_versions": _latest(_entry(call), [*map(_stage, call.texts("stages"))] or STAGES.values())}


def set_tag(call: Call) -> Json:
    _annotate(call, _version(call) if "version" in call.given else _entry(call), dict([pair_of(call.given)]))
    return {}


def delete_tag(call: Call) -> Json:
    actions.annotate(
        call.caller, _version(call) if "version" in call.given else _entry(call), None, {key_of(call.given): None}
    )
    return {}


def _source(call: Call, source: str) -> artifacts.Place:
    if found := re.fullmatch(r"models:/(m-[0-9a-f]{32})/?", source):
        return artifacts.place_of(call, f"0/models/{found[1]}/artifacts")
    if found := re.fullmatch(r"models:/([^/@]+)(?:/(\d{1,15})|@(.+))", source):
        return artifacts.Place(
            "", version=selectors.version_in(_entry(call, found[1]), found[3] or "", int(found[2] or 0))
        )
    if found := re.fullmatch(r"runs:/([^/]+)/?(.*)", source):
        place = artifacts.place_of(call, f"0/{found[1]}/artifacts/{found[2]}")
        model = None if place.artifacts().exists() else logged_models.of_run(call, found[1], found[2])
        return artifacts.Place(logged_models.folder_of(model), model.run) if model else place
    if found := re.fullmatch(r"mlflow-artifacts:(?://[^/]*)?(/.*)", source):
        return artifacts.place_of(call, found[1])
    raise Refused(f"Invalid model version source {source[:200]!r}. Log the model to a run, and register it from there.")


@transaction.atomic
def create_version(call: Call) -> Json:
    """`version` and `creation_timestamp` are Pooldeck's own additions, with which an import keeps them."""
    entry, source, number = _entry(call), call.get("source", str), call.get("version", int, 0)
    place = _source(call, source)
    run = place.version.run if place.version else place.run
    if place.version and (place.version.source or place.version.entry.project_id != call.project.pk):
        raise Refused("Only a version that this project stores can be copied.")
    blobs, is_file = place.blobs()
    own = {name: call.get(name, str, "")[:2000] or None for name in ("source", "run_id", "run_link", "model_id")}
    own = describing.masked(secrets.masker(call.project.pk), own)
    own["run_id"] = own["run_id"] or (reading.find(call, run.uuid.hex).key if run else None)
    fields: Json = {"foreign": {"mlflow": own}}
    if number:
        fields |= {
            "number": number,
            "created_at": datetime.fromtimestamp(min(max(0, call.get("creation_timestamp", int)), 4e12) / 1000, UTC),
        }
    key = uuid.uuid5(call.project.uuid, ascii([entry.pk, number, source])) if number else uuid.uuid4()
    new = registry.NewVersion(str(key), registry.MODEL, entry.name, [], is_file=is_file)
    version = actions.add_version(call.caller, call.project, new, blobs, run, **fields)
    _annotate(call, version, call.pairs("tags"))
    return {"model_version": _version_message(version)}


def get_version(call: Call) -> Json:
    return {"model_version": _version_message(_version(call))}


@transaction.atomic
def _change_own(call: Call, version: Version, **changes: str) -> None:
    actions.annotate(call.caller, version)
    version.refresh_from_db(fields=["foreign"])
    before = _own(version) or {"run_id": version.run and version.run.uuid.hex}
    version.foreign["mlflow"] = before | changes | {"changed_ms": as_ms(timezone.now())}
    version.save(update_fields=["foreign"])


def update_version(call: Call) -> Json:
    _annotate(call, version := _version(call), {})
    _change_own(call, version)
    return get_version(call)


@transaction.atomic
def move_to_stage(call: Call) -> Json:
    version, stage = _version(call), _stage(call.get("stage", str))
    if call.get("archive_existing_versions", bool, False):
        if stage not in ("Staging", "Production"):
            raise Refused("Only a move to Staging or Production can archive the versions that are there.")
        for other in [one for one in selectors.of_entry(version.entry) if _own(one).get("stage") == stage]:
            _change_own(call, other, stage="Archived")
    _change_own(call, version, stage=stage)
    return get_version(call)


@transaction.atomic
def delete_version(call: Call) -> Json:
    version = _version(call)
    call.caller.require_role(call.project, Role.MEMBER if version.creator_id == call.caller.user.pk else Role.ADMIN)
    for alias in version.aliases.all():
        actions.move_alias(call.caller, version.entry, alias.name, None)
    actions.delete_version(call.caller, version, timezone.now())
    return {}


def search_versions(call: Call) -> Json:
    versions = (
        Version.objects.filter(entry__in=_entries(call)).select_related("entry", "run").prefetch_related("aliases")
    )
    lean = versions.defer("manifest", "params", "metrics", "run__params", "run__notes").order_by("-pk")
    messages = [_version_message(one) | {"number": one.number} for one in lean]
    found = filters.select(
        messages, call.get("filter", str, ""), call.texts("order_by"), filters.of_messages(_OF_VERSIONS)
    )
    page, more = call.page(found, 10_000)
    return {"model_versions": [{key: value for key, value in one.items() if key != "number"} for one in page], **more}


def download_address(call: Call) -> Json:
    version = _version(call)
    # In a task, this records the use for the version's lineage.
    actions.use(call.caller, registry.MODEL, str(version), call.project.name)
    return {"artifact_uri": _address(version)}


def set_alias(call: Call) -> Json:
    version = _version(call)
    actions.move_alias(call.caller, version.entry, call.get("alias", str), version)
    return {}


def delete_alias(call: Call) -> Json:
    actions.move_alias(call.caller, _entry(call), call.get("alias", str), None)
    return {}


def get_by_alias(call: Call) -> Json:
    entry, alias = _entry(call), call.get("alias", str)
    try:
        version = actions.use(call.caller, registry.MODEL, f"{entry.name}@{alias}", call.project.name).version
    except NotFound as error:
        raise Refused(f"Registered model alias {alias[:80]} not found. {error}") from None
    return {"model_version": _version_message(version)}
