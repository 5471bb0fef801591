"""The route through which a runner in an engine's container reports. docs/internals/protocol.md describes it."""

import dataclasses
from functools import partial
from typing import Any

from django.http import HttpResponseBase
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import permissions
from rest_framework.decorators import api_view, permission_classes
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.compute.engines import runners
from pooldeck_server.core import writer
from pooldeck_server.core.api.base import BINARY, body_of
from pooldeck_server.core.errors import or_not_found
from pooldeck_server.tracking.runs.task_tokens import EngineJob
from pooldeck_server.tracking.storage.downloads import blob_download
from pooldeck_server.tracking.storage.models import Blob


class IsRunner(permissions.BasePermission):
    message = "Only a runner's token can do that."

    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, EngineJob)


@extend_schema(request={"application/octet-stream": OpenApiTypes.BINARY}, responses=OpenApiTypes.OBJECT)
@api_view(["PUT"])
@permission_classes([IsRunner])
def visits(request: Request) -> Response:
    """Claim a rank, send a heartbeat, and store the rank's batches. The response is sent after the commit."""
    authority: Any = request.auth
    work = partial(runners.handle_visit, authority, body_of(request).read(), timezone.now())
    return Response(dataclasses.asdict(writer.run(work, authority.key)))


@extend_schema(responses=BINARY)
@api_view(["GET"])
@permission_classes([IsRunner])
def code(request: Request) -> HttpResponseBase:
    """Download the code of the token's job, so that a login node can build its project before the job starts."""
    authority: Any = request.auth
    blob = Blob.objects.filter(runs__jobs__engine_job=authority.key).first()
    return blob_download(request, or_not_found(blob, "The job has no code."), "code.zip")
