from functools import cached_property

from django.db import models

from pooldeck.protocol.sweeps import MAX_TRIALS, Config
from pooldeck_server.core import fields
from pooldeck_server.tracking.runs.models import Run


class Sweep(models.Model):
    """Users change only the limits and `is_paused`. The controller writes the rest, and the run's state."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="sweep")
    given = fields.VerbatimJSONField()
    # This is the request for each trial's job, without its command. Its variables may be secret.
    job = fields.VerbatimJSONField()
    seed = fields.PositiveIntegerField()
    max_parallel = fields.PositiveIntegerField()
    max_trials = fields.PositiveIntegerField(null=True)
    gpu_hours = models.FloatField(null=True)
    is_paused = models.BooleanField(default=False)
    # This says why it has ended, or has paused itself.
    reason = fields.TextField(blank=True)
    trial_count = fields.PositiveIntegerField(default=0)
    # Crashes and the target count only from this trial on, so that a resumed sweep gets a new chance.
    judged_from = fields.PositiveIntegerField(default=0)
    importances = fields.VerbatimJSONField(default=dict)

    @cached_property
    def config(self) -> Config:
        return Config(self.given)

    @property
    def planned_trials(self) -> int | None:
        return min(filter(None, [self.max_trials, self.config.grid_size]), default=None)

    @property
    def trials_left(self) -> int:
        return max(0, (self.planned_trials or MAX_TRIALS) - self.trial_count)


class Trial(models.Model):
    class Outcome(models.TextChoices):
        COMPLETED = "completed", "completed"
        PRUNED = "pruned", "pruned"
        FAILED = "failed", "failed"
        CANCELLED = "cancelled", "cancelled"

    sweep = models.ForeignKey(Sweep, models.CASCADE, related_name="trials", db_index=False)
    number = fields.PositiveIntegerField()
    run = models.OneToOneField(Run, models.SET_NULL, null=True, related_name="+")
    # These are by dotted name: the values that the script gets, and those that the sampler drew for them.
    params = fields.VerbatimJSONField()
    drawn = fields.VerbatimJSONField()
    outcome = fields.CharField(max_length=16, choices=Outcome, blank=True)
    detail = fields.TextField(blank=True)
    # This is the metric's last value, if that is finite.
    value = models.FloatField(null=True)
    # These are how many rungs it has reached, and what the pruner has noted about them.
    rung_count = fields.PositiveIntegerField(default=0)
    pruner_notes = fields.VerbatimJSONField(default=dict)
    # These are set once its run has ended. A pruned trial still holds its slot until then.
    ended_at = models.DateTimeField(null=True)
    seconds = models.FloatField(default=0)
    gpu_seconds = models.FloatField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["sweep", "number"], name="one_trial_per_number")]
        indexes = [models.Index(fields=["sweep"], condition=models.Q(ended_at=None), name="open_trials")]
