"""Applies a bulk action to a few runs, with a fixed number of statements. The caller holds the runs' locks."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Count

from pooldeck.protocol import limits
from pooldeck_server.core import live
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.audit import recording as audit
from pooldeck_server.tracking.retention import deletion
from pooldeck_server.tracking.runs import actions, selectors
from pooldeck_server.tracking.runs.models import BulkPart, Run, Tag

RUNS_PER_STEP = 100
TAGS_PER_STEP = 500

# This has the reason for each run that was refused, by its number.
Refusals = dict[int, str]


@dataclass(frozen=True)
class Order:
    caller: Caller
    action: str
    tags: Sequence[str]

    @property
    def step_size(self) -> int:
        return min(RUNS_PER_STEP, TAGS_PER_STEP // max(1, len(self.tags)))


def advance(order: Order, part: BulkPart, now: datetime) -> None:
    """Deal with the next of the part's waiting runs. A refusal for one run does not affect the others."""
    numbers, part.waiting = part.waiting[: order.step_size], part.waiting[order.step_size :]
    visible = Run.objects.filter(order.caller.sees("project_id")).select_related("project")
    runs = visible.only("uuid", "kind", "state", "owner", "parent", "project__name").in_bulk(numbers)
    refusals = {number: why for number in numbers if (why := _why_forbidden(order, number, runs.get(number)))}
    if allowed := [run for run in runs.values() if run.pk not in refusals]:
        refusals |= _STEPS[order.action](allowed, order.tags, now)
    deleted = [run for run in allowed if run.pk not in refusals] if order.action == "delete" else []
    for project in {run.project.name for run in deleted}:
        own = ", ".join(str(run.pk) for run in deleted if run.project.name == project)
        audit.record(order.caller, audit.Kind.DELETION, f"Deleted the runs {own}.", project)
    part.done += [number for number in numbers if number not in refusals]
    part.refused += [{"number": number, "detail": refusals[number]} for number in numbers if number in refusals]


def _why_forbidden(order: Order, number: int, run: Run | None) -> str:
    caller = order.caller
    if run is None or not caller.user.is_active:
        return f"There is no run {number} in your projects."
    if order.action in ("tag", "untag"):
        is_allowed = selectors.may_annotate(caller, run)
        return "" if is_allowed else f"Changing run {number} needs the member role in project {run.project.name}."
    if order.action == "delete" and caller.task:
        return "A task's token cannot delete runs. Use your own token."
    if not selectors.may_change(caller, run):
        return f"Only its owner or an admin of project {run.project.name} may {order.action} run {number}."
    return ""


def _tag(runs: list[Run], tags: Sequence[str], now: datetime) -> Refusals:
    others = Tag.objects.filter(run__in=runs).exclude(name__in=tags).values_list("run").order_by()
    full = {number for number, count in others.annotate(Count("pk")) if count + len(tags) > limits.TAGS}
    new = (Tag(run_id=run.pk, name=name) for run in runs if run.pk not in full for name in tags)
    Tag.objects.bulk_create(new, ignore_conflicts=True)
    _announce(runs)
    return {number: f"Run {number} would have over {limits.TAGS} tags. Remove some first." for number in full}


def _untag(runs: list[Run], tags: Sequence[str], now: datetime) -> Refusals:
    Tag.objects.filter(run__in=runs, name__in=tags).delete()
    _announce(runs)
    return {}


def _cancel(runs: list[Run], tags: Sequence[str], now: datetime) -> Refusals:
    cancelled = set(actions.cancel_runs([run.pk for run in runs], now))
    return {run.pk: f"Run {run.pk} has already ended." for run in runs if run.pk not in cancelled}


def _delete(runs: list[Run], tags: Sequence[str], now: datetime) -> Refusals:
    if chosen := deletion.deletable(runs):
        deletion.mark([run for run in runs if run.pk in chosen], now)
    held = (run.pk for run in runs if run.pk not in chosen)
    return {number: f"Run {number} has not ended, or a node still holds it. Cancel it first." for number in held}


def _announce(runs: list[Run]) -> None:
    live.changed(live.RUNS, *(live.run_topic(run.uuid) for run in runs))


_STEPS = {"tag": _tag, "untag": _untag, "cancel": _cancel, "delete": _delete}
ACTIONS = tuple(_STEPS)
