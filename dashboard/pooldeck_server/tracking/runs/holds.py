"""Holds jobs in the queue until the runs that they follow have completed, and until their array has room."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from uuid import UUID

from django.db.models import QuerySet

from pooldeck_server.core import live, locks
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.tracking.runs import actions
from pooldeck_server.tracking.runs.models import Hold, Job, Run, State, Task

# A held job is one whose delay never ends, so the planner and the engines need know nothing of holds.
UNTIL_RELEASED = datetime(9000, 1, 1, tzinfo=UTC)
JOBS_PER_SLICE = 100
_NAMED_RUNS = 5


def place(key: UUID, new_jobs: Iterable[Job], after: Sequence[int], max_running: int | None) -> Hold:
    """Hold jobs that are about to be saved. Call this with the locks of the runs in `after`."""
    hold, is_new = Hold.objects.get_or_create(uuid=key, defaults={"after": list(after), "max_running": max_running})
    if is_new:
        hold.watched.set(Run.objects.filter(pk__in=after))
    reason = _reason(hold, hold.after)
    for job in new_jobs:
        job.hold, job.not_before, job.delay_reason, job.waiting_reason = hold, UNTIL_RELEASED, reason, reason
    review.queue(hold=hold.pk)
    return hold


def handle_ends(run_ids: Sequence[int]) -> None:
    """Have the holds looked at again that wait for these runs, which have ended or are being deleted."""
    watching = Hold.watched.through.objects.filter(run__in=run_ids).values_list("hold", flat=True)
    for hold_id in set(watching):
        review.queue(hold=hold_id)


def _reason(hold: Hold, awaited: Sequence[int]) -> str:
    if not awaited:
        return f"Its array runs at most {hold.max_running:,} at once."
    more = f" and {len(awaited) - _NAMED_RUNS:,} more" if len(awaited) > _NAMED_RUNS else ""
    return f"It starts after run{'s' * (len(awaited) > 1)} {', '.join(map(str, awaited[:_NAMED_RUNS]))}{more}."


def _held(hold: Hold) -> QuerySet[Job]:
    return hold.jobs.filter(stage=Job.Stage.QUEUED, not_before=UNTIL_RELEASED).order_by("pk")


@jobs.handler("review-hold")
def review(job: Slice) -> None:
    with job.commit():
        if (hold := Hold.objects.filter(pk=job.arguments["hold"]).first()) is None:
            return
        states = dict(Run.objects.filter(pk__in=hold.after).values_list("pk", "state"))
        # A run that has completed stays satisfied, even if it is then deleted or resumed.
        hold.after = [number for number in hold.after if states.get(number) != State.COMPLETED]
        hold.save(update_fields=["after"])
        words = {State.FAILED: "failed", State.CANCELLED: "was cancelled", None: "was deleted"}
        broken = next((number for number in hold.after if states.get(number) in words), None)
        if broken:
            count = _cancel(hold, f"It was to start after run {broken}, which {words[states.get(broken)]}.", job.now)  # type: ignore[index]
        else:
            if not hold.after and _release(hold):
                # A slice locks runs only once, so the next one explains the rest.
                job.again()
                return
            count = _explain(hold, _reason(hold, hold.after) if _held(hold).exists() else "")
        if count == JOBS_PER_SLICE:
            job.again()


def _take(held: QuerySet[Job], most: int = JOBS_PER_SLICE) -> tuple[QuerySet[Job], list[int]]:
    """Lock some of the held jobs. This is the slice's only lock on runs."""
    chosen = dict(held.values_list("pk", "run")[:most])
    locks.hold(Run, chosen.values())
    return held.filter(pk__in=chosen), list(chosen.values())


def _cancel(hold: Hold, cause: str, now: datetime) -> int:
    some, run_ids = _take(_held(hold))
    some.update(stop_cause=cause)
    actions.stop_tasks(Task.objects.filter(run__in=run_ids), now)
    return len(run_ids)


def _release(hold: Hold) -> int:
    room = JOBS_PER_SLICE
    if hold.max_running:
        released = hold.jobs.exclude(stage=Job.Stage.ENDED).exclude(not_before=UNTIL_RELEASED)
        room = min(room, max(0, hold.max_running - released.count()))
    some, run_ids = _take(_held(hold), room)
    some.update(not_before=None, delay_reason="", waiting_reason="")
    if hold.max_running:
        hold.watched.add(*run_ids)
    live.changed(*([live.JOBS] if run_ids else []))
    return len(run_ids)


def _explain(hold: Hold, reason: str) -> int:
    """Update the jobs' reason, which the scheduler then shows."""
    count = _take(_held(hold).exclude(delay_reason=reason))[0].update(delay_reason=reason)
    live.changed(*([live.JOBS] if count else []))
    return count
