"""The panels of the Runs page, their downloads, and saved views."""

import json
from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.urls import reverse
from django.utils.http import content_disposition_header
from django.utils.text import slugify
from django.views.decorators.http import require_POST

from pooldeck_server.core.api.streaming import text_download
from pooldeck_server.core.database import consistent_read
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.core.pages.base import page_of, safe_redirect_path
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.team.accounts.selectors import project_named, projects
from pooldeck_server.tracking.media import selectors as media
from pooldeck_server.tracking.runs.models import Run, State
from pooldeck_server.tracking.search import drawing
from pooldeck_server.tracking.search.legends import Entry
from pooldeck_server.tracking.series import catalog, charts
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.workspace import formulas, panels, saved_views, serializers, visible

AUTOMATIC_PANELS = 12
FOLLOWED_RUNS = 100


def context_of(request: HttpRequest, entries: Sequence[Entry]) -> dict[str, Any]:
    """Return the context for tracking/workspace/panels.html."""
    numbers = list({number for entry in entries for number in entry.runs})
    known = catalog.of_runs(numbers)
    context: dict[str, Any] = {"axis_names": charts.axis_names(request, known), "entries": entries, "chart_page": None}
    try:
        chosen = serializers.read_panels(request.GET["panels"]) if request.GET.get("panels") else None
    except Refused as refusal:
        chosen, context["panel_problem"] = None, str(refusal)
    if not (known.names or chosen):
        return {}
    if chosen is None:
        matching = _charted_names(numbers, known, request.GET.get("charts", "").strip().casefold())
        context["chart_page"] = page = page_of(request, matching, AUTOMATIC_PANELS, "chart_page")
        chosen = [{"type": "line", "metrics": [name]} for name in page]
    shown = visible.without_hidden(entries, request.GET)
    running = Run.objects.filter(pk__in=numbers, state=State.RUNNING).values_list("uuid", flat=True)
    return context | {
        "panels": [_described(panel, shown, known.names) for panel in chosen],
        "panels_json": json.dumps(chosen),
        "drawn_runs": ",".join(
            f"{one.id}:{'.'.join(map(str, one.runs))}" if one.id < 0 else str(one.id) for one in entries
        ),
        "followed_runs": list(running[:FOLLOWED_RUNS]),
    }


def _charted_names(numbers: Sequence[int], known: catalog.Catalog, needle: str) -> list[str]:
    leading = dict.fromkeys(series.leading_metrics(numbers))
    names = [*leading, *(name for name in known.ordered if name not in leading)]
    return [name for name in names if needle in name.casefold()] if needle else names


def _described(panel: panels.Panel, entries: Sequence[Entry], metrics: frozenset[str]) -> dict[str, Any]:
    """The browser fetches lines and media when they come into view. The other panels are drawn now."""
    described = {**panel, "title": panels.title_of(panel), "json": json.dumps(panel, sort_keys=True)}
    if panel["type"] == "line":
        try:
            used = [name for text in panel["metrics"] if text not in metrics for name in formulas.parse(text).names]
        except Refused as refusal:
            return described | {"problem": str(refusal)}
        if missing := [name for name in used if name not in metrics]:
            advice = " To subtract or divide, put spaces around the sign." * bool({"-", "/"} & set(missing[0]))
            described["note"] = f"None of these runs has {missing[0]}.{advice}"
        return described
    if panel["type"] == "media" and (runs := [one.id for one in panels.single_runs(entries)]):
        named = media.Named(panel["name"], media.kind_of(runs, panel["name"]))
        version = media.versions(list(Run.objects.filter(pk__in=runs).only("artifact_count"))).get(named, "")
        return described | {"named": named, "version": version, "numbers": ",".join(map(str, runs))}
    data = panels.gather(panel, entries)
    return described | {"data": data, "problem": data.get("problem")}


def menu_context(request: HttpRequest) -> dict[str, Any]:
    caller = caller_of(request)
    views = [(view, saved_views.may_change(caller, view)) for view in saved_views.of(caller)]
    return {
        "saved_views": views,
        "current_view": next((view for view, _ in views if str(view.pk) == request.GET.get("view")), None),
        "own_projects": [project for project in projects(caller) if caller.has_role(project.pk, Role.MEMBER)],
    }


@consistent_read()
def download(request: HttpRequest) -> HttpResponseBase:
    panel = serializers.read_panel(request.GET.get("panel", ""))
    if panel["type"] not in ("line", "bar", "parallel"):
        raise Refused("Only charts can be saved as SVG or CSV.")
    if not (entries := visible.of_panel(caller_of(request), panel)):
        raise NotFound("No run in your projects matches.")
    if "problem" in (data := panels.gather(panel, entries)):
        raise Refused(data["problem"])
    name = slugify(data["title"].replace("/", " "))[:80] or "chart"
    if request.GET.get("format") == "csv":
        return text_download(panels.csv_of(data), "text/csv", f"{name}.csv")
    headers = {"Content-Disposition": content_disposition_header(True, f"{name}.svg") or ""}
    return HttpResponse(drawing.titled(panels.svg_of(data), data["title"]), "image/svg+xml", headers=headers)


def open_view(request: HttpRequest, view: int) -> HttpResponse:
    found = saved_views.numbered(caller_of(request), view)
    return HttpResponseRedirect(f"{reverse('runs')}?{found.query}{'&' * bool(found.query)}view={found.pk}")


@require_POST
def save_view(request: HttpRequest) -> HttpResponse:
    caller, typed = caller_of(request), request.POST
    project = project_named(caller, typed["project"]) if typed.get("project") else None
    view = saved_views.save(caller, typed.get("name", ""), project, typed.get("query", ""))
    messages.success(request, f"Saved the view {view.name}.")
    return HttpResponseRedirect(reverse("view", args=[view.pk]))


@require_POST
def delete_view(request: HttpRequest, view: int) -> HttpResponse:
    caller = caller_of(request)
    saved_views.delete(caller, saved_views.numbered(caller, view))
    return HttpResponseRedirect(safe_redirect_path(request.POST.get("next"), reverse("runs")))
