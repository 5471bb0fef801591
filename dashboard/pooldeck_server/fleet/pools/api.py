"""Serves the install script and the wheels that nodes and training environments download."""

from django.http import HttpResponse
from django.template.loader import render_to_string
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import api_view, permission_classes
from rest_framework.request import Request

from pooldeck_server.core import pinning
from pooldeck_server.core.api.base import BINARY
from pooldeck_server.core.errors import NotFound
from pooldeck_server.fleet.pools import wheel
from pooldeck_server.team.accounts.permissions import HasAnyToken


@extend_schema(responses={(200, "text/plain"): OpenApiTypes.STR})
@api_view(["GET"])
@permission_classes([HasAnyToken])
def install_script(request: Request) -> HttpResponse:
    """Download the install script that the "Add a node" command runs."""
    script = render_to_string(
        "fleet/pools/install-agent.sh", {"wheel": wheel.FILE_NAME, "curl_options": pinning.curl_options()}
    )
    return HttpResponse(script, content_type="text/plain; charset=utf-8")


@extend_schema(responses=BINARY)
@api_view(["GET"])
@permission_classes([HasAnyToken])
def install_wheel(request: Request, file_name: str) -> HttpResponse:
    """Download this server's version of Pooldeck: the full wheel for a node, the SDK's wheel, or an engine's runner."""
    builders = {
        wheel.FILE_NAME: wheel.build,
        wheel.SDK_FILE_NAME: wheel.build_sdk,
        wheel.RUNNER_FILE_NAME: wheel.build_runner,
    }
    if file_name not in builders:
        raise NotFound(f"This server's wheels are install/{wheel.FILE_NAME} and install/{wheel.SDK_FILE_NAME}.")
    return HttpResponse(builders[file_name](), content_type="application/octet-stream")
