from typing import Any

from django.urls import reverse
from rest_framework import serializers

from pooldeck.protocol.sweeps import MAX_PARALLEL, MAX_TRIALS
from pooldeck_server.automation.sweeps import actions, selectors
from pooldeck_server.automation.sweeps.models import Sweep, Trial
from pooldeck_server.compute.jobs.admission import CommandRequest
from pooldeck_server.compute.jobs.serializers import NewJob
from pooldeck_server.core.api.base import FiniteField, Input, absolute_url


class TrialJob(NewJob):
    command = id = after = array_index = None  # type: ignore[assignment]


class Extension(Input):
    trials = serializers.IntegerField(required=False, min_value=1, max_value=MAX_TRIALS, help_text="How many more.")
    gpu_hours = FiniteField(required=False, min_value=1e-6, max_value=1e9)
    max_parallel = serializers.IntegerField(required=False, min_value=1, max_value=MAX_PARALLEL)


class SweepRequest(Extension):
    trials = None  # type: ignore[assignment]
    config = serializers.DictField(help_text="The content of a sweep file.")
    job = TrialJob(required=False, help_text="The options of each trial, as in `jobs/`.")
    max_trials = serializers.IntegerField(required=False, min_value=1, max_value=MAX_TRIALS)
    seed = serializers.IntegerField(required=False, min_value=0, max_value=2**31)

    @staticmethod
    def to_new(given: dict[str, Any]) -> actions.NewSweep:
        return actions.NewSweep(**{**given, "job": CommandRequest([], **given.get("job", {}))})


class NewSweep(SweepRequest):
    id = serializers.UUIDField(required=False, help_text="Makes the request safe to repeat.")


class TrialSerializer(serializers.ModelSerializer):
    run = serializers.IntegerField(source="run_id", allow_null=True)
    params = serializers.DictField()

    class Meta:
        model = Trial
        fields = ["number", "run", "params", "outcome", "detail", "value", "seconds", "gpu_seconds", "ended_at"]


class SweepSerializer(serializers.ModelSerializer):
    """It also has `trials` (counts by outcome), `best`, `used_gpu_hours`, `used_hours` and `estimated_saved_hours`."""

    id = serializers.UUIDField(source="run.uuid")
    number = serializers.IntegerField(source="pk")
    name = serializers.CharField(source="run.title")
    state = serializers.CharField(source="run.state")
    project = serializers.CharField(source="run.project.name")
    pool = serializers.CharField(source="run.pool.name")
    warnings = serializers.ListField(source="run.warnings")
    metric = serializers.CharField(source="config.metric")
    method = serializers.CharField(source="config.method")
    importances = serializers.DictField()

    class Meta:
        model = Sweep
        fields = [
            *("id", "number", "name", "state", "reason", "project", "pool", "warnings", "metric", "method"),
            *("max_parallel", "max_trials", "gpu_hours", "importances"),
        ]

    def to_representation(self, sweep: Sweep) -> dict[str, Any]:
        progress = selectors.progress(sweep)
        progress["best"] = progress["best"] and TrialSerializer(progress["best"]).data
        url = absolute_url(self.context["request"], reverse("run", args=[sweep.pk]))
        return {**super().to_representation(sweep), **progress, "url": url}
