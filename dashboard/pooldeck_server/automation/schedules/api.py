from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.automation.schedules import actions, selectors, serializers
from pooldeck_server.automation.schedules.models import Schedule
from pooldeck_server.core.api.base import NUMBER_IN_URL
from pooldeck_server.team.accounts.viewsets import CallerViewSet


class ScheduleViewSet(CallerViewSet):
    queryset = Schedule.objects.none()
    serializer_class = serializers.ScheduleSerializer
    lookup_value_regex = NUMBER_IN_URL

    @extend_schema(parameters=[serializers.ScheduleChoice])
    def list(self, request: Request) -> Response:
        choice = serializers.ScheduleChoice.read_known(request.query_params)
        wanted = {"project__name": choice.pop("project").lower()} if "project" in choice else {}
        return self.paged(selectors.schedules(self.caller).filter(**choice, **wanted))

    @extend_schema(request=serializers.NewSchedule)
    def create(self, request: Request) -> Response:
        schedule = actions.save(self.caller, serializers.NewSchedule.read(request.data)["new"], timezone.now())
        return Response(self.get_serializer(schedule).data, 201)

    def retrieve(self, request: Request, pk: str) -> Response:
        return Response(self.get_serializer(selectors.schedule(self.caller, pk)).data)

    def destroy(self, request: Request, pk: str) -> Response:
        actions.remove(self.caller, selectors.schedule(self.caller, pk), timezone.now())
        return Response(status=204)

    @extend_schema(responses=serializers.TickSerializer(many=True))
    @action(detail=True, serializer_class=serializers.TickSerializer)
    def history(self, request: Request, pk: str) -> Response:
        return self.paged(selectors.history(selectors.schedule(self.caller, pk)))

    @extend_schema(request=None)
    @action(["POST"], detail=True)
    def pause(self, request: Request, pk: str) -> Response:
        actions.set_paused(self.caller, selectors.schedule(self.caller, pk), True, timezone.now())
        return self.retrieve(request, pk)

    @extend_schema(request=None)
    @action(["POST"], detail=True)
    def resume(self, request: Request, pk: str) -> Response:
        actions.set_paused(self.caller, selectors.schedule(self.caller, pk), False, timezone.now())
        return self.retrieve(request, pk)

    @extend_schema(request=None)
    @action(["POST"], detail=True)
    def run(self, request: Request, pk: str) -> Response:
        """Make it due now."""
        actions.run_now(self.caller, selectors.schedule(self.caller, pk), timezone.now())
        return self.retrieve(request, pk)
