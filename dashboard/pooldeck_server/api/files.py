"""Routes that carry files: uploaded code, and what nodes and scripts install."""

from typing import Any
from uuid import UUID

from django.http import HttpResponse, HttpResponseBase
from django.template.loader import render_to_string
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import api_view, permission_classes
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.accounts.selectors import project_named
from pooldeck_server.api.authentication import HasAnyToken, IsNode, caller_of
from pooldeck_server.api.base import BINARY, RUN_ID, body_of
from pooldeck_server.api.shapes.telemetry import BlobSerializer
from pooldeck_server.errors import NotFound
from pooldeck_server.pools import wheel
from pooldeck_server.runs.selectors import bare_run, open_attempts
from pooldeck_server.storage import actions, selectors
from pooldeck_server.storage.downloads import blob_download


@extend_schema(methods=["GET"], responses=BlobSerializer)
@extend_schema(methods=["PUT"], request={"application/octet-stream": OpenApiTypes.BINARY}, responses=BlobSerializer)
@api_view(["GET", "PUT"])
def code(request: Request, name: str, sha256: str) -> Response:
    """A zip of a working folder, under its SHA-256. GET says whether the project has it; PUT stores it."""
    caller = caller_of(request)
    project = project_named(caller, name)
    if request.method == "PUT":
        actions.store(caller, project, sha256, body_of(request))
    return Response(BlobSerializer(selectors.code(project, sha256)).data)


@extend_schema(responses=BINARY)
@api_view(["GET"])
@permission_classes([IsNode])
def attempt_code(request: Request, id: UUID) -> HttpResponseBase:
    """The code of an attempt that this node holds."""
    node: Any = request.auth
    attempt = open_attempts().filter(uuid=id, node=node).select_related("run__code").first()
    blob = attempt.run.code if attempt else None
    if blob is None:
        raise NotFound("The server has no code for this attempt. Submit the run again.")
    return blob_download(request, blob, "code.zip")


@extend_schema(parameters=[RUN_ID], responses=BINARY)
@api_view(["GET"])
def run_code(request: Request, id: str) -> HttpResponseBase:
    """The folder that was uploaded for a pool's run, as a zip."""
    run = bare_run(caller_of(request), id)
    if run.code is None:
        raise NotFound(f"No code was uploaded for run {run.pk}.")
    return blob_download(request, run.code, f"run-{run.pk}-code.zip")


@extend_schema(responses={(200, "text/plain"): OpenApiTypes.STR})
@api_view(["GET"])
@permission_classes([HasAnyToken])
def install_script(request: Request) -> HttpResponse:
    """The script behind "Add a node"."""
    script = render_to_string("install-agent.sh", {"wheel": wheel.FILE_NAME})
    return HttpResponse(script, content_type="text/plain; charset=utf-8")


@extend_schema(responses=BINARY)
@api_view(["GET"])
@permission_classes([HasAnyToken])
def install_wheel(request: Request, file_name: str) -> HttpResponse:
    """This server's own version of Pooldeck: all of it for a node, the SDK alone, or an engine's runner."""
    builders = {
        wheel.FILE_NAME: wheel.build,
        wheel.SDK_FILE_NAME: wheel.build_sdk,
        wheel.RUNNER_FILE_NAME: wheel.build_runner,
    }
    if file_name not in builders:
        raise NotFound(f"This server's wheels are install/{wheel.FILE_NAME} and install/{wheel.SDK_FILE_NAME}.")
    return HttpResponse(builders[file_name](), content_type="application/octet-stream")
