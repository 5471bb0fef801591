import json
from collections.abc import Sequence
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from pooldeck.protocol import media
from pooldeck_server.core.database import consistent_read
from pooldeck_server.core.errors import Refused
from pooldeck_server.core.pages.base import PAGE_ROWS, page_of, read_query
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.media import panels, selectors, serializers, tables
from pooldeck_server.tracking.media.api import sources_of
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.runs.views import run_context
from pooldeck_server.tracking.search import comparison, legends
from pooldeck_server.tracking.series.catalog import natural_order

FRAMES_PER_PAGE = 24
OFFERED_STEPS = 500
_ORDER = (media.IMAGE, media.TABLE, media.TEXT, media.AUDIO, media.VIDEO, media.HTML, media.MATRIX, media.CURVES)


def media_context(request: HttpRequest, runs: Sequence[Run]) -> dict[str, Any]:
    """Return the context for tracking/media/galleries.html."""
    versions, needle = selectors.versions(runs), request.GET.get("q", "").strip().casefold()
    kinds = [kind for kind in (*_ORDER, media.HISTOGRAM) if any(one.kind == kind for one in versions)]
    chosen = [one for one in versions if needle in one.name.casefold() and request.GET.get("kind") in (None, one.kind)]
    chosen.sort(key=lambda one: (kinds.index(one.kind), natural_order(one.name)))
    page = page_of(request, chosen, max(1, FRAMES_PER_PAGE // len(runs)))
    return {
        "page": page,
        "galleries": [(one, versions[one]) for one in page],
        "kinds": kinds,
        "runs": runs,
        "numbers": ",".join(str(run.pk) for run in runs),
    }


def media_page(request: HttpRequest, run: str) -> HttpResponse:
    context = run_context(request, run)
    return render(request, "tracking/media/page.html", context | media_context(request, [context["run"]]))


@consistent_read()
def frames(request: HttpRequest) -> HttpResponse:
    """Render the inside of a <step-media>."""
    numbers, _ = comparison.resolve_runs(caller_of(request), request.GET.getlist("runs"))
    choice = read_query(request, serializers.PanelChoice)
    named = selectors.Named(choice.pop("name"), choice.pop("kind"))
    panel = panels.gather(legends.of_numbers(numbers), named, **choice)
    return render(request, "tracking/media/frames.html", {"panel": panel, "has_links": True})


def table_page(request: HttpRequest) -> HttpResponse:
    query = request.GET.copy()
    # The page's form has one field for each table.
    query["runs"] = ",".join(filter(None, query.getlist("runs")))
    choice = read_query(request, serializers.TableChoice, query)
    name = choice.pop("name")
    sources = sources_of(caller_of(request), name, choice.pop("runs"))
    choice["key"] = choice.get("key", tables.likely_key(sources)) if len(sources) > 1 else ""
    entries = {one.runs[0]: one for one in legends.of_numbers(list(dict.fromkeys(one.run_id for one in sources)))}
    context: dict[str, Any] = {
        "name": name,
        "key": choice["key"],
        "keys": [one for one in sources[0].table.columns if all(source.type_of(one) for source in sources)],
        "numbers": ",".join(map(str, entries)),
        "chosen": [f"{source.run_id}:{source.step}" for source in sources],
        "offered": [(entry, _offered_steps(number, name, sources)) for number, entry in entries.items()],
        "may_add": len(sources) < tables.JOINED_TABLES,
    }
    try:
        joined = tables.Joined(sources, tables.Query(**choice))
        page = Paginator(range(joined.count), joined.page_size(PAGE_ROWS)).get_page(request.GET.get("page"))
        shown = [entries[source.run_id] for source in sources]
        table = panels.page_of_table(joined, shown, max(0, page.start_index() - 1), page.paginator.per_page)
        context |= {"page": page, "table": table, "report_panel": _report_panel(name, sources, choice)}
    except Refused as refusal:
        context["problem"] = str(refusal)
    return render(request, "tracking/media/table_page.html", context)


def _report_panel(name: str, sources: Sequence[tables.Source], choice: dict[str, Any]) -> str:
    steps = {"runs": [one.run_id for one in sources], "steps": [one.step for one in sources]}
    return json.dumps(
        {"type": "table", "name": name, **steps, **{key: value for key, value in choice.items() if value}}
    )


def _offered_steps(run_id: int, name: str, sources: Sequence[tables.Source]) -> list[tuple[str, int]]:
    steps = list(dict.fromkeys(selectors.steps(run_id, selectors.Named(name, media.TABLE))))
    offered = {*steps[:: 1 + len(steps) // OFFERED_STEPS], steps[-1]}
    return [
        (f"{run_id}:{step}", step) for step in sorted(offered | {one.step for one in sources if one.run_id == run_id})
    ]
