import re
from collections.abc import Callable

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import reverse

from pooldeck_server.core.api.base import spooled_body
from pooldeck_server.integrations.mlflow import artifacts, experiments, logged_models, reading, registry, writing
from pooldeck_server.integrations.mlflow.calls import Call, Json
from pooldeck_server.integrations.trackers.requests import guarded, json_body, json_response, require_caller
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.selectors import project_named
from pooldeck_server.tracking.storage.downloads import blob_download

Handler = Callable[[Call], Json]

ROUTES: dict[str, dict[str, Handler]] = {
    "experiments/create": {"POST": experiments.create},
    "experiments/get": {"GET": experiments.get},
    "experiments/get-by-name": {"GET": experiments.get_by_name},
    "experiments/search": {"GET": experiments.search, "POST": experiments.search},
    "experiments/update": {"POST": experiments.rename},
    "experiments/delete": {"POST": experiments.delete},
    "experiments/restore": {"POST": experiments.restore},
    "experiments/set-experiment-tag": {"POST": experiments.set_tag},
    "experiments/delete-experiment-tag": {"POST": experiments.delete_tag},
    "runs/create": {"POST": writing.create},
    "runs/get": {"GET": reading.get},
    "runs/search": {"POST": reading.search},
    "runs/update": {"POST": writing.update},
    "runs/delete": {"POST": writing.delete},
    "runs/restore": {"POST": writing.restore},
    "runs/log-batch": {"POST": writing.log_batch},
    "runs/log-metric": {"POST": writing.log_metric},
    "runs/log-parameter": {"POST": writing.log_param},
    "runs/set-tag": {"POST": writing.set_tag},
    "runs/delete-tag": {"POST": writing.delete_tag},
    "runs/log-inputs": {"POST": writing.log_inputs},
    "runs/outputs": {"POST": writing.log_outputs},
    "runs/log-model": {"POST": writing.log_model},
    "metrics/get-history": {"GET": reading.history},
    "artifacts/list": {"GET": artifacts.list_of_run},
    "logged-models": {"POST": logged_models.create},
    "logged-models/search": {"POST": logged_models.search},
    "logged-models/<model_id>": {
        "GET": logged_models.get,
        "PATCH": logged_models.finalize,
        "DELETE": logged_models.delete,
    },
    "logged-models/<model_id>/params": {"POST": logged_models.log_params},
    "logged-models/<model_id>/tags": {"PATCH": logged_models.set_tags},
    "logged-models/<model_id>/tags/<path:tag_key>": {"DELETE": logged_models.delete_tag},
    "registered-models/create": {"POST": registry.create},
    "registered-models/get": {"GET": registry.get},
    "registered-models/search": {"GET": registry.search},
    "registered-models/update": {"PATCH": registry.update},
    "registered-models/rename": {"POST": registry.rename},
    "registered-models/delete": {"DELETE": registry.delete},
    "registered-models/get-latest-versions": {"GET": registry.latest_versions, "POST": registry.latest_versions},
    "registered-models/set-tag": {"POST": registry.set_tag},
    "registered-models/delete-tag": {"DELETE": registry.delete_tag},
    "registered-models/alias": {
        "GET": registry.get_by_alias,
        "POST": registry.set_alias,
        "DELETE": registry.delete_alias,
    },
    "model-versions/create": {"POST": registry.create_version},
    "model-versions/get": {"GET": registry.get_version},
    "model-versions/search": {"GET": registry.search_versions},
    "model-versions/get-download-uri": {"GET": registry.download_address},
    "model-versions/update": {"PATCH": registry.update_version},
    "model-versions/transition-stage": {"POST": registry.move_to_stage},
    "model-versions/delete": {"DELETE": registry.delete_version},
    "model-versions/set-tag": {"POST": registry.set_tag},
    "model-versions/delete-tag": {"DELETE": registry.delete_tag},
}
_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "RESOURCE_DOES_NOT_EXIST",
    503: "TEMPORARILY_UNAVAILABLE",
}
_LISTS = ("order_by", "stages", "experiment_ids")


def error_response(status: int, code: str, message: str) -> HttpResponse:
    # The client takes a missing resource for a reason to create it, which a wrong project is not.
    status = 403 if code == "no_such_project" else status
    word = (
        code if code.isupper() else _CODES.get(status, "INVALID_PARAMETER_VALUE" if status < 500 else "INTERNAL_ERROR")
    )
    return json_response({"error_code": word, "message": message, "detail": message, "code": code}, status)


def _call(request: HttpRequest, project: str, has_json: bool = True, **parts: str) -> Call:
    caller = require_caller(request, "Set MLFLOW_TRACKING_TOKEN to one from Settings > Tokens.")
    query = {name: request.GET.getlist(name) if name in _LISTS else request.GET[name] for name in request.GET}
    body = json_body(request) if has_json and request.method != "GET" else {}
    return Call(caller, project_named(caller, project), {**query, **body, **parts})


def view_of(handlers: dict[str, Handler]) -> Callable[..., HttpResponseBase]:
    @guarded(error_response)
    def view(request: HttpRequest, project: str, **parts: str) -> HttpResponse:
        call = _call(request, project, True, **parts)
        if request.method not in handlers:
            return error_response(405, "BAD_REQUEST", f"This route takes {' and '.join(handlers)}.")
        return json_response(handlers[request.method](call))

    return view


@guarded(error_response)
def file(request: HttpRequest, project: str, address: str) -> HttpResponseBase:
    call = _call(request, project, has_json=False)
    if request.method == "GET":
        place = artifacts.place_of(call, address)
        return blob_download(request, artifacts.content(place), place.path.rpartition("/")[2])
    if request.method == "PUT":
        artifacts.upload(call, artifacts.writable(call, address), spooled_body(request))
    elif request.method == "DELETE":
        artifacts.delete(call, artifacts.writable(call, address))
    else:
        return error_response(405, "BAD_REQUEST", "This route takes GET, PUT and DELETE.")
    return json_response({})


@guarded(error_response)
def unsupported(request: HttpRequest, project: str, route: str) -> HttpResponse:
    _call(request, project, has_json=False)
    # After this status and these words, the client sends a large file whole.
    if re.search("mlflow-artifacts/mpu/", route):
        return error_response(
            501, "NOT_IMPLEMENTED", "Multipart upload is not supported for the current artifact repository"
        )
    return error_response(
        404,
        "ENDPOINT_NOT_FOUND",
        f"Pooldeck does not serve MLflow's {route[:200]}. docs/guides/switching.md lists what works.",
    )


def link(request: HttpRequest, project: str) -> HttpResponse:
    """Follow a link that the client has printed. What it names comes after a #, which only the browser sees."""
    caller = caller_of(request)
    call = Call(caller, project_named(caller, project), {})
    if key := request.GET.get("run"):
        return redirect("run", reading.find(call, key).run_id)
    flow = experiments.find(call, key) if (key := request.GET.get("experiment")) else None
    if flow or "all" in request.GET:
        return redirect(reverse("runs", query={"project": call.project.name, **({"flow": flow.name} if flow else {})}))
    return render(request, "integrations/mlflow/link.html")
