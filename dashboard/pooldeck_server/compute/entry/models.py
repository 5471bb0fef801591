import uuid
from datetime import timedelta

from django.db import models

from pooldeck.protocol.entries import KINDS
from pooldeck_server.core import fields
from pooldeck_server.team.accounts.models import User
from pooldeck_server.tracking.runs.models import Attempt, Run

# A node must answer within this time. srun may be slow on a busy cluster.
ANSWER_TIME = timedelta(seconds=45)


class StackDump(models.Model):
    """The stacks of all of a run's tasks at one moment. Each task's part is in an entry."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="stack_dumps")
    # The user is null if Pooldeck took the dump by itself.
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    created_at = models.DateTimeField()
    is_complete = models.BooleanField(default=False)
    summary = fields.TextField(blank=True)


class Entry(models.Model):
    """The record of one user's way into one attempt."""

    uuid = models.UUIDField(default=uuid.uuid4, unique=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="entries")
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="+")
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    kind = fields.CharField(max_length=16, choices=[(kind, kind) for kind in KINDS])
    # Secrets are masked in this command.
    command = fields.VerbatimJSONField(default=list)
    port = fields.PositiveIntegerField(null=True)
    # This is the `Enter` for the node. It has the real command, so it is cleared once the node has answered.
    request = fields.VerbatimJSONField(null=True)
    created_at = models.DateTimeField()
    # The user's end is connected, so the node may be asked.
    is_awaited = models.BooleanField(default=False)
    opened_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    dump = models.ForeignKey(StackDump, models.CASCADE, null=True, related_name="entries")
    stacks = fields.VerbatimJSONField(null=True)

    class Meta:
        verbose_name_plural = "entries"
        indexes = [
            models.Index(fields=["created_at"], condition=models.Q(is_awaited=True), name="awaited_entries"),
        ]
