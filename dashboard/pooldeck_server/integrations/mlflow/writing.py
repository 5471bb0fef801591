"""Makes and changes runs for MLflow's client."""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck.protocol.params import flattened
from pooldeck_server.core import live, locks, writer
from pooldeck_server.core.database import filter_in
from pooldeck_server.core.errors import Forbidden, NotFound, Refused
from pooldeck_server.integrations.mlflow import artifacts, experiments, logged_models, metrics, reading
from pooldeck_server.integrations.mlflow.calls import Call, Json, as_pairs, key_of, pair_of
from pooldeck_server.integrations.mlflow.models import RunTag
from pooldeck_server.integrations.mlflow.reading import MLFLOW, NAME, NOTES, PARENT
from pooldeck_server.integrations.trackers import describing, recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import field, parse
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run

TAGS, INPUTS = 1000, 1000
_ENDS = {
    "FINISHED": (0, "exited", ""),
    "FAILED": (1, "exited", "MLflow's client has reported a failure."),
    "KILLED": (1, "cancelled", ""),
}
# Two threads may start alike runs within one millisecond. A retry comes later than this.
_REPEATED_AFTER = timedelta(seconds=1)


def create(call: Call) -> Json:
    """`run_id` is Pooldeck's own addition, with which an import keeps a run's id and can be repeated."""
    start_ms, tags, key = (
        call.get("start_time", int, round(time.time() * 1000)),
        call.pairs("tags"),
        call.get("run_id", str, ""),
    )
    if key and not re.fullmatch("[0-9a-f]{32}", key):
        raise Refused("Invalid value for parameter 'run_id': give 32 hexadecimal digits.")
    if (name := call.get("run_name", str, "")) and tags.setdefault(NAME, name) != name:
        raise Refused(f"Both 'run_name' and the tag {NAME} are given, with different values.")
    digest = hashlib.sha256(json.dumps([call.project.pk, call.caller.user.pk, call.given]).encode()).hexdigest()

    def work() -> ClientRun:
        flow = experiments.writable(call, call.get("experiment_id", str, experiments.DEFAULT_ID))
        locks.hold_named(f"mlflow run {key or digest}")
        alike = ClientRun.objects.filter(key=key or digest[:32], tracker=MLFLOW, flow__project=call.project)
        known = alike.filter(run__deleted_at=None).first()
        if known and (key or (known.state.get("is_new") and timezone.now() - known.created_at > _REPEATED_AFTER)):
            return known
        own_key = key or (uuid.uuid4().hex if known or "start_time" not in call.given else digest[:32])
        run_id = recording.run_id_for(MLFLOW, flow, key) if key else uuid.UUID(own_key)
        if not key and runs.was_deleted(run_id):
            own_key = (run_id := uuid.uuid4()).hex
        client_run = recording.begin(call.caller, MLFLOW, flow, own_key, run_id, start_ms / 1000, _parent(call, tags))
        client_run.state = {"start_time": start_ms, "user": call.get("user_id", str, "")[:200], "is_new": True}
        _set_tags(call, client_run, tags)
        _add_provenance(client_run, tags)
        client_run.save()
        return client_run

    client_run = writer.run(work, digest)
    return {"run": reading.messages([client_run.run_id], client_run)[0]}


def _parent(call: Call, tags: dict[str, str]) -> Run | None:
    try:
        return reading.find(call, tags[PARENT]).run if tags.get(PARENT) else None
    except NotFound:
        return None


def _add_provenance(client_run: ClientRun, tags: dict[str, str]) -> None:
    if client_run.has_joined or "mlflow.source.name" not in tags:
        return
    tags = describing.masked(describing.masker_for(client_run), tags)
    git = {
        key: tags.get(f"mlflow.source.git.{name}", "")
        for key, name in (("commit",) * 2, ("branch",) * 2, ("remote", "repoURL"))
    }
    assembly = recording.assembly_for(client_run)
    assembly.describe(provenance={"command": [tags["mlflow.source.name"]], "git": git if git["commit"] else None})
    recording.store(client_run, *assembly.take())


def _change(
    call: Call, work: Callable[[ClientRun], Any], may_be_deleted: bool = False, is_annotation: bool = False
) -> Json:
    found = reading.find(call)
    if not is_annotation:
        runs.require_change(call.caller, found.run, "log to")
    elif not runs.may_annotate(call.caller, found.run):
        raise Forbidden(f"Changing run {found.run_id} needs the member role in project {call.project.name}.")
    if found.pk is None:
        with transaction.atomic():
            locks.hold(Run, [found.run_id])
            fields = {"run": found.run, "has_joined": True}
            found = ClientRun.objects.get_or_create(tracker=MLFLOW, flow=found.flow, key=found.key, defaults=fields)[0]

    def checked(client_run: ClientRun) -> Json:
        if client_run.is_deleted and not may_be_deleted:
            raise Refused(f"The run {client_run.key} must be in the 'active' state. Restore it first.")
        before = json.dumps(client_run.state)
        client_run.state.pop("is_new", None)
        answer = work(client_run)
        if json.dumps(client_run.state) != before:
            client_run.save(update_fields=["state"])
        return answer or {}

    return recording.write(found, checked)


def _ensure_attempt(call: Call, client_run: ClientRun) -> None:
    """A run that another client has made gets a task for what this one adds, which has no say in its state."""
    if client_run.attempt is None:
        recording.resume(call.caller, client_run, now := time.time())
        recording.end(client_run, now, 0)


def update(call: Call) -> Json:
    status, end_ms, name = call.get("status", str, ""), call.get("end_time", int, 0), call.get("run_name", str, "")
    if status not in ("", "RUNNING", "SCHEDULED", *_ENDS):
        raise Refused(f"Invalid value for parameter 'status': use RUNNING, {', '.join(_ENDS)}.")

    def work(client_run: ClientRun) -> Json:
        if name:
            _set_tags(call, client_run, {NAME: name})
        # A run can be ended twice, with different results.
        is_revised = status in _ENDS and client_run.state.get("status") in _ENDS.keys() - {status}
        if status == "RUNNING" or is_revised:
            recording.resume(
                call.caller, client_run, min(time.time(), end_ms / 1000) if is_revised and end_ms else time.time()
            )
        if status in _ENDS and recording.is_open(client_run):
            recording.end(client_run, end_ms / 1000 if end_ms else time.time(), *_ENDS[status])
        client_run.state |= ({"status": status} if status else {}) | ({"end_time": end_ms} if end_ms else {})
        return {"run_info": reading.info_of(client_run, Run.objects.get(pk=client_run.run_id))}

    return _change(call, work)


def _log(call: Call, given: list[Any], params: list[tuple[str, str]], tags: dict[str, str]) -> Json:
    by_name = metrics.read(given)
    if len(dict(params)) != len(set(params)):
        raise Refused("Duplicate parameter keys have been submitted, with different values.")

    def work(client_run: ClientRun) -> None:
        if params:
            _add_params(client_run, dict(params))
        if tags:
            _set_tags(call, client_run, tags)
        if by_name:
            _ensure_attempt(call, client_run)
            metrics.store(client_run, by_name)
            logged_models.add_metrics(call, [one for one in given if one.get("model_id")], client_run.key)

    _change(call, work, is_annotation=not (by_name or params))
    if "mlflow.loggedArtifacts" in tags:
        artifacts.show_new_tables(call, reading.find(call))
    return {}


def log_batch(call: Call) -> Json:
    return _log(
        call, call.get("metrics", list, []), list(map(pair_of, call.get("params", list, []))), call.pairs("tags")
    )


def log_metric(call: Call) -> Json:
    return _log(call, [call.given], [], {})


def log_param(call: Call) -> Json:
    return _log(call, [], [pair_of(call.given)], {})


def set_tag(call: Call) -> Json:
    return _log(call, [], [], dict([pair_of(call.given)]))


def _masked(client_run: ClientRun, value: Any) -> Any:
    known_count = len((masker := describing.masker_for(client_run)).values)
    value = describing.masked(masker, value)
    describing.remember_secrets(client_run, masker, known_count)
    return value


def _add_params(client_run: ClientRun, given: dict[str, str]) -> None:
    params, before = _masked(client_run, given), dict(flattened(Run.objects.get(pk=client_run.run_id).params))
    # A retry of a pool's task may give other values than the attempt before it.
    for key in () if client_run.has_joined else params.keys() & before.keys():
        if reading.as_text(before[key]) != params[key]:
            raise Refused(
                f"Changing param values is not allowed. Param with key={key!r} was already logged "
                f"with value={before[key]!r:.100}."
            )
    new = {key: value for key, value in params.items() if key not in before or reading.as_text(before[key]) != value}
    if describing.add_params(client_run.run_id, new):
        raise Refused(
            f"A run's parameters hold up to {limits.PARAMS:,} values and {limits.PARAMS_BYTES // limits.MIB} MB."
        )
    live.changed(live.run_topic(client_run.run.uuid), live.RUNS)


def _shown(tags: dict[str, str]) -> list[str]:
    """Return the tags that the run's page shows. MLflow's own would crowd out the user's."""
    return [reading.as_tag(key, value) for key, value in tags.items() if not key.startswith("mlflow.")]


def _set_tags(call: Call, client_run: ClientRun, given: dict[str, str]) -> None:
    tags, stored = _masked(client_run, given), RunTag.objects.filter(run=client_run.run_id)
    name, notes = tags.pop(NAME, None), tags.pop(NOTES, None)
    former = dict(filter_in(stored.values_list("key", "value"), "key", tags))
    new = [RunTag(run_id=client_run.run_id, key=key, value=value) for key, value in tags.items()]
    RunTag.objects.bulk_create(new, update_conflicts=True, unique_fields=["run", "key"], update_fields=["value"])
    if len(former) < len(tags) and stored.count() > TAGS:
        raise Refused(f"A run has up to {TAGS:,} of MLflow's tags.")
    describing.annotate(call.caller, client_run.run, name, notes, _shown(tags), _shown(former))
    # The parent has the lower number, so no run can become its own ancestor.
    if (parent := _parent(call, tags)) and parent.pk < client_run.run_id and runs.may_change(call.caller, parent):
        Run.objects.filter(pk=client_run.run_id, parent=None).update(parent=parent)


def delete_tag(call: Call) -> Json:
    def work(client_run: ClientRun) -> None:
        stored = RunTag.objects.filter(run=client_run.run_id, key=(key := key_of(call.given)))
        own = [name for name in client_run.run.tag_names if name.partition(":")[0] == key]
        if not (own or stored or key == NOTES):
            raise NotFound(f"No tag with name: {key} in run with id {client_run.key}")
        describing.annotate(
            call.caller,
            client_run.run,
            None,
            "" if key == NOTES else None,
            (),
            [*own, *_shown(dict(stored.values_list("key", "value")))],
        )
        stored.delete()

    return _change(call, work, is_annotation=True)


def delete(call: Call) -> Json:
    def work(client_run: ClientRun) -> None:
        ClientRun.objects.filter(pk=client_run.pk).update(is_deleted=True)
        describing.annotate(call.caller, client_run.run, None, None, [reading.DELETED_TAG])

    return _change(call, work, may_be_deleted=True)


def restore(call: Call) -> Json:
    def work(client_run: ClientRun) -> None:
        if ClientRun.objects.filter(pk=client_run.pk, is_deleted=True).update(is_deleted=False):
            describing.annotate(call.caller, client_run.run, None, None, (), [reading.DELETED_TAG])

    return _change(call, work, may_be_deleted=True)


def _append(client_run: ClientRun, name: str, items: list[Json], identity: Callable[[Json], Any]) -> None:
    kept = {identity(one): one for one in reversed([*client_run.state.get(name, []), *_masked(client_run, items)])}
    if len(kept) > INPUTS or len(json.dumps(list(kept.values()))) > 2 * limits.MIB:
        raise Refused(f"A run has up to {INPUTS:,} inputs and as many outputs, of 2 MB in all.")
    if kept:
        client_run.state[name] = list(reversed(kept.values()))


def _dataset(given: Any) -> Json:
    dataset = field(given, "dataset", dict)
    described = {name: field(dataset, name, str) for name in ("name", "digest", "source_type", "source")}
    described |= {name: field(dataset, name, str) for name in ("schema", "profile") if name in dataset}
    return {"dataset": described, "tags": as_pairs(dict(map(pair_of, field(given, "tags", list, []))))}


def log_inputs(call: Call) -> Json:
    datasets = list(map(_dataset, call.get("datasets", list, [])))
    models = [{"model_id": field(one, "model_id", str)} for one in call.get("models", list, [])]

    def work(client_run: ClientRun) -> None:
        _append(client_run, "datasets", datasets, lambda one: (one["dataset"]["name"], one["dataset"]["digest"]))
        _append(client_run, "model_inputs", models, lambda one: one["model_id"])

    return _change(call, work)


def log_outputs(call: Call) -> Json:
    models = [
        {"model_id": field(one, "model_id", str), "step": field(one, "step", int, 0)}
        for one in call.get("models", list, [])
    ]
    return _change(call, lambda client_run: _append(client_run, "model_outputs", models, lambda one: one["model_id"]))


def log_model(call: Call) -> Json:
    """MLflow 2 lists a run's models in a tag."""
    model, key = parse(call.get("model_json", str), dict, "model_json"), "mlflow.log-model.history"
    kept = {
        name: model[name]
        for name in ("run_id", "artifact_path", "utc_time_created", "model_uuid", "flavors")
        if name in model
    }

    def work(client_run: ClientRun) -> None:
        before = RunTag.objects.filter(run=client_run.run_id, key=key).values_list("value", flat=True).first()
        others = [one for one in parse(before or "[]", list, key) if one != kept][-INPUTS // 10 :]
        _set_tags(call, client_run, {key: json.dumps([*others, kept])})

    return _change(call, work)
