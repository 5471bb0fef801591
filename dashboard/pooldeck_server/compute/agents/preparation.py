"""Says what a node must prepare for an attempt, and stores its progress reports on the writer thread."""

from datetime import datetime
from uuid import UUID

from pooldeck.environments.credentials import scrub
from pooldeck.protocol.environments import BUILD_LOG_CHARS, PYPROJECT, BuildReport, Probe
from pooldeck.protocol.messages import Needs
from pooldeck_server.core import live, locks
from pooldeck_server.core.errors import Refused
from pooldeck_server.fleet.environments.models import Build, ImageRole, Lock
from pooldeck_server.tracking.runs import gangs
from pooldeck_server.tracking.runs.models import Attempt, AttemptState, Job, Run

KEPT_BUILDS = 200
NOTEBOOK_PACKAGE = "jupyterlab"
_FACT_CHARS = 2000


def needs_of(job: Job, run: Run) -> Needs | None:
    if run.kind == Run.Kind.BENCHMARK:
        return Needs(any_torch=True)
    helpers = [NOTEBOOK_PACKAGE] if run.kind == Run.Kind.NOTEBOOK else []
    if job.lock is None:
        return Needs(helpers=helpers) if helpers else None
    lock, role = job.lock, job.image_role
    # Metaflow imports this, and a project's own lock may lack it.
    helpers += ["requests"] * (run.kind == Run.Kind.METAFLOW and lock.environment.kind == PYPROJECT)
    return Needs(
        lock_key="" if lock.is_image or role == ImageRole.BAKED else lock.key,
        import_paths=lock.import_paths,
        variables=lock.variables,
        has_torch=lock.is_image or bool(lock.torch.origin),
        image="" if role == ImageRole.IGNORED else job.image,
        base_image=job.base_image,
        lock=lock.pk,
        projects_digest=lock.projects_digest,
        helpers=helpers,
    )


def handle_build_report(attempt: Attempt, report: BuildReport, now: datetime) -> int:
    """Store a build's progress, and return how many characters of its log the server has."""
    job, node = attempt.task.job, attempt.node
    assert job and node
    try:
        identity = {"uuid": UUID(report.id), "node": node, "project_id": attempt.run.project_id, "lock_id": job.lock_id}
        kind, state = Build.Kind(report.kind), Build.State(report.state)
    except ValueError:
        raise Refused("That is no report of a build.") from None
    # Attempts of several runs may wait for one build, and each reports it.
    locks.hold_named(f"builds of {attempt.run.project_id}")
    build, is_new = Build.objects.get_or_create(**identity, defaults={"kind": kind, "started_at": now})
    if build.state == Build.State.RUNNING:
        if 0 <= report.offset <= len(build.log):
            build.log = (build.log + report.text[len(build.log) - report.offset :])[:BUILD_LOG_CHARS]
        build.state, build.error = state, scrub(report.error)[: 10 * _FACT_CHARS]
        build.ended_at = None if state == Build.State.RUNNING else now
        build.save()
    if attempt.state == AttemptState.ASSIGNED:
        Attempt.objects.filter(pk=attempt.pk).update(build=build)
        reason = f"{kind.label if state == Build.State.RUNNING else 'Starting'} on {node.name}."
        if (
            Job.objects.filter(pk=job.pk, stage=Job.Stage.PLACED, started_at=None)
            .exclude(waiting_reason=reason)
            .update(waiting_reason=reason)
        ):
            live.changed(live.RUNS)
    if is_new:
        _clean_up_builds(build)
    if (kind, state) == (Build.Kind.BAKE, Build.State.COMPLETED) and job.image_role == ImageRole.TO_BAKE:
        lock = Lock.objects.get(jobs=job)
        Lock.objects.filter(pk=lock.pk).update(baked_images=list(dict.fromkeys([*lock.baked_images, job.image])))
    live.changed(live.ENVIRONMENTS, live.run_topic(attempt.run.uuid))
    return len(build.log)


def _clean_up_builds(new: Build) -> None:
    """Delete old builds of the same lock, and cancel those that this node's agent left unfinished when it died."""
    others = Build.objects.filter(project=new.project_id, lock=new.lock_id).exclude(pk=new.pk)
    others.filter(node=new.node_id, kind=new.kind, state=Build.State.RUNNING).update(
        state=Build.State.CANCELLED, ended_at=new.started_at
    )
    old = list(others.exclude(state=Build.State.RUNNING).order_by("-pk").values_list("pk", flat=True)[KEPT_BUILDS:])
    Build.objects.filter(pk__in=old[:KEPT_BUILDS]).delete()


def handle_readiness(attempt: Attempt) -> None:
    """Mark a rank as ready. Rank 0 starts last, so that another node's slow build uses no rendezvous or cycle time."""
    Attempt.objects.filter(pk=attempt.pk).update(is_prepared=True)
    ranks = Attempt.objects.filter(run=attempt.run_id, task__job=attempt.task.job_id, number=attempt.number)
    live.changed(*map(live.agent_topic, ranks.filter(task__rank=0).values_list("node_id", flat=True)))


def are_others_prepared(attempt: Attempt) -> bool:
    ranks = Attempt.objects.filter(run=attempt.run_id, task__job=attempt.task.job_id, number=attempt.number)
    return not ranks.filter(is_prepared=False).exclude(pk=attempt.pk).exists()


def handle_probe(attempt: Attempt, probe: Probe) -> None:
    fields = {name: value[:_FACT_CHARS] if isinstance(value, str) else value for name, value in vars(probe).items()}
    Attempt.objects.filter(pk=attempt.pk).update(probe=fields)
    if not probe.gpus and attempt.gpus.filter(simulated=False).exists():
        name = f"torch {fields['torch']}".strip()
        gangs.warn(
            attempt.run_id,
            f"On {attempt.node}, {name} sees no GPU, so it would run on the CPU. {fields['error']}".strip(),
        )
    live.changed(live.run_topic(attempt.run.uuid))
