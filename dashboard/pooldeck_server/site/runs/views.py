"""The pages of a run and its tasks."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from pooldeck.protocol.params import flattened
from pooldeck_server.automation.schedules.models import Schedule
from pooldeck_server.automation.sweeps.models import Trial
from pooldeck_server.automation.sweeps.views import sweep_context
from pooldeck_server.compute.entry import notebooks
from pooldeck_server.compute.entry.selectors import entries_of
from pooldeck_server.compute.usage import report as usage
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.pages.base import page_of, server_origin
from pooldeck_server.integrations.metaflow import page_context
from pooldeck_server.site.runs import history
from pooldeck_server.site.runs.cards import cards
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.tracking.kept_batches.selectors import backlogs
from pooldeck_server.tracking.registry import selectors as registry
from pooldeck_server.tracking.runs import selectors
from pooldeck_server.tracking.runs.models import Attempt, Run, State
from pooldeck_server.tracking.runs.views import run_context
from pooldeck_server.tracking.series import catalog, charts
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.series.gauges import reading_charts
from pooldeck_server.tracking.series.models import Kind, Series

CARDS_PER_PAGE = 64
OVERVIEW_CHARTS = 6
SUMMARY_ROWS = 50
FINDINGS = 20
HISTORY_ROWS = 20
CHILD_ROWS = 20
SURVIVED_ROWS = 5
GAPS = 3
PARAM_ROWS = 1000


def _chart_context(run: Run) -> dict[str, Any]:
    # The browser can append one attempt's points. Those of several attempts are merged by the server.
    attempts = list(run.attempts.values_list("uuid", flat=True)[:2])
    topic = f"points/attempt/{attempts[0]}" if len(attempts) == 1 else f"metrics/run/{run.uuid}"
    return {"chart_topic": topic, **page_context.chart_lines(run)}


def _readings_of(attempt: Attempt | None) -> list[Any]:
    recorded = Series.objects.filter(stream__attempt=attempt, kind=Kind.READING).values_list("name", flat=True)
    return reading_charts(attempt.own_gpus, set(recorded)) if attempt else []


def run_page(request: HttpRequest, run: str) -> HttpResponse:
    caller, context = caller_of(request), run_context(request, run)
    found = context["run"]
    if found.kind == Run.Kind.SWEEP:
        return render(request, "automation/sweeps/sweep.html", context | sweep_context(request, found))
    context |= _tasks_context(request, caller, found) | _metrics_context(request, found)
    versions = registry.versions(caller)
    gappy = series.streams(found).exclude(dropped_records=0, missing_batches=0, rejected_batches=0)
    context |= {
        "usage": usage.read(caller, usage.Query("pool", run=found.pk), timezone.now()).total,
        "job": found.only_job,
        "params": page_of(request, list(flattened(found.params)), PARAM_ROWS, "params"),
        "provenance": found.provenances.last(),
        "backlogs": backlogs(found),
        "gaps": page_of(request, gappy.order_by("pk"), GAPS, "gaps"),
        "history": page_of(request, found.changes.reverse(), HISTORY_ROWS, "history"),
        "children": page_of(request, selectors.runs(caller).filter(parent=found), CHILD_ROWS, "children"),
        "survived": page_of(request, history.survived_failures(found), SURVIVED_ROWS, "survived"),
        "entries": found.kind != Run.Kind.SCRIPT and page_of(request, entries_of(found), HISTORY_ROWS, "entries"),
        "notebook_origin": notebooks.origin_of(found, server_origin(request)),
        "lineage": [
            ("Used", versions.filter(uses__run=found).distinct()[:HISTORY_ROWS]),
            ("Made", versions.filter(run=found)[:HISTORY_ROWS]),
        ],
        "schedule": Schedule.objects.filter(ticks__run=found).only("name").first(),
        "trial": found.parent_id and Trial.objects.filter(run=found).first(),
        "paused_seconds": history.paused_seconds(found, timezone.now()),
    }
    return render(request, "site/runs/run.html", context)


def _tasks_context(request: HttpRequest, caller: Caller, run: Run) -> dict[str, Any]:
    """Return one page of task cards, and what the run's page must say about the other tasks."""
    tasks, page_size = selectors.tasks(caller).filter(run=run), CARDS_PER_PAGE
    of_flow: dict[str, Any] = {}
    if run.kind == Run.Kind.METAFLOW:
        tasks, of_flow = page_context.overview(request, run, tasks)
        page_size = page_context.CARDS_PER_PAGE
    page = page_of(request, tasks, page_size)
    with_cards = [task.latest_attempt_id for task in page if task.latest_attempt_id]
    off_page = run.findings.exclude(attempt__in=with_cards).select_related("attempt__task")
    failed = run.tasks.filter(state=State.FAILED, superseded=False, has_joined=False).select_related("latest_attempt")
    return of_flow | {
        "page": page,
        "cards": cards(caller, page, is_brief=page.paginator.count > 1),
        "other_findings": page_of(request, off_page, FINDINGS, "findings"),
        "failed_task": failed.order_by("is_leader", "ended_at", "pk").first(),
        "hosts_told_to_stop": history.hosts_told_to_stop(run),
        "undelivered": history.undelivered(run, with_cards),
    }


def _metrics_context(request: HttpRequest, run: Run) -> dict[str, Any]:
    names = catalog.of_runs([run.pk]).ordered
    listed = page_of(request, names, SUMMARY_ROWS, "metrics")
    summary = series.summaries([run], list(listed))[run.pk]
    charted = list(dict.fromkeys([*series.leading_metrics([run.pk]), *names[:OVERVIEW_CHARTS]]))[:OVERVIEW_CHARTS]
    return _chart_context(run) | {
        "summary": sorted(summary.items(), key=lambda item: catalog.natural_order(item[0])),
        "metric_names": listed,
        "defined_axes": [name for one in run.client_runs.all() for name in one.state.get("axes", ()) if name in names],
        "charts": [] if run.kind == Run.Kind.BENCHMARK else charts.metric_charts(charted),
    }


def chart_page(request: HttpRequest, run: str) -> HttpResponse:
    context = run_context(request, run)
    found = context["run"]
    tasks = found.tasks.exclude(latest_attempt=None).filter(is_leader=False).select_related("latest_attempt")
    first = tasks.first()
    context |= charts.chart_groups(request, catalog.of_runs([found.pk])) | _chart_context(found)
    readings = _readings_of(first and first.latest_attempt)
    context |= {"task": first, "task_count": tasks.count(), "reading_charts": readings}
    return render(request, "site/runs/charts.html", context)


def log_page(request: HttpRequest, run: str) -> HttpResponse:
    context = run_context(request, run)
    found = context["run"]
    names = found.tasks.exclude(step_task__is_clone=True).values_list("name", flat=True)
    context |= {"task_names": sorted(names, key=catalog.natural_order), "origins": page_context.origin_runs(found)}
    return render(request, "site/runs/logs.html", context)


def task_page(request: HttpRequest, run: str, task: int) -> HttpResponse:
    caller = caller_of(request)
    found_run = selectors.run(caller, run)
    missing = f"Run {found_run.pk} has no such task. Its page lists them."
    found = first_or_404(selectors.tasks(caller).filter(run=found_run, pk=task), missing)
    attempts = list(found.attempts.select_related("node__pool", "stream").prefetch_related("gpus"))
    chosen = next((one for one in attempts if str(one.number) == request.GET.get("attempt")), None)
    earlier = chosen if chosen != found.latest_attempt else None
    chosen = chosen or found.latest_attempt or (attempts[-1] if attempts else None)
    card = cards(caller, [found], earlier)[0]
    # Metaflow numbers attempts from 0.
    index = earlier.number - 1 if earlier else None
    context = {
        "run": found_run,
        "task": found,
        "card": card,
        "attempts": attempts,
        "attempt": chosen,
        "earlier_findings": chosen.findings.all() if chosen and chosen != card.attempt else (),
        "reading_charts": _readings_of(chosen),
        "original": page_context.original_of(card.step_task),
        **(page_context.artifacts(found_run, card.step_task, index) if card.step_task else {}),
        **charts.chart_groups(request, catalog.of_attempt(chosen)),
    }
    return render(request, "site/runs/task.html", context)
