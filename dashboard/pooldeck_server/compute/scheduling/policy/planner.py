"""Walks the queue once. Each job starts, claims resources that are being vacated, interrupts others, or waits."""

import math
from collections.abc import Iterator
from functools import cached_property

from pooldeck.protocol.jobs import CYCLE, DEDICATED, INTERRUPTIBLE
from pooldeck_server.compute.scheduling.policy import reasons
from pooldeck_server.compute.scheduling.policy.allocations import Allocations
from pooldeck_server.compute.scheduling.policy.free_capacity import EMPTY, LASTING, NOW, SOON, NodeCapacity, NodeFinder
from pooldeck_server.compute.scheduling.policy.model import Interruption, JobState, Need, Plan, Snapshot, Waiting
from pooldeck_server.compute.scheduling.policy.reservations import Reservations
from pooldeck_server.compute.scheduling.policy.turns import Turns, cycle_share_is_spent
from pooldeck_server.compute.scheduling.policy.victims import PlacedJob, VictimSearch

# This bounds the search for jobs to interrupt. It delays only jobs far down the queue of a very large pool.
MAX_SEARCH_STEPS = 25_000
# This margin keeps rounding from leaving a turn just short of its end.
INSTANT_SECONDS = 0.001


def plan(snapshot: Snapshot) -> Plan:
    return _Planner(snapshot).run()


def _queue_order(job: JobState) -> tuple[int, float, bool, float, int]:
    """Return the queue's sort key. Of two jobs with the same place, the one whose turn was cut short goes first."""
    return -job.priority, job.place, not job.turn_used_seconds, job.run_seconds, job.id


class _Planner:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._now, self._quotas = snapshot, snapshot.now, snapshot.rules.quotas
        self._delays, self._caps_users = snapshot.rules.delays, snapshot.rules.user_gpus is not None
        self._allocations = Allocations(snapshot)
        self._finder = self._allocations.finder
        self._reservations = Reservations(snapshot, self._finder)
        # The length of a turn matters only while some job is having one.
        sharing = snapshot.jobs if self._allocations.interruptible else ()
        interruptible = [job for job in sharing if job.mode == INTERRUPTIBLE and not job.blocked_reason]
        self._turns = Turns(snapshot.rules, interruptible, self._finder.open)
        self._plan = Plan()
        self._steps_left = MAX_SEARCH_STEPS
        # A job's reason to wait also applies to every identical job behind it.
        self._known_waits: dict[tuple[Need, str, int, int, int], Waiting] = {}
        self._obstacles: dict[Need, Waiting] = {}
        self._cycle_job_is_queued = self._cycle_job_is_held_up = self._cycle_jobs_run = False

    def run(self) -> Plan:
        self._drain()
        queue = sorted([job for job in self._snapshot.jobs if job.is_waiting], key=self._fair_order)
        cycle_jobs, is_spent = [job for job in queue if job.mode == CYCLE], cycle_share_is_spent(self._snapshot)
        for job in [] if is_spent else cycle_jobs:
            self._consider(job)
        self._cycle_jobs_run = self._allocations.release_cycle_jobs()
        for job in queue:
            if job.mode != CYCLE:
                self._consider(job)
        over_share = Waiting(reasons.cycle_share(self._snapshot))
        for job in cycle_jobs if is_spent else []:
            if not self._is_blocked(job) and not self._start(job, is_lasting=True):
                self._plan.waits[job.id] = over_share
        self._plan.review_at = min((at for at in self._review_times(queue) if at > self._now), default=math.inf)
        return self._plan

    def _fair_order(self, job: JobState) -> tuple[float, ...]:
        """Order by the owners' shares too. A job that sits out a turn stays behind the others, whoever owns it."""
        if not self._delays:
            return _queue_order(job)
        place = job.place + self._delays.get(job.owner, 0)
        return -job.priority, job.place > self._now, place, not job.turn_used_seconds, job.run_seconds, job.id

    def _drain(self) -> None:
        for placed in self._allocations.interruptible:
            for node, _ in placed.bookings:
                if node.state.draining and placed.job.id not in self._plan.interruptions:
                    self._interrupt(placed, reasons.for_drain(node.state.name))

    def _consider(self, job: JobState) -> None:
        project = job.project if job.project in self._quotas else 0
        like = (job.need, job.mode, job.priority, project, job.owner * self._caps_users)
        if not job.blocked_reason and (answer := self._known_waits.get(like)):
            self._plan.waits[job.id] = answer
            return
        if self._is_blocked(job):
            return
        is_lasting = job.mode == DEDICATED
        if job.mode == CYCLE and self._cycle_job_is_held_up:
            waiting = self._known_waits[like] = Waiting(reasons.EARLIER_CYCLE_JOB)
        elif self._may_start(job) and self._start(job, is_lasting):
            return
        elif claimed := self._claim(job, is_lasting):
            waiting = claimed
        else:
            waiting = self._wait(job, is_lasting)
            if not waiting.has_reservation:
                self._known_waits[like] = waiting
        self._plan.waits[job.id] = waiting
        self._plan.others_wait |= job.mode != CYCLE

    def _is_blocked(self, job: JobState) -> bool:
        """Return whether the job could not start even on an empty pool. Such a job does not hold up any other."""
        waiting = Waiting(job.blocked_reason) if job.blocked_reason else self._obstacle(job.need)
        for gpu_limit in self._allocations.gpu_limits(job):
            if gpu_limit.never_allows(job.need.total_gpus):
                waiting = Waiting(reasons.over_limit(job.need.total_gpus, gpu_limit))
        if waiting.reason:
            self._plan.waits[job.id] = waiting
        return bool(waiting.reason) or bool(job.placements and not self._allocations.is_reachable(job))

    def _obstacle(self, need: Need) -> Waiting:
        if (waiting := self._obstacles.get(need)) is None:
            is_possible = self._finder.have(EMPTY, need)
            reason = "" if is_possible else reasons.obstacle(need, self._allocations.nodes)
            waiting = self._obstacles[need] = Waiting(reason)
        return waiting

    def _may_start(self, job: JobState) -> bool:
        return not job.placements and not (job.is_paused and self._cycle_job_is_queued)

    def _start(self, job: JobState, is_lasting: bool) -> bool:
        for gpu_limit in self._allocations.gpu_limits(job):
            if not gpu_limit.allows_now(job.need.total_gpus, is_lasting):
                return False
        if nodes := self._finder.choose(job.need, is_lasting, job.last_nodes):
            self._plan.starts[job.id] = self._allocations.start(job, nodes)
        return bool(nodes)

    def _claim(self, job: JobState, is_lasting: bool) -> Waiting | None:
        """Claim resources that are being vacated, interrupting jobs if needed. Return None if that is not possible."""
        need, gpu_limits = job.need, self._allocations.gpu_limits(job)
        if self._steps_left <= 0 or not all(one.could_allow(need.total_gpus, is_lasting) for one in gpu_limits):
            return None
        if not self._finder.have(LASTING, need, is_lasting):
            return None
        gpus = need.gpus
        # Most of these nodes have been claimed already, which the count of their GPUs shows most quickly.
        changing = [node for node in self._allocations.changing if node.free[SOON].gpus.bit_count() >= gpus]
        ready = [n for n in changing if n.fits(n.free[SOON], need, is_lasting) and NodeFinder.is_eligible(n, need)]
        ready += self._finder.fitting(NOW, need, is_lasting)
        search = VictimSearch(
            job, is_lasting, ready, max((one.excess(need.total_gpus) for one in gpu_limits), default=0)
        )
        victims = [] if search.succeeds else self._find_victims(job, search)
        self._steps_left -= len(self._allocations.changing) // 2 + search.steps
        if victims is None:
            return None
        for victim in victims:
            self._interrupt(victim, self._cause(job, victim.job), job.id)
        self._allocations.claim(job, sorted(search.ready, key=lambda node: self._preference(node, job))[: need.nodes])
        if job.mode == CYCLE:
            self._cycle_job_is_queued = True
        elif job.is_paused and self._cycle_job_is_queued:
            return Waiting(reasons.CYCLE_JOBS_QUEUED)
        elif self._cycle_jobs_run and not victims:
            return Waiting(reasons.CYCLE_JOB_RUNS)
        return Waiting(reasons.EXITS)

    @staticmethod
    def _preference(node: NodeCapacity, job: JobState) -> tuple[bool, tuple[int, ...]]:
        return node.state.name not in job.last_nodes, node.tightness(SOON)

    def _find_victims(self, job: JobState, search: VictimSearch) -> list[PlacedJob] | None:
        if job.mode == CYCLE:
            return search.fewest([one for one in self._smallest_first if one.job.id not in self._plan.interruptions])
        # A job that is still being interrupted must not interrupt another.
        return None if job.placements else search.in_order(self._interruptible_by(job))

    @cached_property
    def _smallest_first(self) -> list[PlacedJob]:
        return sorted(self._most_served_first, key=lambda one: (one.job.priority, one.job.need.total_gpus))

    @cached_property
    def _most_served_first(self) -> list[PlacedJob]:
        return sorted(
            self._allocations.interruptible, key=lambda one: (one.job.priority, -one.job.run_seconds_at(self._now))
        )

    @cached_property
    def _had_their_turn(self) -> set[int]:
        jobs = (placed.job for placed in self._allocations.interruptible)
        return {job.id for job in jobs if job.turn_seconds_at(self._now + INSTANT_SECONDS) >= self._turns.seconds(job)}

    def _interruptible_by(self, job: JobState) -> Iterator[PlacedJob]:
        # A job that has just had its turn skips the next one. Otherwise two jobs would do nothing but swap.
        skips_turn, place = job.place > self._now, _queue_order(job)
        for count, placed in enumerate(self._most_served_first):
            other = placed.job
            self._steps_left -= not count % 4
            if other.priority > job.priority or (other.priority == job.priority and skips_turn):
                return
            if other.id not in self._plan.interruptions and (
                other.priority < job.priority
                or other.id in self._had_their_turn
                or (
                    other.placed_at >= job.waiting_since
                    # Shares change as jobs run, which by itself is no reason to interrupt one.
                    and _queue_order(other) > place
                    and self._fair_order(other) > self._fair_order(job)
                )
            ):
                yield placed

    def _cause(self, job: JobState, victim: JobState) -> str:
        if job.mode == CYCLE:
            return reasons.FOR_CYCLE_JOB
        if job.priority > victim.priority:
            return reasons.FOR_PRIORITY
        return reasons.TURN_IS_OVER if victim.id in self._had_their_turn else reasons.FOR_EARLIER_JOB

    def _interrupt(self, placed: PlacedJob, cause: str, for_job: int | None = None) -> None:
        job = placed.job
        if job.id in self._had_their_turn:
            self._plan.interruptions[job.id] = Interruption(cause, self._now + self._turns.seconds(job), 0.0, for_job)
        else:
            self._plan.interruptions[job.id] = Interruption(cause, job.place, job.turn_seconds_at(self._now), for_job)
        self._allocations.release(placed)
        self._plan.others_wait = True

    def _wait(self, job: JobState, is_lasting: bool) -> Waiting:
        need, gpu_limits = job.need, self._allocations.gpu_limits(job)
        for gpu_limit in gpu_limits:
            if not gpu_limit.could_allow(need.total_gpus, is_lasting):
                gpu_limit.reserve_for(need.total_gpus)
                return Waiting(reasons.over_limit(job.need.total_gpus, gpu_limit))
        # This is true if only interruptible jobs and jobs that end soon are in the way.
        is_near = self._finder.have(LASTING, need, is_lasting)
        reserved = self._reservations.reserve(job)
        for gpu_limit in gpu_limits if reserved else []:
            gpu_limit.reserved += need.total_gpus
        if is_near and job.mode == CYCLE:
            self._cycle_job_is_queued = self._cycle_job_is_held_up = True
            return Waiting(reasons.CYCLE_JOB_RUNS, bool(reserved))
        if is_near:
            full = [reasons.over_limit(job.need.total_gpus, one) for one in gpu_limits if one.excess(need.total_gpus)]
            return Waiting(" ".join([*full, reasons.NEXT_TURN if reserved else reasons.LATER_TURN]), bool(reserved))
        if len(free := self._finder.fitting(NOW, need)) == need.nodes and (kept := [r for r in free if r.reserved]):
            return Waiting(reasons.reserved_for_another(kept[0]), bool(reserved))
        return Waiting(reasons.shortage(need, reserved) if reserved else reasons.behind_others(need), bool(reserved))

    def _review_times(self, queue: list[JobState]) -> Iterator[float]:
        if not self._plan.waits and not self._plan.interruptions:
            return
        rules = self._snapshot.rules
        yield rules.period_start(self._now) + rules.period_seconds
        yield from [job.place for job in queue if job.place > self._now]
        for job, _ in self._allocations.interruptible:
            yield self._now + self._turns.seconds(job) - job.turn_seconds_at(self._now)
