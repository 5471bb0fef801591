"""Moves a sweep on: it notes which trials have ended, prunes, starts new ones, and ends the sweep.

One background job does this for each sweep, so no two servers do it at once. A trial's row and its job are made in one
transaction, so a crash neither loses nor doubles it.
"""

import dataclasses
import json
import math
import uuid
from collections.abc import Collection
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Count, Sum

from pooldeck.errors import PooldeckError
from pooldeck.protocol.batch import Ended
from pooldeck.protocol.sweeps import PARAMS_VARIABLE
from pooldeck.protocol.units import counted
from pooldeck_server.automation.sweeps import studies
from pooldeck_server.automation.sweeps.models import Sweep, Trial
from pooldeck_server.compute.jobs import admission, stored_requests
from pooldeck_server.core import live, locks
from pooldeck_server.core.background import jobs
from pooldeck_server.core.background.slices import Slice
from pooldeck_server.core.database import batched
from pooldeck_server.team.alerts import raising
from pooldeck_server.team.alerts.models import Alert, Kind
from pooldeck_server.tracking.runs import actions as runs
from pooldeck_server.tracking.runs import queueing, reports, selectors, states
from pooldeck_server.tracking.runs.models import AttemptState, Run, State, Tag, Task
from pooldeck_server.tracking.series import buckets
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.series.models import Stream

PRUNED_TAG = "pruned"
STARTED_AT_ONCE = 20
# A sweep stops if this many of its first trials fail, or this many in a row later on.
FIRST_CRASHES, LATER_CRASHES = 5, 50
# Events wake the controller. It also looks by itself, for new values and spent hours.
WHILE_PRUNING, OTHERWISE = timedelta(seconds=0.5), timedelta(seconds=5)


def wake(run_ids: Collection[int | None]) -> None:
    for some in batched([number for number in run_ids if number]):
        for number in Sweep.objects.filter(pk__in=some).values_list("pk", flat=True):
            advance.queue(sweep=number)


@jobs.handler("advance-sweep")
def advance(job: Slice) -> None:
    found = Sweep.objects.filter(pk=job.arguments["sweep"], run__deleted_at=None)
    if (sweep := found.select_related("run__owner", "run__project", "run__flow").first()) is None or sweep.run.is_final:
        return
    open_trials = _review(sweep, job.now)
    task = sweep.run.tasks.select_related("latest_attempt").get()
    reason, is_failure, stops_trials = ("", False, True) if task.cancel_requested else _why_over(sweep, open_trials)
    if stops_trials:
        runs.cancel_runs([trial.run_id for trial in open_trials if trial.run_id], job.now)
    if (stops_trials or reason) and not open_trials:
        _end(job, sweep, task, reason, is_failure)
        return
    _show_pause(sweep, task, job.now)
    room = (
        0
        if stops_trials or reason or sweep.is_paused
        else min(sweep.max_parallel - len(open_trials), sweep.trials_left)
    )
    new = studies.ask(sweep, min(room, STARTED_AT_ONCE)) if room > 0 else []
    with job.commit():
        if new:
            _start(sweep, new, job.now)
        # `again` would make the events wait behind this job.
        if room > len(new):
            advance.queue(sweep=sweep.pk)
        elif new or open_trials:
            is_watching = sweep.config.pruning and (new or any(one.run and one.run.started_at for one in open_trials))
            advance.queue(sweep=sweep.pk, at=job.now + (WHILE_PRUNING if is_watching else OTHERWISE))


def _review(sweep: Sweep, now: datetime) -> list[Trial]:
    """Bring the trials up to date with their runs, and return those that have not ended."""
    trials, metric = list(sweep.trials.filter(ended_at=None).order_by("number")), sweep.config.metric
    of_trials = Run.objects.defer("params", "notes", "request").prefetch_related(*selectors.progress_prefetches())
    # The states are read before the metrics, so that a run that has ended has all of its values.
    by_number = of_trials.in_bulk([trial.run_id for trial in trials if trial.run_id])
    summaries = series.summaries(list(by_number.values()), [metric]) if metric else {}
    for trial in trials:
        trial.run = by_number.get(trial.run_id or 0)
        summary = summaries.get(trial.run_id or 0, {}).get(metric)
        if summary and not trial.outcome:
            trial.value = summary["last"] if isinstance(summary["last"], float) else None
            _judge(sweep, trial, summary["count"], now)
        if trial.run is None or (trial.run.is_final and not trial.run.open_attempts) or trial.run.state == State.FAILED:
            _finish(sweep, trial, bool(summary), now)
    return [trial for trial in trials if not trial.ended_at]


def _judge(sweep: Sweep, trial: Trial, count: int, now: datetime) -> None:
    assert trial.run is not None
    steps = [step for step in sweep.config.pruning.steps if step <= count] if sweep.config.pruning else []
    if len(steps) <= trial.rung_count:
        return
    query = buckets.Query(sweep.config.metric, buckets=count + 1)
    rows = buckets.rows_by("run_id", Stream.objects.filter(attempt__run=trial.run.pk), query)[trial.run.pk].rows
    # Ranks share their steps, so there may be fewer rows than values.
    reached = [(step, float(rows.last[step - 1])) for step in steps[trial.rung_count :] if step <= len(rows)]
    if not reached:
        return
    is_pruned = studies.should_prune(
        sweep, trial, [(step, value if math.isfinite(value) else math.nan) for step, value in reached]
    )
    with transaction.atomic():
        if is_pruned and runs.cancel_runs([trial.run.pk], now):
            trial.outcome = Trial.Outcome.PRUNED
            trial.detail = (
                f"It was behind the others after {counted(steps[trial.rung_count - 1], 'value')} of its metric."
            )
            Tag.objects.bulk_create([Tag(run=trial.run, name=PRUNED_TAG)], ignore_conflicts=True)
        trial.save(update_fields=["outcome", "detail", "value", "rung_count", "pruner_notes"])


def _finish(sweep: Sweep, trial: Trial, has_metric: bool, now: datetime) -> None:
    run, metric = trial.run, sweep.config.metric
    if not trial.outcome:
        trial.outcome, trial.detail = (run.state, run.cause[:500]) if run else (Trial.Outcome.CANCELLED, "")
        if trial.outcome == Trial.Outcome.COMPLETED and metric and trial.value is None:
            logged = ", ".join(series.metric_names([trial.run_id or 0])[:8]) or "nothing"
            trial.outcome = Trial.Outcome.FAILED
            trial.detail = (
                f"Its last {metric} is not finite." if has_metric else f"It never logged {metric}. It logged {logged}."
            )
    trial.value = None if trial.outcome == Trial.Outcome.FAILED else trial.value
    trial.ended_at = now
    if run:
        trial.seconds = sum(attempt.duration_seconds or 0 for attempt in run.attempts.filter(task__rank=0))
        trial.gpu_seconds = 3600 * run.gpu_hours
    with transaction.atomic():
        trial.save(update_fields=["outcome", "detail", "value", "ended_at", "seconds", "gpu_seconds"])
        # They are computed at ever wider intervals, since they change ever less.
        if metric and not trial.number % (1 + trial.number // 10):
            weigh_parameters.queue(sweep=sweep.pk, at=now + timedelta(seconds=2))
        live.changed(live.run_topic(sweep.run.uuid))


def used_gpu_hours(sweep: Sweep, open_trials: Collection[Trial]) -> float:
    ended = sweep.trials.aggregate(seconds=Sum("gpu_seconds", default=0))["seconds"] / 3600
    return ended + sum(trial.run.gpu_hours for trial in open_trials if trial.run)


def _why_over(sweep: Sweep, open_trials: list[Trial]) -> tuple[str, bool, bool]:
    """Return why no more trials start, whether that is a failure, and whether the running ones must stop."""
    config, judged = sweep.config, sweep.trials.filter(number__gte=sweep.judged_from)
    if sweep.gpu_hours and used_gpu_hours(sweep, open_trials) >= sweep.gpu_hours:
        return f"It has used its {sweep.gpu_hours:g} GPU-hours.", False, True
    outcomes = dict(judged.exclude(outcome="").values_list("outcome").annotate(Count("pk")))
    failed = judged.filter(outcome=Trial.Outcome.FAILED).order_by("-number")
    is_hopeless = outcomes.keys() == {Trial.Outcome.FAILED} and (
        failed.filter(number__lt=sweep.judged_from + FIRST_CRASHES).count() == FIRST_CRASHES
        or not (open_trials or sweep.trials_left)
    )
    latest = judged.exclude(outcome="").order_by("-number").values_list("outcome", flat=True)[:LATER_CRASHES]
    if is_hopeless or (
        outcomes.get(Trial.Outcome.FAILED, 0) >= LATER_CRASHES and set(latest) == {Trial.Outcome.FAILED}
    ):
        which = "first trials" if is_hopeless else f"last {LATER_CRASHES} trials"
        return f"Its {which} all failed. Run {failed[0].run_id}: {failed[0].detail}", True, False
    best = studies.ranked(sweep).filter(number__gte=sweep.judged_from).first() if config.target is not None else None
    if best and config.sign * (best.value or 0) <= config.sign * (config.target or 0):
        return f"A trial has reached the target of {config.target:g}.", False, False
    return "" if sweep.trials_left else f"It has run its {counted(sweep.trial_count, 'trial')}.", False, False


def _start(sweep: Sweep, trials: list[Trial], now: datetime) -> None:
    """Queue trials with the owner's rights as they are now. If those or the pool no longer allow it, pause."""
    run = sweep.run
    try:
        with transaction.atomic():
            caller, shared = stored_requests.caller_for(run.owner), stored_requests.read(sweep.job)
            project = admission.project_to_run_in(caller, str(run.project.uuid))
            admitted, news = admission.admit_command(caller, project, shared), []
            for trial in trials:
                params = sweep.config.nested(trial.params)
                own = dataclasses.replace(
                    shared,
                    id=uuid.uuid5(run.uuid, str(trial.number)),
                    command=sweep.config.command_for(params, shared.variables),
                    variables={**shared.variables, PARAMS_VARIABLE: json.dumps(params)},
                )
                news.append(dataclasses.replace(admission.new_run(admitted, own), params=params))
            origin = queueing.Origin(project, run.code, shared.git, parent_id=run.pk)
            for trial, started in zip(trials, queueing.queue_runs(caller, origin, news), strict=True):
                trial.run = started
            Trial.objects.bulk_create(trials)
            Sweep.objects.filter(pk=sweep.pk).update(trial_count=trials[-1].number + 1)
    except PooldeckError as refusal:
        Sweep.objects.filter(pk=sweep.pk).update(is_paused=True, reason=f"No trial could start. {refusal}")
        title = f"Sweep {run.pk} ({run.title}) has paused itself"
        alert = Alert(kind=Kind.RUN_FAILED, title=title, text=str(refusal), path=f"/runs/{run.pk}/", at=now)
        raising.about_own_work(alert, run.project_id, run.owner_id, now)
        advance.queue(sweep=sweep.pk)
    live.changed(live.run_topic(run.uuid))


def _show_pause(sweep: Sweep, task: Task, now: datetime) -> None:
    if sweep.is_paused != (task.state == State.PAUSED):
        with transaction.atomic():
            locks.hold(Run, [sweep.pk])
            states.set_paused(task, sweep.is_paused, sweep.reason, now)


def _end(job: Slice, sweep: Sweep, task: Task, reason: str, is_failure: bool) -> None:
    with job.commit():
        locks.hold(Run, [sweep.pk])
        # An `extend` that came meanwhile has queued another look.
        same_limits = Sweep.objects.filter(pk=sweep.pk, max_trials=sweep.max_trials, gpu_hours=sweep.gpu_hours)
        attempt = sweep.run.attempts.select_related("task", "run").latest("pk")
        if attempt.state != AttemptState.ENDED and same_limits.update(reason=reason, is_paused=False):
            elapsed_seconds = max(0.001, (job.now - attempt.origin).total_seconds())
            end = "cancelled" if task.cancel_requested else "exited"
            reports.ended(attempt, Ended(end, elapsed_seconds, int(is_failure), message=reason), job.now)
            weigh_parameters.queue(sweep=sweep.pk)


@jobs.handler("weigh-sweep-parameters", waits=True)
def weigh_parameters(job: Slice) -> None:
    if sweep := Sweep.objects.filter(pk=job.arguments["sweep"]).select_related("run").first():
        found = studies.importances(sweep)
        with job.commit():
            Sweep.objects.filter(pk=sweep.pk).update(importances=found)
            live.changed(live.run_topic(sweep.run.uuid))
