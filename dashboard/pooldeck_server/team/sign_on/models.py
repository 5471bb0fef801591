from django.db import models

from pooldeck_server.core import fields
from pooldeck_server.team.accounts.models import User


class Identity(models.Model):
    """A user's account at a provider. Its subject never changes, as a name or an address may."""

    user = models.ForeignKey(User, models.CASCADE, related_name="identities")
    issuer = fields.CharField(max_length=500)
    subject = fields.CharField(max_length=255)
    # The user is an admin because of a group, and stops being one on leaving it.
    has_made_admin = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["issuer", "subject"], name="one_identity_per_subject")]


class TerminalLogin(models.Model):
    """A `pooldeck login` that waits for its user. The terminal has the secret, and the user confirms the code."""

    digest = fields.CharField(max_length=64, unique=True)
    code = fields.CharField(max_length=9, db_index=True)
    machine = fields.CharField(max_length=60)
    address = fields.TextField()
    expires_at = models.DateTimeField()
    user = models.ForeignKey(User, models.CASCADE, null=True, related_name="+")
