"""Tracks which jobs use which nodes and quotas while a plan is made, both now and once stopping jobs have exited."""

from collections.abc import Iterable

from pooldeck.protocol.jobs import CYCLE, DEDICATED, INTERRUPTIBLE
from pooldeck_server.compute.scheduling.policy.free_capacity import LASTING, NOW, SOON, NodeCapacity, NodeFinder, bits
from pooldeck_server.compute.scheduling.policy.gpu_limits import GpuLimit, GpuLimits
from pooldeck_server.compute.scheduling.policy.model import JobState, Placement, Snapshot
from pooldeck_server.compute.scheduling.policy.victims import PlacedJob


class Allocations:
    """The planner's working state. Starting, claiming or releasing a job updates both nodes and GPU limits."""

    def __init__(self, snapshot: Snapshot) -> None:
        rules = snapshot.rules
        self._gpu_limits = GpuLimits(rules.quotas, rules.dedicated_gpus, rules.user_gpus)
        known_cards: dict = {}
        self._named = {state.name: NodeCapacity(state, known_cards) for state in snapshot.nodes}
        self._online = {state.name for state in snapshot.nodes if state.online}
        self.nodes = list(self._named.values())
        # A job is leaving each of these nodes. The dictionary serves as an ordered set.
        self.changing: dict[NodeCapacity, None] = {}
        self.interruptible: list[PlacedJob] = []
        self._cycle_jobs: list[PlacedJob] = []
        for job in snapshot.jobs:
            if job.placements:
                self._enter(job)
        self.finder = NodeFinder(self.nodes)

    def gpu_limits(self, job: JobState) -> tuple[GpuLimit, ...]:
        return self._gpu_limits.of(job.project, job.mode, job.need.gpus, job.owner)

    def is_reachable(self, job: JobState) -> bool:
        return self._online.issuperset([name for name, _ in job.placements])

    def start(self, job: JobState, nodes: Iterable[NodeCapacity]) -> tuple[Placement, ...]:
        is_lasting = job.mode == DEDICATED
        placements = tuple([node.place(job.need, is_lasting) for node in nodes])
        for gpu_limit in self.gpu_limits(job):
            gpu_limit.use(job.need.total_gpus, NOW, LASTING if is_lasting else SOON)
        if job.mode == CYCLE:
            self._cycle_jobs.append(PlacedJob(job, self._bookings(placements)))
        return placements

    def claim(self, job: JobState, nodes: Iterable[NodeCapacity]) -> None:
        """Book resources that are being vacated for this job, so that no other job can take them first."""
        is_lasting = job.mode == DEDICATED
        bookings = [(node, node.claim(job.need, is_lasting)) for node in nodes]
        for gpu_limit in self.gpu_limits(job):
            gpu_limit.use(job.need.total_gpus, SOON, LASTING if is_lasting else SOON)
        if job.mode == CYCLE:
            self._cycle_jobs.append(PlacedJob(job, bookings))

    def release(self, placed: PlacedJob) -> None:
        for node, gpus in placed.bookings:
            node.release(gpus, placed.job.need)
            self.changing[node] = None
        for gpu_limit in self.gpu_limits(placed.job):
            gpu_limit.used_soon -= placed.job.need.gpus * len(placed.bookings)

    def release_cycle_jobs(self) -> bool:
        """Count the cycle jobs as leaving. They end so soon that other jobs wait for them instead of interrupting."""
        for placed in self._cycle_jobs:
            self.release(placed)
        return bool(self._cycle_jobs)

    def _bookings(self, placements: Iterable[Placement]) -> list[tuple[NodeCapacity, int]]:
        return [(self._named[name], bits(gpus)) for name, gpus in placements if name in self._named]

    def _enter(self, job: JobState) -> None:
        bookings = self._bookings(job.placements)
        if job.is_stopping:
            through = NOW
            self.changing.update((node, None) for node, _ in bookings)
        elif job.mode == DEDICATED or not self.is_reachable(job):
            through = LASTING
        else:
            through = SOON
            (self.interruptible if job.mode == INTERRUPTIBLE else self._cycle_jobs).append(PlacedJob(job, bookings))
        for node, gpus in bookings:
            node.occupy(gpus, job.need, through)
        for gpu_limit in self.gpu_limits(job):
            gpu_limit.use(job.need.gpus * len(job.placements), NOW, through)
