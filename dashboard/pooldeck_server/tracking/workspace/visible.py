"""Finds the runs that the Runs page shows for a query, as the entries of a legend."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from django.core.paginator import Paginator
from django.http import QueryDict

from pooldeck_server.core.pages.base import PAGE_ROWS
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.runs.selectors import by_number_or_id
from pooldeck_server.tracking.search import legends, table
from pooldeck_server.tracking.search.filters import Search
from pooldeck_server.tracking.search.keys import Key
from pooldeck_server.tracking.search.legends import Entry
from pooldeck_server.tracking.workspace.serializers import DRAWN_RUNS

GROUPS_PER_PAGE = 15


def _readable(caller: Caller, project: Project | None) -> Any:
    return Run.objects.filter(caller.sees("project_id"), **({"project": project} if project else {}))


def baseline_of(caller: Caller, query: QueryDict, project: Project | None = None) -> int | None:
    reference = query.get("baseline", "")[:17]
    return _readable(caller, project).filter(by_number_or_id(reference)).values_list("pk", flat=True).first()


def entries(shown: Sequence[Any], grouped_by: Key | None, baseline: int | None) -> list[Entry]:
    """Return the entries of a page of run numbers or groups, with the baseline first."""
    pinned = [baseline] if baseline else []
    of_runs = legends.of_numbers(list(dict.fromkeys([*pinned, *(() if grouped_by else shown)])))
    found = [dataclasses.replace(one, is_baseline=one.id == baseline) for one in of_runs]
    for entry in legends.of_groups(shown, grouped_by, len(found)) if grouped_by else ():
        if len(entry.runs) > (most := DRAWN_RUNS // len(shown)):
            entry = dataclasses.replace(entry, runs=entry.runs[:most], label=f"{entry.label} (first {most})")
        found.append(entry)
    return found


def without_hidden(shown: Sequence[Entry], query: QueryDict) -> list[Entry]:
    hidden = query.get("hidden", "").split(",")
    return [entry for entry in shown if str(entry.id) not in hidden]


def of_panel(caller: Caller, panel: dict[str, Any], project: Project | None = None) -> list[Entry]:
    """Return the entries of a panel that names its `runs`, or has a `search`. With a project, no other's are used."""
    if "runs" in panel:
        readable = set(_readable(caller, project).filter(pk__in=panel["runs"]).values_list("pk", flat=True))
        return legends.of_numbers([number for number in dict.fromkeys(panel["runs"]) if number in readable])
    query = QueryDict(panel.get("search", "").lstrip("?"), mutable=True)
    if project:
        if query.get("project", project.name).lower() != project.name:
            return []
        query["project"] = project.name
    search, grouped_by = Search(caller, query), Key.of(query.get("group", "")) if query.get("group") else None
    pages = (
        Paginator(table.groups(search, grouped_by), GROUPS_PER_PAGE)
        if grouped_by
        else Paginator(search.numbers, PAGE_ROWS)
    )
    shown = entries(list(pages.get_page(query.get("page"))), grouped_by, baseline_of(caller, query, project))
    return without_hidden(shown, query)
