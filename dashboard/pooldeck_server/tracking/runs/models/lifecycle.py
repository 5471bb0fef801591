"""Runs, jobs, tasks and attempts. The primary key is the number that people see, and `uuid` is the API's id."""

import uuid
from datetime import datetime, timedelta
from functools import cached_property
from typing import ClassVar

from django.db import models
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck.protocol.jobs import DEDICATED, MODES
from pooldeck_server.core import fields
from pooldeck_server.fleet.environments.models import Build, ImageRole, Lock
from pooldeck_server.fleet.pools.models import Gpu, Node, Pool
from pooldeck_server.team.accounts.models import Project, User
from pooldeck_server.tracking.runs.models.revisions import Revised
from pooldeck_server.tracking.storage.models import Blob


class State(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"


FINAL_STATES = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED})
WAITING_STATES = frozenset({State.QUEUED, State.PAUSED})


class AttemptState(models.TextChoices):
    ASSIGNED = "assigned"
    RUNNING = "running"
    ENDED = "ended"


class Flow(models.Model):
    project = models.ForeignKey(Project, models.PROTECT, related_name="flows")
    name = fields.CharField(max_length=limits.TITLE_CHARS)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "name"], name="one_flow_per_name")]

    def __str__(self) -> str:
        return self.name


class Progress(models.Model):
    """The state fields that runs and tasks share. Only states.py writes them."""

    uuid = models.UUIDField(default=uuid.uuid4, unique=True, editable=False)
    state = fields.CharField(max_length=16, choices=State, default=State.QUEUED, db_index=True)
    # This says why it failed, is lost, is paused, or is waiting for a retry.
    cause = fields.TextField(blank=True)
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


class _Undeleted(models.Manager["Run"]):
    def get_queryset(self) -> models.QuerySet["Run"]:
        return super().get_queryset().filter(deleted_at=None)


class Run(Progress):
    class Kind(models.TextChoices):
        COMMAND = "command"
        BENCHMARK = "benchmark"
        # An experiment is submitted from an `.isc` file.
        EXPERIMENT = "experiment"
        # A script calls `pooldeck.init` outside any pool.
        SCRIPT = "script"
        METAFLOW = "metaflow"
        NOTEBOOK = "notebook"
        # The server itself runs a sweep, whose trials are its child runs.
        SWEEP = "sweep"

    # These runs report from a process of their own, which no pool watches.
    SELF_REPORTING_KINDS = (Kind.SCRIPT, Kind.METAFLOW)
    ONE_JOB_KINDS = (Kind.COMMAND, Kind.EXPERIMENT, Kind.NOTEBOOK)

    project = models.ForeignKey(Project, models.PROTECT, related_name="runs")
    flow = models.ForeignKey(Flow, models.PROTECT, related_name="runs")
    kind = fields.CharField(max_length=16, choices=Kind)
    owner = models.ForeignKey(User, models.PROTECT, related_name="runs")
    # This is the run whose task started this one.
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="children")
    pool = models.ForeignKey(Pool, models.PROTECT, null=True, related_name="runs")
    command = fields.VerbatimJSONField(default=list)
    params = fields.VerbatimJSONField(default=dict)
    code = models.ForeignKey(Blob, models.PROTECT, null=True, related_name="runs")
    locks = models.ManyToManyField(Lock, related_name="runs")
    ended_gpu_seconds = models.FloatField(default=0)
    name = fields.CharField(max_length=limits.TITLE_CHARS, blank=True)
    notes = fields.TextField(blank=True)
    # Warnings tell the owner about problems that did not stop the run.
    warnings = fields.JSONField(default=list)
    # A pool's run stores its submission here, so that it can be rerun.
    request = fields.VerbatimJSONField(null=True)
    rerun_of = models.ForeignKey("self", models.SET_NULL, null=True, related_name="reruns")
    metric_count = fields.IntegerField(default=0)
    artifact_count = fields.IntegerField(default=0)
    artifact_bytes = models.BigIntegerField(default=0)
    artifacts_expired_at = models.DateTimeField(null=True)
    # A deleted run keeps its row until a background job has removed all that refers to it. `objects` leaves it out.
    # A query that reaches runs through another model must leave it out itself.
    deleted_at = models.DateTimeField(null=True)

    objects: ClassVar["models.Manager[Run]"] = _Undeleted()
    with_deleted: ClassVar["models.Manager[Run]"] = models.Manager()

    # `selectors.progress_prefetches` loads these, which `gpu_hours` and `waiting_reason` need.
    open_attempts: list["Attempt"]
    waiting_jobs: list["Job"]

    class Meta:
        indexes = [
            models.Index(fields=["created_at"], name="runs_by_age"),
            models.Index(fields=["flow", "project"], condition=models.Q(deleted_at__isnull=False), name="deleted_runs"),
        ]

    def __str__(self) -> str:
        return f"Run {self.pk}"

    @property
    def title(self) -> str:
        return self.name or self.flow.name

    def is_history(self, now: datetime) -> bool:
        """Return whether it ended so long ago that its end is no news, as for a run that is imported."""
        return self.ended_at is not None and now - self.ended_at > timedelta(days=1)

    @property
    def gpu_hours(self) -> float:
        return (self.ended_gpu_seconds + sum(attempt.gpu_seconds for attempt in self.open_attempts)) / 3600

    @property
    def waiting_reason(self) -> str:
        return self.waiting_jobs[0].waiting_reason if self.waiting_jobs else ""

    @cached_property
    def only_job(self) -> "Job | None":
        """Return the single job of a command, an experiment or a notebook, or None for other kinds of run."""
        return next(iter(self.jobs.all()), None) if self.kind in self.ONE_JOB_KINDS else None

    @cached_property
    def tag_names(self) -> list[str]:
        return [tag.name for tag in self.tags.all()]


class DeletedRun(models.Model):
    """A tombstone, which stops records that arrive late from recreating a deleted run."""

    uuid = models.UUIDField(primary_key=True)


class Hold(models.Model):
    """Keeps the jobs of one submission in the queue. `holds.py` releases them."""

    uuid = models.UUIDField(unique=True)
    # These are the numbers of the runs that must still complete.
    after = fields.JSONField(default=list)
    max_running = fields.PositiveIntegerField(null=True)
    # The end of any of these runs may release a job.
    watched = models.ManyToManyField(Run, related_name="+")


class Job(Revised):
    """A request for compute for a gang of tasks, one on each node. Resource amounts are per task."""

    class Stage(models.TextChoices):
        QUEUED = "queued"
        PLACED = "placed"
        # Its ranks have been told to exit.
        STOPPING = "stopping"
        ENDED = "ended"

    class Stop(models.TextChoices):
        """The reason why the job's latest attempt was stopped."""

        INTERRUPTED = "interrupted"
        FAILED = "gang_failed"
        TIME_LIMIT = "time_limit"
        # Its supervisors could not reach the server.
        CUT_OFF = "lease_expired"

    run = models.ForeignKey(Run, models.CASCADE, related_name="jobs")
    pool = models.ForeignKey(Pool, models.PROTECT, related_name="jobs")
    stage = fields.CharField(max_length=16, choices=Stage, default=Stage.QUEUED)
    created_at = models.DateTimeField(default=timezone.now)

    nodes = fields.PositiveIntegerField(default=1)
    # This is false until the pool has nodes to divide the job among.
    is_sized = models.BooleanField(default=True)
    gpus = fields.PositiveIntegerField(default=0)
    gpu_type = fields.TextField(blank=True)
    millicpus = fields.PositiveIntegerField(default=0)
    memory_bytes = models.BigIntegerField(default=0)
    only_node = models.ForeignKey(Node, models.PROTECT, null=True, related_name="+")
    only_gpu = models.ForeignKey(Gpu, models.PROTECT, null=True, related_name="+")
    mode = fields.CharField(max_length=16, choices=[(mode, mode) for mode in MODES], default=DEDICATED)
    priority = fields.IntegerField(default=0)
    retries = fields.PositiveIntegerField(default=0)
    # This is the time limit that the user asked for. `time_limit_seconds` is what the supervisor enforces.
    time_seconds = fields.PositiveIntegerField(null=True)
    # These are the job's own choices in an engine's queues, by the names in `protocol.jobs.PLACEMENT`.
    placement = fields.JSONField(default=dict)
    # The path may start with `~`. A one-node job without it, such as a benchmark, gets no rank variables either.
    output_path = fields.TextField(blank=True)
    needs_output = models.BooleanField(default=False)
    start_in = fields.TextField(blank=True)
    # The values may be secret, so they are masked before they are shown.
    variables = fields.VerbatimJSONField(default=dict)
    hold = models.ForeignKey(Hold, models.SET_NULL, null=True, related_name="jobs")
    # The job continues in the output folder of the run that its own run repeats.
    resumes = models.BooleanField(default=False)
    # These five fields store a `fleet.environments.compatibility.Software`.
    lock = models.ForeignKey(Lock, models.PROTECT, null=True, related_name="jobs")
    image = fields.TextField(blank=True)
    image_role = fields.CharField(max_length=8, choices=ImageRole, blank=True)
    base_image = fields.TextField(blank=True)
    allows_incompatible = models.BooleanField(default=False)
    # A job that Metaflow retries has no retries of its own, but still needs a lease.
    is_retried_by_flow = models.BooleanField(default=False)

    # These fields set the job's position in the queue. See `compute.scheduling.policy.model.JobState`.
    place_at = models.DateTimeField(default=timezone.now)
    waiting_since = models.DateTimeField(default=timezone.now)
    holding_since = models.DateTimeField(null=True)
    run_seconds = models.FloatField(default=0)
    turn_used_seconds = models.FloatField(default=0)
    waiting_reason = fields.TextField(blank=True)
    not_before = models.DateTimeField(null=True)
    delay_reason = fields.TextField(blank=True)
    retries_used = fields.PositiveIntegerField(default=0)

    # These are set while the job is submitted, or being submitted, to an engine. Each attempt is a new job there.
    engine_job = models.UUIDField(null=True, unique=True)
    engine_reference = fields.TextField(blank=True)
    # This is the id of the latest such job in the engine's own tools. It stays after the end.
    engine_id = fields.TextField(blank=True)
    # This counts how often the engine has preempted the job.
    interruptions = fields.PositiveIntegerField(default=0)

    # These fields describe the latest attempt. Its limits are copied from the pool at the start, and stay fixed.
    attempt_number = fields.PositiveIntegerField(default=0)
    last_nodes = fields.JSONField(default=list)
    started_at = models.DateTimeField(null=True)
    grace_seconds = fields.PositiveIntegerField(default=30)
    time_limit_seconds = fields.PositiveIntegerField(null=True)
    lease_seconds = fields.PositiveIntegerField(null=True)
    master_address = fields.TextField(blank=True)
    master_port = fields.PositiveIntegerField(default=0)
    stop = fields.CharField(max_length=16, choices=Stop, blank=True)
    stop_cause = fields.TextField(blank=True)
    culprit = models.ForeignKey("Attempt", models.SET_NULL, null=True, related_name="+")
    # This is the expanded output path, as rank 0 reported it. Until then it is a guess from the pool's nodes.
    output_folder = fields.TextField(blank=True)
    has_output = models.BooleanField(default=False)

    class Meta:
        # From this index alone, the scheduler sees whether a pool's jobs have changed.
        indexes = [models.Index(fields=["stage", "pool", "revision"], name="jobs_by_stage")]

    def __str__(self) -> str:
        return f"Job {self.pk}"

    @property
    def cpus(self) -> float:
        return self.millicpus / 1000

    @property
    def allowed_seconds(self) -> int | None:
        """Return the job's own time limit, or its pool's cap if that is shorter."""
        return min(filter(None, [self.time_seconds, self.pool.max_time_seconds]), default=None)

    @property
    def engine_key(self) -> str:
        return self.engine_job.hex if self.engine_job else ""

    @property
    def total_gpus(self) -> int:
        return self.gpus * self.nodes

    @property
    def tries_again(self) -> bool:
        """Return whether the job will be queued again once the ranks of its stopped attempt have exited."""
        return self.stage == self.Stage.STOPPING and (
            self.stop in (self.Stop.INTERRUPTED, self.Stop.CUT_OFF)
            or (self.stop == self.Stop.FAILED and self.retries_used < self.retries)
        )


class Task(Progress):
    run = models.ForeignKey(Run, models.CASCADE, related_name="tasks")
    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="tasks")
    name = fields.CharField(max_length=limits.TITLE_CHARS)
    rank = fields.PositiveIntegerField(default=0)
    command = fields.VerbatimJSONField(default=list)
    latest_attempt = models.OneToOneField("Attempt", models.SET_NULL, null=True, related_name="+")
    cancel_requested = models.BooleanField(default=False)
    # The run was resumed without this task, so the task no longer affects the run's state.
    superseded = models.BooleanField(default=False)
    # The leader is the process of a Metaflow run that starts the other tasks. The run takes its state from it alone.
    is_leader = models.BooleanField(default=False)
    # This task logs to a run that another process owns. It does not affect the run's state.
    has_joined = models.BooleanField(default=False)

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.name

    @property
    def waiting_reason(self) -> str:
        return self.job.waiting_reason if self.job and self.state in WAITING_STATES else ""


class Attempt(models.Model):
    """One execution of a task. It reserves resources on its node until it has ended or is released."""

    uuid = models.UUIDField(default=uuid.uuid4, unique=True, editable=False)
    run = models.ForeignKey(Run, models.CASCADE, related_name="attempts")
    task = models.ForeignKey(Task, models.CASCADE, related_name="attempts")
    number = fields.PositiveIntegerField(default=1)
    state = fields.CharField(max_length=16, choices=AttemptState, default=AttemptState.ASSIGNED)

    node = models.ForeignKey(Node, models.PROTECT, null=True, related_name="attempts")
    gpus = models.ManyToManyField(Gpu, related_name="attempts")
    gpu_count = fields.PositiveIntegerField(default=0)
    millicpus = fields.PositiveIntegerField(default=0)
    memory_bytes = models.BigIntegerField(default=0)
    work_dir = fields.TextField(blank=True)
    unix_account = fields.TextField(blank=True)
    facts = fields.VerbatimJSONField(default=dict)
    # This is the latest environment build that the attempt waited for.
    build = models.ForeignKey(Build, models.SET_NULL, null=True, related_name="attempts")
    is_prepared = models.BooleanField(default=False)
    probe = fields.JSONField(null=True)
    # Its processes have exited and its resources are free, but its files are still being uploaded.
    is_released = models.BooleanField(default=False)
    # This counts the files and child runs left on the node at the end. It is reset when they have been delivered.
    undelivered = fields.PositiveIntegerField(default=0)

    # On an engine, these identify the runner that claimed it, and say whether only its end reason is still missing.
    runner_digest = fields.CharField(max_length=64, blank=True, editable=False)
    is_delivered = models.BooleanField(default=False)

    # These replace `node` and `gpus` on an engine and outside any pool.
    host = fields.TextField(blank=True)
    host_gpus = fields.JSONField(default=list)
    last_seen_at = models.DateTimeField(null=True)
    silent = models.BooleanField(default=False)
    first_step = models.BigIntegerField(default=0)

    assigned_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    # This is free text, because a newer agent may know more reasons.
    end_reason = fields.TextField(blank=True)
    exit_code = models.BigIntegerField(null=True)
    signal = fields.TextField(blank=True)
    message = fields.TextField(blank=True)
    stderr_tail = fields.TextField(blank=True)
    # This marks an attempt of a cycle job that ran while other jobs waited. It counts against the cycle jobs' share.
    kept_others_waiting = models.BooleanField(default=False)

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["task", "number"], name="one_attempt_per_number")]
        indexes = [
            models.Index(fields=["node"], condition=models.Q(ended_at=None), name="open_attempts"),
            models.Index(fields=["node", "ended_at"], name="attempts_by_end"),
            models.Index(fields=["ended_at"], condition=models.Q(kept_others_waiting=True), name="contested_attempts"),
        ]

    def __str__(self) -> str:
        return f"Attempt {self.number} of task {self.task_id}"

    @property
    def origin(self) -> datetime:
        """Return the time that the offsets in this attempt's records count from."""
        return self.started_at or self.assigned_at

    @property
    def place(self) -> str:
        return self.node.name if self.node else self.host

    @property
    def title(self) -> str:
        """Return the task's name and machine, such as "rank-1 on node-2"."""
        return " on ".join(filter(None, [self.task.name, self.place]))

    @property
    def has_succeeded(self) -> bool:
        return self.end_reason == "time_limit" or (self.end_reason == "exited" and self.exit_code == 0)

    @property
    def known_until(self) -> datetime:
        reporter = self.node or self
        return self.ended_at or (reporter.silent and reporter.last_seen_at) or timezone.now()

    @property
    def own_gpus(self) -> list[Gpu]:
        return [Gpu(**values) for values in self.host_gpus] or list(self.gpus.all())

    @property
    def duration_seconds(self) -> float | None:
        return max(0.0, (self.known_until - self.started_at).total_seconds()) if self.started_at else None

    @property
    def gpu_seconds(self) -> float:
        return self.gpu_count * (self.duration_seconds or 0)


class StateChange(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="changes")
    state = fields.CharField(max_length=16, choices=State)
    cause = fields.TextField(blank=True)
    at = models.DateTimeField()

    class Meta:
        ordering = ["pk"]
