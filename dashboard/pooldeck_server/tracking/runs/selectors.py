import json
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Case, Count, Expression, F, OuterRef, Prefetch, Q, QuerySet, Subquery, When
from django.db.models.functions import Coalesce
from django.utils import timezone

from pooldeck.protocol.jobs import CYCLE
from pooldeck_server.core.errors import Forbidden, NotFound
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.tracking.runs import fair_share
from pooldeck_server.tracking.runs.models import Attempt, DeletedRun, Flow, Job, Provenance, Run, Task

_UUID_CHARS = 32


def open_attempts() -> QuerySet[Attempt]:
    return Attempt.objects.filter(ended_at=None)


def reserving_attempts() -> QuerySet[Attempt]:
    return open_attempts().filter(is_released=False)


def reporting_attempts() -> QuerySet[Attempt]:
    """Return the attempts whose node may still send records or files."""
    return Attempt.objects.filter(Q(ended_at=None) | Q(undelivered__gt=0))


def progress_prefetches() -> list[Prefetch]:
    """Return the prefetches that `Run.gpu_hours` and `Run.waiting_reason` need."""
    waiting = Job.objects.filter(stage__in=[Job.Stage.QUEUED, Job.Stage.PLACED]).exclude(waiting_reason="")
    return [
        Prefetch("attempts", open_attempts().select_related("node"), to_attr="open_attempts"),
        Prefetch("jobs", waiting.order_by("pk"), to_attr="waiting_jobs"),
    ]


def runs(caller: Caller) -> QuerySet[Run]:
    return (
        Run.objects.filter(caller.sees("project_id"))
        .select_related("project", "flow", "owner", "pool", "code", "parent", "rerun_of")
        .prefetch_related(*progress_prefetches())
        .order_by("-pk")
    )


def by_number_or_id(reference: str) -> Q:
    if reference.isdecimal() and len(reference) < _UUID_CHARS:
        return Q(pk=int(reference))
    try:
        return Q(uuid=UUID(reference))
    except ValueError:
        return Q(pk__in=[])


def bare_run(caller: Caller, reference: str) -> Run:
    """Return a run without its relations, parameters and notes, which is faster than `run`."""
    return get_run_from(Run.objects.filter(caller.sees("project_id")).defer("params", "notes"), reference)


def run(caller: Caller, reference: str) -> Run:
    return get_run_from(runs(caller), reference)


def get_run_from(visible: QuerySet[Run], reference: str) -> Run:
    found = visible.filter(by_number_or_id(reference)).first()
    if found is None:
        refuse_if_deleted(reference)
        raise NotFound(f"There is no run {reference[:40]!r} in your projects. `pooldeck runs` lists them.")
    return found


def tasks(caller: Caller) -> QuerySet[Task]:
    return (
        Task.objects.filter(caller.sees("run__project_id"), run__deleted_at=None)
        .select_related("run__flow", "job__pool", "latest_attempt__node__pool", "latest_attempt__stream")
        .prefetch_related("latest_attempt__gpus")
    )


def task(of_run: Run, reference: str) -> Task:
    """Return the run's task with this name, number or id."""
    found = of_run.tasks.filter(name=reference).first() or of_run.tasks.filter(by_number_or_id(reference)).first()
    if found is None:
        names = ", ".join(of_run.tasks.values_list("name", flat=True)[:8])
        raise NotFound(f"Run {of_run.pk} has no task {reference[:80]!r}. Its tasks: {names}.")
    return found


def attempts(of_run: Run, task_reference: str | None = None, number: int | None = None) -> QuerySet[Attempt]:
    found = of_run.attempts.select_related("task")
    if task_reference:
        found = found.filter(task=task(of_run, task_reference))
    return found.filter(number=number) if number else found


def run_count(owner_field: str) -> Expression:
    """Count the runs of a flow or project. Subtracting the deleted ones lets both counts read only an index."""
    deleted = Run.with_deleted.filter(deleted_at__isnull=False, **{owner_field: OuterRef("pk")}).values(owner_field)
    return Count("runs") - Coalesce(Subquery(deleted.annotate(count=Count("*")).values("count")), 0)


def flows(caller: Caller) -> QuerySet[Flow]:
    latest = Run.objects.filter(flow=OuterRef("pk")).order_by("-pk").values("pk")[:1]
    return (
        Flow.objects.filter(caller.sees("project_id"))
        .select_related("project")
        .annotate(run_count=run_count("flow"), latest_run_number=Subquery(latest))
        .order_by("-latest_run_number")
    )


def queued_jobs() -> QuerySet[Job]:
    """Return the queued jobs of all projects, in queue order."""
    waiting = Job.objects.filter(stage=Job.Stage.QUEUED)
    cycle_first, begun_first = (Case(When(q, then=0), default=1) for q in (Q(mode=CYCLE), Q(turn_used_seconds__gt=0)))
    return waiting.select_related("pool", "run__flow", "run__owner").order_by(
        cycle_first, "-priority", "place_at", begun_first, "run_seconds", "pk"
    )


def queue_of(pool_id: int, now: datetime) -> QuerySet[Job]:
    """Return a pool's queued jobs in the order in which its scheduler considers them, with their owners' shares."""
    waiting, delays = queued_jobs().filter(pool=pool_id), fair_share.delays(pool_id, now)
    if not delays:
        return waiting
    moved = (When(run__owner=owner, then=F("place_at") + timedelta(seconds=delay)) for owner, delay in delays.items())
    cycle_first, priority, _, *rest = waiting.query.order_by
    sits_out = Case(When(place_at__gt=now, turn_used_seconds=0, attempt_number__gt=0, then=1), default=0)
    return waiting.order_by(cycle_first, priority, sits_out, Case(*moved, default=F("place_at")), *rest)


def queue_positions(pool_id: int) -> dict[int, int]:
    in_order = queue_of(pool_id, timezone.now()).values_list("pk", flat=True)
    return {job_id: position for position, job_id in enumerate(in_order, 1)}


def may_change(caller: Caller, of_run: Run) -> bool:
    """Return whether the caller may cancel, log to or delete the run."""
    if caller.task:
        return caller.task.run_id in (of_run.pk, of_run.parent_id)
    return caller.has_role(of_run.project_id, Role.MEMBER if of_run.owner_id == caller.user.pk else Role.ADMIN)


def may_enter(caller: Caller, of_run: Run) -> bool:
    """Return whether the caller may run commands in the run's tasks, and read their stacks."""
    return caller.task is None and may_change(caller, of_run)


def may_annotate(caller: Caller, of_run: Run) -> bool:
    """Return whether the caller may set the run's name, notes and tags."""
    return may_change(caller, of_run) if caller.task else caller.has_role(of_run.project_id, Role.MEMBER)


def require_change(caller: Caller, of_run: Run, verb: str) -> None:
    if not may_change(caller, of_run):
        raise Forbidden(f"Only its owner or an admin of project {of_run.project.name} may {verb} run {of_run.pk}.")


def was_deleted(run_id: UUID) -> bool:
    return DeletedRun.objects.filter(uuid=run_id).exists()


def refuse_if_deleted(reference: str) -> None:
    if len(reference) >= _UUID_CHARS and DeletedRun.objects.filter(by_number_or_id(reference)).exists():
        raise NotFound("That run has been deleted.", "run_deleted")


def packages(of: Provenance | None) -> dict[str, str]:
    return json.loads(of.packages.text) if of and of.packages else {}
