from django.db import models
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck_server.core import fields
from pooldeck_server.team.accounts.models import Project, Secret, User
from pooldeck_server.tracking.storage.models import Blob


class Report(models.Model):
    project = models.ForeignKey(Project, models.CASCADE, related_name="+")
    author = models.ForeignKey(User, models.PROTECT, related_name="+")
    title = fields.CharField(max_length=limits.TITLE_CHARS)
    text = fields.TextField(blank=True)
    changed_at = models.DateTimeField(default=timezone.now)
    frozen_at = models.DateTimeField(null=True)
    # This is compressed JSON: what each panel showed, by the panel's own JSON.
    snapshot = models.BinaryField(default=b"")


class KeptFile(models.Model):
    """Keeps a file that a frozen report shows, even if its run is deleted."""

    report = models.ForeignKey(Report, models.CASCADE, related_name="kept_files")
    blob = models.ForeignKey(Blob, models.PROTECT, related_name="kept_by_reports")


class Link(Secret):
    report = models.ForeignKey(Report, models.CASCADE, related_name="links")
    # The link works only while this user may change the report.
    creator = models.ForeignKey(User, models.CASCADE, related_name="+")
