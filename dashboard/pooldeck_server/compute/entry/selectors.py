from datetime import datetime

from django.db.models import Min, Q, QuerySet

from pooldeck.protocol.entries import Enter
from pooldeck.protocol.records import load
from pooldeck_server.compute.entry.models import ANSWER_TIME, Entry, StackDump
from pooldeck_server.core.errors import Forbidden, or_not_found
from pooldeck_server.fleet.pools.models import LoginAgent, Node
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Run


def require_entry(caller: Caller, run: Run) -> None:
    if not runs.may_enter(caller, run):
        raise Forbidden(f"Only its owner or an admin of project {run.project.name} may enter run {run.pk}.")


def entries_of(run: Run) -> QuerySet[Entry]:
    """List the entries of a run, newest first. A stack dump counts once, however many tasks it read."""
    firsts = Entry.objects.filter(run=run, dump__isnull=False).values("dump").annotate(first=Min("pk")).values("first")
    own = Entry.objects.filter(Q(dump=None) | Q(pk__in=firsts), run=run).defer("stacks", "request")
    return own.select_related("user", "attempt__task").order_by("-pk")


def dumps_of(caller: Caller, run: Run) -> QuerySet[StackDump]:
    require_entry(caller, run)
    return run.stack_dumps.select_related("user").order_by("-pk")


def dump(caller: Caller, run: Run, number: int) -> StackDump:
    return or_not_found(dumps_of(caller, run).filter(pk=number).first(), f"Run {run.pk} has no stack dump {number}.")


def awaited(now: datetime) -> QuerySet[Entry]:
    return Entry.objects.filter(is_awaited=True, created_at__gt=now - ANSWER_TIME)


def awaited_of(agent: Node | LoginAgent, now: datetime) -> QuerySet[Entry]:
    own = Q(attempt__node=agent) if isinstance(agent, Node) else Q(attempt__task__job__pool=agent.pool_id)
    return awaited(now).filter(own)


def requests_for(agent: LoginAgent, now: datetime) -> list[Enter]:
    return [load(Enter, request) for request in awaited_of(agent, now).values_list("request", flat=True)]
