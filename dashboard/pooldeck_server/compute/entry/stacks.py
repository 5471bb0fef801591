"""Takes a dump of all of a run's stacks, when a user asks or when its GPUs have become idle."""

import dataclasses
from collections.abc import Sequence
from datetime import datetime, timedelta
from uuid import UUID

from django.db import transaction

from pooldeck.protocol import entries
from pooldeck.protocol.entries import Stacks
from pooldeck.protocol.records import load
from pooldeck_server.compute.entry import actions, grouping, selectors
from pooldeck_server.compute.entry.models import ANSWER_TIME, Entry, StackDump
from pooldeck_server.core import live, locks
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.core.errors import Conflict, NotFound
from pooldeck_server.fleet.pools.models import LoginAgent, Node
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import User
from pooldeck_server.tracking.findings.models import Finding
from pooldeck_server.tracking.runs.models import Attempt, Job, Run

# The ranks of a gang are found idle one by one, within minutes. They share one dump.
SHARED_FOR = timedelta(minutes=10)
KEPT_DUMPS = 20
_NO_ANSWER = Stacks(error="Its agent did not answer. It may be disconnected, or too old for this.")
_DROPPED = Stacks(error=f"Only the stacks of a run's latest {KEPT_DUMPS} dumps are kept.")


@transaction.atomic
def take(caller: Caller, run: Run, now: datetime) -> StackDump:
    """Begin a dump. If the user has one under way, return that."""
    selectors.require_entry(caller, run)
    locks.hold(Run, [run.pk])
    under_way = run.stack_dumps.filter(user=caller.user, is_complete=False).first()
    return under_way or _begin(run, actions.running_attempts(run), caller.user, now)


def handle_idle(job: Job, now: datetime) -> None:
    """Call this with the run's lock, once the finding is saved."""
    run = job.run
    if not job.pool.support.entry or run.kind in (Run.Kind.NOTEBOOK, Run.Kind.BENCHMARK):
        return
    recent = run.stack_dumps.filter(user=None, created_at__gt=max(now - SHARED_FOR, job.started_at or now))
    if dump := recent.filter(entries__attempt__task__job=job).first():
        _add_to_findings(dump)
        return
    try:
        _begin(run, [one for one in actions.running_attempts(run) if one.task.job_id == job.pk], None, now)
    except Conflict:
        return


def _begin(run: Run, attempts: Sequence[Attempt], user: User | None, now: datetime) -> StackDump:
    dump = StackDump.objects.create(run=run, user=user, created_at=now)
    parts = [actions.new_entry(run, attempt, entries.STACKS, now) for attempt in attempts]
    for entry in parts:
        entry.user, entry.dump, entry.is_awaited = user, dump, True
        if entry.attempt.node and not entry.attempt.node.is_online:
            entry.is_awaited, entry.stacks = False, dataclasses.asdict(_NO_ANSWER)
    Entry.objects.bulk_create(parts)
    old = list(run.stack_dumps.order_by("-pk").values_list("pk", flat=True)[KEPT_DUMPS : KEPT_DUMPS + 1])
    Entry.objects.filter(dump__in=old).update(stacks=dataclasses.asdict(_DROPPED))
    collect.queue(dump=dump.pk)
    live.changed(live.run_topic(run.uuid))
    return dump


@transaction.atomic
def handle_report(agent: Node | LoginAgent, entry_id: UUID, report: Stacks, now: datetime) -> None:
    entry = selectors.awaited_of(agent, now).filter(uuid=entry_id, dump__isnull=False).first()
    if entry is None:
        raise NotFound("The server no longer waits for those stacks.")
    locks.hold(Run, [entry.run_id])
    done = {"is_awaited": False, "request": None, "opened_at": now, "ended_at": now}
    Entry.objects.filter(pk=entry.pk).update(stacks=dataclasses.asdict(report), **done)
    if not Entry.objects.filter(dump=entry.dump_id, is_awaited=True).exists():
        collect.queue(dump=entry.dump_id, key=f"{entry.dump_id} answered")


def analysis_of(dump: StackDump) -> grouping.Analysis:
    parts = dump.entries.select_related("attempt__task", "attempt__node").order_by("pk")
    return grouping.analyse(
        [
            grouping.TaskStacks(
                one.attempt.task.name,
                one.attempt.task.rank,
                one.attempt.place,
                load(Stacks, one.stacks) if one.stacks else _NO_ANSWER,
            )
            for one in parts
        ]
    )


@jobs.handler("collect-stacks")
def collect(job: Slice) -> None:
    dump = StackDump.objects.filter(pk=job.arguments["dump"], is_complete=False).select_related("run").first()
    if dump is None:
        return
    awaited = list(dump.entries.filter(is_awaited=True).select_related("attempt"))
    if awaited and job.now < dump.created_at + ANSWER_TIME:
        for entry in awaited:
            actions.ask_node(entry)
        job.again(job.now + timedelta(seconds=1))
        return
    dump.summary, dump.is_complete = analysis_of(dump).summary, True
    with job.commit():
        locks.hold(Run, [dump.run_id])
        StackDump.objects.filter(pk=dump.pk).update(summary=dump.summary, is_complete=True)
        dump.entries.filter(is_awaited=True).update(is_awaited=False, request=None)
        if dump.user_id is None:
            _add_to_findings(dump)
        live.changed(live.run_topic(dump.run.uuid))


def _add_to_findings(dump: StackDump) -> None:
    idle = Finding.objects.filter(attempt__in=dump.entries.values("attempt"), kind=Finding.Kind.IDLE)
    idle.update(stacks=dump.summary, stack_dump=dump.pk)
