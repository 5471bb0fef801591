import re
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.urls import reverse

from pooldeck_server.core.api.base import spooled_body
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import Forbidden, NotFound, Refused
from pooldeck_server.integrations.trackers import recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import field, guarded, json_body, json_response, require_caller
from pooldeck_server.integrations.wandb import (
    calls,
    drafts,
    history,
    media,
    reading,
    run_files,
    runs,
    signed_urls,
    streaming,
    versions,
)
from pooldeck_server.integrations.wandb.calls import Call, Json
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.selectors import project_named
from pooldeck_server.tracking.files.selectors import artifact
from pooldeck_server.tracking.registry import selectors as registry
from pooldeck_server.tracking.runs.selectors import require_change
from pooldeck_server.tracking.storage.downloads import blob_download
from pooldeck_server.tracking.storage.models import Blob

# `BodyLimit` has checked a large upload's address when it began, and its last byte may come much later.
LONGEST_UPLOAD = timedelta(days=2)
_ADVICE = (
    "Set WANDB_API_KEY to one from Settings > Tokens. For W&B's own service, set WANDB_BASE_URL=https://api.wandb.ai."
)
_NAME = re.compile(r"\b(?:query|mutation)\s+(\w+)")
# Older clients ask which fields the server has. These are all that they must find.
_FIELDS = {"Query": ("viewer", "serverInfo"), "Mutation": ("createRunFiles",), "ServerInfo": ("cliVersionInfo",)}
# Older clients describe lists of images in full only to a server that says it knows a later version.
_SERVER = {"cliVersionInfo": {"max_cli_version": "99.0.0"}, "features": []}


def _viewer(call: Call) -> Json:
    user, none = call.caller.user, {"edges": []}  # type: ignore[var-annotated]
    viewer = {
        "id": str(user.pk),
        "entity": call.project.name,
        "username": user.username,
        "name": user.username,
        "email": user.email,
    }
    return {
        "viewer": viewer | {"admin": False, "flags": "{}", "deletedAt": None, "apiKeys": none, "teams": none},
        "serverInfo": _SERVER,
    }


def _introspect(call: Call) -> Json:
    asked = re.findall(r'(\w{1,100}): ?__type\(name: ?["$](\w+)', call.query[:10_000])
    return {
        alias: {"name": name, "fields": [{"name": one} for one in _FIELDS.get(name, ())], "inputFields": []}
        for alias, name in asked
    }


OPERATIONS: dict[str, Callable[[Call], Json]] = {
    **dict.fromkeys(("Viewer", "GetViewer", "GetDefaultEntity"), _viewer),
    **dict.fromkeys(("ServerInfo", "ServerFeaturesQuery"), lambda _: {"serverInfo": _SERVER}),
    "UpsertBucket": runs.upsert,
    "RunResumeStatus": runs.resume_status,
    "RunStoppedStatus": runs.stop_status,
    "NotifyScriptableRunAlert": runs.alert,
    "CreateRunFiles": run_files.upload_addresses,
    "RunFiles": run_files.listing,
    "CreateArtifact": drafts.create,
    "CreateArtifactManifest": drafts.manifest_address,
    "CreateArtifactFiles": drafts.file_addresses,
    "CommitArtifact": drafts.commit,
    "ClientIDMapping": drafts.id_for_client,
    **dict.fromkeys(("ArtifactByID", "ArtifactByIDShort", "FetchArtifactManifest"), versions.by_id),
    **dict.fromkeys(("ArtifactByName", "ArtifactMembershipByName", "ArtifactManifest"), versions.by_name),
    **dict.fromkeys(
        ("ArtifactFileURLs", "ArtifactFileURLsByManifestEntries", "GetArtifactMembershipFileUrls"),
        versions.file_addresses,
    ),
    **dict.fromkeys(("RunInputArtifacts", "RunOutputArtifacts"), versions.of_run),
    "ArtifactType": versions.type_by_name,
    "UseArtifact": versions.use,
    **dict.fromkeys(("UpdateArtifact", "updateArtifact"), versions.update),
    **dict.fromkeys(("AddAliases", "addAliases"), versions.add_aliases),
    **dict.fromkeys(("DeleteAliases", "deleteAliases"), versions.delete_aliases),
    "Runs": reading.list_runs,
    **dict.fromkeys(("Run", "RunState", "RunHistoryKeys", "HistoryKeys"), reading.one_run),
    **dict.fromkeys(("RunFullHistory", "HistoryPage"), history.full),
    **dict.fromkeys(("RunSampledHistory", "SampledHistoryPage"), history.sampled),
    "RunParquetHistory": history.exports,
}


def error_response(status: int, code: str, message: str) -> HttpResponse:
    # The client would retry a conflict, and the script would wait for it.
    return json_response(
        {"errors": [{"message": message}], "error": message, "detail": message, "code": code},
        400 if status == 409 else status,
    )


def _require(request: HttpRequest, method: str) -> None:
    if request.method != method:
        raise Refused(f"This route takes {method}.")


@guarded(error_response)
def graphql(request: HttpRequest) -> HttpResponse:
    caller = require_caller(request, _ADVICE)
    _require(request, "POST")
    body = json_body(request)
    query, given = field(body, "query", str), field(body, "variables", dict, {})
    name = found[1] if (found := _NAME.search(query[:10_000])) else "an unnamed query"
    if not (operation := _introspect if "__type(" in query else OPERATIONS.get(name)):
        advice = (
            "Run the sweep's file with `pooldeck sweep`."
            if "Sweep" in name or "Agent" in name
            else "docs/guides/switching.md lists what works."
        )
        # With an error status, the client would also warn about the questions that it only asks in passing.
        return error_response(200, "unsupported", f"Pooldeck does not serve W&B's {name[:80]}. {advice}")
    return json_response({"data": operation(Call(request, caller, query, given | field(given, "input", dict, {})))})


@guarded(error_response)
def file_stream(request: HttpRequest, entity: str, flow: str, key: str) -> HttpResponse:
    caller = require_caller(request, _ADVICE)
    _require(request, "POST")
    if (client_run := calls.existing(calls.project_for(caller, entity), flow, key)) is None:
        raise NotFound("Pooldeck has no such run. It may have been deleted.")
    require_change(caller, client_run.run, "log to")
    lines = streaming.Lines(json_body(request))
    is_stopped = recording.write(client_run, partial(streaming.take, caller, lines))
    if lines.rows["history"] or lines.exit_code is not None:
        media.settle(caller, client_run, lines.exit_code is not None)
    return json_response({"exitcode": None, "limits": {}, **({"stopped": True} if is_stopped else {})})


@guarded(error_response)
def upload(request: HttpRequest, signed: str) -> HttpResponse:
    was_checked = int(request.headers.get("Content-Length") or 0) > signed_urls.UNCHECKED_BYTES
    caller, what = signed_urls.read(signed_urls.UPLOAD, signed, LONGEST_UPLOAD if was_checked else signed_urls.LIFE)
    _require(request, "PUT")
    if "draft" in what:
        drafts.receive(caller, drafts.find(caller, what["draft"]), what["path"], what["md5"], spooled_body(request))
    else:
        found = ClientRun.objects.filter(pk=what["run"] or 0, run__deleted_at=None).select_related("run__project")
        client_run = first_or_404(found, "W&B's client can add files only to the runs that it has made.")
        require_change(caller, client_run.run, "add files to")
        run_files.receive(caller, client_run, what["path"], spooled_body(request))
    return json_response({})


@guarded(error_response)
def download(request: HttpRequest, signed: str) -> HttpResponseBase:
    caller, what = signed_urls.read(signed_urls.DOWNLOAD, signed)
    _require(request, "GET")
    if "file" in what:
        return blob_download(request, artifact(caller, what["file"]).blob, "file")
    version = registry.version(caller, what["version"])
    if "sha256" not in what:
        return json_response(versions.manifest_of(version))
    return blob_download(
        request,
        first_or_404(Blob.objects.filter(contents__version=version, sha256=what["sha256"]), "There is no such file."),
        "file",
    )


@guarded(error_response)
def file_by_hash(request: HttpRequest, route: str) -> HttpResponseBase:
    """The client asks in this way for one file of an artifact. The last id in the path is the artifact's."""
    caller = require_caller(request, _ADVICE)
    _require(request, "GET")
    if not (found := re.search(r"/([0-9a-f]{32})/([0-9a-f]{32})(?:/[^/]+)?\Z", route)):
        raise Forbidden("Download the whole artifact.")
    version = first_or_404(registry.versions(caller).filter(uuid=found[1]), "There is no such artifact.")
    return blob_download(request, versions.blob_with_md5(version, found[2]), "file")


def link(request: HttpRequest, entity: str, flow: str, key: str = "") -> HttpResponse:
    """Follow a link that the client has printed."""
    project = project_named(caller_of(request), entity)
    if key:
        return redirect("run", calls.find(project, flow, key).run_id)
    return redirect(reverse("runs", query={"project": project.name, "flow": flow}))
