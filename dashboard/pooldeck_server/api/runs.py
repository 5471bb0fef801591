"""Runs, flows, and the requests that start runs."""

from django.db.models import QuerySet, prefetch_related_objects
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import mixins
from rest_framework.decorators import action, api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.api.authentication import caller_of
from pooldeck_server.api.base import NAME_IN_URL, CallerViewSet
from pooldeck_server.api.shapes import runs as shapes
from pooldeck_server.api.shapes import telemetry as telemetry_shapes
from pooldeck_server.database import consistent_read
from pooldeck_server.errors import Refused
from pooldeck_server.runs import actions, selectors
from pooldeck_server.runs.filters import RunFilter
from pooldeck_server.runs.models import Flow, Job, Run
from pooldeck_server.scheduling.admission import CommandRequest, submit_command
from pooldeck_server.scheduling.benchmark import BenchmarkRequest, submit_benchmark
from pooldeck_server.telemetry import logs, series
from pooldeck_server.telemetry import selectors as telemetry

RUN_ID = OpenApiParameter("id", str, OpenApiParameter.PATH, description="The run's id or number.")


@consistent_read()
def _detailed(request: Request, reference: object, status: int = 200) -> Response:
    run = selectors.run(caller_of(request), str(reference))
    lookups = ("tasks__job", "tasks__attempts__node", "tasks__attempts__gpus")
    prefetch_related_objects([run], *lookups, telemetry.card_metrics("tasks__attempts__stream"))
    return Response(shapes.RunDetailSerializer(run, context={"request": request}).data, status)


class RunViewSet(mixins.ListModelMixin, CallerViewSet):
    queryset = Run.objects.none()
    serializer_class = shapes.RunSerializer
    filterset_class = RunFilter
    lookup_url_kwarg = "id"
    lookup_value_regex = NAME_IN_URL

    def get_queryset(self) -> QuerySet[Run]:
        return selectors.runs(self.caller).prefetch_related("summaries")

    @extend_schema(parameters=[RUN_ID], responses=shapes.RunDetailSerializer)
    def retrieve(self, request: Request, id: str) -> Response:
        return _detailed(request, id)

    @extend_schema(parameters=[RUN_ID], request=shapes.Cancellation, responses=shapes.RunDetailSerializer)
    @action(detail=True, methods=["POST"])
    def cancel(self, request: Request, id: str) -> Response:
        """Ask the run's tasks to stop. It is `cancelled` once their processes have ended."""
        run, wish = selectors.run(self.caller, id), shapes.Cancellation.read(request.data)
        actions.cancel(self.caller, run, selectors.task(run, wish["task"]) if wish else None)
        return _detailed(request, id)

    @extend_schema(parameters=[RUN_ID, telemetry_shapes.RunSeriesRange], responses=telemetry_shapes.SeriesSerializer)
    @action(detail=True)
    def series(self, request: Request, id: str) -> Response:
        """One metric or reading, cut to a range and then reduced to buckets that keep every spike."""
        run, query = selectors.run(self.caller, id), telemetry_shapes.RunSeriesRange.read(request.query_params)
        streams = telemetry.streams(run, query.pop("task", None), query.pop("attempt", None))
        return Response(series.read(streams, series.Query(**query)))

    @extend_schema(parameters=[RUN_ID, telemetry_shapes.LogRange], responses=telemetry_shapes.LogPageSerializer)
    @action(detail=True)
    def logs(self, request: Request, id: str) -> Response:
        """The run's output, oldest first."""
        run, query = selectors.run(self.caller, id), telemetry_shapes.LogRange.read(request.query_params)
        streams = telemetry.streams(run, query.get("task"), query.get("attempt"))
        return Response(vars(logs.read(run, streams, query["after"])))

    @extend_schema(parameters=[RUN_ID, telemetry_shapes.LogTailRange], responses=telemetry_shapes.LinesSerializer)
    @action(detail=True, url_path="logs/tail")
    def log_tail(self, request: Request, id: str) -> Response:
        """The last lines of one task's latest attempt, or those before a given line."""
        run, query = selectors.run(self.caller, id), telemetry_shapes.LogTailRange.read(request.query_params)
        if "task" not in query and run.tasks.count() > 1:
            raise Refused("This run has several tasks. Name one with task=.")
        stream = telemetry.streams(run, query.get("task"), query.get("attempt")).order_by("attempt").last()
        return Response({"results": logs.tail(stream, query["before_line"], query["count"]) if stream else []})


class FlowViewSet(mixins.ListModelMixin, CallerViewSet):
    queryset = Flow.objects.none()
    serializer_class = shapes.FlowSerializer

    def get_queryset(self) -> QuerySet[Flow]:
        return selectors.flows(self.caller)


class JobViewSet(mixins.ListModelMixin, CallerViewSet):
    """The jobs of the caller's projects that are waiting."""

    queryset = Job.objects.none()
    serializer_class = shapes.JobSerializer

    def get_queryset(self) -> QuerySet[Job]:
        return selectors.queued_jobs().filter(self.caller.sees("run__project_id")).reverse()

    @extend_schema(request=shapes.NewJob, responses={201: shapes.RunDetailSerializer})
    def create(self, request: Request) -> Response:
        """Queue a command as a new run."""
        run = submit_command(self.caller, CommandRequest(**shapes.NewJob.read(request.data)))
        return _detailed(request, run.pk, 201)


@extend_schema(request=shapes.NewBenchmark, responses={201: shapes.RunDetailSerializer})
@api_view(["POST"])
def benchmarks(request: Request) -> Response:
    """Queue the squaring benchmark: a task for each GPU that is online, or for each node on CPUs."""
    run = submit_benchmark(caller_of(request), BenchmarkRequest(**shapes.NewBenchmark.read(request.data)))
    return _detailed(request, run.pk, 201)
