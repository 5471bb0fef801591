"""Queues a run again with the code and settings that it had."""

from uuid import UUID

from pooldeck.protocol.tracking import Git
from pooldeck_server.compute.jobs.admission import CommandRequest, submit_command
from pooldeck_server.compute.jobs.benchmark import submit_benchmark
from pooldeck_server.compute.jobs.benchmark_request import BenchmarkRequest
from pooldeck_server.core.errors import Conflict, Forbidden
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs.models import Job, Run


def rerun(caller: Caller, run: Run, id: UUID | None = None, pool: str = "", resume: bool = False) -> Run:
    """Queue the run again as the caller, with the caller's permissions."""
    if run.request is None or run.pool is None:
        raise Conflict(f"Run {run.pk} did not run on a pool, so the server does not have its code. Start it yourself.")
    common = {**run.request, "id": id, "project": run.project.name, "pool": pool or run.pool.name}
    if run.kind == Run.Kind.BENCHMARK and not resume:
        if common["pool"].lower() != run.pool.name:
            common["node"] = ""
        return submit_benchmark(caller, BenchmarkRequest(**common), run)
    if resume:
        common["resumes"] = _job_to_resume(caller, run, common["pool"])
    code_sha256 = run.code.sha256 if run.code else ""
    # Use the task's command, since secrets are masked in the run's.
    command = run.tasks.exclude(job=None).earliest("pk").command
    request = CommandRequest(command, flow=run.flow.name, code_sha256=code_sha256, git=_git_of(run), **common)
    return submit_command(caller, request, run)


def _job_to_resume(caller: Caller, run: Run, pool: str) -> Job:
    job = run.only_job
    if job is None or not job.has_output:
        raise Conflict(
            f"Run {run.pk} has not written to an output folder, so it has no checkpoints. Run it again instead."
        )
    if run.owner_id != caller.user.pk:
        raise Forbidden(f"Only the owner of run {run.pk} may write to its checkpoints. Run it again from the start.")
    if pool.lower() != job.pool.name and job.output_path.startswith("~"):
        raise Conflict(f"The checkpoints of run {run.pk} are on pool {job.pool.name}. Resume it there.")
    return job


def _git_of(run: Run) -> Git | None:
    first = run.provenances.exclude(commit="").first()
    if first is None:
        return None
    return Git(first.commit, first.branch, first.remote, first.diff.text if first.diff else "", first.diff_is_cut)
