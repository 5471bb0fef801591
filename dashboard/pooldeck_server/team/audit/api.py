from collections.abc import Iterator

from django.db.models import QuerySet
from django.http import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.core.api.streaming import text_download
from pooldeck_server.core.spreadsheets import as_csv, escape_formula
from pooldeck_server.team.accounts.viewsets import CallerViewSet
from pooldeck_server.team.audit import selectors
from pooldeck_server.team.audit.models import Event

_ROWS_AT_ONCE = 1000


class AuditEventSerializer(serializers.ModelSerializer):
    class Meta:
        model = Event
        fields = ["id", "at", "actor", "kind", "project", "text"]


class EventViewSet(CallerViewSet):
    """The audit log, newest first. Only admins may read it."""

    queryset = Event.objects.none()
    serializer_class = AuditEventSerializer
    filterset_class = selectors.EventFilter

    def list(self, request: Request) -> Response:
        return self.paged(selectors.events(self.caller, request.query_params))

    @extend_schema(responses={(200, "text/csv"): OpenApiTypes.STR}, filters=True)
    @action(detail=False)
    def export(self, request: Request) -> HttpResponseBase:
        return text_download(
            as_csv(_rows(selectors.events(self.caller, request.query_params))), "text/csv", "audit.csv"
        )


def _rows(events: QuerySet[Event]) -> Iterator[list[str]]:
    yield ["at", "actor", "kind", "project", "text"]
    rest = events
    while some := list(rest[:_ROWS_AT_ONCE]):
        yield from (
            [one.at.isoformat(), *map(escape_formula, (one.actor, one.kind, one.project, one.text))] for one in some
        )
        rest = events.filter(pk__lt=some[-1].pk)
