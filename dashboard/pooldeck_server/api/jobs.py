"""The requests that start runs on pools."""

import django_filters
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.decorators import api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.api.authentication import caller_of
from pooldeck_server.api.base import NAME_IN_URL, RUN_ID, CallerViewSet
from pooldeck_server.api.runs import LISTED_METRICS, detailed
from pooldeck_server.api.shapes import jobs as shapes
from pooldeck_server.api.shapes.runs import RunDetailSerializer
from pooldeck_server.database import consistent_read
from pooldeck_server.runs import actions, selectors
from pooldeck_server.runs.models import Job, Run
from pooldeck_server.scheduling.admission import CommandRequest, submit_command
from pooldeck_server.scheduling.benchmark import BenchmarkRequest, submit_benchmark
from pooldeck_server.scheduling.rerun import rerun
from pooldeck_server.search import table
from pooldeck_server.telemetry import selectors as telemetry


class JobFilter(django_filters.FilterSet):
    pool = django_filters.CharFilter("pool__name", lookup_expr="iexact")


class ExperimentFilter(django_filters.FilterSet):
    project = django_filters.CharFilter("project__name", lookup_expr="iexact")
    mine = django_filters.BooleanFilter(method="by_owner", widget=django_filters.widgets.BooleanWidget)

    def by_owner(self, queryset: QuerySet[Run], _: str, mine: bool) -> QuerySet[Run]:
        return queryset.filter(owner=caller_of(self.request).user) if mine else queryset


class ExperimentViewSet(CallerViewSet):
    """The runs that came from `.isc` files."""

    queryset = Run.objects.none()
    serializer_class = shapes.ExperimentSerializer
    filterset_class = ExperimentFilter
    lookup_url_kwarg = "id"
    lookup_value_regex = NAME_IN_URL

    def get_queryset(self) -> QuerySet[Run]:
        return table.with_sizes(self.caller).filter(kind=Run.Kind.EXPERIMENT).prefetch_related("jobs", "tags")

    @consistent_read()
    def list(self, request: Request) -> Response:
        runs = self.paginate_queryset(self.filter_queryset(self.get_queryset())) or []
        context = {"request": request, "summaries": telemetry.summaries(runs, most=LISTED_METRICS)}
        return self.get_paginated_response(shapes.ExperimentSerializer(runs, many=True, context=context).data)

    @extend_schema(parameters=[RUN_ID], responses=shapes.ExperimentDetailSerializer)
    def retrieve(self, request: Request, id: str) -> Response:
        return detailed(request, selectors.one_of(self.get_queryset(), id).pk, shape=shapes.ExperimentDetailSerializer)

    @extend_schema(request=shapes.NewExperiment, responses={201: shapes.ExperimentDetailSerializer})
    def create(self, request: Request) -> Response:
        """Queue a line for bash, which runs in place on each node."""
        run = submit_command(self.caller, CommandRequest(**shapes.NewExperiment.read(request.data)))
        return detailed(request, run.pk, 201, shapes.ExperimentDetailSerializer)


class JobViewSet(mixins.ListModelMixin, CallerViewSet):
    """The jobs of the caller's projects that are waiting."""

    queryset = Job.objects.none()
    serializer_class = shapes.WaitingJobSerializer
    filterset_class = JobFilter

    def get_queryset(self) -> QuerySet[Job]:
        return selectors.queued_jobs().filter(self.caller.sees("run__project_id")).order_by("-pk")

    @extend_schema(request=shapes.NewJob, responses={201: RunDetailSerializer})
    def create(self, request: Request) -> Response:
        """Queue a command as a new run."""
        run = submit_command(self.caller, CommandRequest(**shapes.NewJob.read(request.data)))
        return detailed(request, run.pk, 201)


@extend_schema(request=shapes.NewBenchmark, responses={201: RunDetailSerializer})
@api_view(["POST"])
def benchmarks(request: Request) -> Response:
    """Queue the squaring benchmark: a task for each GPU that is online, or for each node on CPUs."""
    run = submit_benchmark(caller_of(request), BenchmarkRequest(**shapes.NewBenchmark.read(request.data)))
    return detailed(request, run.pk, 201)


@extend_schema(parameters=[RUN_ID], request=shapes.Rerun, responses={201: RunDetailSerializer})
@api_view(["POST"])
def run_again(request: Request, id: str) -> Response:
    """Queue a new run with the code and settings of this one, which ran on a pool."""
    caller = caller_of(request)
    return detailed(request, rerun(caller, selectors.run(caller, id), **shapes.Rerun.read(request.data)).pk, 201)


@extend_schema(parameters=[RUN_ID], request=shapes.NewPriority, responses=RunDetailSerializer)
@api_view(["POST"])
def priority(request: Request, id: str) -> Response:
    """Change the priority of a run that waits or runs on a pool."""
    caller = caller_of(request)
    actions.set_priority(caller, selectors.bare_run(caller, id), **shapes.NewPriority.read(request.data))
    return detailed(request, id)
