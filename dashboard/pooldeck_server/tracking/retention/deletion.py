"""Deletes runs in two steps. `mark` hides them at once, and slices of a background job then `purge` their rows."""

from collections.abc import Collection, Sequence
from datetime import datetime

from pooldeck_server.core import live, locks
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.core.cascades import Cascade
from pooldeck_server.tracking.runs import holds, selectors, signals
from pooldeck_server.tracking.runs.models import AttemptState, DeletedRun, Job, Run, State, Tag
from pooldeck_server.tracking.storage import actions as storage
from pooldeck_server.tracking.storage.models import Blob


def deletable(runs: Collection[Run]) -> set[int]:
    """Return the numbers of the runs that can be deleted. Call this with their locks.

    A lost script can be. An attempt on a node or an engine must first confirm its end: it may still hold GPUs, which
    would otherwise be given to another job.
    """
    over = [run for run in runs if run.is_final or (run.state == State.LOST and run.kind in Run.SELF_REPORTING_KINDS)]
    flows = [run.pk for run in over if run.kind == Run.Kind.METAFLOW]
    on_pools = [run.pk for run in over if run.kind not in Run.SELF_REPORTING_KINDS]
    active = Job.objects.filter(run__in=flows).exclude(stage=Job.Stage.ENDED).values_list("run", flat=True)
    holding = selectors.open_attempts().filter(run__in=on_pools, task__job__isnull=False).values_list("run", flat=True)
    return {run.pk for run in over} - set(active.distinct()) - set(holding.order_by().distinct())


def mark(runs: Collection[Run], now: datetime) -> None:
    """Hide deletable runs, with their locks held. The same transaction must see to it that a job purges them."""
    numbers = [run.pk for run in runs]
    Run.objects.filter(pk__in=numbers).update(deleted_at=now)
    DeletedRun.objects.bulk_create((DeletedRun(uuid=run.uuid) for run in runs), ignore_conflicts=True)
    Tag.objects.filter(run__in=numbers).delete()
    Job.objects.filter(run__in=numbers).exclude(stage=Job.Stage.ENDED, engine_job=None).update(
        stage=Job.Stage.ENDED, engine_job=None, engine_reference=""
    )
    # This revokes their tasks' tokens, and stops the server from watching for their heartbeats.
    selectors.open_attempts().filter(run__in=numbers).update(ended_at=now, state=AttemptState.ENDED)
    selectors.reporting_attempts().filter(run__in=numbers).update(undelivered=0)
    holds.handle_ends(numbers)
    live.changed(live.RUNS, *(live.run_topic(run.uuid) for run in runs))


def purge(job: Slice, numbers: Sequence[int]) -> bool:
    """Remove some rows of up to a few hundred marked runs, and return whether all are gone. Call this in `commit`."""
    locks.hold(Run, numbers)
    marked = list(Run.with_deleted.filter(pk__in=numbers, deleted_at__isnull=False).values_list("pk", flat=True))
    if not marked:
        return True
    cascade = Cascade(
        job.has_time, {Blob: lambda ids: storage.discard_unused(Blob.objects.filter(pk__in=ids), job.now)}
    )
    is_ready = all(answer for _, answer in signals.runs_deleting.send(Run, run_ids=marked, cascade=cascade))
    is_gone = is_ready and cascade.delete(Run, marked)
    job.progress["removed_rows"] = job.progress.get("removed_rows", 0) + cascade.deleted_rows
    return is_gone
