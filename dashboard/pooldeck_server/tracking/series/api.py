import itertools

from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.core.api.base import RUN_ID
from pooldeck_server.core.api.streaming import text_download
from pooldeck_server.core.spreadsheets import as_csv, escape_formula
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.runs.selectors import bare_run
from pooldeck_server.tracking.search import comparison
from pooldeck_server.tracking.series import buckets, every_point, selectors, serializers
from pooldeck_server.tracking.series.models import Stream


def chosen_streams(
    request: Request, reference: str, serializer_class: type[serializers.Source]
) -> tuple[int, QuerySet[Stream], dict]:
    """Return the run's number, the streams that the query selects, and the rest of the query."""
    run, query = bare_run(caller_of(request), reference), serializer_class.read(request.query_params)
    return run.pk, selectors.streams(run, query.pop("task", None), query.pop("attempt", None)), query


def _is_of_attempt(request: Request) -> bool:
    return bool(request.query_params.get("attempt"))


@extend_schema(parameters=[RUN_ID, serializers.RunSeriesRange], responses=serializers.SeriesSerializer)
@api_view(["GET"])
def run_series(request: Request, id: str) -> Response:
    """Return one metric or reading within a range, reduced to buckets that keep every spike."""
    _, streams, query = chosen_streams(request, id, serializers.RunSeriesRange)
    return Response(buckets.read(streams, buckets.Query(**query, as_logged=_is_of_attempt(request))))


@extend_schema(parameters=[serializers.ComparedSeriesRange], responses=serializers.ComparedSeriesSerializer)
@api_view(["GET"])
def compared_series(request: Request) -> Response:
    """Return one metric for up to 100 runs. Runs that lack it are left out."""
    query = serializers.ComparedSeriesRange.read(request.query_params)
    numbers, missing = comparison.resolve_runs(caller_of(request), [query.pop("runs")])
    by_run = buckets.read_by("run_id", Stream.objects.filter(attempt__run__in=numbers), buckets.Query(**query))
    return Response({"results": [{"run": number, **one} for number, one in by_run.items()], "missing": missing})


@extend_schema(parameters=[RUN_ID, serializers.TaskSeriesRange], responses=serializers.TaskSeriesSerializer)
@api_view(["GET"])
def task_series(request: Request, id: str) -> Response:
    """Return one metric for each of the first 100 tasks that have metrics, as in a sweep."""
    run, query = bare_run(caller_of(request), id), serializers.TaskSeriesRange.read(request.query_params)
    numbers = dict(selectors.tasks_with_metrics(run)[: selectors.CHARTED_TASKS].values_list("name", "pk"))
    by_task = buckets.read_by("task", Stream.objects.filter(attempt__task__in=numbers.values()), buckets.Query(**query))
    return Response({"results": [{"task": numbers[name], **one} for name, one in by_task.items()]})


@extend_schema(parameters=[RUN_ID, serializers.PointChoice], responses={(200, "text/csv"): OpenApiTypes.STR})
@api_view(["GET"])
def points(request: Request, id: str) -> StreamingHttpResponse:
    """Download every point of the named metrics, or of all metrics, as lossless CSV."""
    number, streams, query = chosen_streams(request, id, serializers.PointChoice)
    rows = every_point.read(streams, query.get("name") or None, _is_of_attempt(request))
    if not query["exact"]:
        rows = ((escape_formula(row[0]), *row[1:4], escape_formula(row[4]), row[5]) for row in rows)
    pieces = as_csv(itertools.chain([every_point.HEADINGS], rows))
    return text_download(pieces, "text/csv", f"run-{number}-points.csv")
