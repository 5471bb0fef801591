"""The Environments pages. An environment's page is that of its newest lock."""

import difflib
import itertools
from collections.abc import Iterator
from typing import Any

from django.db.models import OuterRef, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from pooldeck.envs import targets
from pooldeck_server.environments import selectors
from pooldeck_server.environments.models import Lock
from pooldeck_server.errors import NotFound
from pooldeck_server.pools import selectors as pools
from pooldeck_server.runs import selectors as runs
from pooldeck_server.scheduling import fitness
from pooldeck_server.web.pages import caller_of, page_of

LISTED_LOCKS = 30
MATRIX_POOLS = 6
PACKAGE_ROWS = 500
# difflib's time grows with the square.
DIFF_LINES = 3000


def environment_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    newest = Lock.objects.filter(environment=OuterRef("pk")).order_by("-locked_at", "-pk").values("pk")[:1]
    page = page_of(request, selectors.environments(caller).annotate(newest_id=Subquery(newest)))
    locks = selectors.locks(caller).in_bulk([one.newest_id for one in page])
    shown = sorted(pools.pools(), key=lambda pool: not pool.has_gpus)[:MATRIX_POOLS]
    rows = [
        (one, locks[one.newest_id], [fitness.verdict(locks[one.newest_id], pool) for pool in shown]) for one in page
    ]
    return render(request, "environments/list.html", {"page": page, "rows": rows, "pools": shown})


def _context(request: HttpRequest, number: int) -> dict[str, Any]:
    lock = selectors.lock(caller_of(request), number)
    siblings = selectors.locks(caller_of(request)).filter(environment=lock.environment_id)
    return {"lock": lock, "environment": lock.environment, "siblings": list(siblings[:LISTED_LOCKS])}


def lock_page(request: HttpRequest, lock: int) -> HttpResponse:
    context = _context(request, lock)
    found: Lock = context["lock"]
    context |= {
        "declared": found.content.declared,
        "locked": found.content.locked,
        "target": targets.describe(found.made_for),
        "verdicts": [(pool, fitness.verdict(found, pool)) for pool in pools.pools()],
    }
    return render(request, "environments/lock.html", context)


def package_page(request: HttpRequest, lock: int) -> HttpResponse:
    context, sought = _context(request, lock), request.GET.get("q", "").strip().lower()
    packages = [one for one in context["lock"].content.locked.packages if sought in one.name.lower()]
    page = page_of(request, sorted(packages, key=lambda one: one.name), PACKAGE_ROWS)
    return render(request, "environments/packages.html", context | {"page": page, "sought": sought})


def build_list(request: HttpRequest, lock: int) -> HttpResponse:
    page = page_of(request, selectors.builds(caller_of(request)).filter(lock=lock).defer("log"))
    return render(request, "environments/builds.html", _context(request, lock) | {"page": page})


def run_list(request: HttpRequest, lock: int) -> HttpResponse:
    page = page_of(request, runs.runs(caller_of(request)).filter(locks=lock).order_by("-pk"))
    return render(request, "environments/runs.html", _context(request, lock) | {"page": page})


def change_page(request: HttpRequest, lock: int) -> HttpResponse:
    """Since the lock before it, or since any that `from` names."""
    caller, context = caller_of(request), _context(request, lock)
    after: Lock = context["lock"]
    others = selectors.locks(caller).exclude(pk=after.pk).filter(environment__project=after.environment.project_id)
    own = [one for one in context["siblings"] if one != after]
    earlier = next((one for one in own if one.locked_at < after.locked_at), next(iter(own), None))
    before = selectors.lock(caller, request.GET["from"]) if request.GET.get("from") else earlier
    context |= {
        "before": before,
        "choices": list(dict.fromkeys([*filter(None, [before]), *own, *others[:LISTED_LOCKS]])),
    }
    if before:
        context |= {"changes": selectors.changes(before, after), "file_changes": list(_file_changes(before, after))}
    return render(request, "environments/changes.html", context)


def _file_changes(before: Lock, after: Lock) -> Iterator[tuple[str, str]]:
    old, new = ("".join(side.content.declared.files.values()).splitlines()[:DIFF_LINES] for side in (before, after))
    for line in itertools.islice(difflib.unified_diff(old, new, lineterm="", n=2), 2, None):
        yield {"+": "added", "-": "removed", "@": "place"}.get(line[0], "same"), line


def build_page(request: HttpRequest, build: int) -> HttpResponse:
    found = selectors.builds(caller_of(request)).filter(pk=build).first()
    if found is None:
        raise NotFound(f"There is no build {build} in your projects. Only the latest are kept.")
    return render(request, "environments/build.html", {"build": found})
