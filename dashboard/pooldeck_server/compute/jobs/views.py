"""Handles the forms that queue a run or change its priority."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from pooldeck_server.compute.jobs.benchmark import submit_benchmark
from pooldeck_server.compute.jobs.benchmark_request import BenchmarkRequest
from pooldeck_server.compute.jobs.forms import BenchmarkForm, PriorityForm
from pooldeck_server.compute.jobs.rerun import rerun
from pooldeck_server.core.pages.base import cleaned, post_data, run_form_action
from pooldeck_server.fleet.pools.selectors import bare_pool_named
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.runs import actions, selectors
from pooldeck_server.tracking.runs.views import back_to


@require_POST
def priority(request: HttpRequest, run: str) -> HttpResponse:
    caller = caller_of(request)
    found = selectors.run(caller, run)
    typed = cleaned(PriorityForm(request.POST))
    if typed["priority"] != typed["former_priority"]:
        actions.set_priority(caller, found, typed["priority"])
    return back_to(request, found)


@require_POST
def run_again(request: HttpRequest, run: str) -> HttpResponse:
    caller = caller_of(request)
    earlier = selectors.run(caller, run)
    new = rerun(caller, earlier, resume="resume" in request.POST)
    kept = "code, settings and checkpoints" if "resume" in request.POST else "code and settings"
    messages.success(request, f"Queued again, with the {kept} of run {earlier.pk}.")
    return redirect("run", new.pk)


def benchmark(request: HttpRequest, pool: str) -> HttpResponse:
    """Start a benchmark from a Benchmark button. The form is shown only if something must be corrected."""
    caller, found, node = caller_of(request), bare_pool_named(pool), request.GET.get("node", "")
    form = BenchmarkForm(caller, post_data(request))
    run = run_form_action(
        form, lambda **options: submit_benchmark(caller, BenchmarkRequest(pool=pool, node=node, **options))
    )
    if run:
        return redirect("run", run.pk)
    context = {"title": f"Benchmark {node or found.name}", "form": form, "action": "Run benchmark"}
    return render(request, "core/form_page.html", context)
