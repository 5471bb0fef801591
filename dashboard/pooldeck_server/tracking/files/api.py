import contextlib
from typing import IO

from django.http import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck.protocol.registry import MANIFEST_BYTES, VERSION_FILE, NewVersion
from pooldeck_server.core.api.base import BINARY, NUMBER_IN_URL, RUN_ID, body_of, parse_body
from pooldeck_server.team.accounts.viewsets import CallerViewSet
from pooldeck_server.tracking.files import actions, selectors, serializers
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.registry import actions as registry
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.runs.selectors import bare_run, require_change
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.downloads import blob_download
from pooldeck_server.tracking.storage.selectors import open_content

_ARTIFACT_ID = OpenApiParameter("id", int, OpenApiParameter.PATH)


class RunArtifacts(CallerViewSet):
    queryset = Artifact.objects.none()
    serializer_class = serializers.ArtifactSerializer

    @extend_schema(parameters=[RUN_ID, serializers.ArtifactChoice])
    def list(self, request: Request, id: str) -> Response:
        choice = serializers.ArtifactChoice.read(request.query_params)
        wanted = {key: value for key, value in choice.items() if not key.startswith("page")}
        found = selectors.of_run(bare_run(self.caller, id)).filter(**wanted)
        return self.paged(found if wanted.keys() & {"kind", "name"} else found.exclude(kind=Artifact.Kind.MEDIA))

    @extend_schema(parameters=[RUN_ID], request=serializers.NewArtifact)
    def link(self, request: Request, id: str) -> Response:
        """Add a file whose content the project already has. If it does not, the error code is `no_such_content`."""
        new = actions.NewArtifact(**serializers.NewArtifact.read(request.data))
        return self._add(bare_run(self.caller, id), new, None)

    def _add(self, run: Run, new: actions.NewArtifact, content: IO[bytes] | None) -> Response:
        if new.kind != VERSION_FILE:
            return Response(self.get_serializer(actions.add(self.caller, run, new, content)).data)
        require_change(self.caller, run, "add versions to")
        # A long manifest has come in parts.
        if content is None and (blob := storage.reserve_existing(run.project, new.sha256)):
            content = open_content(blob)
        if content is None:
            raise storage.NoSuchContent("The project has no content with that hash. Send it with PUT.")
        with contextlib.closing(content):
            version = parse_body(NewVersion, content.read(MANIFEST_BYTES))
        return Response({"id": registry.add_logged(self.caller, run, version).pk})

    @extend_schema(
        parameters=[RUN_ID, serializers.NewArtifact], request={"application/octet-stream": OpenApiTypes.BINARY}
    )
    def upload(self, request: Request, id: str) -> Response:
        """Add a file. It replaces an older one of the same kind, name and step."""
        run, new = bare_run(self.caller, id), actions.NewArtifact(**serializers.NewArtifact.read(request.query_params))
        return self._add(run, new, body_of(request))

    @extend_schema(parameters=[RUN_ID, serializers.ImageName], responses=serializers.ImageStepsSerializer)
    def images(self, request: Request, id: str) -> Response:
        """List every step at which an image of this name was logged."""
        run = bare_run(self.caller, id)
        return Response(selectors.image_steps(run, **serializers.ImageName.read(request.query_params)))


@extend_schema(parameters=[_ARTIFACT_ID])
class ArtifactViewSet(CallerViewSet):
    queryset = Artifact.objects.none()
    serializer_class = serializers.ArtifactSerializer
    lookup_value_regex = NUMBER_IN_URL

    def retrieve(self, request: Request, pk: str) -> Response:
        return Response(self.get_serializer(selectors.artifact(self.caller, int(pk))).data)

    def destroy(self, request: Request, pk: str) -> Response:
        actions.delete(self.caller, selectors.artifact(self.caller, int(pk)))
        return Response(status=204)

    @extend_schema(parameters=[serializers.Showing], responses=BINARY)
    @action(detail=True)
    def content(self, request: Request, pk: str) -> HttpResponseBase:
        """Download the file. Send a `Range` header to resume a download."""
        artifact = selectors.artifact(self.caller, int(pk))
        shown_as = artifact.media_type if serializers.Showing.read(request.query_params)["inline"] else ""
        charset = "; charset=utf-8" if shown_as.startswith("text/") else ""
        return blob_download(request, artifact.blob, artifact.file_name, shown_as + charset)
