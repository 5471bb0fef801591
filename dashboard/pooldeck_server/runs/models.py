"""The primary key of a run or task is the number that people use; `uuid` is the id that clients make."""

import uuid
from datetime import datetime

from django.db import models
from django.utils import timezone

from pooldeck_server.accounts.models import Project, User
from pooldeck_server.environments.models import Environment
from pooldeck_server.pools.models import Gpu, Node, Pool
from pooldeck_server.storage.models import Blob

NAME_CHARS = 200


class State(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"


FINAL_STATES = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED})


class AttemptState(models.TextChoices):
    ASSIGNED = "assigned"
    RUNNING = "running"
    ENDED = "ended"


class Flow(models.Model):
    project = models.ForeignKey(Project, models.PROTECT, related_name="flows")
    name = models.CharField(max_length=NAME_CHARS)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "name"], name="one_flow_per_name")]

    def __str__(self) -> str:
        return self.name


class Progress(models.Model):
    """What runs and tasks share. Only `states.settle` writes it."""

    uuid = models.UUIDField(default=uuid.uuid4, unique=True, editable=False)
    state = models.CharField(max_length=16, choices=State, default=State.QUEUED, db_index=True)
    # Why it failed or is lost.
    cause = models.TextField(blank=True)
    created_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    class Meta:
        abstract = True

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def duration_seconds(self) -> float | None:
        return ((self.ended_at or timezone.now()) - self.started_at).total_seconds() if self.started_at else None


class Run(Progress):
    class Kind(models.TextChoices):
        COMMAND = "command"
        BENCHMARK = "benchmark"

    project = models.ForeignKey(Project, models.PROTECT, related_name="runs")
    flow = models.ForeignKey(Flow, models.PROTECT, related_name="runs")
    kind = models.CharField(max_length=16, choices=Kind)
    owner = models.ForeignKey(User, models.PROTECT, related_name="runs")
    # The run whose task started this one.
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="children")
    pool = models.ForeignKey(Pool, models.PROTECT, null=True, related_name="runs")
    command = models.JSONField(default=list)
    params = models.JSONField(default=dict)
    code = models.ForeignKey(Blob, models.PROTECT, null=True, related_name="runs")
    environment = models.ForeignKey(Environment, models.PROTECT, null=True, related_name="runs")
    ended_gpu_seconds = models.FloatField(default=0)

    def __str__(self) -> str:
        return f"Run {self.pk}"


class Job(models.Model):
    """A gang of tasks asking for compute. The amounts are each task's."""

    class Stage(models.TextChoices):
        QUEUED = "queued"
        PLACED = "placed"
        WITHDRAWN = "withdrawn"

    run = models.ForeignKey(Run, models.CASCADE, related_name="jobs")
    pool = models.ForeignKey(Pool, models.PROTECT, related_name="jobs")
    stage = models.CharField(max_length=16, choices=Stage, default=Stage.QUEUED, db_index=True)
    gpus = models.PositiveIntegerField(default=0)
    millicpus = models.PositiveIntegerField(default=0)
    memory_bytes = models.BigIntegerField(default=0)
    only_node = models.ForeignKey(Node, models.PROTECT, null=True, related_name="+")
    only_gpu = models.ForeignKey(Gpu, models.PROTECT, null=True, related_name="+")
    waiting_reason = models.TextField(blank=True)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"Job {self.pk}"

    @property
    def cpus(self) -> float:
        return self.millicpus / 1000


class Task(Progress):
    run = models.ForeignKey(Run, models.CASCADE, related_name="tasks")
    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="tasks")
    name = models.CharField(max_length=NAME_CHARS)
    command = models.JSONField(default=list)
    latest_attempt = models.OneToOneField("Attempt", models.SET_NULL, null=True, related_name="+")
    cancel_requested = models.BooleanField(default=False)

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.name

    @property
    def waiting_reason(self) -> str:
        return self.job.waiting_reason if self.job and self.state == State.QUEUED else ""


class Attempt(models.Model):
    """One try at a task. It holds its share of its node until it has ended."""

    uuid = models.UUIDField(default=uuid.uuid4, unique=True, editable=False)
    run = models.ForeignKey(Run, models.CASCADE, related_name="attempts")
    task = models.ForeignKey(Task, models.CASCADE, related_name="attempts")
    number = models.PositiveIntegerField(default=1)
    state = models.CharField(max_length=16, choices=AttemptState, default=AttemptState.ASSIGNED)

    node = models.ForeignKey(Node, models.PROTECT, null=True, related_name="attempts")
    gpus = models.ManyToManyField(Gpu, related_name="attempts")
    gpu_count = models.PositiveIntegerField(default=0)
    millicpus = models.PositiveIntegerField(default=0)
    memory_bytes = models.BigIntegerField(default=0)
    work_dir = models.TextField(blank=True)
    unix_account = models.TextField(blank=True)
    facts = models.JSONField(default=dict)

    assigned_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    # Not a fixed list: a newer agent may know more reasons.
    end_reason = models.TextField(blank=True)
    exit_code = models.BigIntegerField(null=True)
    signal = models.TextField(blank=True)
    message = models.TextField(blank=True)
    stderr_tail = models.TextField(blank=True)

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["task", "number"], name="one_attempt_per_number")]
        indexes = [models.Index(fields=["node"], condition=models.Q(ended_at=None), name="open_attempts")]

    def __str__(self) -> str:
        return f"Attempt {self.number} of task {self.task_id}"

    @property
    def origin(self) -> datetime:
        """The moment from which its records' times count."""
        return self.started_at or self.assigned_at

    @property
    def known_until(self) -> datetime:
        return self.ended_at or (self.node.last_seen_at if self.node and self.node.silent else timezone.now())

    @property
    def duration_seconds(self) -> float | None:
        return max(0.0, (self.known_until - self.started_at).total_seconds()) if self.started_at else None

    @property
    def gpu_seconds(self) -> float:
        return self.gpu_count * (self.duration_seconds or 0)


class StateChange(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="changes")
    state = models.CharField(max_length=16, choices=State)
    cause = models.TextField(blank=True)
    at = models.DateTimeField()

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"Run {self.run_id} became {self.state}"
