import mimetypes
from pathlib import Path

from django.db import models

from pooldeck.protocol import limits
from pooldeck.protocol.file_types import MEDIA_TYPES
from pooldeck_server.core import fields
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage.models import Blob


class Artifact(models.Model):
    class Kind(models.TextChoices):
        FILE = "file"
        IMAGE = "image"
        # This is the content of a table, a clip or a cell, under a name that its record gives.
        MEDIA = "media"

    run = models.ForeignKey(Run, models.CASCADE, related_name="artifacts", db_index=False)
    kind = fields.CharField(max_length=8, choices=Kind)
    name = fields.CharField(max_length=limits.FILE_NAME_CHARS)
    # This includes the folder and rank. The file is renamed to it if a file from another source needs `name`.
    full_name = fields.CharField(max_length=limits.FILE_NAME_CHARS, blank=True)
    step = models.BigIntegerField(null=True)
    caption = fields.TextField(blank=True)
    blob = models.ForeignKey(Blob, models.PROTECT, related_name="artifacts")
    logged_at = models.DateTimeField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["run", "kind", "name", "step"], name="one_artifact_per_step"),
            models.UniqueConstraint(
                fields=["run", "kind", "name"], condition=models.Q(step=None), name="one_artifact_without_step"
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def media_type(self) -> str:
        guess, encoding = mimetypes.guess_type(f"./{self.name}")
        # Python knows only some audio and video types by itself.
        known = MEDIA_TYPES.get(Path(self.name).suffix) if self.kind == self.Kind.MEDIA else None
        return self.blob.image_type or known or (not encoding and guess) or "application/octet-stream"

    @property
    def file_name(self) -> str:
        """Return the name for a download. An image is named like a metric, so its step and an extension are added."""
        last_part = self.name.rpartition("/")[2]
        if self.kind != self.Kind.IMAGE:
            return last_part
        return f"{last_part}-{self.step}.{self.media_type.partition('/')[2].removesuffix('+xml')}"
