from django.db import models

from pooldeck.protocol import limits
from pooldeck_server.core import fields
from pooldeck_server.tracking.runs.models import Run


class MediaSeries(models.Model):
    """All that a run has logged of one kind under one name."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="media_series", db_index=False)
    name = fields.CharField(max_length=limits.FILE_NAME_CHARS)
    kind = fields.CharField(max_length=32)
    count = models.BigIntegerField(default=0)
    last_step = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name", "kind"], name="one_media_series")]


class Item(models.Model):
    """One record. A step may have several, as after a resume, and none replaces another."""

    series = models.ForeignKey(MediaSeries, models.CASCADE, related_name="items", db_index=False)
    step = models.BigIntegerField()
    logged_at = models.DateTimeField()
    # This is the JSON of one of the dataclasses in `protocol.media`.
    content = models.BinaryField()

    class Meta:
        indexes = [models.Index(fields=["series", "step", "id"], name="media_by_step")]
