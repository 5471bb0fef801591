"""Runs, tasks and flows."""

from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_POST

from pooldeck_server.accounts.selectors import projects
from pooldeck_server.errors import NotFound
from pooldeck_server.pools.models import Pool
from pooldeck_server.runs import actions, selectors
from pooldeck_server.runs.filters import RunFilter
from pooldeck_server.runs.models import State
from pooldeck_server.telemetry import selectors as telemetry
from pooldeck_server.telemetry.models import Kind, Series
from pooldeck_server.web.cards import Gauge, card_tasks, cards, reading_charts
from pooldeck_server.web.pages import caller_of, own_path, page_of

CARDS_PER_PAGE = 64
CHARTS_PER_PAGE = 24
SUMMARY_ROWS = 50


def run_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    run_filter = RunFilter(request.GET, selectors.runs(caller))
    context = {
        "page": page_of(request, run_filter.qs if run_filter.is_valid() else run_filter.qs.none()),
        "filter": run_filter.form,
        "is_filtered": any(request.GET.get(name) for name in run_filter.filters),
        "states": State.values,
        "pools": Pool.objects.order_by("name").values_list("name", flat=True),
        "projects": projects(caller).values_list("name", flat=True),
    }
    return render(request, "runs/list.html", context)


def run_page(request: HttpRequest, run: str) -> HttpResponse:
    caller = caller_of(request)
    found = selectors.run(caller, run)
    page = page_of(request, card_tasks(caller).filter(run=found), CARDS_PER_PAGE)
    failed = found.tasks.filter(state=State.FAILED).select_related("latest_attempt").order_by("ended_at", "pk")
    summary = list(telemetry.summary(found).items())
    context = {
        "run": found,
        "page": page,
        "cards": cards(caller, page),
        "failed_task": failed.first(),
        "may_cancel": not found.is_final and selectors.may_cancel(caller, found),
        "is_stopping": not found.is_final and not found.tasks.filter(cancel_requested=False, ended_at=None).exists(),
        "summary": summary[:SUMMARY_ROWS],
        "more_metrics": max(0, len(summary) - SUMMARY_ROWS),
        "gappy_streams": telemetry.streams(found).exclude(dropped_records=0, missing_batches=0, rejected_batches=0)[:3],
    }
    return render(request, "runs/run.html", context)


def task_page(request: HttpRequest, run: str, task: int) -> HttpResponse:
    caller = caller_of(request)
    found_run = selectors.run(caller, run)
    found = card_tasks(caller).filter(run=found_run, pk=task).first()
    if found is None:
        raise NotFound(f"Run {found_run.pk} has no such task. Its page lists them.")
    attempts = list(found.attempts.select_related("node__pool", "stream").prefetch_related("gpus"))
    chosen = next((one for one in attempts if str(one.number) == request.GET.get("attempt")), found.latest_attempt)
    series = Series.objects.filter(stream__attempt=chosen) if chosen else Series.objects.none()
    page = page_of(request, series.filter(kind=Kind.METRIC), CHARTS_PER_PAGE)
    recorded = set(series.filter(kind=Kind.READING).values_list("name", flat=True))
    context = {
        "run": found_run,
        "task": found,
        "card": cards(caller, [found])[0],
        "attempts": attempts,
        "attempt": chosen,
        "page": page,
        "metric_charts": [Gauge(one.kind, one.name, one.name) for one in page],
        "reading_charts": reading_charts(chosen.gpus.all(), recorded) if chosen else [],
    }
    return render(request, "runs/task.html", context)


@require_POST
def cancel(request: HttpRequest, run: str) -> HttpResponse:
    caller = caller_of(request)
    found = selectors.run(caller, run)
    task = request.POST.get("task")
    actions.cancel(caller, found, selectors.task(found, task) if task else None)
    return HttpResponseRedirect(own_path(request.POST.get("next"), reverse("run", args=[found.pk])))


def flow_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    page = page_of(request, selectors.flows(caller))
    latest = selectors.runs(caller).in_bulk([flow.latest_run_number for flow in page])
    rows = [(flow, latest.get(flow.latest_run_number)) for flow in page]
    return render(request, "runs/flows.html", {"page": page, "rows": rows})
