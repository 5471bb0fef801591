import functools
import unicodedata
from collections.abc import Callable
from typing import Any

from rest_framework import serializers

from pooldeck.benchmark import DEFAULT_DIM, DTYPES, MAX_DIM, MAX_SECONDS, MIN_DIM
from pooldeck.protocol import environments as formats
from pooldeck.protocol import jobs, limits
from pooldeck.protocol.names import one_line
from pooldeck.protocol.tracking import Git
from pooldeck_server.compute.jobs.benchmark import DEVICES
from pooldeck_server.core.api.base import FiniteField, Input, choice_errors
from pooldeck_server.core.api.exceptions import detail_of
from pooldeck_server.core.errors import Refused
from pooldeck_server.tracking.runs import selectors
from pooldeck_server.tracking.runs.models import Job, Run, State
from pooldeck_server.tracking.runs.serializers import JobSerializer, RunDetailSerializer, RunSerializer

COMMAND_WORDS = 4096
FILE_WARNINGS = 200


class WaitingJobSerializer(JobSerializer):
    run = serializers.UUIDField(source="run.uuid")
    run_number = serializers.IntegerField(source="run_id")
    name = serializers.CharField(source="run.title")
    pool = serializers.CharField(source="pool.name")
    position = serializers.SerializerMethodField(help_text="The job's place in its pool's queue, from 1.")

    class Meta(JobSerializer.Meta):
        fields = ["run", "run_number", "name", "pool", "position", *JobSerializer.Meta.fields]

    def get_position(self, job: Job) -> int | None:
        return self._positions_in(job.pool_id).get(job.pk)

    @functools.cached_property
    def _positions_in(self) -> Callable[[int], dict[int, int]]:
        return functools.cache(selectors.queue_positions)


class ExperimentSerializer(RunSerializer):
    """A run, with the columns that `isc experiments` shows."""

    name = serializers.CharField(source="title")
    gpus = serializers.IntegerField(source="only_job.total_gpus")
    nodes = serializers.IntegerField(source="only_job.nodes")
    mode = serializers.CharField(source="only_job.mode")
    output_path = serializers.CharField(source="only_job.output_folder")
    status = serializers.SerializerMethodField(help_text="Its state, with `enqueued` for `queued`.")

    class Meta(RunSerializer.Meta):
        fields = [*RunSerializer.Meta.fields, "gpus", "nodes", "mode", "output_path", "status"]

    def get_status(self, run: Run) -> str:
        return "enqueued" if run.state == State.QUEUED else run.state


class ExperimentDetailSerializer(ExperimentSerializer, RunDetailSerializer):
    class Meta(ExperimentSerializer.Meta):
        fields = [*ExperimentSerializer.Meta.fields, "jobs", "tasks"]


class LineField(serializers.CharField):
    def to_internal_value(self, data: Any) -> str:
        text = super().to_internal_value(data)
        if any(unicodedata.category(character) == "Cc" for character in text):
            raise serializers.ValidationError("It cannot hold line breaks or other control characters.")
        return text


def _priority(**options: Any) -> serializers.IntegerField:
    return serializers.IntegerField(min_value=-jobs.MAX_PRIORITY, max_value=jobs.MAX_PRIORITY, **options)


def _placement(help_text: str) -> LineField:
    return LineField(required=False, max_length=jobs.PLACEMENT_CHARS, help_text=help_text)


class NewPriority(Input):
    priority = _priority(help_text="Above 0 needs an admin of the project.")


class NewRun(Input):
    id = serializers.UUIDField(required=False, help_text="Makes the request safe to repeat.")
    project = serializers.CharField(required=False, max_length=250)
    pool = serializers.CharField(required=False, max_length=250)


class Rerun(Input):
    id = serializers.UUIDField(required=False, help_text="The new run's id. Makes the request safe to repeat.")
    pool = serializers.CharField(required=False, max_length=250, help_text="Default: the original run's pool.")
    resume = serializers.BooleanField(required=False, help_text="Use the original's output folder and checkpoints.")


class GitState(Input):
    commit = serializers.CharField(max_length=64)
    branch = serializers.CharField(required=False, allow_blank=True, max_length=1000)
    remote = serializers.CharField(required=False, allow_blank=True, max_length=2000)
    diff = serializers.CharField(required=False, allow_blank=True, trim_whitespace=False, max_length=limits.TEXT_CHARS)
    diff_is_cut = serializers.BooleanField(required=False)


class NewGang(NewRun):
    nodes = serializers.IntegerField(
        required=False, min_value=1, max_value=jobs.MAX_NODES, help_text="Default: the fewest that divide `gpus`."
    )
    gpu_type = LineField(required=False, max_length=jobs.GPU_TYPE_CHARS, help_text="Such as `A100` or `24GB`.")
    mode = serializers.ChoiceField(jobs.MODES, required=False, error_messages=choice_errors(jobs.MODES))
    priority = _priority(required=False)
    retries = serializers.IntegerField(required=False, min_value=0, max_value=jobs.MAX_RETRIES)
    time_seconds = serializers.IntegerField(
        required=False, min_value=1, max_value=jobs.MAX_TIME_SECONDS, help_text="The job's time limit."
    )
    queue = _placement("The engine's queue or partition. The pool's `supports` says which of these four it takes.")
    account = _placement("The account that the engine charges.")
    qos = _placement("The engine's quality of service.")
    constraint = _placement("The features that its nodes must have.")
    output_path = LineField(required=False, max_length=jobs.PATH_CHARS, help_text="The run's id is added to it.")

    def validate_output_path(self, path: str) -> str:
        if not f"{path}/".startswith(("/", "~/")):
            raise serializers.ValidationError("It must start with / or ~/.")
        return path.rstrip("/") or "/."


class NewExperiment(NewGang):
    name = LineField(max_length=limits.TITLE_CHARS)
    command = serializers.CharField(max_length=jobs.COMMAND_CHARS, help_text="A command line for bash.")
    gpus = serializers.IntegerField(
        required=False, min_value=1, max_value=jobs.MAX_GPUS, help_text="The total. Default: all GPUs of its `nodes`."
    )
    start_in = serializers.CharField(
        default="~", max_length=4 * jobs.PATH_CHARS, help_text="The folder to start in, if a node has it; else `~`."
    )
    warnings = serializers.ListField(
        child=serializers.CharField(max_length=1000),
        required=False,
        max_length=FILE_WARNINGS,
        help_text="Warnings to show on the run's page.",
    )

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        if "gpus" not in data and "nodes" not in data:
            raise serializers.ValidationError("Give `gpus`, or `nodes` for whole nodes.")
        if data["start_in"] != "~" and not data["start_in"].startswith("/"):
            raise serializers.ValidationError({"start_in": "It must start with /."})
        command, flow = ["bash", "-c", data.pop("command")], data.pop("name")
        return {"gpus": None, "mode": jobs.CYCLE, **data, "command": command, "flow": flow}


class NewJob(NewGang):
    command = serializers.ListField(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False),
        min_length=1,
        max_length=COMMAND_WORDS,
        help_text="The program and its arguments. No shell reads them.",
    )
    flow = LineField(required=False, max_length=limits.TITLE_CHARS)
    gpus = serializers.IntegerField(required=False, min_value=0, max_value=jobs.MAX_GPUS, help_text="The total.")
    cpus = FiniteField(required=False, min_value=0, max_value=100_000, help_text="Per node, as is `memory_bytes`.")
    memory_bytes = serializers.IntegerField(required=False, min_value=0, max_value=limits.INTEGER)
    code_sha256 = serializers.CharField(required=False, max_length=64, help_text="The hash of an uploaded zip file.")
    git = GitState(required=False, help_text="The state of the repository that the code came from.")
    lock = serializers.IntegerField(required=False, min_value=1, max_value=limits.INTEGER, help_text="A lock's id.")
    image = serializers.CharField(required=False, help_text="A container image to run in.")
    allow_incompatible = serializers.BooleanField(
        required=False, help_text="Run even if its torch, or CUDA, cannot use the GPUs."
    )

    variables = serializers.DictField(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False), required=False
    )
    tags = serializers.ListField(child=LineField(max_length=limits.TAG_CHARS), required=False, max_length=limits.TAGS)
    array_index = serializers.IntegerField(
        required=False, min_value=0, max_value=limits.INTEGER, help_text=f"The value of {jobs.ARRAY_INDEX_VARIABLE}."
    )
    after = serializers.ListField(
        child=serializers.CharField(max_length=40),
        required=False,
        max_length=jobs.MAX_AFTER,
        help_text="The numbers or ids of runs that must complete first. If one does not, the job is cancelled.",
    )

    def validate_variables(self, variables: dict[str, str]) -> dict[str, str]:
        return jobs.checked_variables(variables)

    def validate_tags(self, tags: list[str]) -> list[str]:
        return list(dict.fromkeys(map(one_line, tags)))

    def validate_command(self, command: list[str]) -> list[str]:
        if not command[0].strip():
            raise serializers.ValidationError("Its first word must name a program.")
        if sum(map(len, command)) > jobs.COMMAND_CHARS:
            raise serializers.ValidationError(f"It is over {jobs.COMMAND_CHARS:,} characters. Put it in a script.")
        return command

    def validate_git(self, git: dict[str, Any]) -> Git:
        return Git(**git)


class OwnFields(NewJob):
    """What one job of many may have for itself."""

    id = project = code_sha256 = git = after = None  # type: ignore[assignment]


class JobListField(serializers.ListField):
    child = OwnFields()

    def run_child_validation(self, data: Any) -> list[Any]:
        if not 1 <= len(data) <= jobs.MAX_BULK_JOBS:
            raise serializers.ValidationError(f"Give 1 to {jobs.MAX_BULK_JOBS:,} jobs.")
        found = []
        for number, job in enumerate(data, 1):
            try:
                found.append(self.child.run_validation(job))
            except serializers.ValidationError as error:
                raise Refused(f"Job {number}: {detail_of(error)}", "invalid") from None
        return found


class NewJobs(NewJob):
    """Many jobs. The fields beside `jobs` hold for each job that does not have its own."""

    command = None  # type: ignore[assignment]
    max_running = serializers.IntegerField(
        required=False, min_value=1, max_value=limits.INTEGER, help_text="At most this many of them run at once."
    )
    jobs = JobListField(help_text=f"Up to {jobs.MAX_BULK_JOBS:,}. Each becomes a run.")


class QueuedRunSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    number = serializers.IntegerField()
    pool = serializers.CharField()
    warnings = serializers.ListField(child=serializers.CharField())


class QueuedRunsSerializer(serializers.Serializer):
    count = serializers.IntegerField()
    results = QueuedRunSerializer(many=True, help_text="The runs, in the order of the jobs.")


class NewBenchmark(NewRun):
    node = serializers.CharField(required=False, max_length=250)
    dim = serializers.IntegerField(default=DEFAULT_DIM, min_value=MIN_DIM, max_value=MAX_DIM)
    seconds = serializers.IntegerField(required=False, min_value=1, max_value=MAX_SECONDS)
    dtype = serializers.ChoiceField(DTYPES, default="fp32", error_messages=choice_errors(DTYPES))
    device = serializers.ChoiceField(DEVICES, default="auto", error_messages=choice_errors(DEVICES))
    threads = serializers.IntegerField(required=False, min_value=1, max_value=1024)
    all_reduce = serializers.BooleanField(required=False)
    nodes = serializers.IntegerField(
        required=False,
        min_value=1,
        max_value=jobs.MAX_NODES,
        help_text="For `all_reduce`. Default: all that are online.",
    )


class TargetQuestion(Input):
    """A job's size, with the same fields as in `jobs/`."""

    project = serializers.CharField(required=False, max_length=250)
    pool = serializers.CharField(required=False, max_length=250)
    gpus = serializers.IntegerField(required=False, min_value=0, max_value=jobs.MAX_GPUS)
    nodes = serializers.IntegerField(required=False, min_value=1, max_value=jobs.MAX_NODES)
    gpu_type = serializers.CharField(required=False, max_length=jobs.GPU_TYPE_CHARS)
    cpus = FiniteField(required=False, min_value=0, max_value=100_000)
    memory_bytes = serializers.IntegerField(required=False, min_value=0, max_value=limits.INTEGER)


class TargetSerializer(serializers.Serializer):
    pool = serializers.CharField()
    target = serializers.DictField(child=serializers.CharField())
    is_assumed = serializers.BooleanField(help_text="The pool has had no node yet.")
    is_in_image = serializers.BooleanField(help_text="All its tasks run in images, so a lock needs its own Python.")


class NewImage(Input):
    pool = serializers.CharField(max_length=250)
    base_image = serializers.CharField(required=False, max_length=formats.IMAGE_CHARS, help_text="Default: the pool's.")
    again = serializers.BooleanField(default=False, help_text="Bake even if the image already exists.")


class BakingSerializer(serializers.Serializer):
    image = serializers.CharField(help_text="Empty if the pool has no registry.")
    run = serializers.UUIDField(
        source="run.uuid", allow_null=True, help_text="The image exists once this run has completed."
    )
    notice = serializers.CharField()
