from typing import Any

from django.db.models import Prefetch, QuerySet
from django.http import HttpResponseBase
from django.utils import timezone
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.decorators import action, api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.core.api.base import BINARY, NUMBER_IN_URL
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.team.accounts.viewsets import CallerViewSet
from pooldeck_server.tracking.registry import actions, lineage, selectors, serializers
from pooldeck_server.tracking.registry.models import Alias, Entry, Version
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage.downloads import blob_download
from pooldeck_server.tracking.storage.models import Blob

_ID = OpenApiParameter("id", int, OpenApiParameter.PATH)


def listed_entries(caller: Caller) -> QuerySet[Entry]:
    aliases = Alias.objects.select_related("version").only("entry", "name", "version__number")
    return selectors.entries(caller).prefetch_related("readers", Prefetch("aliases", aliases))


def entry_numbered(caller: Caller, key: int | str) -> Entry:
    return first_or_404(listed_entries(caller).filter(pk=key), "There is no such model or data set in your projects.")


class EntryViewSet(CallerViewSet):
    """Models and data sets."""

    queryset = Entry.objects.none()
    serializer_class = serializers.RegistryEntrySerializer
    lookup_value_regex = NUMBER_IN_URL

    def _page(self, rows: QuerySet, serializer: Any) -> Response:
        page = self.paginate_queryset(rows)
        return self.get_paginated_response(serializer(page, many=True, context={"request": self.request}).data)

    @extend_schema(parameters=[serializers.EntryChoice])
    def list(self, request: Request) -> Response:
        choice = serializers.EntryChoice.read_known(request.query_params)
        wanted = {"project__name": choice.pop("project").lower()} if "project" in choice else {}
        return self.paged(listed_entries(self.caller).filter(**choice, **wanted))

    @extend_schema(parameters=[_ID])
    def retrieve(self, request: Request, pk: str) -> Response:
        return Response(self.get_serializer(entry_numbered(self.caller, pk)).data)

    @extend_schema(parameters=[_ID], request=serializers.EntryChanges)
    def partial_update(self, request: Request, pk: str) -> Response:
        entry, changes = entry_numbered(self.caller, pk), serializers.EntryChanges.read(request.data)
        if "readers" in changes:
            actions.share(self.caller, entry, changes["readers"])
        actions.annotate(self.caller, entry, changes.get("description"))
        return self.retrieve(request, pk)

    @extend_schema(parameters=[_ID])
    def destroy(self, request: Request, pk: str) -> Response:
        """Delete it with all its versions."""
        actions.delete_entry(self.caller, entry_numbered(self.caller, pk), timezone.now())
        return Response(status=204)

    @extend_schema(parameters=[_ID], responses=serializers.VersionSerializer(many=True))
    @action(detail=True)
    def versions(self, request: Request, pk: str) -> Response:
        return self._page(selectors.of_entry(entry_numbered(self.caller, pk)), serializers.VersionSerializer)

    @extend_schema(parameters=[_ID], responses=serializers.MoveSerializer(many=True))
    @action(detail=True)
    def history(self, request: Request, pk: str) -> Response:
        """List who has moved which alias."""
        moves = entry_numbered(self.caller, pk).moves.select_related("user").order_by("-pk")
        return self._page(moves, serializers.MoveSerializer)

    @extend_schema(parameters=[_ID], request=serializers.AliasTarget)
    @action(["PUT", "DELETE"], detail=True, url_path="aliases/(?P<alias>[^/]+)")
    def alias(self, request: Request, pk: str, alias: str) -> Response:
        entry = entry_numbered(self.caller, pk)
        number = serializers.AliasTarget.read(request.data)["version"] if request.method == "PUT" else None
        actions.move_alias(self.caller, entry, alias, selectors.version_in(entry, number=number) if number else None)
        return self.retrieve(request, pk)


class VersionViewSet(CallerViewSet):
    queryset = Version.objects.none()
    serializer_class = serializers.VersionDetailSerializer
    lookup_value_regex = NUMBER_IN_URL

    @extend_schema(request=serializers.Registration)
    def create(self, request: Request) -> Response:
        """Make a version of files that a run has logged."""
        given = serializers.Registration.read(request.data)
        version = actions.register(self.caller, runs.bare_run(self.caller, given.pop("run")), **given)
        return Response(self.get_serializer(selectors.version(self.caller, version.pk)).data, 201)

    @extend_schema(parameters=[_ID])
    def retrieve(self, request: Request, pk: str) -> Response:
        return Response(self.get_serializer(selectors.version(self.caller, int(pk))).data)

    @extend_schema(parameters=[_ID])
    def destroy(self, request: Request, pk: str) -> Response:
        actions.delete_version(self.caller, selectors.version(self.caller, int(pk)), timezone.now())
        return Response(status=204)

    @extend_schema(parameters=[_ID, serializers.ContentChoice], responses=BINARY)
    @action(detail=True)
    def content(self, request: Request, pk: str) -> HttpResponseBase:
        """Download the version's file that has this checksum."""
        version, choice = selectors.version(self.caller, int(pk)), serializers.ContentChoice.read(request.query_params)
        own = Blob.objects.filter(project=version.entry.project_id, sha256=choice["sha256"], contents__version=version)
        return blob_download(
            request, first_or_404(own, f"{version} has no such file."), choice["name"].rpartition("/")[2]
        )

    @extend_schema(parameters=[_ID], responses=BINARY)
    @action(detail=True)
    def code(self, request: Request, pk: str) -> HttpResponseBase:
        """Download the folder that was uploaded for the version's run, even if the run is deleted."""
        version = selectors.version(self.caller, int(pk))
        self.caller.require_role(version.entry.project, Role.VIEWER)
        if version.code is None:
            raise NotFound(f"No code was uploaded for {version}.")
        return blob_download(request, version.code, f"run-{version.run_number}-code.zip")

    @extend_schema(parameters=[_ID], responses=serializers.LineageSerializer)
    @action(detail=True)
    def lineage(self, request: Request, pk: str) -> Response:
        graph = lineage.around(self.caller, selectors.version(self.caller, int(pk)))
        nodes = [{key: node[key] for key in ("id", "kind", "label")} for node in graph.nodes.values()]
        return Response({"nodes": nodes, "edges": sorted(graph.edges), "is_cut": graph.is_cut})


@extend_schema(request=serializers.NewUse, responses=serializers.VersionDetailSerializer)
@api_view(["POST"])
def uses(request: Request) -> Response:
    """Return the version that a reference means, and record that a run, or the token's task, uses it."""
    caller, given = caller_of(request), serializers.NewUse.read(request.data)
    run = Run.objects.filter(runs.by_number_or_id(given.get("run", ""))).first()
    found = actions.use(caller, given["kind"], given["reference"], given["project"], run)
    described = serializers.VersionDetailSerializer(found.version, context={"request": request}).data
    return Response({**described, "asked": found.asked, "is_recorded": found.is_recorded})
