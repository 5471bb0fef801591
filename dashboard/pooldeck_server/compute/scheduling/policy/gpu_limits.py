"""The one rule for limits on GPUs: a project's quota, and the pool's caps on dedicated jobs and on each user.

The planner uses it directly. Admission, placement and the engines use it through `scheduling/quotas.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from pooldeck.protocol.jobs import DEDICATED
from pooldeck_server.compute.scheduling.policy.free_capacity import LASTING, NOW, SOON


@dataclass
class GpuLimit:
    """One limit, and how much of it is used. Like a node, it keeps room for the first job that waits for it."""

    gpus: int
    is_quota: bool
    # No job is interrupted to make room under a user's cap, since it could only be one of that user's own.
    is_of_user: bool = False
    used_now: int = 0
    # This leaves out the jobs that are being stopped.
    used_soon: int = 0
    # This counts only the jobs that cannot be interrupted.
    used_lasting: int = 0
    # This number of GPUs is kept for waiting jobs. Only a job that can be interrupted may borrow them.
    reserved: int = 0

    def use(self, gpus: int, first: int, last: int) -> None:
        """Add the GPUs to each count from `first` to `last`, in the order NOW, SOON, LASTING."""
        self.used_now += gpus * (first == NOW)
        self.used_soon += gpus * (last >= SOON)
        self.used_lasting += gpus * (last == LASTING)

    def reserve_for(self, gpus: int) -> None:
        """Keep room for a job that has to wait, unless room is already kept for an earlier one."""
        self.reserved = self.reserved or gpus

    def excess(self, gpus: int) -> int:
        """Return by how much these GPUs would exceed the limit, once the stopping jobs have exited."""
        return max(0, self.used_soon + gpus - self.gpus)

    def never_allows(self, gpus: int) -> bool:
        return gpus > self.gpus

    def could_allow(self, gpus: int, is_lasting: bool) -> bool:
        """Return whether the GPUs would fit if every job that can be interrupted were."""
        if self.is_of_user:
            return self.used_soon + self.reserved + gpus <= self.gpus
        return self.used_lasting + self.reserved * is_lasting + gpus <= self.gpus

    def allows_now(self, gpus: int, is_lasting: bool) -> bool:
        return max(self.used_now, self.used_soon) + gpus <= self.gpus and self.could_allow(gpus, is_lasting)


class GpuLimits:
    """All the limits of one pool."""

    def __init__(self, quotas: Mapping[int, int], dedicated_gpus: int | None, user_gpus: int | None = None) -> None:
        self._user_gpus = user_gpus
        self._of_users: dict[int, GpuLimit] = {}
        self._quotas = {project: (GpuLimit(gpus, is_quota=True),) for project, gpus in quotas.items()}
        self._cap = () if dedicated_gpus is None else (GpuLimit(dedicated_gpus, is_quota=False),)
        self._of_dedicated = {project: quota + self._cap for project, quota in self._quotas.items()}

    def of(self, project: int, mode: str, gpus: int, owner: int = 0) -> tuple[GpuLimit, ...]:
        """Return the limits that apply to such a job. None applies to a job without GPUs."""
        if not gpus:
            return ()
        shared = self._of_dedicated.get(project, self._cap) if mode == DEDICATED else self._quotas.get(project, ())
        if self._user_gpus is None:
            return shared
        if owner not in self._of_users:
            self._of_users[owner] = GpuLimit(self._user_gpus, is_quota=False, is_of_user=True)
        return (self._of_users[owner], *shared)
