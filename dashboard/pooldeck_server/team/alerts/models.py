from django.db import models
from django.utils import timezone

from pooldeck_server.core import fields
from pooldeck_server.team.accounts.models import Project, User
from pooldeck_server.team.secrets import cipher


class Kind(models.TextChoices):
    RUN_FAILED = "run_failed", "Run failed"
    RUN_LOST = "run_lost", "Run lost"
    NAN_LOSS = "nan_loss", "NaN loss"
    IDLE_GPUS = "idle_gpus", "Idle GPUs"
    NODE_UNHEALTHY = "node_unhealthy", "Node unhealthy"
    ALIAS_MOVED = "alias_moved", "Alias moved"
    SCRIPT_ALERT = "script_alert", "Script's own alert"


class Recipient(models.Model):
    """An address for alerts. It gets those of its user's runs or, without a user, those of one project or of all."""

    class Channel(models.TextChoices):
        EMAIL = "email", "E-mail"
        WEBHOOK = "webhook", "Webhook"

    channel = fields.CharField(max_length=16, choices=Channel)
    # This is an e-mail address or a webhook's host.
    name = fields.TextField()
    # Anyone who knows a webhook's URL can post to it, so it is a secret.
    encrypted_url = fields.TextField(blank=True, editable=False)
    user = models.ForeignKey(User, models.CASCADE, null=True, related_name="+")
    project = models.ForeignKey(Project, models.CASCADE, null=True, related_name="+")
    kinds = fields.JSONField(default=list)
    # Links in alerts start with this URL, by which the person who added the recipient reached the server.
    server_url = fields.TextField()
    created_at = models.DateTimeField(default=timezone.now)

    quiet_until = models.DateTimeField(default=timezone.now)
    failures = fields.PositiveIntegerField(default=0)
    trouble = fields.TextField(blank=True)
    last_sent_at = models.DateTimeField(null=True)
    tested_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name

    @property
    def title(self) -> str:
        """Return a display name. A webhook's includes its number and, if the URL is long, its last four characters."""
        if self.channel == self.Channel.EMAIL:
            return self.name
        secret_part = (cipher.decrypt(self.encrypted_url) or "").partition(self.name)[2]
        ending = f"/…{secret_part[-4:]}" if len(secret_part) >= 24 else ""
        return f"{self.name}{ending} #{self.pk}"


class Alert(models.Model):
    kind = fields.CharField(max_length=16, choices=Kind)
    # This hash of the alert's subject is used to suppress duplicates.
    key = fields.CharField(max_length=64)
    title = fields.TextField()
    text = fields.TextField()
    # This is the page that the alert links to, relative to the server's URL.
    path = fields.TextField()
    at = models.DateTimeField()
    # A webhook gets this beside the text, for programs to read.
    event = fields.JSONField(null=True)

    class Meta:
        indexes = [models.Index(fields=["key", "at"], name="alerts_by_key")]

    def __str__(self) -> str:
        return self.title


class Delivery(models.Model):
    class State(models.TextChoices):
        WAITING = "waiting"
        SENT = "sent"
        GIVEN_UP = "given_up"

    alert = models.ForeignKey(Alert, models.CASCADE, related_name="deliveries")
    recipient = models.ForeignKey(Recipient, models.CASCADE, related_name="deliveries")
    state = fields.CharField(max_length=16, choices=State, default=State.WAITING, db_index=True)

    class Meta:
        verbose_name_plural = "deliveries"

    def __str__(self) -> str:
        return f"Alert {self.alert_id} for recipient {self.recipient_id}"
