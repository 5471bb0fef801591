from datetime import datetime

from django.db import models

from pooldeck.protocol import limits
from pooldeck_server.pools.models import Node
from pooldeck_server.runs.models import Attempt, Run


class Stream(models.Model):
    """The records of one attempt, or the readings of one node."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, null=True, related_name="stream")
    node = models.OneToOneField(Node, models.CASCADE, null=True, related_name="stream")
    # Every batch up to this number is dealt with. It is also the viewers' cursor.
    stored_seq = models.BigIntegerField(default=0)
    unsealed_batches = models.IntegerField(default=0)
    unsealed_points = models.IntegerField(default=0)
    line_count = models.BigIntegerField(default=0)
    last_line = models.TextField(blank=True)
    open_lines = models.JSONField(default=dict)
    rejected_batches = models.BigIntegerField(default=0)
    last_rejection = models.TextField(blank=True)
    missing_batches = models.BigIntegerField(default=0)
    dropped_records = models.BigIntegerField(default=0)

    def __str__(self) -> str:
        return self.key

    @property
    def key(self) -> str:
        return f"attempt/{self.attempt.uuid}" if self.attempt else f"node/{self.node_id}"

    @property
    def origin(self) -> datetime:
        """The moment from which its times count."""
        if self.attempt:
            return self.attempt.origin
        assert self.node is not None
        return self.node.created_at


class Kind(models.TextChoices):
    """Metrics come from users' code and are kept whole. Readings come from the hardware."""

    METRIC = "metric"
    READING = "reading"


class Series(models.Model):
    stream = models.ForeignKey(Stream, models.CASCADE, related_name="series", db_index=False)
    kind = models.CharField(max_length=8, choices=Kind)
    name = models.CharField(max_length=limits.METRIC_NAME_CHARS)
    # Metrics only. Here and below, null stands for NaN, which SQLite cannot hold.
    last = models.FloatField(null=True)

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["stream", "kind", "name"], name="one_series_per_name")]

    def __str__(self) -> str:
        return self.name


class JournalEntry(models.Model):
    """One batch's points, in the protocol's encoding, until they are sealed into chunks."""

    stream = models.ForeignKey(Stream, models.CASCADE, related_name="journal")
    body = models.BinaryField()

    def __str__(self) -> str:
        return f"Journal entry {self.pk}"


class Chunk(models.Model):
    """Consecutive points of a series, compressed, with enough beside them to chart without decoding."""

    series = models.ForeignKey(Series, models.CASCADE, related_name="chunks")
    count = models.IntegerField()
    nonfinite_count = models.IntegerField()
    min_step = models.BigIntegerField()
    max_step = models.BigIntegerField()
    min_time_ms = models.BigIntegerField()
    max_time_ms = models.BigIntegerField()
    first = models.FloatField(null=True)
    last = models.FloatField(null=True)
    min = models.FloatField(null=True)
    max = models.FloatField(null=True)
    # Set on readings that are still at full rate: the time of the newest.
    full_rate_at = models.DateTimeField(null=True)
    data = models.BinaryField()

    class Meta:
        indexes = [
            models.Index(fields=["full_rate_at"], condition=models.Q(full_rate_at__isnull=False), name="to_roll_up")
        ]

    def __str__(self) -> str:
        return f"Chunk {self.pk}"


class MetricSummary(models.Model):
    """Over every point of a run's metric. Min, max and mean leave out NaN and ±Inf."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="summaries", db_index=False)
    name = models.CharField(max_length=limits.METRIC_NAME_CHARS)
    last = models.FloatField(null=True)
    min = models.FloatField(null=True)
    max = models.FloatField(null=True)
    mean = models.FloatField(null=True)
    finite_count = models.BigIntegerField()
    count = models.BigIntegerField()

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["run", "name"], name="one_summary_per_name")]
        indexes = [models.Index(fields=["name", "last", "run"], name="runs_by_metric")]

    def __str__(self) -> str:
        return self.name


class LogBlock(models.Model):
    """One batch's lines, in the protocol's encoding, compressed. Its key is the cursor of a run's log."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+")
    stream = models.ForeignKey(Stream, models.CASCADE, related_name="log_blocks")
    first_line = models.BigIntegerField()
    data = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["stream", "first_line"], name="one_block_per_line")]

    def __str__(self) -> str:
        return f"Log block {self.pk}"
