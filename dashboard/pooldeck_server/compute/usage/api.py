import itertools

from django.conf import settings
from django.http import StreamingHttpResponse
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck.protocol import limits
from pooldeck_server.compute.usage import export, report
from pooldeck_server.core.api.base import Input, choice_errors
from pooldeck_server.core.api.streaming import text_download
from pooldeck_server.core.spreadsheets import as_csv, escape_formula
from pooldeck_server.team.accounts.caller import caller_of


class UsageQuery(Input):
    by = serializers.ChoiceField(report.GROUPINGS, default="project", error_messages=choice_errors(report.GROUPINGS))
    start = serializers.DateField(required=False, help_text="The first day, in UTC. Default: 30 days, or all of a run.")
    end = serializers.DateField(required=False, help_text="The last day. Default: today.")
    project = serializers.CharField(required=False, allow_blank=True, max_length=200)
    user = serializers.CharField(required=False, allow_blank=True, max_length=200)
    pool = serializers.CharField(required=False, allow_blank=True, max_length=200)
    run = serializers.IntegerField(required=False, min_value=1, max_value=limits.INTEGER, help_text="A run number.")


class UsageTotalsSerializer(serializers.Serializer):
    gpu_hours = serializers.FloatField()
    idle_gpu_hours = serializers.FloatField(allow_null=True, help_text="Null if no GPU time was measured.")
    kwh = serializers.FloatField(allow_null=True)
    cost = serializers.FloatField(allow_null=True, help_text="Null if no GPU time had a price.")
    measured_gpu_hours = serializers.FloatField()
    priced_gpu_hours = serializers.FloatField()
    simulated_gpu_hours = serializers.FloatField()


class UsageRowSerializer(UsageTotalsSerializer):
    """One row of a usage report. It has the key that `by` names. A run's row also has its title, user and project."""

    run = serializers.IntegerField(required=False)
    title = serializers.CharField(required=False)
    user = serializers.CharField(required=False)
    project = serializers.CharField(required=False)
    pool = serializers.CharField(required=False, allow_null=True, help_text="Null for GPUs outside any pool.")
    day = serializers.DateField(required=False)


class UsageSerializer(serializers.Serializer):
    by = serializers.CharField()
    start = serializers.DateField()
    end = serializers.DateField()
    currency = serializers.CharField()
    total = UsageTotalsSerializer()
    results = UsageRowSerializer(many=True)


def _read(request: Request) -> report.Report:
    return report.read(caller_of(request), report.Query(**UsageQuery.read(request.query_params)), timezone.now())


@extend_schema(parameters=[UsageQuery], responses=UsageSerializer)
@api_view(["GET"])
def usage(request: Request) -> Response:
    """Report the usage of the caller's projects, including running tasks."""
    found = _read(request)
    scope = {"by": found.by, "start": found.start, "end": found.end, "currency": settings.CURRENCY}
    return Response({**scope, "total": export.figures(found.total), "results": list(export.serialize_rows(found))})


@extend_schema(parameters=[UsageQuery], responses={(200, "text/csv"): OpenApiTypes.STR})
@api_view(["GET"])
def usage_export(request: Request) -> StreamingHttpResponse:
    found = _read(request)
    rows = ([*map(escape_formula, row.values()), settings.CURRENCY] for row in export.serialize_rows(found))
    table = as_csv(itertools.chain([[*export.columns(found), "currency"]], rows))
    return text_download(table, "text/csv", f"usage-by-{found.by}-{found.start}-to-{found.end}.csv")
