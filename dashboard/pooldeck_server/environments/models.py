from django.db import models
from django.utils import timezone

from pooldeck_server.accounts.models import Project


class Environment(models.Model):
    """A declaration as its user wrote it. A run without one uses its node's interpreter."""

    class Kind(models.TextChoices):
        REQUIREMENTS = "requirements"
        CONDA = "conda"
        PYPROJECT = "pyproject"
        IMAGE = "image"

    project = models.ForeignKey(Project, models.CASCADE, related_name="environments")
    name = models.CharField(max_length=200)
    kind = models.CharField(max_length=16, choices=Kind)
    declaration = models.TextField()
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name
