from functools import cached_property
from typing import Any

from django.urls import reverse
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from pooldeck.protocol import limits
from pooldeck_server.core.api.base import Input, absolute_url
from pooldeck_server.fleet.pools.serializers import GpuSerializer
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.findings.models import Finding
from pooldeck_server.tracking.runs import selectors
from pooldeck_server.tracking.runs.models import Attempt, Flow, Job, Provenance, Run, SourceFile, Task
from pooldeck_server.tracking.series.models import Stream
from pooldeck_server.tracking.series.serializers import NUMBER, SummarySerializer

_PROGRESS = ["state", "cause", "waiting_reason", "created_at", "started_at", "ended_at", "duration_seconds"]


class DeliverySerializer(serializers.ModelSerializer):
    kept_batches = serializers.SerializerMethodField(help_text="Batches that were received but not yet stored.")

    class Meta:
        model = Stream
        fields = [
            *("line_count", "dropped_records", "missing_batches", "kept_batches"),
            *("rejected_batches", "last_rejection"),
        ]

    def get_kept_batches(self, stream: Stream) -> int:
        return getattr(getattr(stream.attempt, "backlog", None), "count", 0)


class TaskFindingSerializer(serializers.ModelSerializer):
    kind = serializers.CharField(help_text=f"One of {', '.join(Finding.Kind.values)}. More may be added.")
    gpus = serializers.ListField(child=serializers.IntegerField(), help_text="The indexes of the affected GPUs.")
    is_current = serializers.BooleanField(help_text="Whether the attempt's latest readings still show it.")
    stacks = serializers.SerializerMethodField(help_text="Where the ranks were, if you may enter the run.")

    class Meta:
        model = Finding
        fields = ["kind", "gpus", "message", "stacks", "first_at", "last_at", "is_current"]

    def get_stacks(self, finding: Finding) -> str:
        is_shown = finding.stacks and selectors.may_enter(caller_of(self.context["request"]), finding.run)
        return finding.stacks if is_shown else ""


class AttemptSerializer(serializers.ModelSerializer):
    id = serializers.UUIDField(source="uuid")
    node = serializers.CharField(source="node.name", allow_null=True)
    gpus = GpuSerializer(source="own_gpus", many=True)
    duration_seconds = serializers.FloatField(allow_null=True)
    metrics = serializers.SerializerMethodField(help_text="The latest values of its first four metrics.")
    delivery = DeliverySerializer(source="stream", allow_null=True)
    findings = TaskFindingSerializer(many=True)

    class Meta:
        model = Attempt
        fields = [
            *("id", "number", "state", "node", "host", "gpus", "work_dir", "unix_account"),
            *("assigned_at", "started_at", "ended_at", "duration_seconds"),
            *("end_reason", "exit_code", "signal", "message", "stderr_tail", "facts", "metrics", "delivery"),
            *("build", "probe", "findings"),
        ]

    @extend_schema_field({"type": "object", "additionalProperties": NUMBER})
    def get_metrics(self, attempt: Attempt) -> dict[str, Any]:
        return dict(getattr(getattr(attempt, "stream", None), "card_metrics", []))


class JobSerializer(serializers.ModelSerializer):
    gpus = serializers.IntegerField(source="total_gpus", help_text="The total across all nodes.")
    cpus = serializers.FloatField(help_text="CPUs on each node. `memory_bytes` is also per node.")
    output_path = serializers.CharField(source="output_folder", help_text="It may start with `~` until the job starts.")
    placement = serializers.DictField(child=serializers.CharField(), help_text="Its own queue, account and the like.")

    class Meta:
        model = Job
        fields = [
            *("nodes", "gpus", "gpu_type", "cpus", "memory_bytes", "mode", "priority", "retries", "retries_used"),
            *("output_path", "lock", "image", "time_seconds", "placement", "engine_id"),
            *("waiting_reason", "created_at"),
        ]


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
    parent_number = serializers.IntegerField(source="parent_id", allow_null=True)
    rerun_of = serializers.UUIDField(source="rerun_of.uuid", allow_null=True)
    tags = serializers.ListField(source="tag_names", child=serializers.CharField())
    code_sha256 = serializers.CharField(source="code.sha256", allow_null=True)
    command = serializers.ListField(child=serializers.CharField())
    params = serializers.DictField()
    warnings = serializers.ListField(child=serializers.CharField())
    waiting_reason = serializers.CharField(read_only=True)
    duration_seconds = serializers.FloatField(allow_null=True)
    gpu_hours = serializers.FloatField(read_only=True)
    size_bytes = serializers.IntegerField(help_text="The total size of the run's points, log, files and code.")
    summary = serializers.SerializerMethodField(help_text="A list gives up to 200 of the run's `metric_count` metrics.")

    class Meta:
        model = Run
        fields = [
            *("id", "number", "url", "project", "flow", "name", "kind", "owner", "pool", "parent"),
            *("parent_number", "rerun_of"),
            *(*_PROGRESS, "tags", "notes", "command", "code_sha256", "gpu_hours", "size_bytes", "artifact_count"),
            *("warnings", "params", "metric_count", "summary"),
        ]

    def get_url(self, run: Run) -> str:
        return f"{self._runs_url}{run.pk}/"

    @cached_property
    def _readable_fields(self) -> list[serializers.Field]:
        """DRF would filter the fields again for each run of a list."""
        return list(super()._readable_fields)

    @cached_property
    def _runs_url(self) -> str:
        return absolute_url(self.context["request"], reverse("runs"))

    @extend_schema_field(serializers.DictField(child=SummarySerializer()))
    def get_summary(self, run: Run) -> dict[str, Any]:
        return self.context["summaries"][run.pk]


class RunDetailSerializer(RunSerializer):
    jobs = JobSerializer(many=True)
    tasks = TaskSerializer(many=True)
    slurm_job = serializers.SerializerMethodField(help_text="The Slurm job in which its script last started, if any.")

    class Meta(RunSerializer.Meta):
        fields = [*RunSerializer.Meta.fields, "jobs", "tasks", "slurm_job"]

    def get_slurm_job(self, run: Run) -> str:
        return run.provenances.values_list("slurm_job", flat=True).last() or ""


class SourceSerializer(serializers.ModelSerializer):
    content = serializers.CharField(
        source="text.text", allow_null=True, help_text="With secrets masked; null if unsaved."
    )

    class Meta:
        model = SourceFile
        fields = ["path", "content", "note"]


class ProvenanceSerializer(serializers.ModelSerializer):
    sources = SourceSerializer(many=True, help_text="The script, and then the local modules that it imported.")
    command = serializers.ListField(child=serializers.CharField())
    diff = serializers.CharField(source="diff.text", default="")
    packages = serializers.SerializerMethodField()

    class Meta:
        model = Provenance
        fields = [
            *("recorded_at", "command", "work_dir", "host", "platform", "python", "slurm_job"),
            *("commit", "branch", "remote", "diff", "diff_is_cut", "packages", "sources"),
        ]

    def get_packages(self, provenance: Provenance) -> dict[str, str]:
        return selectors.packages(provenance)


class FlowSerializer(serializers.ModelSerializer):
    project = serializers.CharField(source="project.name")
    run_count = serializers.IntegerField()
    latest_run_number = serializers.IntegerField(allow_null=True)

    class Meta:
        model = Flow
        fields = ["name", "project", "run_count", "latest_run_number", "created_at"]


class Cancellation(Input):
    task = serializers.CharField(required=False, max_length=250, help_text="The name, number or id of a single task.")


class Annotation(Input):
    name = serializers.CharField(required=False, allow_blank=True, max_length=limits.TITLE_CHARS)
    notes = serializers.CharField(required=False, allow_blank=True, max_length=limits.NOTES_CHARS)
    tags = serializers.ListField(
        child=serializers.CharField(max_length=limits.TAG_CHARS),
        required=False,
        max_length=limits.TAGS,
        help_text="These replace all of the run's tags.",
    )
