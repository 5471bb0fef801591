from typing import Any
from uuid import UUID

from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import permissions
from rest_framework.decorators import api_view, permission_classes
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck.protocol.entries import Stacks
from pooldeck_server.compute.entry import actions, notebooks, selectors, serializers, stacks
from pooldeck_server.core.api.base import RUN_ID, parse_body
from pooldeck_server.core.pages.base import server_origin
from pooldeck_server.fleet.pools.models import LoginAgent, Node
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.viewsets import CallerViewSet
from pooldeck_server.tracking.runs.api import run_detail_response
from pooldeck_server.tracking.runs.selectors import bare_run
from pooldeck_server.tracking.runs.serializers import RunDetailSerializer


class IsAgent(permissions.BasePermission):
    message = "Only an agent's credential can do that."

    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, Node | LoginAgent)


@extend_schema(parameters=[RUN_ID], filters=False)
class EntryViewSet(CallerViewSet):
    serializer_class = serializers.EntrySerializer

    def list(self, request: Request, id: str) -> Response:
        """List who has entered the run's tasks, the newest first."""
        return self.paged(selectors.entries_of(bare_run(self.caller, id)))

    @extend_schema(request=serializers.NewEntry, responses={201: serializers.EntrySerializer})
    def create(self, request: Request, id: str) -> Response:
        """Record an entry into a running task. It opens when you connect to the websocket `/ws/entries/{id}/`."""
        run = bare_run(self.caller, id)
        entry = actions.enter(self.caller, run, timezone.now(), **serializers.NewEntry.read(request.data))
        return Response(self.get_serializer(entry).data, 201)


@extend_schema(parameters=[RUN_ID], filters=False)
class StackDumpViewSet(CallerViewSet):
    serializer_class = serializers.StackDumpSerializer

    def list(self, request: Request, id: str) -> Response:
        return self.paged(selectors.dumps_of(self.caller, bare_run(self.caller, id)))

    @extend_schema(request=None, responses={201: serializers.StackDumpDetailSerializer})
    def create(self, request: Request, id: str) -> Response:
        """Begin a dump of every rank's Python stacks. Read it until `is_complete` is true."""
        dump = stacks.take(self.caller, bare_run(self.caller, id), timezone.now())
        return Response(serializers.StackDumpDetailSerializer(dump).data, 201)

    @extend_schema(responses=serializers.StackDumpDetailSerializer)
    def retrieve(self, request: Request, id: str, number: int) -> Response:
        dump = selectors.dump(self.caller, bare_run(self.caller, id), number)
        return Response(serializers.StackDumpDetailSerializer(dump).data)


@extend_schema(request=OpenApiTypes.OBJECT, responses={204: None})
@api_view(["POST"])
@permission_classes([IsAgent])
def report_stacks(request: Request, id: UUID) -> Response:
    """Report the stacks of the task that an entry names."""
    agent: Any = request.auth
    stacks.handle_report(agent, id, parse_body(Stacks, request.data), timezone.now())
    return Response(status=204)


@extend_schema(request=serializers.NewNotebook, responses={201: RunDetailSerializer})
@api_view(["POST"])
def new_notebook(request: Request) -> Response:
    """Queue JupyterLab as a new run."""
    run = notebooks.submit(caller_of(request), **serializers.NewNotebook.read(request.data))
    return run_detail_response(request, run.pk, 201)


@extend_schema(parameters=[RUN_ID], request=None, responses=serializers.NotebookAccessSerializer)
@api_view(["POST"])
def notebook_access(request: Request, id: str) -> Response:
    """Return what opens a running notebook."""
    caller = caller_of(request)
    return Response(notebooks.access(caller, bare_run(caller, id), server_origin(request))._asdict())


@extend_schema(parameters=[RUN_ID], request=serializers.Idleness, responses={204: None})
@api_view(["POST"])
def notebook_idleness(request: Request, id: str) -> Response:
    """A notebook's task says that it is about to stop, has stopped, or is in use again."""
    caller = caller_of(request)
    notebooks.report_idleness(
        caller, bare_run(caller, id), now=timezone.now(), **serializers.Idleness.read(request.data)
    )
    return Response(status=204)
