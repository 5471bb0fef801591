"""The Environments pages. An environment's page shows its most recently used lock."""

import difflib
import itertools
from collections.abc import Iterator
from typing import Any

from django.contrib import messages
from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce, Greatest
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from pooldeck.environments import targets
from pooldeck_server.core.errors import NotFound
from pooldeck_server.core.pages.base import page_of
from pooldeck_server.fleet.environments import actions, compatibility, selectors
from pooldeck_server.fleet.environments.models import Lock
from pooldeck_server.fleet.pools import selectors as pools
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.accounts.models import Role

LISTED_LOCKS = 30
MATRIX_POOLS = 6
PACKAGE_ROWS = 500
# difflib takes quadratic time, so only this many lines are compared.
DIFF_LINES = 3000


def _last_used_first(locks: QuerySet[Lock]) -> QuerySet[Any]:
    """Order locks by when they were last locked or submitted. A reverted file reuses its earlier lock."""
    submitted_at = Lock.objects.filter(pk=OuterRef("pk")).order_by("-jobs__pk").values("jobs__created_at")[:1]
    used_at = Greatest("locked_at", Coalesce(Subquery(submitted_at), "locked_at"))
    return locks.annotate(used_at=used_at).order_by("-used_at", "-pk")


def environment_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    in_use = _last_used_first(Lock.objects.filter(environment=OuterRef("pk"))).values("pk")[:1]
    page = page_of(request, selectors.environments(caller).annotate(lock_id=Subquery(in_use)))
    locks = selectors.locks(caller).in_bulk([one.lock_id for one in page])
    every_pool = sorted(pools.pools(), key=lambda pool: not pool.has_gpus)
    shown = every_pool[:MATRIX_POOLS]
    rows = [
        (one, locks[one.lock_id], [compatibility.verdict_with_builds(locks[one.lock_id], pool) for pool in shown])
        for one in page
    ]
    context = {"page": page, "rows": rows, "pools": shown, "pool_count": len(every_pool)}
    return render(request, "fleet/environments/list.html", context)


def lock_context(request: HttpRequest, number: int) -> dict[str, Any]:
    lock = selectors.lock(caller_of(request), number)
    siblings = _last_used_first(selectors.locks(caller_of(request)).filter(environment=lock.environment_id))
    environment = selectors.environment(caller_of(request), lock.environment_id)
    may_delete = not vars(environment)["is_used"] and caller_of(request).has_role(environment.project_id, Role.MEMBER)
    found = {"lock": lock, "environment": environment, "siblings": siblings, "in_use": siblings.first()}
    return found | {"may_delete": may_delete}


@require_POST
def delete(request: HttpRequest, environment: int) -> HttpResponse:
    found = selectors.environment(caller_of(request), environment)
    actions.delete_environment(caller_of(request), found)
    messages.success(request, f"Deleted {found.name}.")
    return redirect("environments")


def lock_page(request: HttpRequest, lock: int) -> HttpResponse:
    context = lock_context(request, lock)
    found: Lock = context["lock"]
    context |= {
        "declared": found.content.declared,
        "locked": found.content.locked,
        "target": targets.describe(found.made_for),
        "verdicts": [(pool, *compatibility.verdict_with_builds(found, pool)) for pool in pools.pools()],
        "history": page_of(request, context["siblings"], LISTED_LOCKS, "history"),
    }
    return render(request, "fleet/environments/lock.html", context)


def package_page(request: HttpRequest, lock: int) -> HttpResponse:
    context, sought = lock_context(request, lock), request.GET.get("q", "").strip().lower()
    packages = [one for one in context["lock"].content.locked.packages if sought in one.name.lower()]
    page = page_of(request, sorted(packages, key=lambda one: one.name), PACKAGE_ROWS)
    return render(request, "fleet/environments/packages.html", context | {"page": page, "sought": sought})


def build_list(request: HttpRequest, lock: int) -> HttpResponse:
    page = page_of(request, selectors.builds(caller_of(request)).filter(lock=lock).defer("log"))
    return render(request, "fleet/environments/builds.html", lock_context(request, lock) | {"page": page})


def change_page(request: HttpRequest, lock: int) -> HttpResponse:
    """Compare the lock with the previous one, or with the one that `from` names, always from earlier to later."""
    caller, context = caller_of(request), lock_context(request, lock)
    in_project = selectors.locks(caller).filter(environment__project=context["environment"].project_id)
    found, own = context["siblings"].get(pk=lock), context["siblings"].exclude(pk=lock)
    other = own.filter(used_at__lt=found.used_at).first() or own.filter(pk__lt=lock).order_by("pk").last()
    if request.GET.get("from"):
        other = _last_used_first(selectors.locks(caller)).get(pk=selectors.lock(caller, request.GET["from"]).pk)
    offered = [*filter(None, [other]), *own[:LISTED_LOCKS], *in_project.exclude(pk=lock)[:LISTED_LOCKS]]
    context |= {"other": other, "choices": list(dict.fromkeys(offered)), "is_only": not own.exists()}
    if other:
        is_later = other.pk > found.pk and other.used_at > found.used_at
        before, after = (found, other) if is_later else (other, found)
        old, new = ("".join(side.content.declared.files.values()).splitlines() for side in (before, after))
        context |= {
            "before": before,
            "after": after,
            "changes": selectors.changes(before, after),
            "file_changes": list(_file_changes(old[:DIFF_LINES], new[:DIFF_LINES])),
            "compared_lines": DIFF_LINES if max(len(old), len(new)) > DIFF_LINES else None,
        }
    return render(request, "fleet/environments/changes.html", context)


def _file_changes(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    for line in itertools.islice(difflib.unified_diff(old, new, lineterm="", n=2), 2, None):
        yield {"+": "added", "-": "removed", "@": "place"}.get(line[0], "same"), line


def build_page(request: HttpRequest, build: int) -> HttpResponse:
    found = selectors.builds(caller_of(request)).filter(pk=build).first()
    if found is None:
        raise NotFound(f"There is no build {build} in your projects. Only the latest are kept.")
    return render(request, "fleet/environments/build.html", {"build": found})
