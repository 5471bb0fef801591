"""The models that MLflow 3 logs."""

import json
import re
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from pooldeck.protocol import limits
from pooldeck_server.core import locks, writer
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.integrations.mlflow import experiments, filters, reading
from pooldeck_server.integrations.mlflow.calls import Call, Json, as_number, as_pairs
from pooldeck_server.integrations.mlflow.models import KEY_CHARS, LoggedModel
from pooldeck_server.integrations.trackers import describing, recording
from pooldeck_server.integrations.trackers.requests import field
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run

FOLDER = "logged-models"
_STATUSES = ("LOGGED_MODEL_PENDING", "LOGGED_MODEL_READY", "LOGGED_MODEL_UPLOAD_FAILED")
_ATTRIBUTES = {name: name for name in ("name", "model_id", "model_type", "source_run_id")} | {"status": "short_status"}
_ATTRIBUTES |= dict.fromkeys(("creation_time", "creation_timestamp", "creation_timestamp_ms"), "creation_timestamp_ms")
_ATTRIBUTES |= dict.fromkeys(("last_updated_time", "last_updated_timestamp"), "last_updated_timestamp_ms")


def _models(call: Call) -> QuerySet[LoggedModel]:
    return LoggedModel.objects.filter(run__project=call.project, run__deleted_at=None).select_related("flow", "run")


def find(call: Call, key: str = "") -> LoggedModel:
    key = key or call.get("model_id", str)
    return first_or_404(_models(call).filter(key=key), f"Logged model with ID {key[:80]!r} not found.")


def folder_of(model: LoggedModel) -> str:
    return f"{FOLDER}/{model.name}-{model.key[2:10]}"


def of_run(call: Call, run_key: str, name: str) -> LoggedModel | None:
    return _models(call).filter(run=reading.find(call, run_key).run_id, name=name).order_by("pk").last()


def _message(model: LoggedModel) -> Json:
    details, experiment = model.details, experiments.id_of(model.flow)
    info = {name: value for name, value in details.items() if name not in ("tags", "params", "metrics")}
    info |= {"model_id": model.key, "name": model.name, "experiment_id": experiment, "tags": as_pairs(details["tags"])}
    info["artifact_uri"] = f"mlflow-artifacts:/{experiment}/models/{model.key}/artifacts"
    return {"info": info, "data": {"params": as_pairs(details["params"]), "metrics": details["metrics"]}}


def create(call: Call) -> Json:
    """`model_id` is Pooldeck's own addition, for an import."""
    key, name, source = (
        call.get("model_id", str, f"m-{uuid.uuid4().hex}"),
        call.get("name", str, "") or "model",
        call.get("source_run_id", str, ""),
    )
    if (
        not re.fullmatch("m-[0-9a-f]{32}", key)
        or len(name) > KEY_CHARS
        or set(name) & set("/:.%\"'")
        or not name.isprintable()
    ):
        raise Refused(f"Invalid model name {name[:80]!r}. It cannot hold / : . % or quotes.")
    pairs = describing.masked(secrets.masker(call.project.pk), {one: call.pairs(one) for one in ("tags", "params")})
    details = {
        "status": _STATUSES[0],
        "model_type": call.get("model_type", str, "")[:500] or None,
        "metrics": [],
        **pairs,
    }
    details |= {"source_run_id": source or None, "creation_timestamp_ms": round(time.time() * 1000)}

    def work() -> LoggedModel:
        flow = experiments.writable(call, call.get("experiment_id", str))
        locks.hold_named(f"logged model {key}")
        if known := _models(call).filter(key=key).first():
            return known
        if source:
            runs.require_change(call.caller, run := reading.find(call, source).run, "add models to")
        else:
            # Every file belongs to a run, so a model without one gets its own.
            holder = recording.begin(call.caller, reading.MLFLOW, flow, key[2:], uuid.uuid4(), now := time.time())
            recording.end(holder, now, 0)
            describing.annotate(call.caller, run := holder.run, None if holder.has_joined else name, None)
        return _save(LoggedModel(key=key, run=run, flow=flow, name=name, details=details))

    return {"model": _message(writer.run(work, key))}


def _save(model: LoggedModel) -> LoggedModel:
    model.details["last_updated_timestamp_ms"] = round(time.time() * 1000)
    if len(json.dumps(model.details)) > limits.PARAMS_BYTES:
        raise Refused("A model's tags, parameters and metrics hold up to 1 MB.")
    model.save()
    return model


@transaction.atomic
def _change(call: Call, change: Callable[[Json], Any]) -> Json:
    model = find(call)
    runs.require_change(call.caller, model.run, "change models of")
    model = first_or_404(
        LoggedModel.objects.select_for_update().filter(pk=model.pk), "That model was deleted just now."
    )
    change(model.details)
    return {"model": _message(_save(model))}


def get(call: Call) -> Json:
    return {"model": _message(find(call))}


def finalize(call: Call) -> Json:
    if (status := call.get("status", str)) not in _STATUSES:
        raise Refused(f"Invalid value for parameter 'status': use one of {', '.join(_STATUSES)}.")
    return _change(call, lambda details: details.update(status=status))


def _add_pairs(call: Call, name: str) -> Json:
    pairs = describing.masked(secrets.masker(call.project.pk), call.pairs(name))
    return _change(call, lambda details: details[name].update(pairs))


def set_tags(call: Call) -> Json:
    return _add_pairs(call, "tags")


def log_params(call: Call) -> Json:
    _add_pairs(call, "params")
    return {}


def delete_tag(call: Call) -> Json:
    def remove(details: Json) -> None:
        if details["tags"].pop(key := call.get("tag_key", str), None) is None:
            raise NotFound(f"No tag with key {key[:80]!r} found for the model.")

    _change(call, remove)
    return {}


@transaction.atomic
def delete(call: Call) -> Json:
    """Its files stay among the run's."""
    model = find(call)
    runs.require_change(call.caller, model.run, "delete models of")
    locks.hold(Run, [model.run_id])
    model.delete()
    return {}


def add_metrics(call: Call, given: Sequence[Json], run_key: str) -> None:
    """Keep each metric's latest point with the model that it names. The run has them all."""
    for key in sorted({field(one, "model_id", str) for one in given}):
        model = LoggedModel.objects.select_for_update(of=["self"]).filter(key=key, flow__project=call.project).first()
        if model is None:
            continue
        kept = {(one["key"], one.get("dataset_name")): one for one in model.details["metrics"]}
        for one in (one for one in given if one["model_id"] == key):
            point = {
                "key": one["key"],
                "value": as_number(field(one, "value", float)),
                "model_id": key,
                "run_id": run_key,
            }
            point |= {name: field(one, name, int, 0) for name in ("step", "timestamp")}
            point |= {name: field(one, name, str) for name in ("dataset_name", "dataset_digest") if name in one}
            kept[point["key"], point.get("dataset_name")] = point
        model.details["metrics"] = list(kept.values())
        _save(model)


def search(call: Call) -> Json:
    flows = [experiments.find(call, key).pk or 0 for key in call.texts("experiment_ids")[:100]]
    messages = map(_message, _models(call).filter(flow__in=flows).defer("run__params", "run__notes").order_by("-pk"))
    flat = [
        {
            **one["info"],
            **one["data"],
            "short_status": one["info"]["status"].removeprefix("LOGGED_MODEL_"),
            "message": one,
        }
        for one in messages
    ]
    order = [
        f"{field(one, 'field_name', str)} {'ASC' if field(one, 'ascending', bool, True) else 'DESC'}"
        for one in call.get("order_by", list, [])
    ]
    page, more = call.page(
        filters.select(flat, call.get("filter", str, ""), order, filters.of_messages(_ATTRIBUTES)), 100
    )
    return {"models": [one["message"] for one in page], **more}
