from pathlib import Path

from django.conf import settings
from django.db import models
from django.utils import timezone

from pooldeck_server.accounts.models import Project


class Blob(models.Model):
    """Kept per project, so that knowing a hash gives no one another project's file."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="blobs")
    sha256 = models.CharField(max_length=64)
    size_bytes = models.BigIntegerField()
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "sha256"], name="one_blob_per_hash")]

    def __str__(self) -> str:
        return self.sha256[:12]

    @property
    def path(self) -> Path:
        return Path(settings.BLOB_DIR, str(self.project_id), self.sha256[:2], self.sha256)
