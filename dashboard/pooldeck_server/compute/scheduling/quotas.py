"""Applies a pool's quotas and its cap on dedicated jobs outside the planner, by the planner's own rule."""

from dataclasses import dataclass

from django.db.models import F, Sum

from pooldeck.protocol.units import counted
from pooldeck_server.compute.scheduling.policy import reasons
from pooldeck_server.compute.scheduling.policy.free_capacity import LASTING, NOW
from pooldeck_server.compute.scheduling.policy.gpu_limits import GpuLimits
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.team.accounts.models import Project
from pooldeck_server.tracking.runs.models import Job
from pooldeck_server.tracking.runs.selectors import reserving_attempts


@dataclass(frozen=True)
class BrokenLimit:
    rule: str
    way_out: str


def broken_limit(pool: Pool, project: Project, mode: str, gpus: int) -> BrokenLimit | None:
    """Return the limit that such a job exceeds even in an empty pool, if there is one."""
    for gpu_limit in _gpu_limits(pool).of(project.pk, mode, gpus):
        if not gpu_limit.never_allows(gpus):
            continue
        most = counted(gpu_limit.gpus, "GPU")
        if gpu_limit.is_of_user:
            return BrokenLimit(f"Pool {pool.name} gives each user at most {most}", "have an admin raise the cap")
        if gpu_limit.is_quota:
            rule = f"Project {project.name} has a quota of {most} in pool {pool.name}"
            return BrokenLimit(rule, "have an admin raise the quota")
        return BrokenLimit(f"Pool {pool.name} gives dedicated jobs at most {most}", "use the interruptible mode")
    return None


class QuotaUsage:
    """Counts how much of a pool's limits its jobs use now, for decisions that will interrupt none of them."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._gpu_limits, self._is_loaded = pool, _gpu_limits(pool), False

    def take(self, job: Job) -> str:
        """Count a job's GPUs as used, or return why it must wait. Call this in the order of the queue."""
        gpus = job.total_gpus
        gpu_limits = self._gpu_limits.of(job.run.project_id, job.mode, gpus, job.run.owner_id)
        if gpu_limits and not self._is_loaded:
            self._load()
        for gpu_limit in gpu_limits:
            # Only an admin can help such a job, so it keeps no room from the others.
            if gpu_limit.never_allows(gpus):
                return reasons.over_limit(gpus, gpu_limit)
        for gpu_limit in gpu_limits:
            if not gpu_limit.allows_now(gpus, is_lasting=True):
                gpu_limit.reserve_for(gpus)
                return reasons.over_limit(gpus, gpu_limit)
        self._use(job.run.project_id, job.mode, job.run.owner_id, gpus)
        return ""

    def _load(self) -> None:
        """A job uses its GPUs from when an engine gets it, or for as long as its attempts hold nodes."""
        if self._pool.is_engine:
            submitted = self._pool.jobs.exclude(engine_job=None).values_list("run__project", "mode", "run__owner")
            totals = list(submitted.annotate(total=Sum(F("gpus") * F("nodes"))))
        else:
            holding = (
                reserving_attempts()
                .filter(node__pool=self._pool)
                .values_list("run__project", "task__job__mode", "run__owner")
            )
            totals = list(holding.annotate(total=Sum("task__job__gpus", default=0)))
        for project, mode, owner, gpus in totals:
            self._use(project, mode, owner, gpus)
        self._is_loaded = True

    def _use(self, project: int, mode: str, owner: int, gpus: int) -> None:
        for gpu_limit in self._gpu_limits.of(project, mode, gpus, owner):
            gpu_limit.use(gpus, NOW, LASTING)


def _gpu_limits(pool: Pool) -> GpuLimits:
    return GpuLimits({quota.project_id: quota.gpus for quota in pool.quotas.all()}, pool.dedicated_gpus, pool.user_gpus)
