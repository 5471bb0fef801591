from functools import partial
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.utils.http import content_disposition_header
from django.utils.text import slugify
from django.views.decorators.http import require_POST, require_safe

from pooldeck_server.core.errors import Forbidden, Refused
from pooldeck_server.core.pages.base import (
    cleaned,
    page_of,
    post_data,
    run_form_action,
    server_origin,
    status_for_secret,
)
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.team.accounts.selectors import project_named, projects
from pooldeck_server.tracking.reports import actions, content, files, forms, selectors
from pooldeck_server.tracking.reports.models import Link, Report
from pooldeck_server.tracking.runs.models import Run, State
from pooldeck_server.tracking.storage.downloads import blob_download
from pooldeck_server.tracking.workspace import serializers, visible

FOLLOWED_RUNS = 50
_EXPORTED_STYLES = ("theme", "layout", "content", "charts", "runs", "media", "workspace")
# The token is in the address, so it must not travel on to other sites or into search engines.
_UNLISTED = {"Referrer-Policy": "no-referrer", "X-Robots-Tag": "noindex, nofollow"}


def report_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    if request.method == "POST":
        typed = cleaned(forms.NewReportForm(request.POST))
        return redirect(
            "edit-report", actions.create(caller, project_named(caller, typed["project"]), typed["title"]).pk
        )
    managed = [
        project for project in projects(caller) if settings.REPORT_LINKS and caller.has_role(project.pk, Role.ADMIN)
    ]
    context = {"page": page_of(request, selectors.reports(caller)), "managed_projects": managed}
    return render(request, "tracking/reports/list.html", context)


def _shown(caller: Caller, report: Report, file_links: Any) -> dict[str, Any]:
    return {"report": report, "parts": content.parts(caller, report), "file_links": file_links}


def report_page(request: HttpRequest, report: int) -> HttpResponse:
    caller = caller_of(request)
    found = selectors.report(caller, report)
    running = Run.objects.filter(project=found.project_id, state=State.RUNNING).order_by("-pk")
    context = _shown(caller, found, files.Signed(found, reverse("report-file", args=[report]))) | {
        "may_change": selectors.may_change(caller, found),
        "has_links": not found.frozen_at,
        "followed_runs": [] if found.frozen_at else running.values_list("uuid", flat=True)[:FOLLOWED_RUNS],
    }
    return render(request, "tracking/reports/report.html", context)


def _changeable(caller: Caller, number: int) -> Report:
    if not selectors.may_change(caller, found := selectors.report(caller, number)):
        raise Forbidden(f"Only its author or an admin of project {found.project.name} may change this report.")
    return found


def edit(request: HttpRequest, report: int) -> HttpResponse:
    caller = caller_of(request)
    found = _changeable(caller, report)
    form = forms.ReportForm(post_data(request), initial={"title": found.title, "text": found.text})
    if run_form_action(form, partial(content.edit, caller, found, timezone.now())):
        return redirect("report", report)
    return render(request, "tracking/reports/edit.html", {"report": found, "form": form})


@require_POST
def add_panel(request: HttpRequest) -> HttpResponse:
    """Add a panel to the report with the number in `to`, or to a new one in the project that `to` names."""
    caller, target = caller_of(request), request.POST.get("to", "")
    panel = serializers.read_panel(request.POST.get("panel", ""))
    numbers = {number for entry in visible.of_panel(caller, panel) for number in entry.runs}
    found = _changeable(caller, int(target)) if target.isdecimal() and len(target) < 18 else None
    project = found.project if found else project_named(caller, target.removeprefix("new:"))
    if not Run.objects.filter(pk__in=numbers, project=project).exists():
        raise Refused(f"A report shows only its own project's runs, and none of these is in {project.name}.")
    if Run.objects.filter(pk__in=numbers).exclude(project=project).exists():
        messages.warning(request, f"The panel shows only the runs of project {project.name}.")
    if found:
        content.edit(caller, found, timezone.now(), text=f"{found.text.rstrip()}\n\n{content.block_of(panel)}".lstrip())
    return redirect("report", (found or actions.create(caller, project, "Untitled report", content.block_of(panel))).pk)


@require_POST
def freeze(request: HttpRequest, report: int) -> HttpResponse:
    caller = caller_of(request)
    content.set_frozen(caller, _changeable(caller, report), request.POST.get("frozen") == "1", timezone.now())
    return redirect("report", report)


@require_POST
def delete(request: HttpRequest, report: int) -> HttpResponse:
    caller = caller_of(request)
    actions.delete(caller, selectors.report(caller, report), timezone.now())
    return redirect("reports")


def links(request: HttpRequest, report: int) -> HttpResponse:
    caller, token = caller_of(request), ""
    found = _changeable(caller, report)
    if (number := request.POST.get("revoke", "")).isdecimal():
        actions.revoke_link(caller, found, int(number[:17]), timezone.now())
        return redirect("report-links", report)
    if request.method == "POST":
        token = actions.create_link(caller, found, cleaned(forms.LinkForm(request.POST))["days"], timezone.now())
    context = {
        "report": found,
        "links": Link.objects.valid().filter(report=found).select_related("creator").order_by("-pk"),
        "new_link": token and server_origin(request) + reverse("shared-report", args=[token]),
        "is_allowed": selectors.allows_links(found.project),
        "most_days": actions.LINK_DAYS,
    }
    return render(request, "tracking/reports/links.html", context, status=status_for_secret(token))


@require_POST
def allow_links(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    actions.allow_links(caller, project_named(caller, request.POST.get("project", "")), "allow" in request.POST)
    return redirect("reports")


def export(request: HttpRequest, report: int) -> HttpResponse:
    caller = caller_of(request)
    found = selectors.report(caller, report)
    styles = "".join(Path(settings.ASSET_DIR, f"static/css/{name}.css").read_text() for name in _EXPORTED_STYLES)
    context = _shown(caller, found, files.Embedded(found)) | {"styles": styles, "is_export": True}
    response = render(request, "tracking/reports/export.html", context)
    response["Content-Disposition"] = content_disposition_header(True, f"{slugify(found.title) or 'report'}.html") or ""
    return response


def _file(request: HttpRequest, report: Report) -> HttpResponseBase:
    blob, media_type = files.blob_and_type(report, request.GET.get("file", ""))
    return blob_download(request, blob, "", media_type + "; charset=utf-8" * media_type.startswith("text/"))


def file(request: HttpRequest, report: int) -> HttpResponseBase:
    return _file(request, selectors.report(caller_of(request), report))


def _unlisted(response: HttpResponseBase) -> HttpResponseBase:
    for name, value in _UNLISTED.items():
        response[name] = value
    return response


@login_not_required
@require_safe
def shared(request: HttpRequest, token: str) -> HttpResponseBase:
    link = selectors.link(token)
    context = _shown(Caller(link.creator), link.report, files.Signed(link.report, reverse("shared-file", args=[token])))
    return _unlisted(render(request, "tracking/reports/shared.html", context))


@login_not_required
@require_safe
def shared_file(request: HttpRequest, token: str) -> HttpResponseBase:
    return _unlisted(_file(request, selectors.link(token).report))
