import itertools
import uuid
from datetime import datetime
from zoneinfo import ZoneInfo

from django.db import models
from django.utils import timezone as clock

from pooldeck import cron as crons
from pooldeck.protocol import limits
from pooldeck_server.core import fields
from pooldeck_server.fleet.environments.models import Lock
from pooldeck_server.team.accounts.models import Project, User
from pooldeck_server.tracking.registry.models import Entry
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage.models import Blob


class Schedule(models.Model):
    class Overlap(models.TextChoices):
        """What happens when it is due while its last run still goes."""

        SKIP = "skip"
        WAIT = "wait"
        ALLOW = "allow"

    project = models.ForeignKey(Project, models.PROTECT, related_name="schedules")
    owner = models.ForeignKey(User, models.PROTECT, related_name="+")
    name = fields.CharField(max_length=limits.TITLE_CHARS)
    cron = fields.TextField(blank=True)
    timezone = fields.TextField(default="UTC")
    after_flows = fields.JSONField(default=list)
    entry = models.ForeignKey(Entry, models.SET_NULL, null=True, related_name="+")
    alias = fields.TextField(blank=True)
    overlap = fields.CharField(max_length=8, choices=Overlap)
    is_paused = models.BooleanField(default=False)
    next_at = models.DateTimeField(null=True)
    # These are the request for the job, whose variables may be secret, and for a sweep its other fields.
    job = fields.VerbatimJSONField()
    sweep = fields.VerbatimJSONField(null=True)
    code = models.ForeignKey(Blob, models.PROTECT, null=True, related_name="schedules")
    lock = models.ForeignKey(Lock, models.PROTECT, null=True, related_name="schedules")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "name"], name="one_schedule_per_name")]

    @property
    def when(self) -> str:
        watched = f"{self.entry.name if self.entry else 'a deleted name'}@{self.alias}"
        parts = (
            self.cron and f"at {self.cron} ({self.timezone})",
            self.after_flows and f"after {' and '.join(self.after_flows)}",
            self.alias and f"when {watched} moves",
        )
        return ", or ".join(filter(None, parts))

    def time_after(self, moment: datetime) -> datetime | None:
        return next(crons.times_after(self.cron, self.timezone, moment), None) if self.cron else None

    @property
    def next_times(self) -> list[str]:
        if self.is_paused or not self.next_at:
            return []
        times = [self.next_at, *itertools.islice(crons.times_after(self.cron, self.timezone, self.next_at), 4)]
        return [time.astimezone(ZoneInfo(self.timezone)).isoformat() for time in times]


class Tick(models.Model):
    """One occasion on which a schedule was due."""

    class Outcome(models.TextChoices):
        WAITING = "waiting"
        STARTED = "started"
        SKIPPED = "skipped"
        FAILED = "failed"

    schedule = models.ForeignKey(Schedule, models.CASCADE, related_name="ticks")
    # This becomes its run's id.
    uuid = models.UUIDField(default=uuid.uuid4)
    at = models.DateTimeField(default=clock.now)
    cause = fields.TextField()
    # This is set if the cause is one of `after_flows`.
    flow = fields.TextField(blank=True)
    # These are the schedules that have led to it, by which a circle is noticed.
    chain = fields.JSONField(default=list)
    outcome = fields.CharField(max_length=8, choices=Outcome, default=Outcome.WAITING)
    detail = fields.TextField(blank=True)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="+")
