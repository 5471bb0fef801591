"""Records entries, and asks nodes to open them."""

import dataclasses
from collections.abc import Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import transaction

from pooldeck.protocol import entries
from pooldeck.protocol.entries import Enter
from pooldeck.protocol.masking import Masker
from pooldeck_server.compute.entry import selectors
from pooldeck_server.compute.entry.models import ANSWER_TIME, Entry
from pooldeck_server.core import live, locks
from pooldeck_server.core.errors import Conflict, NotFound
from pooldeck_server.fleet.pools.models import LoginAgent, Node
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.runs.models import Attempt, AttemptState, Run


def node_topic(node_id: int) -> str:
    return f"entries/node/{node_id}"


def running_attempts(run: Run) -> list[Attempt]:
    """Return the attempts that can be entered, in the order of their ranks. Raise Conflict if there is none."""
    own = run.attempts.filter(state=AttemptState.RUNNING, is_released=False, task__job__isnull=False)
    found = list(own.select_related("task__job__pool", "node").order_by("task__job", "task__rank"))
    pools = [attempt.task.job.pool for attempt in found if attempt.task.job] or list(filter(None, [run.pool]))
    if pools and not any(pool.support.entry for pool in pools):
        raise Conflict(pools[0].why_closed, "unsupported")
    if not pools:
        raise Conflict(f"Run {run.pk} runs on no pool, so Pooldeck has no way into it.", "unsupported")
    if not found:
        state = "is ending" if run.state == "running" else f"is {run.state}"
        raise Conflict(f"Run {run.pk} {state}, so it has no process to enter.", "not_running")
    return [attempt for attempt in found if attempt.task.job and attempt.task.job.pool.support.entry]


def _choose(run: Run, rank: int | None, task: str) -> Attempt:
    running = running_attempts(run)
    named = [one for one in running if not task or task in (one.task.name, str(one.task.uuid))]
    chosen = [one for one in named if one.task.rank == (rank or 0) or (task and rank is None)]
    if len(chosen) != 1:
        names = ", ".join(one.task.name for one in running[:20])
        raise Conflict(
            f"Choose one of the running tasks of run {run.pk}, with --rank or --task: {names}.", "no_such_task"
        )
    if chosen[0].node and not chosen[0].node.is_online:
        raise Conflict(f"The agent on {chosen[0].place} is not connected. Try again once it is back.", "node_offline")
    return chosen[0]


def new_entry(run: Run, attempt: Attempt, kind: str, now: datetime, **request: Any) -> Entry:
    entry = Entry(run=run, attempt=attempt, kind=kind, created_at=now, port=request.get("port") or None)
    job = attempt.task.job.engine_key if attempt.task.job else ""
    entry.request = dataclasses.asdict(
        Enter(str(entry.uuid), str(attempt.uuid), kind, job=job, host=attempt.host, **request)
    )
    return entry


@transaction.atomic
def enter(
    caller: Caller,
    run: Run,
    now: datetime,
    kind: str,
    rank: int | None = None,
    task: str = "",
    command: Sequence[str] = (),
    **request: Any,
) -> Entry:
    selectors.require_entry(caller, run)
    locks.hold(Run, [run.pk])
    if kind == entries.NOTEBOOK and run.kind != Run.Kind.NOTEBOOK:
        raise NotFound(f"Run {run.pk} is no notebook.")
    entry = new_entry(run, _choose(run, rank, task), kind, now, command=list(command), **request)
    entry.user, entry.command = caller.user, Masker(secrets.values(run.project_id).values()).command(list(command))
    entry.save()
    live.changed(live.run_topic(run.uuid))
    return entry


def attend(caller: Caller, entry_id: UUID, now: datetime) -> Entry | None:
    """Take the user's end of an entry, which only one connection can."""
    own = Entry.objects.filter(uuid=entry_id, user=caller.user, dump=None)
    fresh = own.filter(is_awaited=False, opened_at=None, ended_at=None, created_at__gt=now - ANSWER_TIME)
    return own.select_related("attempt", "run").first() if not caller.task and fresh.update(is_awaited=True) else None


def answer(agent: Node | LoginAgent, entry_id: UUID, now: datetime) -> bool:
    """Take the node's end of an entry."""
    own = list(selectors.awaited_of(agent, now).filter(uuid=entry_id, dump=None).values_list("pk", flat=True))
    return bool(selectors.awaited(now).filter(pk__in=own).update(is_awaited=False, opened_at=now, request=None))


def end(entry: Entry, now: datetime) -> None:
    Entry.objects.filter(pk=entry.pk).update(is_awaited=False, ended_at=now, request=None)
    live.changed(live.run_topic(entry.run.uuid))


def ask_node(entry: Entry) -> None:
    """Tell the attempt's agent, on whichever server it is. An agent on a login node asks by itself."""
    if entry.attempt.node_id:
        live.send(node_topic(entry.attempt.node_id), lambda: entry.request, kind="enter")
