"""The Runs page, and actions on the runs that are selected there."""

import re
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db.models import Exists, OuterRef
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, JsonResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_POST

from pooldeck.protocol import limits
from pooldeck.protocol.units import counted
from pooldeck_server.core.database import batched, consistent_read
from pooldeck_server.core.errors import Refused
from pooldeck_server.core.pages.base import page_of, safe_redirect_path
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.team.accounts.models import Role, User
from pooldeck_server.team.accounts.selectors import projects
from pooldeck_server.tracking.runs import bulk, bulk_progress, bulk_steps, selectors
from pooldeck_server.tracking.runs.models import Flow, Run, State, Tag
from pooldeck_server.tracking.search import keys, table
from pooldeck_server.tracking.search.digits import format_distinctly
from pooldeck_server.tracking.search.expression import BadFilter
from pooldeck_server.tracking.search.filters import RunFilter, Search
from pooldeck_server.tracking.search.keys import FIELD, METRICS, PARAMS, Key
from pooldeck_server.tracking.search.tags import Compared
from pooldeck_server.tracking.workspace import views as workspace
from pooldeck_server.tracking.workspace import visible

RUNS_PER_GROUP = 3
CHOICES = 200
OFFERED_COLUMNS = 100
# With more parameters than this, the menu of groups becomes a search box.
OFFERED_GROUPINGS = 1000
# The selection, with each run's title, must fit in the browser's storage.
SELECTED_RUNS = 10_000
_TITLE_CHARS = 100
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DATE_FIELDS = ("created", "started", "ended")
_OFFERED_FIELDS = ("owner", "pool", "project", "flow", *_DATE_FIELDS, "duration", "disk", "commit", "notes", "parent")
_GROUPING_FIELDS = ("flow", "state", "tag", "owner", "pool", "project", "name", "commit", "parent")
_VERBS = {
    "tag": {"doing": "Tagging", "done": "Tagged"},
    "untag": {"doing": "Untagging", "done": "Untagged"},
    "cancel": {"doing": "Cancelling", "done": "Cancelled"},
    "delete": {"doing": "Deleting", "done": "Deleted"},
}


@dataclass(frozen=True)
class Section:
    """A section of the table: a group with its first runs or, without grouping, the whole page."""

    rows: list[tuple[Run, list[tuple[Key, Any]], str]]
    group: table.Group | None = None
    means: list[table.Mean] | None = None
    filter: str = ""
    is_baseline: bool = False


@consistent_read()
def run_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    query = request.GET
    context = {
        "is_filtered": any(query.get(name) for name in RunFilter.base_filters if name not in ("sort", "tz")),
        "has_dates": query.get("since") or query.get("until") or _DATE.search(query.get("filter", "")),
        "bulk_actions": [(one, _VERBS[one.action]) for one in bulk_progress.worth_showing(caller, timezone.now())],
    }
    try:
        found = _table(request, Search(caller, request.GET))
    except Refused as refusal:
        found = {"problem": refusal}
        if isinstance(refusal, BadFilter):
            text = request.GET["filter"]
            found["marked"] = (text[: refusal.position][-80:], text[refusal.position :][:80])
    context |= found | _choices(caller, request, found.get("columns", [])) | workspace.menu_context(request)
    return render(request, "tracking/search/list.html", context)


def _table(request: HttpRequest, search: Search) -> dict[str, Any]:
    grouped_by = Key.of(request.GET["group"]) if request.GET.get("group") else None
    if grouped_by:
        all_groups = table.groups(search, grouped_by)
        page = page_of(request, all_groups, visible.GROUPS_PER_PAGE)
        numbers = [number for group in page for number in group.numbers[:RUNS_PER_GROUP]]
        count = len({number for group in all_groups for number in group.numbers})
    else:
        page = page_of(request, search.numbers)
        numbers, count = list(page), page.paginator.count
    baseline = visible.baseline_of(search.caller, request.GET)
    runs = table.load_runs(list(dict.fromkeys([*filter(None, [baseline]), *numbers])))
    is_split = count and request.GET.get("layout") != "table"
    entries = visible.entries(list(page), grouped_by, baseline) if is_split else []
    chosen = table.columns_named(request.GET.getlist("column"))
    sorted_by = Key.of(sort.removeprefix("-")).narrowed() if (sort := request.GET.get("sort", "").strip()) else None
    columns = chosen if "column" in request.GET else _usual_columns(runs, search.keys)
    rows = {
        run.pk: (run, list(zip(columns, cells, strict=True)), _rights(search.caller, run))
        for run, cells in zip(runs, _shown_cells(runs, columns, baseline), strict=True)
    }
    pinned = [Section([rows[baseline]], is_baseline=True)] if baseline else []
    others = [row for number, row in rows.items() if number != baseline]
    return {
        "workspace": entries and workspace.context_of(request, entries),
        "colours": {number: entry.index for entry in reversed(entries) for number in entry.runs},
        "page": page,
        "count": count,
        "columns": columns,
        "parent_key": table.PARENT,
        "sorted_by": sorted_by,
        "grouped_by": grouped_by,
        "sections": pinned + (_sections(request, list(page), columns, rows) if grouped_by else [Section(others)]),
        "live_runs": [run for run in runs if run.state == State.RUNNING],
        "typo_warnings": search.typo_warnings(*chosen),
    }


def _shown_cells(runs: list[Run], columns: list[Key], baseline: int | None) -> list[list[Any]]:
    """Format the metrics. A baseline is the first run, and the others' cells also get their difference from it."""
    cells = table.cells(runs, columns)
    for place in (place for place, key in enumerate(columns) if key.source == METRICS):
        values = [row[place] for row in cells]
        for row, value, shown in zip(cells, values, format_distinctly(values), strict=True):
            is_compared = baseline and row is not cells[0] and table.ABSENT not in (value, values[0])
            row[place] = Compared(shown, value - values[0]) if is_compared else shown
    return cells


def _rights(caller: Caller, run: Run) -> str:
    """List the caller's rights to a run for selection.js, which offers only actions that a selected run allows."""
    rights = {"annotate": selectors.may_annotate(caller, run), "change": selectors.may_change(caller, run)}
    return " ".join(name for name, is_given in rights.items() if is_given)


def _usual_columns(runs: list[Run], asked_about: list[Key]) -> list[Key]:
    varying = {"owner": {run.owner_id for run in runs}, "project": {run.project_id for run in runs}}
    fields = [*(name for name, seen in varying.items() if len(seen) > 1), "created", "duration"]
    fields += ["parent"] * any(run.parent_id for run in runs)
    fields += [key.name for key in asked_about if key.source == FIELD and key.name in _OFFERED_FIELDS]
    return [*table.suggested_columns(runs, asked_about), *(Key(FIELD, name) for name in dict.fromkeys(fields))]


def _shown_means(groups: list[table.Group], key: Key) -> list[table.Mean]:
    means = table.means_of(groups, key) if key.source == METRICS else [table.Mean(None, 0)] * len(groups)
    values = format_distinctly([mean.value for mean in means])
    return [table.Mean(value, mean.count) for value, mean in zip(values, means, strict=True)]


def _sections(
    request: HttpRequest, groups: list[table.Group], columns: list[Key], rows: dict[int, Any]
) -> list[Section]:
    means = [_shown_means(groups, key) for key in columns]
    outer = request.GET.get("filter", "").strip()
    return [
        Section(
            [rows[number] for number in group.numbers[:RUNS_PER_GROUP]],
            group,
            [column[index] for column in means],
            f"({outer}) and {group.filter}" if outer else group.filter,
        )
        for index, group in enumerate(groups)
    ]


def _choices(caller: Caller, request: HttpRequest, columns: list[Key]) -> dict[str, Any]:
    flows = Flow.objects.filter(caller.sees("project_id"))
    own_projects = list(projects(caller))
    owners = User.objects.filter(Exists(Run.objects.filter(caller.sees("project_id"), owner=OuterRef("pk"))))
    options: dict[str, Any] = {
        "state": State.values,
        "flow": flows.order_by("name").values_list("name", flat=True).distinct(),
        "tag": Tag.objects.filter(caller.sees("run__project_id")).values_list("name", flat=True).distinct(),
        "owner": owners.order_by("username").values_list("username", flat=True),
        "pool": Pool.objects.order_by("name").values_list("name", flat=True),
        "project": [project.name for project in own_projects],
    }
    selects = []
    for name, every_value in options.items():
        values, chosen = list(every_value[: CHOICES + 1]), request.GET.get(name, "")
        offered = list(dict.fromkeys([*values[:CHOICES], chosen] if chosen else values[:CHOICES]))
        # A menu with one choice is hidden, except for tag and pool, which some runs may lack.
        if chosen or len(offered) > (name not in ("tag", "pool")):
            selects.append((name, offered, chosen, len(values) > CHOICES))
    return {
        "selects": selects,
        "may_act": any(caller.has_role(project.pk, Role.MEMBER) for project in own_projects),
        **_logged_choices(caller, columns, request.GET.get("group")),
    }


def _logged_choices(caller: Caller, columns: list[Key], group: str | None) -> dict[str, Any]:
    known = keys.known(caller, most_params=OFFERED_GROUPINGS + 1, most_metrics=OFFERED_COLUMNS + 1)
    params, metrics = ([key for key in known if key.source == source] for source in (PARAMS, METRICS))
    offered = (*(Key(FIELD, name) for name in _OFFERED_FIELDS), *params[:OFFERED_COLUMNS], *metrics[:OFFERED_COLUMNS])
    has_more_groupings = len(params) > OFFERED_GROUPINGS
    groupings = [*_GROUPING_FIELDS, *map(str, () if has_more_groupings else params), group or "flow"]
    return {
        "offered_columns": [key for key in offered if key not in columns],
        "has_more_columns": max(len(params), len(metrics)) > OFFERED_COLUMNS,
        "groupings": list(dict.fromkeys(groupings)),
        "has_more_groupings": has_more_groupings,
    }


@consistent_read()
def matching_numbers(request: HttpRequest) -> JsonResponse:
    """Return the matching runs for "select all", so that an action applies only to those that matched then."""
    caller = caller_of(request)
    numbers, described = Search(caller, request.GET).numbers[:SELECTED_RUNS], {}
    brief = Run.objects.select_related("flow").only("name", "flow__name", "project", "owner")
    for run in (run for some in batched(numbers) for run in brief.filter(pk__in=some)):
        described[run.pk] = {"title": run.title[:_TITLE_CHARS], "rights": _rights(caller, run)}
    return JsonResponse({"numbers": numbers} | ({"runs": [described[number] for number in numbers]} if numbers else {}))


@require_POST
def bulk_action(request: HttpRequest) -> HttpResponse:
    action, words = request.POST.get("action", ""), request.POST.get("runs", "").split(",")
    if action not in bulk_steps.ACTIONS or not all(word.isdecimal() and len(word) < 18 for word in words):
        raise Refused("Select some runs, and then choose what to do with them.")
    back = HttpResponseRedirect(safe_redirect_path(request.POST.get("next"), reverse("runs")))
    typed = request.POST.get("tags", "").strip()
    tags = [tag for tag in typed.split(",") if tag.strip()]
    if action == "untag" and "," in typed and len(typed) <= limits.TAG_CHARS:
        # A script may have set a tag that contains a comma.
        tags.append(typed)
    if action in ("tag", "untag") and not tags:
        messages.error(request, "No run was changed. Select the runs again, and type at least one tag.")
        return back
    progress = bulk.start(caller_of(request), action, list(map(int, words)), tags)
    # The Runs page itself reports on an action that goes on in the background.
    if progress.state == bulk_progress.Stage.APPLYING:
        return back
    if progress.done_count:
        # The tasks may not have stopped yet.
        verb = _VERBS[action]["doing" if action == "cancel" else "done"]
        messages.success(request, f"{verb} {counted(progress.done_count, 'run')}.")
    if progress.refused_count:
        left = "" if len(words) == 1 else f"Left {counted(progress.refused_count, 'run')} unchanged. "
        messages.error(request, left + progress.first_reasons)
    return back


@require_POST
def stop_bulk_action(request: HttpRequest, id: UUID) -> HttpResponse:
    bulk.stop(caller_of(request), str(id))
    return HttpResponseRedirect(safe_redirect_path(request.POST.get("next"), reverse("runs")))
