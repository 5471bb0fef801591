"""Finds runs and describes them in MLflow's messages, whichever client has made them."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from django.db.models import Q, QuerySet

from pooldeck.protocol.params import flattened
from pooldeck_server.core import raw_sql
from pooldeck_server.core.database import batched, filter_in
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.integrations.mlflow import experiments, filters
from pooldeck_server.integrations.mlflow.calls import Call, Json, as_ms, as_number, as_pairs
from pooldeck_server.integrations.mlflow.models import LatestPoint, RunTag
from pooldeck_server.integrations.trackers.models import LARGE_RUN_FIELDS, ClientRun
from pooldeck_server.tracking.runs.models import Param, Run, State, Tag
from pooldeck_server.tracking.runs.selectors import by_number_or_id
from pooldeck_server.tracking.search import numbers
from pooldeck_server.tracking.series import every_point
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.series.models import MetricSummary
from pooldeck_server.tracking.series.packs import reading as packs

MLFLOW = ClientRun.Tracker.MLFLOW
# MLflow's client can restore what it has deleted, so such a run is only tagged.
DELETED_TAG = "deleted"
NAME, NOTES, PARENT, USER = "mlflow.runName", "mlflow.note.content", "mlflow.parentRunId", "mlflow.user"
HISTORY_PAGE = 25_000
_STATUSES = {State.COMPLETED: "FINISHED", State.FAILED: "FAILED", State.CANCELLED: "KILLED", State.QUEUED: "SCHEDULED"}
_COLUMNS = {
    "run_name": "name",
    "user_id": "owner__username",
    "start_time": "created_at",
    "end_time": "ended_at",
    "status": "state",
    "run_id": "uuid",
}
_ALIASES = {
    "created": "start_time",
    "Created": "start_time",
    "run name": "run_name",
    "Run name": "run_name",
    "Run Name": "run_name",
}


def find(call: Call, key: str = "") -> ClientRun:
    """Return the client's run with this id. For a run that MLflow's client has not touched, it is unsaved."""
    key = key or call.get("run_id", str, "") or call.get("run_uuid", str, "") or call.get("run_id", str)
    for found in raw_sql.load_with(ClientRun, {"run": LARGE_RUN_FIELDS, "flow": ()}, key=key, tracker=MLFLOW):
        if found.run.project_id == call.project.pk and not found.run.deleted_at:
            return found
    if (run := call.project.runs.filter(by_number_or_id(key)).select_related("flow").first()) is None:
        raise NotFound(f"Run with id={key[:80]} not found.")
    return run.client_runs.filter(tracker=MLFLOW).last() or _unsaved(run)


def _unsaved(run: Run) -> ClientRun:
    return ClientRun(tracker=MLFLOW, flow=run.flow, key=run.uuid.hex, run=run, has_joined=True)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else str(value)


def _status(state: str, client_state: Json) -> str:
    """A joined client's run ends before its task does."""
    own = client_state.get("status", "RUNNING")
    return own if own != "RUNNING" else _STATUSES.get(state, "RUNNING")  # type: ignore[call-overload]


def info_of(client_run: ClientRun, run: Run) -> Json:
    key, state, experiment = client_run.key, client_run.state, experiments.id_of(client_run.flow)
    return {
        "run_id": key,
        "run_uuid": key,
        "run_name": run.title,
        "experiment_id": experiment,
        "user_id": state.get("user") or run.owner.username,
        "status": _status(run.state, state),
        "start_time": state.get("start_time", as_ms(run.created_at)),
        "end_time": state.get("end_time") or as_ms(run.ended_at),
        "artifact_uri": f"mlflow-artifacts:/{experiment}/{key}/artifacts",
        "lifecycle_stage": "deleted" if client_run.is_deleted else "active",
    }


def messages(run_ids: Sequence[int], asked_for: ClientRun | None = None) -> list[Json]:
    runs = {
        run.pk: run
        for some in batched(run_ids)
        for run in raw_sql.load_with(Run, {"flow": (), "owner": ()}, ("request", "command"), id__in=some)
    }
    of_mlflow = ClientRun.objects.filter(tracker=MLFLOW).select_related("flow").order_by("pk")
    related = {*runs, *(run.parent_id for run in runs.values() if run.parent_id)}
    client_runs = {one.run_id: one for one in filter_in(of_mlflow, "run", related)}
    client_runs |= {asked_for.run_id: asked_for} if asked_for else {}
    tags, metrics, described = _tags(runs, client_runs), _metrics(runs), []
    for run in (runs[number] for number in run_ids if number in runs):
        client_run = client_runs.get(run.pk) or _unsaved(run)
        params = {name: as_text(value) for name, value in flattened(run.params)}
        state = client_run.state
        described.append(
            {
                "info": info_of(client_run, run),
                "data": {"metrics": metrics[run.pk], "params": as_pairs(params), "tags": as_pairs(tags[run.pk])},
                "inputs": {"dataset_inputs": state.get("datasets", []), "model_inputs": state.get("model_inputs", [])},
                "outputs": {"model_outputs": state.get("model_outputs", [])},
            }
        )
    return described


def _tags(runs: dict[int, Run], client_runs: dict[int, ClientRun]) -> dict[int, dict[str, str]]:
    tags: dict[int, dict[str, str]] = defaultdict(dict)
    for run_id, key, value in filter_in(RunTag.objects.values_list("run", "key", "value"), "run", runs):
        tags[run_id][key] = value
    mirrored = {run_id: {as_tag(*pair) for pair in own.items()} | {DELETED_TAG} for run_id, own in tags.items()}
    for run_id, name in filter_in(Tag.objects.values_list("run", "name"), "run", runs):
        if name not in mirrored.get(run_id, ()):
            key, _, value = name.partition(":")
            tags[run_id].setdefault(key, value)
    native = [run.parent_id for run in runs.values() if run.parent_id and run.pk not in client_runs]
    parents = dict(filter_in(Run.objects.values_list("pk", "uuid"), "pk", native))
    for run in runs.values():
        tags[run.pk] |= {NAME: run.title} | ({NOTES: run.notes} if run.notes else {})
        if run.parent_id in parents and run.pk not in client_runs:
            tags[run.pk][PARENT] = (
                client_runs[run.parent_id].key if run.parent_id in client_runs else parents[run.parent_id].hex
            )
    return tags


def as_tag(key: str, value: str) -> str:
    return " ".join(f"{key}:{value}".split()) if value else key


def _metrics(runs: dict[int, Run]) -> dict[int, list[Json]]:
    metrics: dict[int, dict[str, Json]] = defaultdict(dict)
    latest = LatestPoint.objects.values_list("run", "name", "value", "time_ms", "step")
    for run_id, name, value, time_ms, step in filter_in(latest, "run", runs):
        metrics[run_id][name] = {"key": name, "value": as_number(value), "timestamp": time_ms, "step": step}
    with_more = [run for run in runs.values() if run.metric_count > len(metrics[run.pk])]
    for run_id, summaries in series.summaries(with_more).items():
        for name, summary in summaries.items():
            metrics[run_id].setdefault(name, {"key": name, "value": as_number(float(summary["last"]))})
    return {run_id: list(metrics[run_id].values()) for run_id in runs}


def get(call: Call) -> Json:
    client_run = find(call)
    return {"run": messages([client_run.run_id], client_run)[0]}


def points_of(run: Run, name: str) -> list[tuple[int, int, float]]:
    """Return each point's time, step and value. MLflow keeps those that a resume has replaced."""
    try:
        rows = every_point.read(series.streams(run), [name], as_logged=True)
    except NotFound:
        return []
    return [(round(time * 1000), step, value) for _, step, time, value, *_ in rows]


def history(call: Call) -> Json:
    name = call.get("metric_key", str)
    page, more = call.page(sorted(points_of(find(call).run, name), key=lambda point: point[:2]), HISTORY_PAGE)
    return {
        "metrics": [
            {"key": name, "value": as_number(value), "timestamp": time, "step": step} for time, step, value in page
        ],
        **more,
    }


def search(call: Call) -> Json:
    flows = {}
    for key in call.texts("experiment_ids")[:1000]:
        try:
            flow = experiments.find(call, key)
        except NotFound:
            continue
        flows[flow.pk] = flow
    view_type = call.get("run_view_type", str, "")
    guests = ClientRun.objects.filter(tracker=MLFLOW, has_joined=True, flow__in=[key for key in flows if key])
    runs = Run.objects.filter(Q(flow__in=[key for key in flows if key]) | Q(pk__in=guests.values("run")))
    candidates = numbers.fetch(runs.order_by("-created_at", "-pk"), "id").tolist()
    deleted = set(numbers.fetch(ClientRun.objects.filter(is_deleted=True)).tolist())
    if gone := [key for key, flow in flows.items() if experiments.is_deleted(flow)]:
        deleted.update(numbers.fetch(Run.objects.filter(flow__in=gone), "id").tolist())
    if view_type != "ALL":
        candidates = [number for number in candidates if (number in deleted) == (view_type == "DELETED_ONLY")]
    found = filters.select(candidates, call.get("filter", str, ""), call.texts("order_by"), _Columns(runs).values_of)
    page, more = call.page(found)
    return {"runs": messages(page), **more}


class _Columns:
    """Reads one value of all runs at a time, which an index has side by side."""

    def __init__(self, runs: QuerySet[Run]) -> None:
        self._runs = runs
        self._client_runs = ClientRun.objects.filter(tracker=MLFLOW, run__in=runs).order_by("pk")
        self._read: dict[filters.Key, dict[int, Any]] = {}

    def values_of(self, key: filters.Key) -> Callable[[int], Any]:
        if key not in self._read:
            self._read[key] = getattr(self, f"_{key.source}")(key.name)
        return self._read[key].get

    def _metrics(self, name: str) -> dict[int, Any]:
        found = dict(MetricSummary.objects.filter(name=name).order_by().values_list("run", "last"))
        run_ids, values = packs.statistic(name, "last")
        found.update(zip(run_ids.tolist(), values.tolist(), strict=True))
        found.update(LatestPoint.objects.filter(name=name, is_overtaken=True).values_list("run", "value"))
        return (
            {run_id: math.nan if value is None else value for run_id, value in found.items()}
            if None in found.values()
            else found
        )

    def _params(self, name: str) -> dict[int, Any]:
        rows = list(Param.objects.filter(name=name).values_list("run", "text"))
        found = {run_id: text for run_id, text in rows if text is not None and text not in ("true", "false", "null")}
        # The index has other values than texts in another spelling than Python's.
        for some in batched([run_id for run_id, _ in rows if run_id not in found]):
            for run_id, params in self._runs.filter(pk__in=some).values_list("pk", "params"):
                found[run_id] = as_text(dict(flattened(params)).get(name))
        return found

    def _tags(self, key: str) -> dict[int, Any]:
        if key == NAME:
            return self._attributes("run_name")
        own = Tag.objects.filter(Q(name=key) | Q(name__gte=f"{key}:", name__lt=f"{key};")).values_list("run", "name")
        found = {run_id: name[len(key) + 1 :] for run_id, name in own}
        return found | dict(RunTag.objects.filter(key=key).values_list("run", "value"))

    def _datasets(self, name: str) -> dict[int, Any]:
        if name not in ("name", "digest", "context"):
            raise Refused("Invalid dataset key. Use name, digest or context.")
        inputs = self._client_runs.values_list("run", "state")
        return {run_id: [_dataset_value(one, name) for one in state.get("datasets", ())] for run_id, state in inputs}

    def _attributes(self, name: str) -> dict[int, Any]:
        if (name := _ALIASES.get(name, name)) not in _COLUMNS:
            raise Refused(f"Invalid attribute key {name[:80]!r}. Use one of {', '.join(_COLUMNS)}.")
        found = dict(self._runs.values_list("pk", _COLUMNS[name]))
        if name == "run_name":
            return found | dict(self._runs.filter(name="").values_list("pk", "flow__name"))
        if name == "run_id":
            return {number: key.hex for number, key in found.items()} | dict(
                self._client_runs.values_list("run", "key")
            )
        states = dict(self._client_runs.values_list("run", "state"))
        if name == "status":
            return {number: _status(state, states.get(number, {})) for number, state in found.items()}
        own = "user" if name == "user_id" else name
        plain = found if name == "user_id" else {number: as_ms(moment) for number, moment in found.items()}
        return plain | {number: state[own] for number, state in states.items() if state.get(own)}


def _dataset_value(used: Json, name: str) -> str | None:
    contexts = (tag["value"] for tag in used["tags"] if tag["key"] == "mlflow.data.context")
    return next(contexts, None) if name == "context" else used["dataset"].get(name)


def tables_of(run_id: int) -> set[str]:
    """Return the paths of the files that `log_table` has written."""
    text = RunTag.objects.filter(run=run_id, key="mlflow.loggedArtifacts").values_list("value", flat=True).first()
    try:
        return {one["path"] for one in json.loads(text or "[]") if one["type"] == "table"}
    except (ValueError, TypeError, KeyError, RecursionError):
        return set()
