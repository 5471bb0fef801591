"""An Environment is a named file or flow. A Lock resolves it for one target. A Build installs a lock on one node."""

import json
import zlib
from datetime import datetime
from functools import cached_property

from django.db import models
from django.utils import timezone

from pooldeck.environments.torch_detection import Torch
from pooldeck.protocol import environments as formats
from pooldeck.protocol import limits
from pooldeck.protocol.records import load
from pooldeck_server.core import fields
from pooldeck_server.team.accounts.models import Project, User


class Environment(models.Model):
    NAME_CHARS = limits.TITLE_CHARS + formats.IMAGE_CHARS

    project = models.ForeignKey(Project, models.CASCADE, related_name="environments")
    name = fields.CharField(max_length=NAME_CHARS)
    kind = fields.CharField(max_length=16, choices=[(kind, kind) for kind in formats.KINDS])
    # The origin is the file's folder, in a repository or on a machine. It is empty for flows and images.
    origin = fields.CharField(max_length=formats.ORIGIN_CHARS, blank=True, default="")
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["project", "name", "kind", "origin"], name="one_environment_per_file")
        ]

    def __str__(self) -> str:
        return self.name


class Lock(models.Model):
    """The summary of a lock that scheduling needs. The full lock is in `content`."""

    environment = models.ForeignKey(Environment, models.CASCADE, related_name="locks")
    key = fields.CharField(max_length=20)
    fingerprint = fields.CharField(max_length=20, db_index=True)
    target = fields.JSONField()
    python = fields.TextField(blank=True)
    package_count = fields.PositiveIntegerField()
    torch_fields = fields.JSONField()
    dialect = fields.CharField(max_length=16, blank=True)
    has_own_python = models.BooleanField()
    import_paths = fields.JSONField(default=list)
    projects_digest = fields.CharField(max_length=20, blank=True, default="")
    variables = fields.VerbatimJSONField(default=dict)
    baked_images = fields.JSONField(default=list)
    made_by = models.ForeignKey(User, models.PROTECT, related_name="+")
    # This is updated when solving again gives the same lock, which makes it the newest again.
    locked_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.key[:8]

    @cached_property
    def torch(self) -> Torch:
        return load(Torch, self.torch_fields)

    @cached_property
    def made_for(self) -> formats.Target:
        return load(formats.Target, self.target)

    @property
    def is_image(self) -> bool:
        return self.environment.kind == formats.IMAGE


class LockContent(models.Model):
    """A lock and its declaration as compressed JSON, in the formats of `pooldeck.protocol.environments`."""

    lock = models.OneToOneField(Lock, models.CASCADE, primary_key=True, related_name="content")
    declaration_data = models.BinaryField()
    lock_data = models.BinaryField()

    def __str__(self) -> str:
        return f"Content of lock {self.lock_id}"

    @property
    def declaration_json(self) -> dict:
        return json.loads(zlib.decompress(self.declaration_data))

    @property
    def lock_json(self) -> dict:
        return json.loads(zlib.decompress(self.lock_data))

    @cached_property
    def declared(self) -> formats.Declaration:
        return load(formats.Declaration, self.declaration_json)

    @cached_property
    def locked(self) -> formats.Lock:
        return load(formats.Lock, self.lock_json)


class Build(models.Model):
    """A node's preparation for a task: an installation, a pull or a bake. Tasks that wait together share one build."""

    class Kind(models.TextChoices):
        BUILD = "build", "Building its environment"
        PULL = "pull", "Pulling its image"
        BAKE = "bake", "Baking its image"

    class State(models.TextChoices):
        RUNNING = "running"
        COMPLETED = "completed"
        FAILED = "failed"
        CANCELLED = "cancelled"

    LOST = "lost"

    uuid = models.UUIDField()
    project = models.ForeignKey(Project, models.CASCADE, related_name="+")
    # The lock is null for a benchmark's torch, whose version the node chooses.
    lock = models.ForeignKey(Lock, models.CASCADE, null=True, related_name="builds")
    node = models.ForeignKey("pools.Node", models.PROTECT, related_name="builds")
    kind = fields.CharField(max_length=8, choices=Kind)
    state = fields.CharField(max_length=16, choices=State, default=State.RUNNING)
    log = fields.TextField(blank=True)
    error = fields.TextField(blank=True)
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["uuid"], name="builds_by_id")]

    def __str__(self) -> str:
        return f"Build {self.pk}"

    @property
    def present_state(self) -> str:
        """Return the state to show. The stored `state` stays "running" if the node dies or its tasks end."""
        if self.state != self.State.RUNNING:
            return self.state
        return self.State.CANCELLED if self._abandoned_at else self.LOST if self.node.silent else self.state

    @cached_property
    def _abandoned_at(self) -> datetime | None:
        """Return when the last task that waited for this build ended, or None if one still waits."""
        ends = list(self.attempts.values_list("ended_at", flat=True))
        return None if None in ends else max(filter(None, ends), default=self.started_at)

    @property
    def duration_seconds(self) -> float:
        if self.ended_at:
            return (self.ended_at - self.started_at).total_seconds()
        ends = [timezone.now(), self._abandoned_at, self.node.last_seen_at if self.node.silent else None]
        return max(0, (min(filter(None, ends)) - self.started_at).total_seconds())


class ImageRole(models.TextChoices):
    """How a job uses its image. A job with no role runs in the image, with its lock mounted there."""

    # The pool runs the task on the host, without the image.
    IGNORED = "ignored"
    # BAKED means that the image contains the job's lock, and TO_BAKE that the job builds such an image.
    BAKED = "baked"
    TO_BAKE = "to_bake"
