import uuid

from django.db import models
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck_server.core import fields
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.tracking.storage.models import Blob


class WaitingMedia(models.Model):
    """An image or a table that the history names, until its file has come too."""

    client_run = models.ForeignKey(ClientRun, models.CASCADE, related_name="waiting_media")
    kind = fields.CharField(max_length=8)
    name = fields.CharField(max_length=limits.FILE_NAME_CHARS)
    step = models.BigIntegerField()
    time = models.FloatField()
    caption = fields.TextField(blank=True)
    path = fields.TextField()
    # A table comes twice. This is the run's own copy, which lacks the media in its cells and may be cut short.
    fallback_path = fields.TextField(blank=True)


class Draft(models.Model):
    """An artifact on its way. It becomes the registry's version with the same id, or a table of its run."""

    uuid = models.UUIDField(default=uuid.uuid4, unique=True)
    client_run = models.ForeignKey(ClientRun, models.CASCADE, related_name="drafts")
    client_id = fields.CharField(max_length=128, db_index=True)
    # This has its name, type, digest, aliases, description and metadata.
    given = fields.VerbatimJSONField()
    is_committed = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)


class DraftFile(models.Model):
    draft = models.ForeignKey(Draft, models.CASCADE, related_name="files", db_index=False)
    # The manifest's path is empty.
    path = fields.CharField(max_length=limits.FILE_NAME_CHARS, blank=True)
    blob = models.ForeignKey(Blob, models.PROTECT, related_name="draft_files")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["draft", "path"], name="one_draft_file_per_path")]
