from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.automation.sweeps import actions, selectors, serializers
from pooldeck_server.automation.sweeps.models import Sweep
from pooldeck_server.core.api.base import NAME_IN_URL, RUN_ID
from pooldeck_server.team.accounts.viewsets import CallerViewSet


class SweepViewSet(CallerViewSet):
    """A sweep is a run, so it is cancelled, tagged and deleted as one."""

    queryset = Sweep.objects.none()
    serializer_class = serializers.SweepSerializer
    lookup_url_kwarg = "id"
    lookup_value_regex = NAME_IN_URL

    def list(self, request: Request) -> Response:
        return self.paged(selectors.sweeps(self.caller))

    @extend_schema(request=serializers.NewSweep)
    def create(self, request: Request) -> Response:
        given = serializers.NewSweep.read(request.data)
        key = given.pop("id", None)
        sweep = actions.create(self.caller, serializers.SweepRequest.to_new(given), timezone.now(), key)
        return Response(self.retrieve(request, str(sweep.pk)).data, 201)

    @extend_schema(parameters=[RUN_ID])
    def retrieve(self, request: Request, id: str) -> Response:
        return Response(self.get_serializer(selectors.sweep(self.caller, id)).data)

    @extend_schema(parameters=[RUN_ID], responses=serializers.TrialSerializer(many=True))
    @action(detail=True, serializer_class=serializers.TrialSerializer)
    def trials(self, request: Request, id: str) -> Response:
        return self.paged(selectors.sweep(self.caller, id).trials.order_by("-number"))

    @extend_schema(parameters=[RUN_ID], request=None)
    @action(["POST"], detail=True)
    def pause(self, request: Request, id: str) -> Response:
        actions.pause(self.caller, selectors.sweep(self.caller, id), timezone.now())
        return self.retrieve(request, id)

    @extend_schema(parameters=[RUN_ID], request=None)
    @action(["POST"], detail=True)
    def resume(self, request: Request, id: str) -> Response:
        actions.resume(self.caller, selectors.sweep(self.caller, id), timezone.now())
        return self.retrieve(request, id)

    @extend_schema(parameters=[RUN_ID], request=serializers.Extension)
    @action(["POST"], detail=True)
    def extend(self, request: Request, id: str) -> Response:
        sweep = selectors.sweep(self.caller, id)
        actions.extend(self.caller, sweep, timezone.now(), **serializers.Extension.read(request.data))
        return self.retrieve(request, id)
