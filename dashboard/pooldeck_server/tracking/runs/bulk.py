"""Tags, untags, cancels or deletes many runs. The request does the first few, and a background job does the rest."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict

from django.db import transaction
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck.protocol.names import one_line
from pooldeck_server.core import database, live, locks
from pooldeck_server.core.background import jobs, slices
from pooldeck_server.core.background.models import BackgroundJob
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.core.errors import Conflict, Refused
from pooldeck_server.team.accounts.caller import Caller, TaskScope, TokenLimit
from pooldeck_server.tracking.retention import deletion, leftovers
from pooldeck_server.tracking.runs import bulk_progress, bulk_steps, selectors
from pooldeck_server.tracking.runs.bulk_progress import Progress, Stage
from pooldeck_server.tracking.runs.bulk_steps import Order
from pooldeck_server.tracking.runs.models import BulkPart, Run

MAX_RUNS = 100_000
# With this many, one user's jobs cannot crowd out everyone else's turns.
MAX_APPLYING_PER_USER = 10
RUNS_PER_PART = 200
POLL_SECONDS = 0.02
ANNOUNCE_SECONDS = 0.25


def start(caller: Caller, action: str, numbers: Sequence[int], tags: Sequence[str] = ()) -> Progress:
    """Start an action. For a few runs it is applied on return, though a deletion then still has rows to remove."""
    if len(numbers) > MAX_RUNS:
        raise Refused(f"An action takes up to {MAX_RUNS:,} runs at once. Narrow the filter.")
    order = Order(caller.with_roles_loaded(), action, _checked_tags(tags) if action in ("tag", "untag") else [])
    numbers = list(dict.fromkeys(numbers))
    first = BulkPart(waiting=numbers[: order.step_size])
    rest = [BulkPart(waiting=some) for some in database.batched(numbers[order.step_size :], RUNS_PER_PART)]
    if rest and bulk_progress.applying_count(caller) >= MAX_APPLYING_PER_USER:
        raise Conflict(f"You have {MAX_APPLYING_PER_USER} large actions under way. Wait for one of them to end.")
    with transaction.atomic():
        locks.hold(Run, first.waiting)
        bulk_steps.advance(order, first, timezone.now())
        if not rest and not (action == "delete" and first.done):
            return bulk_progress.without_job(action, first)
        job = _do_slice.queue(
            key=bulk_progress.key_prefix(caller) + str(uuid.uuid4()),
            user_id=caller.user.pk,
            action=action,
            tags=order.tags,
            total=len(numbers),
            is_large=bool(rest),
            task=asdict(caller.task) if caller.task else None,
            limit=asdict(caller.limit) if caller.limit else None,
        )
        for part in (first, *rest):
            part.job = job
        BulkPart.objects.bulk_create([first, *rest])
        stage = Stage.APPLYING if rest else Stage.REMOVING
        job.progress = {"stage": stage, "done": len(first.done), "refused": len(first.refused)}
        job.progress["after"] = first.pk if rest else 0
        job.save(update_fields=["progress"])
    return bulk_progress.of(job)


def apply(caller: Caller, action: str, numbers: Sequence[int], tags: Sequence[str] = ()) -> Progress:
    """Start an action, and wait until every run has had it. Meanwhile, this thread does slices too."""
    progress = start(caller, action, numbers, tags)
    while progress.state == Stage.APPLYING:
        assert progress.job_id
        row = BackgroundJob.objects.filter(pk=progress.job_id)
        if one := slices.claim(row, timezone.now()):
            one.run_or_retry_later()
        else:
            database.release_connection()
            time.sleep(POLL_SECONDS)
        progress = bulk_progress.of(row.get())
        if progress.state == Stage.APPLYING and progress.trouble:
            raise Conflict(f"{progress.trouble} Follow it at bulk-actions/{progress.id}/.", "retrying")
    return progress


def stop(caller: Caller, reference: str) -> Progress:
    """Leave unchanged the runs that the action has not reached. A slice that is under way still ends."""
    job = bulk_progress.find_job(caller, reference)
    if job.progress["stage"] == Stage.APPLYING:
        # A slice overwrites the progress, but never the arguments.
        job.arguments["is_stopped"] = True
        job.save(update_fields=["arguments"])
        live.changed(bulk_progress.topic(job.user_id))
    return bulk_progress.of(job)


def delete_one(caller: Caller, run: Run) -> None:
    caller.require_whole_account()
    selectors.require_change(caller, run, "delete")
    if (progress := start(caller, "delete", [run.pk])).refused:
        # Another request may have deleted it just now.
        selectors.refuse_if_deleted(str(run.uuid))
        raise Conflict(progress.refused[0]["detail"])


def _checked_tags(tags: Sequence[str]) -> list[str]:
    names = sorted({one_line(tag) for tag in tags})
    if not names:
        raise Refused("Give a tag.")
    if len(names) > limits.TAGS or not all(0 < len(name) <= limits.TAG_CHARS for name in names):
        raise Refused(f"Give up to {limits.TAGS} tags, each of 1 to {limits.TAG_CHARS} characters.")
    return names


@jobs.handler(bulk_progress.KIND)
def _do_slice(job: Slice) -> None:
    """Go through the parts once to apply the action. A deletion then goes through them again, to purge its runs."""
    progress, stage = job.progress, job.progress["stage"]
    part, *later = job.row.parts.filter(pk__gt=progress["after"])[:2]
    is_stopping = stage == Stage.APPLYING and job.arguments.get("is_stopped", False)
    with job.commit():
        if is_stopping or (_apply_some(job, part) if stage == Stage.APPLYING else _purge_some(job, part)):
            is_last = is_stopping or not later
            progress["after"] = 0 if is_last else part.pk
            if is_last:
                must_purge = stage == Stage.APPLYING and job.arguments["action"] == "delete"
                progress["stage"] = Stage.REMOVING if must_purge else Stage.FINISHED
        if progress["stage"] != Stage.FINISHED:
            job.again()
        elif stage == Stage.REMOVING:
            leftovers.remove.queue()
        if progress["stage"] != stage or abs(job.now.timestamp() - progress.get("announced", 0)) > ANNOUNCE_SECONDS:
            progress["announced"] = job.now.timestamp()
            live.changed(bulk_progress.topic(job.row.user_id))


def _apply_some(job: Slice, part: BulkPart) -> bool:
    # The user is read for each slice, so that an action stops where its user loses the right to it.
    assert job.row.user
    task = job.arguments["task"] and TaskScope(**job.arguments["task"])
    limit = TokenLimit(**job.arguments["limit"]) if job.arguments.get("limit") else None
    order = Order(Caller(job.row.user, task, limit), job.arguments["action"], job.arguments["tags"])
    done, refused = len(part.done), len(part.refused)
    locks.hold(Run, part.waiting)
    bulk_steps.advance(order, part, job.now)
    while part.waiting and job.has_time():
        bulk_steps.advance(order, part, job.now)
    part.save()
    job.progress["done"] += len(part.done) - done
    job.progress["refused"] += len(part.refused) - refused
    return not part.waiting


def _purge_some(job: Slice, part: BulkPart) -> bool:
    if is_gone := deletion.purge(job, part.done):
        job.progress["removed"] = job.progress.get("removed", 0) + len(part.done)
    return is_gone
