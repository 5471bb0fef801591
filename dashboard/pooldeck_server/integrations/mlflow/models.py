from django.db import models
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck_server.core import fields
from pooldeck_server.tracking.runs.models import Flow, Run

KEY_CHARS = 250


class Experiment(models.Model):
    """What MLflow knows about a flow. A flow without this row is an active experiment with no tags."""

    flow = models.OneToOneField(Flow, models.PROTECT, primary_key=True, related_name="experiment")
    tags = fields.VerbatimJSONField(default=dict)
    is_deleted = models.BooleanField(default=False)
    changed_at = models.DateTimeField(default=timezone.now)


class RunTag(models.Model):
    """MLflow's tags have values, and may be longer and more than a run's own."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+", db_index=False)
    key = fields.CharField(max_length=KEY_CHARS)
    value = fields.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "key"], name="one_mlflow_tag_per_key")]
        indexes = [models.Index(fields=["key"], name="mlflow_tags_by_key")]


class LatestPoint(models.Model):
    """A metric's point at its highest step, which MLflow takes for its value."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+", db_index=False)
    name = fields.CharField(max_length=limits.METRIC_NAME_CHARS)
    step = models.BigIntegerField()
    time_ms = models.BigIntegerField()
    # Null stands for NaN.
    value = models.FloatField(null=True)
    # A point with a later time or step than all others is no repeat, which saves looking for it.
    newest_ms = models.BigIntegerField()
    # Another point was logged after it, so Pooldeck's own last value may differ.
    is_overtaken = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name"], name="one_latest_point")]
        indexes = [models.Index(fields=["name"], condition=models.Q(is_overtaken=True), name="overtaken_points")]


class LoggedModel(models.Model):
    """A model of MLflow 3 that need not be registered. Its files are among its run's."""

    key = fields.CharField(max_length=40, db_index=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="+")
    flow = models.ForeignKey(Flow, models.PROTECT, related_name="+")
    name = fields.CharField(max_length=KEY_CHARS)
    # This has its status, type, source run, times, tags, parameters and metrics.
    details = fields.VerbatimJSONField(default=dict)
