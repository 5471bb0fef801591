import uuid
from typing import Any

from django.contrib.auth import models as auth
from django.core.validators import RegexValidator
from django.db import models
from django.utils import timezone

from pooldeck.protocol.names import NAME_CHARS, NAME_PATTERN
from pooldeck_server.core import fields

MAX_TOKEN_DAYS = 3650
UNIX_ACCOUNT = RegexValidator(r"\A[\w.@][\w.@$-]{0,63}\Z", "Give the name of a Unix account, such as ada.")


class UserManager(auth.UserManager["User"]):
    def get_by_natural_key(self, username: str | None) -> "User":
        return self.get(username__iexact=username)


def _inherited(name: str) -> dict[str, Any]:
    """Return the arguments of one of Django's own user fields, to declare it again as a field of ours."""
    return getattr(auth.AbstractUser, name).field.deconstruct()[3]


class User(auth.AbstractUser):
    """A person who can sign in. A superuser is an admin of the whole server."""

    username = fields.CharField(**_inherited("username"))
    password = fields.CharField(**_inherited("password"))
    first_name = fields.CharField(**_inherited("first_name"))
    last_name = fields.CharField(**_inherited("last_name"))
    email = fields.EmailField(**_inherited("email"))
    unix_account = fields.CharField(
        max_length=64, blank=True, validators=[UNIX_ACCOUNT], help_text="Isolated nodes run the user's tasks as this."
    )
    is_service = models.BooleanField(default=False, db_default=False, help_text="It has tokens, and never signs in.")

    objects = UserManager()  # type: ignore[misc]


class Role(models.TextChoices):
    """The roles in a project, from the least to the most privileged."""

    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"


class Project(models.Model):
    DEFAULT_NAME = "default"

    uuid = models.UUIDField(default=uuid.uuid4, unique=True, editable=False)
    name = fields.CharField(max_length=NAME_CHARS, unique=True, validators=[RegexValidator(rf"\A{NAME_PATTERN}\Z")])
    created_at = models.DateTimeField(default=timezone.now)
    allows_report_links = models.BooleanField(default=True, db_default=True)

    def __str__(self) -> str:
        return self.name


class Membership(models.Model):
    project = models.ForeignKey(Project, models.CASCADE, related_name="memberships")
    user = models.ForeignKey(User, models.CASCADE, related_name="memberships")
    role = fields.CharField(max_length=16, choices=Role)
    # This is the OpenID issuer whose groups give the role, and take it away again.
    given_by = fields.TextField(blank=True, db_default="", editable=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "user"], name="one_role_per_project")]

    def __str__(self) -> str:
        return f"{self.user} in {self.project}"


class SecretQuerySet(models.QuerySet):
    def valid(self) -> "SecretQuerySet":
        return self.filter(revoked_at=None).exclude(expires_at__lte=timezone.now())


class Secret(models.Model):
    """The base of all tokens. Only the hash is stored, plus the first characters so that people can recognize it."""

    digest = fields.CharField(max_length=64, unique=True, editable=False)
    hint = fields.CharField(max_length=8, editable=False)
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)

    objects = SecretQuerySet.as_manager()

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.hint}…"


class Token(Secret):
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = fields.CharField(max_length=100)
    last_used_at = models.DateTimeField(null=True, blank=True)
    project = models.ForeignKey(Project, models.CASCADE, null=True, blank=True, related_name="+")
    is_read_only = models.BooleanField(default=False, db_default=False)


class SignInLink(Secret):
    """A single-use link that signs a user in. A new password or deactivation also revokes it."""

    user = models.ForeignKey(User, models.CASCADE, related_name="+")


class PasswordAttempt(models.Model):
    """A recent attempt to sign in that has failed or is still being checked."""

    username_digest = fields.CharField(max_length=64, db_index=True)
    address = fields.TextField(db_index=True)
    at = models.DateTimeField(db_index=True)


class SentForm(models.Model):
    """A submitted form, stored so that `idempotency.py` can replay its response if it is sent again."""

    digest = fields.CharField(max_length=64, unique=True)
    sent_at = models.DateTimeField(db_index=True)
    # This is the encrypted response. It is empty while the request runs, and is cleared when it expires.
    answer = fields.TextField(blank=True)
