from django.db import models

from pooldeck_server.core import fields
from pooldeck_server.tracking.runs.models import Attempt, Run


class Finding(models.Model):
    class Kind(models.TextChoices):
        UNUSED = "unused", "GPU never used"
        IDLE = "idle", "Idle"
        STARVED = "starved", "Starved"
        FEW_SMS = "few_sms", "Busy on few SMs"
        THROTTLED = "throttled", "Throttled"
        NEAR_OUT_OF_MEMORY = "near_out_of_memory", "Close to out of memory"
        STRAGGLER = "straggler", "Slower than its gang"
        NAN_LOSS = "nan_loss", "NaN loss"

    run = models.ForeignKey(Run, models.CASCADE, related_name="findings")
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="findings", db_index=False)
    kind = fields.CharField(max_length=32, choices=Kind)
    gpus = fields.JSONField(default=list)
    # This describes the last time that the rule matched.
    message = fields.TextField()
    # For idle GPUs, this says where the ranks were, from the stack dump with that number. Not everyone may read it.
    stacks = fields.TextField(blank=True, default="")
    stack_dump = models.BigIntegerField(null=True)
    first_at = models.DateTimeField()
    last_at = models.DateTimeField()
    # This is true if the rule matched at the attempt's latest review.
    is_current = models.BooleanField(default=True)

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["attempt", "kind"], name="one_finding_per_kind")]

    def __str__(self) -> str:
        return self.message


class Watch(models.Model):
    """The state that a review of an attempt's readings saves for the next review, and for the rest of its gang."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, primary_key=True, related_name="watch")
    # This maps each GPU's index to its `GpuHistory`. `paces` lists each GPU's `Pace`.
    pasts = fields.JSONField(default=dict)
    paces = fields.JSONField(default=list)
    # This is how long all of the attempt's GPUs had been idle.
    idle_seconds = models.FloatField(default=0)
    as_of = models.DateTimeField()

    class Meta:
        verbose_name_plural = "watches"
