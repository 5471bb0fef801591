from django.db import models

from pooldeck.protocol import limits
from pooldeck_server.core import fields
from pooldeck_server.team.accounts.models import Project, User


class SavedView(models.Model):
    """A named state of the Runs page. Without a project, only its owner sees it."""

    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    project = models.ForeignKey(Project, models.CASCADE, null=True, related_name="+")
    name = fields.CharField(max_length=limits.TITLE_CHARS)
    query = fields.TextField(blank=True)
