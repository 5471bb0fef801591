"""The context that all of a run's pages share, its Code tab, and the forms that edit or cancel it."""

from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_POST

from pooldeck.protocol import limits
from pooldeck_server.core.pages.base import page_of, safe_redirect_path
from pooldeck_server.fleet.environments.views import lock_context
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.tracking.media import selectors as media
from pooldeck_server.tracking.runs import actions, descriptions, selectors
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.search import table

DIFF_LINES = 3000


def run_context(request: HttpRequest, reference: str) -> dict[str, Any]:
    """Return the context for tracking/runs/base.html."""
    caller = caller_of(request)
    run = selectors.get_run_from(table.with_sizes(caller), reference)
    return {
        "run": run,
        "may_change": selectors.may_change(caller, run),
        "may_annotate": selectors.may_annotate(caller, run),
        "may_rerun": run.request is not None and caller.has_role(run.project_id, Role.MEMBER),
        "may_enter": selectors.may_enter(caller, run),
        "has_stacks": selectors.may_enter(caller, run) and run.kind != Run.Kind.SCRIPT and run.stack_dumps.exists(),
        "may_resume": run.is_final
        and run.owner_id == caller.user.pk
        and run.kind != Run.Kind.NOTEBOOK
        and run.only_job
        and run.only_job.has_output,
        "is_stopping": not run.is_final and not run.tasks.filter(cancel_requested=False, ended_at=None).exists(),
        "has_media": media.exists_in([run]),
        "limits": limits,
    }


def code_page(request: HttpRequest, run: str) -> HttpResponse:
    context = run_context(request, run)
    starts = list(context["run"].provenances.all())
    chosen = next((one for one in starts if str(one.pk) == request.GET.get("start")), starts[-1] if starts else None)
    diff = chosen.diff.text.split("\n")[:-1] if chosen and chosen.diff else []
    if "patch" in request.GET:
        headers = {"Content-Disposition": f'attachment; filename="run-{context["run"].pk}.patch"'}
        return HttpResponse("".join(f"{line}\n" for line in diff), "text/plain; charset=utf-8", headers=headers)
    context |= {
        "starts": starts,
        "provenance": chosen,
        "diff": [(_diff_role(line), line) for line in diff[:DIFF_LINES]],
        "diff_is_longer": len(diff) > DIFF_LINES,
        "packages": sorted(selectors.packages(chosen).items()),
    }
    return render(request, "tracking/runs/code.html", context)


def _diff_role(line: str) -> str:
    if line.startswith("diff --git"):
        return "file"
    if line.startswith(("--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null", "index ", "@@")):
        return "place"
    return {"+": "added", "-": "removed"}.get(line[:1], "same")


def back_to(request: HttpRequest, run: Run) -> HttpResponse:
    return HttpResponseRedirect(safe_redirect_path(request.POST.get("next"), reverse("run", args=[run.pk])))


@require_POST
def cancel(request: HttpRequest, run: str) -> HttpResponse:
    caller = caller_of(request)
    found = selectors.run(caller, run)
    task = request.POST.get("task")
    actions.cancel(caller, found, selectors.task(found, task) if task else None)
    return back_to(request, found)


@require_POST
def edit(request: HttpRequest, run: str) -> HttpResponse:
    """Save only what the user changed, since the script may have set the other values meanwhile."""
    caller, typed = caller_of(request), request.POST
    found = selectors.run(caller, run)
    words = {key: typed[key] for key in ("name", "notes") if key in typed and typed[key] != typed.get(f"former_{key}")}
    added = {tag.strip() for tag in typed.get("tags", "").split(",")} - {""}
    removed = {*typed.getlist("former_tags")} - {*typed.getlist("kept_tags")}
    descriptions.annotate(caller, found, **words, add_tags=added, remove_tags=removed)
    return back_to(request, found)


def runs_of_lock(request: HttpRequest, lock: int) -> HttpResponse:
    page = page_of(request, selectors.runs(caller_of(request)).filter(locks=lock))
    return render(request, "fleet/environments/runs.html", lock_context(request, lock) | {"page": page})


def flow_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    page = page_of(request, selectors.flows(caller))
    latest = selectors.runs(caller).in_bulk([flow.latest_run_number for flow in page])
    rows = [(flow, latest.get(flow.latest_run_number)) for flow in page]
    return render(request, "tracking/runs/flows.html", {"page": page, "rows": rows})
