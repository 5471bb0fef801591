from collections import Counter
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_POST

from pooldeck.protocol import registry
from pooldeck.protocol.params import flattened
from pooldeck_server.core.errors import Refused
from pooldeck_server.core.pages.base import page_of, read_query, safe_redirect_path
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.team.accounts.models import Role
from pooldeck_server.tracking.registry import actions, lineage, selectors, serializers
from pooldeck_server.tracking.registry.api import entry_numbered, listed_entries
from pooldeck_server.tracking.registry.models import Entry, Version
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.search.digits import format_distinctly
from pooldeck_server.tracking.search.table import ABSENT

SHOWN_METRICS = 4
COMPARED_VERSIONS = 10


def entry_list(request: HttpRequest) -> HttpResponse:
    kind = registry.DATASET if request.GET.get("kind") == registry.DATASET else registry.MODEL
    found = listed_entries(caller_of(request)).filter(kind=kind, name__icontains=request.GET.get("q", "").strip())
    return render(request, "tracking/registry/entries.html", {"page": page_of(request, found), "kind": kind})


def _context(caller: Caller, entry: Entry) -> dict[str, Any]:
    return {
        "entry": entry,
        "is_own": caller.role_in(entry.project_id),
        "may_change": caller.has_role(entry.project_id, Role.MEMBER),
        "may_share": caller.has_role(entry.project_id, Role.ADMIN),
    }


def entry_page(request: HttpRequest, entry: int) -> HttpResponse:
    caller = caller_of(request)
    found = entry_numbered(caller, entry)
    context, page = _context(caller, found), page_of(request, selectors.of_entry(found))
    common = Counter(name for version in page for name in version.metrics)
    names = [name for name, _ in common.most_common(SHOWN_METRICS)]
    numbers = [
        int(one) for one in request.GET.getlist("compare") if one.isascii() and one.isdecimal() and len(one) < 16
    ]
    compared = list(selectors.of_entry(found).filter(number__in=numbers[:COMPARED_VERSIONS]))
    context |= {
        "page": page,
        "metric_names": names,
        "rows": [(version, [version.metrics.get(name) for name in names]) for version in page],
        "compared": compared,
        "comparison": _comparison(compared, context["is_own"]),
        "history": page_of(request, found.moves.select_related("user").order_by("-pk"), 10, "history"),
    }
    return render(request, "tracking/registry/entry.html", context)


def _comparison(versions: list[Version], with_params: bool) -> list[tuple[str, str, list[Any]]]:
    """Return a row for each metric, and for each parameter that differs."""
    metrics = sorted({name for version in versions for name in version.metrics})
    params = [dict(flattened(version.params)) for version in versions if with_params]
    rows = [("metric", name, format_distinctly([one.metrics.get(name) for one in versions])) for name in metrics]
    for name in sorted({name for own in params for name in own}):
        if len(set(map(repr, values := [own.get(name, ABSENT) for own in params]))) > 1:
            rows.append(("param", name, values))
    return rows


def version_page(request: HttpRequest, entry: int, number: int) -> HttpResponse:
    caller = caller_of(request)
    found = entry_numbered(caller, entry)
    version = selectors.version_in(found, number=number)
    users = runs.runs(caller).filter(pk__in=version.uses.values("run"))
    context = _context(caller, found) | {
        "version": version,
        "graph": lineage.around(caller, version).laid_out(),
        "files": page_of(request, version.files, 20, "files"),
        "users": page_of(request, users, 20, "users"),
        "command": f'run.use_{found.kind}("{found.project.name}/{version}")',
    }
    return render(request, "tracking/registry/version.html", context)


@require_POST
def move_alias(request: HttpRequest, entry: int) -> HttpResponse:
    caller = caller_of(request)
    found, alias = entry_numbered(caller, entry), request.POST.get("alias", "").strip().lstrip("@")
    number = read_query(request, serializers.AliasTarget, request.POST)["version"] if request.POST.get("version") else 0
    actions.move_alias(caller, found, alias, selectors.version_in(found, number=number) if number else None)
    messages.success(
        request, f"{found.name}@{alias} is now version {number}." if number else f"Removed the alias {alias}."
    )
    return HttpResponseRedirect(safe_redirect_path(request.POST.get("next"), reverse("entry", args=[entry])))


@require_POST
def share(request: HttpRequest, entry: int) -> HttpResponse:
    """Add or remove one project, so that two admins do not undo each other's changes."""
    caller = caller_of(request)
    found = entry_numbered(caller, entry)
    names = {*(project.name for project in found.readers.all()), request.POST.get("add", "").strip()}
    actions.share(caller, found, names - {"", request.POST.get("remove", "")})
    return redirect("entry", entry)


@require_POST
def delete_version(request: HttpRequest, entry: int, number: int) -> HttpResponse:
    caller = caller_of(request)
    actions.delete_version(caller, selectors.version_in(entry_numbered(caller, entry), number=number), timezone.now())
    return redirect("entry", entry)


@require_POST
def register(request: HttpRequest, run: str) -> HttpResponse:
    caller, typed = caller_of(request), request.POST
    found = runs.bare_run(caller, run)
    if not typed.get("path"):
        raise Refused("Choose one of the run's files or folders.")
    aliases = [alias] if (alias := typed.get("alias", "").strip().lstrip("@")) else []
    version = actions.register(caller, found, registry.MODEL, typed.get("name", "").strip(), typed["path"], aliases)
    return redirect("version", version.entry_id, version.number)
