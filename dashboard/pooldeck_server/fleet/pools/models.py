import uuid
from dataclasses import replace
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db import models
from django.utils import timezone
from django.utils.functional import cached_property

from pooldeck.protocol.jobs import DEDICATED, MAX_GPUS, MAX_TIME_SECONDS
from pooldeck.protocol.names import NAME_CHARS
from pooldeck.protocol.units import counted, format_bytes
from pooldeck_server.core import fields
from pooldeck_server.fleet.pools import backends
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role, Secret, User


class Pool(models.Model):
    LOCAL_NAME = "local"
    BASE_IMAGE = "debian:stable-slim"
    # Each numeric setting has a minimum and a maximum.
    RANGES = {
        "grace_seconds": (0, 3600),
        "lease_seconds": (5, 7 * 86400),
        "period_seconds": (2, 30 * 86400),
        "cycle_seconds": (1, 86400),
        "cycle_share_percent": (1, 100),
        "dedicated_gpus": (0, MAX_GPUS),
        "user_gpus": (0, MAX_GPUS),
        "max_time_seconds": (1, MAX_TIME_SECONDS),
        "check_hours": (0, 30 * 24),
        "check_seconds": (1, 600),
        "stop_idle_minutes": (10, 7 * 24 * 60),
    }
    # These settings may be None.
    OPTIONAL = ("dedicated_gpus", "user_gpus", "max_time_seconds", "stop_idle_minutes")

    class Access(models.TextChoices):
        ADMINS = "admins", "Admins only"
        LISTED = "listed", "Admins and listed users"
        MEMBERS = "members", "Members of any project"
        OWNER = "owner", "Its owner only"

    name = fields.CharField(max_length=NAME_CHARS, unique=True)
    backend = fields.CharField(max_length=16, choices=backends.choices, default=backends.AGENTS.name)
    # The UUID labels the pool's jobs in an engine, which other Pooldeck installs may share.
    uuid = models.UUIDField(default=uuid.uuid4, editable=False)
    # The back end's own settings, as its `settings_form` checks them.
    settings = fields.VerbatimJSONField(default=dict)
    # The last report of its engine or Auto Scaling group. `trouble` says why that is unavailable, if it is.
    report = fields.JSONField(default=dict)
    trouble = fields.TextField(blank=True)
    trouble_since = models.DateTimeField(null=True)
    # Jobs run under this user's account on a cluster. The owner then has the rights that admins have in other pools.
    owner = models.ForeignKey(User, models.PROTECT, null=True, related_name="own_pools")
    access = fields.CharField(max_length=16, choices=Access, default=Access.MEMBERS)
    submitters = models.ManyToManyField(User, blank=True, related_name="listed_pools")
    # This is true if a node runs tasks under its agent's own account, where they can read the agent's secrets.
    shares_account = models.BooleanField(default=False)
    # If this is set, a task that names a container image runs without it.
    runs_images_on_host = models.BooleanField(default=False)
    # Baked images are built from `base_image` and pushed to `registry`, such as registry.example.com/team.
    registry = fields.TextField(blank=True)
    base_image = fields.TextField(default=BASE_IMAGE)
    grace_seconds = fields.PositiveIntegerField(default=30)
    lease_seconds = fields.PositiveIntegerField(default=600)
    period_seconds = fields.PositiveIntegerField(default=7200)
    cycle_seconds = fields.PositiveIntegerField(default=90)
    cycle_share_percent = fields.PositiveIntegerField(default=50)
    # All dedicated jobs together may use at most this many GPUs.
    dedicated_gpus = fields.PositiveIntegerField(null=True)
    # All of one user's jobs together may use at most this many.
    user_gpus = fields.PositiveIntegerField(null=True)
    max_time_seconds = fields.PositiveIntegerField(null=True)
    # These set how often and for how long idle GPUs are benchmarked. 0 hours means never.
    check_hours = fields.PositiveIntegerField(default=24)
    check_seconds = fields.PositiveIntegerField(default=10)
    cordons_slow_gpus = models.BooleanField(default=False)
    stop_idle_minutes = fields.PositiveIntegerField(null=True)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name

    @property
    def kind(self) -> backends.Backend:
        return backends.by_name()[self.backend]

    @property
    def is_engine(self) -> bool:
        return self.kind.is_engine

    @property
    def backend_settings(self) -> dict[str, Any]:
        """Return `settings`, with defaults for any that were added after the pool was saved."""
        return {name: field.initial for name, field in self.kind.settings_form.base_fields.items()} | self.settings

    @property
    def server_url(self) -> str:
        return self.settings.get("server_url") or settings.PUBLIC_URL

    @cached_property
    def node_states(self) -> list[bool]:
        """Return whether each node or engine machine is online."""
        machines = [machine["is_ready"] for machine in self.report.get("machines", ())]
        nodes = Node.objects.filter(pool=self, removed_at=None).values_list("connection", "silent")
        return machines + [bool(connection) and not silent for connection, silent in nodes]

    @property
    def has_gpus(self) -> bool:
        return any(shape.gpus and not shape.simulated for shape in self.shapes.all())

    @property
    def has_simulated_gpus(self) -> bool:
        return any(shape.simulated for shape in self.shapes.all())

    @property
    def price(self) -> Decimal | None:
        """Return today's price of a GPU-hour."""
        return next((price.per_gpu_hour for price in reversed(self.prices.all())), None)

    @property
    def support(self) -> backends.Support:
        """Return what the back end supports, without what the engine has reported that it cannot run."""
        support, report = self.kind.support, self.report
        gangs, images = report.get("takes_gangs", True), report.get("takes_images", True)
        return replace(support, gangs=support.gangs and gangs, images=support.images and images)

    @property
    def engine_python(self) -> str:
        """Return the version of Python that an engine's job without an image of its own gets, if that is known."""
        return "" if self.settings.get("image") else self.report.get("python", "")

    @property
    def agent_command(self) -> str:
        return f"pooldeck agent --pool {self.name} {self.kind.agent_option}".strip()

    @property
    def access_choices(self) -> dict[str, str]:
        labels = dict(self.Access.choices)
        if self.owner is None:
            return {value: label for value, label in labels.items() if value != self.Access.OWNER}
        name = self.owner.username
        return {
            "owner": f"Only {name}",
            "listed": f"{name} and listed users",
            "members": f"Members of {name}'s projects",
        }

    @property
    def access_label(self) -> str:
        return self.access_choices[self.access]

    @property
    def why_closed(self) -> str:
        """Say why the pool's jobs cannot be entered, and what it supports in place of that."""
        return (
            f"Pool {self.name} is on {self.kind.label}, where Pooldeck shows logs and readings but cannot reach into a "
            f"job. {self.kind.entry_advice}"
        ).strip()

    def why_unsupported(self, mode: str = DEDICATED, priority: int = 0, nodes: int = 1) -> str:
        """Return why the pool cannot take such a job, or an empty string if it can."""
        support, engine = self.support, self.kind.label
        if mode not in support.modes:
            modes = " or ".join(support.modes)
            return f"Pool {self.name} leaves the order of jobs to {engine}, so it has no {mode} mode. Use {modes}."
        if priority and not support.priorities:
            return f"Pool {self.name} leaves the order of jobs to {engine}, so it has no priorities. Leave that out."
        if nodes > 1 and not self.kind.support.gangs:
            return f"Pool {self.name} is on {engine}, which runs no gangs. Ask for one node."
        if nodes > 1 and not support.gangs:
            instances = "Spot instances or unmanaged ones"
            return f"Pool {self.name} has only {instances}, on which {engine} runs no gangs. Ask for one node."
        return ""

    def is_managed_by(self, user: User) -> bool:
        return user.pk == self.owner_id if self.owner_id else user.is_superuser

    def admits(self, user: User, project_id: int | None = None) -> bool:
        # An owner can read the code and secrets of every job, so the pool serves only projects that show them anyway.
        if self.owner and not (self.owner.is_active and (project_id is None or _may_run_in(self.owner, project_id))):
            return False
        if self.is_managed_by(user) or self.access == self.Access.MEMBERS:
            return user.is_active
        return self.access == self.Access.LISTED and user.is_active and user in self.submitters.all()


def _may_run_in(user: User, project_id: int) -> bool:
    return Caller(user).has_role(project_id, Role.MEMBER)


class LoginAgent(models.Model):
    """The agent on a cluster's login node, which submits a pool's jobs there, and what it last reported."""

    pool = models.OneToOneField(Pool, models.CASCADE, related_name="login_agent")
    credential_digest = fields.CharField(max_length=64, unique=True, null=True, editable=False)
    last_seen_at = models.DateTimeField(null=True)
    # These are the fields of `protocol.login_agents.Report`.
    instance = fields.TextField(blank=True)
    host = fields.TextField(blank=True)
    place = fields.TextField(blank=True)
    trouble = fields.TextField(blank=True)
    jobs = fields.JSONField(default=list)
    cluster = fields.JSONField(default=dict)
    # The agent is told to cancel the jobs with these keys.
    cancelled = fields.JSONField(default=list)

    def __str__(self) -> str:
        return f"The agent of {self.pool}"


class Price(models.Model):
    """The price of a GPU-hour from `set_on` until the next price. A pool's first price also covers earlier days."""

    DIGITS, DECIMALS = 12, 4

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="prices")
    set_on = models.DateField()
    per_gpu_hour = models.DecimalField(max_digits=DIGITS, decimal_places=DECIMALS, null=True)

    class Meta:
        ordering = ["set_on"]
        constraints = [models.UniqueConstraint(fields=["pool", "set_on"], name="one_price_per_day")]


class Quota(models.Model):
    """The maximum number of a pool's GPUs that one project's jobs may use at once."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="quotas")
    project = models.ForeignKey(Project, models.CASCADE, related_name="quotas")
    gpus = fields.PositiveIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["pool", "project"], name="one_quota_per_project")]

    def __str__(self) -> str:
        return f"{counted(self.gpus, 'GPU')} of {self.pool} for {self.project}"


class DefaultPool(models.Model):
    project = models.OneToOneField(Project, models.CASCADE, related_name="default_pool")
    pool = models.ForeignKey(Pool, models.CASCADE, related_name="+")


class NodeShape(models.Model):
    """A kind of node that the pool has. It outlives its nodes, so an empty pool still knows what fits."""

    MAX_CPUS = 100_000
    MAX_MEMORY_BYTES = 2**50

    class Origin(models.TextChoices):
        AGENT = "agent"
        # An engine or an Auto Scaling group reported the shape.
        ENGINE = "engine"
        DECLARED = "declared"

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="shapes")
    origin = fields.CharField(max_length=16, choices=Origin, default=Origin.AGENT)
    instance_type = fields.TextField(blank=True)
    gpus = fields.PositiveIntegerField()
    gpu_model = fields.TextField(blank=True)
    gpu_memory_bytes = models.BigIntegerField(null=True)
    capability = fields.TextField(blank=True)
    simulated = models.BooleanField(default=False)
    cpus = fields.PositiveIntegerField()
    memory_bytes = models.BigIntegerField()
    platform = fields.TextField()
    glibc = fields.TextField(blank=True)
    driver = fields.TextField(blank=True)
    container_engine = fields.TextField(blank=True)
    image_builder = fields.TextField(blank=True)
    most_nodes = fields.PositiveIntegerField(default=1)

    def __str__(self) -> str:
        gpus = [f"{self.gpus} × {self.gpu_model}"] if self.gpus else []
        return ", ".join([*gpus, counted(self.cpus, "CPU"), format_bytes(self.memory_bytes)])

    @property
    def card(self) -> str:
        return self.gpu_model + (f" ({format_bytes(self.gpu_memory_bytes)})" if self.gpu_memory_bytes else "")


class Node(models.Model):
    NOTABLE_SKEW_SECONDS = 5
    REASON_CHARS = 500
    SCALING_IN = "The pool is shrinking."
    # This is the query form of `is_online`.
    ONLINE = models.Q(silent=False) & ~models.Q(connection="")

    class Cordon(models.TextChoices):
        # The node takes no new jobs.
        CORDONED = "cordoned"
        # The node takes no new jobs, and its interruptible jobs are moved away.
        DRAINING = "draining"

    pool = models.ForeignKey(Pool, models.PROTECT, related_name="nodes")
    name = fields.CharField(max_length=NAME_CHARS)
    credential_digest = fields.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now)
    removed_at = models.DateTimeField(null=True)
    # The node is an instance of its pool's Auto Scaling group, and is named by its instance id.
    is_instance = models.BooleanField(default=False)

    # This identifies the open socket, so that closing an old socket does not disconnect its successor.
    connection = fields.CharField(max_length=32, blank=True)
    last_seen_at = models.DateTimeField(default=timezone.now)
    silent = models.BooleanField(default=False)
    heard_since = models.DateTimeField(default=timezone.now)
    cordon = fields.CharField(max_length=16, choices=Cordon, blank=True)
    cordon_reason = fields.TextField(blank=True)
    clock_skew_seconds = models.FloatField(default=0)
    unreadable_messages = models.PositiveBigIntegerField(default=0)
    # The latest heartbeat gives each GPU's utilisation by index, and the UUID of the GPU being checked.
    gpu_activity = fields.JSONField(default=dict)
    checking = fields.TextField(blank=True)

    shape = models.ForeignKey(NodeShape, models.SET_NULL, null=True, related_name="nodes")
    agent_version = fields.TextField(blank=True)
    hostname = fields.TextField(blank=True)
    os = fields.TextField(blank=True)
    platform = fields.TextField(blank=True)
    glibc = fields.TextField(blank=True)
    python = fields.TextField(blank=True)
    cpus = fields.PositiveIntegerField(default=0)
    memory_bytes = models.BigIntegerField(default=0)
    driver = fields.TextField(blank=True)
    cuda = fields.TextField(blank=True)
    gpu_error = fields.TextField(blank=True)
    container_engine = fields.TextField(blank=True)
    image_builder = fields.TextField(blank=True)
    isolated = models.BooleanField(default=False)
    enforced = fields.JSONField(default=list)
    address = fields.TextField(blank=True)
    interfaces = fields.JSONField(default=list)
    home = fields.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["pool", "name"], name="one_node_per_name")]

    def __str__(self) -> str:
        return self.name

    @property
    def is_online(self) -> bool:
        return bool(self.connection) and not self.silent

    @property
    def state(self) -> str:
        return "removed" if self.removed_at else "online" if self.is_online else "offline"

    @cached_property
    def present_gpus(self) -> list["Gpu"]:
        return list(self.gpus.filter(present=True))

    @property
    def has_skewed_clock(self) -> bool:
        return abs(self.clock_skew_seconds) > self.NOTABLE_SKEW_SECONDS


class Gpu(models.Model):
    class Cordon(models.TextChoices):
        AUTOMATIC = "automatic"
        ADMIN = "admin"

    node = models.ForeignKey(Node, models.CASCADE, related_name="gpus")
    uuid = fields.TextField()
    index = fields.PositiveIntegerField()
    model = fields.TextField()
    memory_bytes = models.BigIntegerField(null=True)
    capability = fields.TextField(blank=True)
    power_limit_watts = models.FloatField(null=True)
    simulated = models.BooleanField(default=False)
    # A card that was removed keeps its row, for the attempts that used it.
    present = models.BooleanField(default=True)
    # This describes what the driver sees running on the GPU, whether or not that is a Pooldeck task.
    occupied_by = fields.TextField(blank=True)
    # A cordoned GPU gets no new jobs except benchmarks.
    cordon = fields.CharField(max_length=16, choices=Cordon, blank=True)
    cordon_reason = fields.TextField(blank=True)

    class Meta:
        ordering = ["index"]
        verbose_name = "GPU"
        constraints = [models.UniqueConstraint(fields=["node", "uuid"], name="one_gpu_per_uuid")]

    def __str__(self) -> str:
        return f"GPU {self.index}"


class JoinToken(Secret):
    """A token that lets any number of nodes join one pool until it expires."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="join_tokens")
    created_by = models.ForeignKey(User, models.CASCADE, related_name="+")
    # Tasks can read a token in an instance's user data, so it admits only the group's instances, each once.
    for_instances = models.BooleanField(default=False)


class PoolEvent(models.Model):
    class Level(models.TextChoices):
        INFO = "info"
        WARNING = "warning"

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="events")
    node = models.ForeignKey(Node, models.CASCADE, null=True, related_name="events")
    level = fields.CharField(max_length=16, choices=Level, default=Level.INFO)
    message = fields.TextField()
    at = models.DateTimeField(default=timezone.now)
    is_scaling = models.BooleanField(default=False)
    # This is the id of another system's event, so that the event is recorded only once.
    key = fields.CharField(max_length=64, blank=True)

    class Meta:
        ordering = ["-pk"]
        indexes = [models.Index(fields=["pool", "key"], name="events_by_key")]

    def __str__(self) -> str:
        return self.message
