import json
import uuid
import zlib
from functools import cached_property

from django.db import models
from django.utils import timezone

from pooldeck.protocol import limits, registry
from pooldeck_server.core import fields
from pooldeck_server.fleet.environments.models import Lock
from pooldeck_server.team.accounts.models import Project, User
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.storage.models import Blob


class Entry(models.Model):
    """A model or a data set, by its name."""

    class Kind(models.TextChoices):
        MODEL = registry.MODEL, "model"
        DATASET = registry.DATASET, "data set"

    project = models.ForeignKey(Project, models.PROTECT, related_name="entries")
    kind = fields.CharField(max_length=16, choices=Kind)
    name = fields.CharField(max_length=limits.TITLE_CHARS)
    description = fields.TextField(blank=True)
    tags = fields.VerbatimJSONField(default=dict)
    # The members and tasks of these projects may read it too.
    readers = models.ManyToManyField(Project, related_name="+")
    # A deleted version's number is never used again.
    last_number = fields.PositiveIntegerField(default=0)
    created_at = models.DateTimeField(default=timezone.now)
    changed_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "kind", "name"], name="one_entry_per_name")]

    def __str__(self) -> str:
        return self.name


class Version(models.Model):
    uuid = models.UUIDField(default=uuid.uuid4, unique=True)
    entry = models.ForeignKey(Entry, models.CASCADE, related_name="versions", db_index=False)
    number = fields.PositiveIntegerField()
    creator = models.ForeignKey(User, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)
    description = fields.TextField(blank=True)
    tags = fields.VerbatimJSONField(default=dict)
    # Another tracker's protocol keeps here what its client wants back.
    foreign = fields.VerbatimJSONField(default=dict)

    # These never change. The manifest is compressed JSON, with each file's path, size and checksum.
    digest = fields.CharField(max_length=64)
    manifest = models.BinaryField()
    file_count = fields.PositiveIntegerField()
    size_bytes = models.BigIntegerField()
    is_file = models.BooleanField(default=False)
    source = fields.TextField(blank=True)

    # The rest is copied from the run, which the version outlives.
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="versions")
    run_number = models.BigIntegerField(null=True)
    run_title = fields.TextField(blank=True)
    params = fields.VerbatimJSONField(default=dict)
    metrics = fields.VerbatimJSONField(default=dict)
    commit = fields.TextField(blank=True)
    code = models.ForeignKey(Blob, models.PROTECT, null=True, related_name="code_of_versions")
    lock = models.ForeignKey(Lock, models.PROTECT, null=True, related_name="versions")
    inputs = models.ManyToManyField("self", symmetrical=False, related_name="outputs")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["entry", "number"], name="one_version_per_number")]

    def __str__(self) -> str:
        return f"{self.entry.name}:{self.number}"

    @cached_property
    def files(self) -> list[registry.File]:
        return [registry.File(*one) for one in json.loads(zlib.decompress(self.manifest))]


class Content(models.Model):
    """Keeps the content of a version's file, whatever happens to its run."""

    version = models.ForeignKey(Version, models.CASCADE, related_name="contents")
    blob = models.ForeignKey(Blob, models.PROTECT, related_name="contents")


class Alias(models.Model):
    entry = models.ForeignKey(Entry, models.CASCADE, related_name="aliases", db_index=False)
    name = fields.CharField(max_length=100)
    version = models.ForeignKey(Version, models.CASCADE, related_name="aliases")

    class Meta:
        ordering = ["name"]
        constraints = [models.UniqueConstraint(fields=["entry", "name"], name="one_version_per_alias")]


class AliasMove(models.Model):
    entry = models.ForeignKey(Entry, models.CASCADE, related_name="moves")
    alias = fields.CharField(max_length=100)
    # A number is null where the alias did not exist.
    from_number = fields.PositiveIntegerField(null=True)
    to_number = fields.PositiveIntegerField(null=True)
    user = models.ForeignKey(User, models.PROTECT, related_name="+")
    at = models.DateTimeField(default=timezone.now)


class Use(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="version_uses")
    # This is what the run asked for, as `KIND PROJECT/NAME@ALIAS`.
    reference = fields.TextField()
    version = models.ForeignKey(Version, models.SET_NULL, null=True, related_name="uses")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "reference", "version"], name="one_use")]
