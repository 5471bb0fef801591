import math
import unicodedata
from typing import Any

from django.urls import reverse
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from pooldeck.benchmark import DEFAULT_DIM, DEFAULT_SECONDS, DTYPES, MAX_DIM, MAX_SECONDS, MIN_DIM
from pooldeck.protocol import limits
from pooldeck_server.api.base import Input, absolute_url
from pooldeck_server.api.shapes.pools import GpuSerializer
from pooldeck_server.api.shapes.telemetry import NUMBER, SummarySerializer
from pooldeck_server.runs import selectors
from pooldeck_server.runs.models import NAME_CHARS, Attempt, Flow, Job, Run, Task
from pooldeck_server.scheduling.benchmark import DEVICES
from pooldeck_server.telemetry import selectors as telemetry
from pooldeck_server.telemetry.models import Stream
from pooldeck_server.telemetry.samples import json_number

COMMAND_WORDS = 4096
COMMAND_CHARS = 100_000
_PROGRESS = ["state", "cause", "waiting_reason", "created_at", "started_at", "ended_at", "duration_seconds"]


class DeliverySerializer(serializers.ModelSerializer):
    class Meta:
        model = Stream
        fields = ["line_count", "dropped_records", "missing_batches", "rejected_batches", "last_rejection"]


class AttemptSerializer(serializers.ModelSerializer):
    id = serializers.UUIDField(source="uuid")
    node = serializers.CharField(source="node.name", allow_null=True)
    gpus = GpuSerializer(many=True)
    duration_seconds = serializers.FloatField(allow_null=True)
    metrics = serializers.SerializerMethodField(help_text="The latest values of its first four metrics.")
    delivery = DeliverySerializer(source="stream", allow_null=True)

    class Meta:
        model = Attempt
        fields = [
            *("id", "number", "state", "node", "gpus", "work_dir", "unix_account"),
            *("assigned_at", "started_at", "ended_at", "duration_seconds"),
            *("end_reason", "exit_code", "signal", "message", "stderr_tail", "facts", "metrics", "delivery"),
        ]

    @extend_schema_field({"type": "object", "additionalProperties": NUMBER})
    def get_metrics(self, attempt: Attempt) -> dict[str, Any]:
        shown = getattr(getattr(attempt, "stream", None), "card_metrics", [])
        return {series.name: json_number(series.last) for series in shown}


class TaskSerializer(serializers.ModelSerializer):
    id = serializers.UUIDField(source="uuid")
    number = serializers.IntegerField(source="pk")
    waiting_reason = serializers.CharField()
    duration_seconds = serializers.FloatField(allow_null=True)
    attempts = AttemptSerializer(many=True)

    class Meta:
        model = Task
        fields = ["id", "number", "name", *_PROGRESS, "attempts"]


class RunSerializer(serializers.ModelSerializer):
    id = serializers.UUIDField(source="uuid")
    number = serializers.IntegerField(source="pk")
    url = serializers.SerializerMethodField(help_text="The run's page.")
    project = serializers.CharField(source="project.name")
    flow = serializers.CharField(source="flow.name")
    owner = serializers.CharField(source="owner.username")
    pool = serializers.CharField(source="pool.name", allow_null=True)
    parent = serializers.UUIDField(source="parent.uuid", allow_null=True)  # type: ignore[assignment]
    code_sha256 = serializers.CharField(source="code.sha256", allow_null=True)
    command = serializers.ListField(child=serializers.CharField())
    params = serializers.DictField()
    waiting_reason = serializers.SerializerMethodField()
    duration_seconds = serializers.FloatField(allow_null=True)
    gpu_hours = serializers.SerializerMethodField()
    summary = serializers.SerializerMethodField()

    class Meta:
        model = Run
        fields = [
            *("id", "number", "url", "project", "flow", "kind", "owner", "pool", "parent", *_PROGRESS),
            *("command", "code_sha256", "params", "gpu_hours", "summary"),
        ]

    def get_url(self, run: Run) -> str:
        return absolute_url(self.context["request"], reverse("run", args=[run.pk]))

    def get_waiting_reason(self, run: Run) -> str:
        return selectors.waiting_reason(run)

    def get_gpu_hours(self, run: Run) -> float:
        return selectors.gpu_hours(run)

    @extend_schema_field(serializers.DictField(child=SummarySerializer()))
    def get_summary(self, run: Run) -> dict[str, Any]:
        return telemetry.summary(run)


class RunDetailSerializer(RunSerializer):
    tasks = TaskSerializer(many=True)

    class Meta(RunSerializer.Meta):
        fields = [*RunSerializer.Meta.fields, "tasks"]


class FlowSerializer(serializers.ModelSerializer):
    project = serializers.CharField(source="project.name")
    run_count = serializers.IntegerField()
    latest_run_number = serializers.IntegerField(allow_null=True)

    class Meta:
        model = Flow
        fields = ["name", "project", "run_count", "latest_run_number", "created_at"]


class JobSerializer(serializers.ModelSerializer):
    run = serializers.UUIDField(source="run.uuid")
    pool = serializers.CharField(source="pool.name")
    cpus = serializers.FloatField()

    class Meta:
        model = Job
        fields = ["run", "pool", "gpus", "cpus", "memory_bytes", "waiting_reason", "created_at"]


class NewRun(Input):
    id = serializers.UUIDField(required=False, help_text="Makes the request safe to repeat.")
    project = serializers.CharField(required=False, max_length=250)
    pool = serializers.CharField(required=False, max_length=250)


class NewJob(NewRun):
    command = serializers.ListField(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False),
        min_length=1,
        max_length=COMMAND_WORDS,
        help_text="The program and its arguments. No shell reads them.",
    )
    flow = serializers.CharField(required=False, max_length=NAME_CHARS)
    gpus = serializers.IntegerField(required=False, min_value=0, max_value=100_000)
    cpus = serializers.FloatField(required=False, min_value=0, max_value=100_000)
    memory_bytes = serializers.IntegerField(required=False, min_value=0, max_value=limits.INTEGER)
    code_sha256 = serializers.CharField(required=False, max_length=64, help_text="Of a zip uploaded to the project.")

    def validate_command(self, command: list[str]) -> list[str]:
        if not command[0].strip():
            raise serializers.ValidationError("Its first word must name a program.")
        if sum(map(len, command)) > COMMAND_CHARS:
            raise serializers.ValidationError(f"It is over {COMMAND_CHARS:,} characters. Put it in a script.")
        return command

    def validate_flow(self, flow: str) -> str:
        if any(unicodedata.category(character) == "Cc" for character in flow):
            raise serializers.ValidationError("A name cannot hold line breaks or other control characters.")
        return flow

    def validate_cpus(self, cpus: float) -> float:
        if math.isnan(cpus):
            raise serializers.ValidationError("Give a number.")
        return cpus


def _one_of(choices: tuple[str, ...]) -> dict[str, Any]:
    return {"invalid_choice": f"Use one of {', '.join(choices)}."}


class NewBenchmark(NewRun):
    node = serializers.CharField(required=False, max_length=250)
    dim = serializers.IntegerField(default=DEFAULT_DIM, min_value=MIN_DIM, max_value=MAX_DIM)
    seconds = serializers.IntegerField(default=DEFAULT_SECONDS, min_value=1, max_value=MAX_SECONDS)
    dtype = serializers.ChoiceField(DTYPES, default="fp32", error_messages=_one_of(DTYPES))
    device = serializers.ChoiceField(DEVICES, default="auto", error_messages=_one_of(DEVICES))
    threads = serializers.IntegerField(required=False, min_value=1, max_value=1024)


class Cancellation(Input):
    task = serializers.CharField(required=False, max_length=250, help_text="Only this task, by name, number or id.")
