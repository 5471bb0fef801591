"""The requests that start runs on pools."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.decorators import api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.api.authentication import caller_of
from pooldeck_server.api.base import RUN_ID, CallerViewSet
from pooldeck_server.api.runs import detailed
from pooldeck_server.api.shapes import jobs as shapes
from pooldeck_server.api.shapes.runs import RunDetailSerializer
from pooldeck_server.runs import selectors
from pooldeck_server.runs.models import Job
from pooldeck_server.scheduling.admission import CommandRequest, submit_command
from pooldeck_server.scheduling.benchmark import BenchmarkRequest, submit_benchmark
from pooldeck_server.scheduling.rerun import rerun


class JobViewSet(mixins.ListModelMixin, CallerViewSet):
    """The jobs of the caller's projects that are waiting."""

    queryset = Job.objects.none()
    serializer_class = shapes.JobSerializer

    def get_queryset(self) -> QuerySet[Job]:
        return selectors.queued_jobs().filter(self.caller.sees("run__project_id")).reverse()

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
