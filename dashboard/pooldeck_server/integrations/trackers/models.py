from django.db import models
from django.utils import timezone

from pooldeck_server.core import fields
from pooldeck_server.tracking.runs.models import Attempt, Flow, Run

# Most requests need none of these, and would spend their time decoding them.
LARGE_RUN_FIELDS = ("params", "notes", "request")


class ClientRun(models.Model):
    """A run as another tracker's client knows it. All writes to it hold the lock of `run`."""

    class Tracker(models.TextChoices):
        WANDB = "wandb", "W&B"
        MLFLOW = "mlflow", "MLflow"

    tracker = fields.CharField(max_length=8, choices=Tracker)
    # This is the client's project or experiment. A pool's run keeps its own flow, which may be another.
    flow = models.ForeignKey(Flow, models.PROTECT, related_name="+")
    key = fields.CharField(max_length=128)
    run = models.ForeignKey(Run, models.CASCADE, related_name="client_runs")
    # This is null until the client logs to a run that it has not made.
    attempt = models.ForeignKey(Attempt, models.SET_NULL, null=True, related_name="+")
    # The client runs in a pool's task, and logs to that task's run.
    has_joined = models.BooleanField(default=False)
    is_in_task = models.BooleanField(default=False)
    # MLflow's client has deleted it, and may restore it.
    is_deleted = models.BooleanField(default=False)
    # The client wants this back, or it tells a repeated request from a new one.
    state = fields.VerbatimJSONField(default=dict)
    created_at = models.DateTimeField(default=timezone.now)
    # This is set only while a client that sends heartbeats is thought to be alive.
    heard_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["key", "tracker", "flow"], name="one_client_run_per_key")]
        indexes = [models.Index(fields=["heard_at"], condition=models.Q(heard_at__isnull=False), name="live_clients")]
