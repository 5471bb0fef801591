"""The API for environments, locks and builds, which both users and nodes call."""

from typing import Any

import django_filters
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.parsers import BaseParser, JSONParser
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck.protocol import environments as formats
from pooldeck_server.core.api.base import NUMBER_IN_URL, parse_body
from pooldeck_server.fleet.environments import actions, selectors, serializers
from pooldeck_server.fleet.environments.models import Build, Environment, Lock
from pooldeck_server.team.accounts.selectors import project_named
from pooldeck_server.team.accounts.viewsets import CallerViewSet


class _LockParser(BaseParser):
    """Parses JSON without Django's limit on request bodies. `site/process/body_limit.py` gives locks a higher one."""

    media_type = "application/json"

    def parse(self, *arguments: Any, **options: Any) -> Any:
        return JSONParser().parse(*arguments, **options)


class EnvironmentFilter(django_filters.FilterSet):
    project = django_filters.CharFilter("project__name", lookup_expr="iexact")


class LockFilter(django_filters.FilterSet):
    project = django_filters.CharFilter("environment__project__name", lookup_expr="iexact")
    environment = django_filters.CharFilter("environment__name")
    fingerprint = django_filters.CharFilter()


class BuildFilter(django_filters.FilterSet):
    key = django_filters.CharFilter("lock__key", help_text="The key of the build's lock.")


class EnvironmentViewSet(mixins.ListModelMixin, CallerViewSet):
    queryset = Environment.objects.none()
    serializer_class = serializers.EnvironmentSerializer
    filterset_class = EnvironmentFilter
    lookup_value_regex = NUMBER_IN_URL

    def get_queryset(self) -> QuerySet[Environment]:
        return selectors.environments(self.caller)

    def destroy(self, request: Request, pk: str) -> Response:
        """Delete an environment that no run has used."""
        actions.delete_environment(self.caller, selectors.environment(self.caller, pk))
        return Response(status=204)


class LockViewSet(mixins.ListModelMixin, CallerViewSet):
    queryset = Lock.objects.none()
    serializer_class = serializers.LockSerializer
    filterset_class = LockFilter
    parser_classes = [_LockParser]
    lookup_value_regex = NUMBER_IN_URL

    def get_queryset(self) -> QuerySet[Lock]:
        return selectors.locks(self.caller)

    @extend_schema(responses=serializers.LockDetailSerializer)
    def retrieve(self, request: Request, pk: str) -> Response:
        """Return a lock with its packages and its compatibility verdict for each pool."""
        return Response(
            serializers.LockDetailSerializer(selectors.lock(self.caller, pk), context={"request": request}).data
        )

    @extend_schema(request=serializers.NewLock, responses=serializers.LockDetailSerializer)
    def create(self, request: Request) -> Response:
        """Store a lock that `pooldeck env lock` has made. It is safe to repeat."""
        new = serializers.NewLock.read(request.data)
        parts = parse_body(formats.Declaration, new["declaration"]), parse_body(formats.Lock, new["lock"])
        return self.retrieve(
            request, str(actions.store_lock(self.caller, project_named(self.caller, new["project"]), *parts).pk)
        )


class BuildViewSet(mixins.ListModelMixin, CallerViewSet):
    queryset = Build.objects.none()
    serializer_class = serializers.BuildSerializer
    filterset_class = BuildFilter
    lookup_value_regex = NUMBER_IN_URL

    def get_queryset(self) -> QuerySet[Build]:
        return selectors.builds(self.caller).defer("log")

    @extend_schema(responses=serializers.BuildDetailSerializer)
    def retrieve(self, request: Request, pk: str) -> Response:
        return Response(serializers.BuildDetailSerializer(self.get_object()).data)
