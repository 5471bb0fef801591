"""Routes that carry files: uploaded code, and what a new node installs."""

import asyncio
import io
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from uuid import UUID

from django.http import HttpResponse, StreamingHttpResponse
from django.template.loader import render_to_string
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import api_view, permission_classes
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck.protocol import limits
from pooldeck_server.accounts.selectors import project_named
from pooldeck_server.api.authentication import HasAnyToken, IsNode, caller_of
from pooldeck_server.api.shapes.telemetry import BlobSerializer
from pooldeck_server.errors import NotFound
from pooldeck_server.pools import wheel
from pooldeck_server.runs.selectors import open_attempts
from pooldeck_server.storage import actions, selectors

_BINARY = {(200, "application/octet-stream"): OpenApiTypes.BINARY}


@extend_schema(methods=["GET"], responses=BlobSerializer)
@extend_schema(methods=["PUT"], request={"application/octet-stream": OpenApiTypes.BINARY}, responses=BlobSerializer)
@api_view(["GET", "PUT"])
def code(request: Request, name: str, sha256: str) -> Response:
    """A zip of a working folder, under its SHA-256. GET says whether the project has it; PUT stores it."""
    caller = caller_of(request)
    project = project_named(caller, name)
    if request.method == "PUT":
        actions.store(caller, project, sha256, request.stream or io.BytesIO())
    return Response(BlobSerializer(selectors.code(project, sha256)).data)


@extend_schema(responses=_BINARY)
@api_view(["GET"])
@permission_classes([IsNode])
def attempt_code(request: Request, id: UUID) -> StreamingHttpResponse:
    """The code of an attempt that this node holds."""
    node: Any = request.auth
    attempt = open_attempts().filter(uuid=id, node=node).select_related("run__code").first()
    blob = attempt.run.code if attempt else None
    if blob is None or not blob.path.exists():
        raise NotFound("The server has no code for this attempt. Submit the run again.")
    headers = {"Content-Length": str(blob.size_bytes)}
    return StreamingHttpResponse(_pieces(blob.path), content_type="application/octet-stream", headers=headers)


async def _pieces(path: Path) -> AsyncIterator[bytes]:
    # Under ASGI, FileResponse would read the whole file into memory first.
    with await asyncio.to_thread(path.open, "rb") as file:
        while piece := await asyncio.to_thread(file.read, limits.MIB):
            yield piece


@extend_schema(responses={(200, "text/plain"): OpenApiTypes.STR})
@api_view(["GET"])
@permission_classes([HasAnyToken])
def install_script(request: Request) -> HttpResponse:
    """The script behind "Add a node"."""
    script = render_to_string("install-agent.sh", {"wheel": wheel.FILE_NAME})
    return HttpResponse(script, content_type="text/plain; charset=utf-8")


@extend_schema(responses=_BINARY)
@api_view(["GET"])
@permission_classes([HasAnyToken])
def install_wheel(request: Request, file_name: str) -> HttpResponse:
    """This server's own version of Pooldeck."""
    if file_name != wheel.FILE_NAME:
        raise NotFound(f"This server's wheel is install/{wheel.FILE_NAME}.")
    return HttpResponse(wheel.build(), content_type="application/octet-stream")
