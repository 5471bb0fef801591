"""Applies the rules to an attempt's new readings and acts on the findings. Call these inside a transaction."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from django.db.models import QuerySet

from pooldeck.protocol.batch import Column
from pooldeck.protocol.units import format_rough
from pooldeck_server.core import live
from pooldeck_server.team.alerts import raising
from pooldeck_server.team.alerts.models import Kind as AlertKind
from pooldeck_server.tracking.findings import rules, thresholds
from pooldeck_server.tracking.findings.models import Finding, Watch
from pooldeck_server.tracking.findings.readings import GpuHistory, GpuReadings, GpuSnapshot, Pace, ReadingsByGpu
from pooldeck_server.tracking.runs import gangs, signals
from pooldeck_server.tracking.runs.models import Attempt, Job, Run

# Older readings, such as those delivered after an outage, neither raise alerts nor stop jobs.
FRESH = timedelta(minutes=3)
COMPARED_RANKS = 16
_LOSS = re.compile("loss", re.IGNORECASE)
# Metrics with these words in their names are often infinite by design.
_NOT_A_LOSS = re.compile("scale|best|lowest|(?<![a-z])min(?![a-z])", re.IGNORECASE)


def review(attempt: Attempt, by_gpu: ReadingsByGpu, moments: Sequence[float], now: datetime) -> None:
    """Evaluate the rules at each of `moments` after the first, which is the time of the previous review.

    The readings must start one window before that.
    """
    watch = Watch.objects.filter(attempt=attempt).first() or Watch(attempt=attempt)
    watch.as_of = attempt.origin + timedelta(seconds=moments[-1])
    job = Job.objects.filter(tasks=attempt.task_id).select_related("pool").first()
    cards, gang = attempt.own_gpus, _paces_of_others(attempt, job, watch.as_of)
    pasts = {card.index: GpuHistory(**watch.pasts.get(str(card.index), {})) for card in cards}
    known = {finding.kind: finding for finding in attempt.findings.exclude(kind=Finding.Kind.NAN_LOSS)}
    seen: set[str] = set()
    for before, moment in itertools.pairwise(moments):
        gpus, is_last = [], moment == moments[-1]
        for card in cards:
            readings = by_gpu.get(card.index, GpuReadings())
            past = pasts[card.index] = pasts[card.index].after(readings.between(before, moment))
            window = readings.between(moment - thresholds.WINDOW_SECONDS, moment)
            terms = (bool(attempt.gpu_count), is_last and attempt.has_succeeded)
            gpus.append(GpuSnapshot(card.index, card.model, card.memory_bytes, moment, window, past, *terms))
        current = rules.find(gpus, gang if is_last else ())
        for found in current:
            at = attempt.origin + timedelta(seconds=moment)
            finding = known.setdefault(found.kind, Finding(run_id=attempt.run_id, attempt=attempt, first_at=at))
            finding.kind, finding.gpus, finding.message, finding.last_at = found.kind, found.gpus, found.sentence, at
            seen.add(found.kind)

    watch.pasts = {str(index): vars(past) for index, past in pasts.items()}
    watch.paces = [vars(gpu.pace) for gpu in gpus if gpu.pace]
    watch.idle_seconds = min((past.idle_seconds(moments[-1]) for past in pasts.values()), default=0)
    watch.save()
    are_current = {found.kind for found in current}
    was_idle = any(one.pk and one.is_current for one in known.values() if one.kind == Finding.Kind.IDLE)
    _save_findings(attempt, known, seen, are_current, pasts)
    if attempt.ended_at is None and watch.as_of > now - FRESH:
        for kind in sorted(are_current & {Finding.Kind.UNUSED, Finding.Kind.IDLE}):
            raising.about_run(AlertKind.IDLE_GPUS, attempt.run, f"{attempt.title}: {known[kind].message}", now)
        if job and Finding.Kind.IDLE in are_current and not was_idle:
            signals.gpus_went_idle.send(Attempt, attempt=attempt, job=job, now=now)
        # A notebook's GPUs wait while its user thinks. It has a rule of its own.
        if job and attempt.run.kind != Run.Kind.NOTEBOOK:
            _stop_if_idle(job, watch, now)


def _save_findings(
    attempt: Attempt, known: dict[str, Finding], seen: set[str], are_current: set[str], pasts: Mapping[int, GpuHistory]
) -> None:
    """Save what a review found, and notify viewers. `seen` has the kinds that matched at any of its moments."""
    were_current = {kind for kind, finding in known.items() if finding.pk and finding.is_current}
    is_withdrawn = _withdraw_unused(known, pasts)
    for kind in (seen | were_current) & known.keys():
        known[kind].is_current = kind in are_current
        known[kind].save()
    if seen or were_current or is_withdrawn:
        live.changed(live.run_topic(attempt.run.uuid))
    if seen != were_current or are_current != were_current or is_withdrawn:
        live.changed(live.RUNS)


def _withdraw_unused(known: dict[str, Finding], pasts: Mapping[int, GpuHistory]) -> bool:
    """Delete an "unused" finding once its GPU has been used, since it was only a slow start. Return whether it was."""
    finding = known.get(Finding.Kind.UNUSED)
    if finding is None or any(pasts[index].is_untouched for index in finding.gpus if index in pasts):
        return False
    Finding.objects.filter(pk=known.pop(Finding.Kind.UNUSED).pk).delete()
    return True


def _fresh_watches(job: Job, moment: datetime) -> QuerySet[Watch]:
    return Watch.objects.filter(attempt__in=gangs.open_ranks(job), as_of__range=(moment - FRESH, moment + FRESH))


def _paces_of_others(attempt: Attempt, job: Job | None, moment: datetime) -> list[Pace]:
    if job is None or job.nodes == 1 or attempt.number != job.attempt_number:
        return []
    others = _fresh_watches(job, moment).exclude(attempt=attempt).order_by("pk")[:COMPARED_RANKS]
    return [Pace(**pace) for paces in others.values_list("paces", flat=True) for pace in paces]


def _stop_if_idle(job: Job, watch: Watch, now: datetime) -> None:
    seconds = 60 * (job.pool.stop_idle_minutes or math.inf)
    if job.stage != Job.Stage.PLACED or watch.idle_seconds < seconds:
        return
    idle_ranks = _fresh_watches(job, now).filter(idle_seconds__gte=seconds)
    if not gangs.open_ranks(job).exclude(pk__in=idle_ranks.values("attempt")).exists():
        # The job is not retried, because a retry would leave the GPUs idle again.
        job.retries = job.retries_used
        cause = f"Pool {job.pool} stops a job whose GPUs have all been idle for {format_rough(seconds)}"
        gangs.fail(job, f"{cause}. Look in the log for a hang, or run work that needs no GPU without one.", now)


def is_loss(name: str) -> bool:
    return bool(_LOSS.search(name)) and not _NOT_A_LOSS.search(name)


def check_losses(attempt: Attempt, broken: Mapping[str, Column], now: datetime) -> None:
    """Record a finding if a loss is among `broken`, the metrics of a batch that contain NaN or infinity."""
    name = next((name for name in broken if is_loss(name)), None)
    if name is None or attempt.findings.filter(kind=Finding.Kind.NAN_LOSS).exists():
        return
    points = zip(broken[name].steps, broken[name].values, strict=True)
    step, value = next((step, value) for step, value in points if not math.isfinite(value))
    message = (
        f"{name} became {'NaN' if math.isnan(value) else 'infinite'} at step {step:,}; "
        "lower the learning rate, clip the gradients, or look at that step's data."
    )
    attempt.findings.create(
        run_id=attempt.run_id, kind=Finding.Kind.NAN_LOSS, message=message, first_at=now, last_at=now
    )
    live.changed(live.run_topic(attempt.run.uuid), live.RUNS)
    raising.about_run(AlertKind.NAN_LOSS, attempt.run, f"{attempt.title}: {message}", now)
