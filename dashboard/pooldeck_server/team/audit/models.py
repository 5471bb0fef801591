from django.db import models
from django.utils import timezone

from pooldeck_server.core import fields


class Event(models.Model):
    """It names things in text, so that it outlives them and needs no lock on them."""

    class Kind(models.TextChoices):
        SIGN_IN = "sign-in", "Sign-ins"
        RIGHTS = "rights", "Users, roles and tokens"
        SECRET = "secret", "Secrets"
        POOL = "pool", "Pools and nodes"
        ALIAS = "alias", "Aliases"
        DELETION = "deletion", "Deletions"

    at = models.DateTimeField(default=timezone.now, db_index=True)
    # This is empty for what the server does by itself, and for a sign-in by an unknown name.
    actor = fields.CharField(max_length=150, blank=True, db_index=True)
    kind = fields.CharField(max_length=16, choices=Kind, db_index=True)
    project = fields.TextField(blank=True)
    text = fields.TextField()
