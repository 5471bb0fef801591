"""The pages that compare up to 100 runs side by side."""

from typing import Any
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from pooldeck.protocol.params import flattened
from pooldeck_server.core.database import batched
from pooldeck_server.core.pages.base import page_of
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.media import selectors as media
from pooldeck_server.tracking.media.views import media_context
from pooldeck_server.tracking.runs.models import Run, State
from pooldeck_server.tracking.search import comparison, legends, scatter, table
from pooldeck_server.tracking.search.digits import format_distinctly
from pooldeck_server.tracking.search.expression import STATISTICS
from pooldeck_server.tracking.search.keys import METRICS, PARAMS, Key
from pooldeck_server.tracking.series import catalog, charts
from pooldeck_server.tracking.series import selectors as series

# The table is paged, because the browser lays out all its cells at once.
CELLS_PER_PAGE = 5000
OFFERED_NAMES = 500
_METRICS = "Metrics, last value"
# The charts and the scatter plot keep these settings in the URL, and the tabs pass them on.
_VIEW = ("smoothing", "log", "axis", "zoom", "hidden", "x", "y", "statistic", "x_scale", "y_scale")
_IS_LOG = {"log": True, "linear": False}


def _compared(request: HttpRequest) -> dict[str, Any]:
    found, missing = comparison.resolve_runs(caller_of(request), request.GET.getlist("runs"))
    runs = table.load_runs(found)
    numbers = ",".join(str(run.pk) for run in runs)
    view = {name: request.GET[name] for name in _VIEW if request.GET.get(name)}
    return {
        "runs": runs,
        "missing": missing,
        "numbers": numbers,
        "tab_query": urlencode({"runs": numbers, **view}, safe=","),
        "live_runs": [run for run in runs if not run.is_final or run.state == State.LOST],
        "has_media": media.exists_in(runs),
    }


def _metric_names(context: dict[str, Any]) -> list[str]:
    numbers = [run.pk for run in context["runs"]]
    return list(dict.fromkeys([*series.leading_metrics(numbers), *series.metric_names(numbers)]))


def chart_page(request: HttpRequest) -> HttpResponse:
    context = _compared(request)
    names = catalog.of_runs([run.pk for run in context["runs"]])
    context["entries"] = legends.of_runs(context["runs"])
    return render(request, "tracking/search/compare/charts.html", context | charts.chart_groups(request, names))


def differences(request: HttpRequest) -> HttpResponse:
    context = _compared(request)
    runs = context["runs"]
    params, (code, packages) = comparison.param_differences(runs), comparison.provenance_differences(runs)
    # Metric values are filled in below, for the current page only.
    metrics: list[tuple[str, list[Any]]] = [(name, []) for name in _metric_names(context)]
    parts = {
        "Parameters": params,
        _METRICS: comparison.Differences(metrics, 0),
        "Code and machine": code,
        "Packages": packages,
    }
    # A section without rows still gets its heading, which says that the runs do not differ there.
    rows = [
        (title, part, row) for title, part in parts.items() for row in part.rows or [("", [])] * bool(part.same_count)
    ]
    page = page_of(request, rows, max(50, CELLS_PER_PAGE // len(runs)))
    for some in batched([row for title, _, row in page if title == _METRICS], table.COLUMNS):
        by_run = table.cells(runs, [Key(METRICS, name) for name, _ in some])
        for (_, values), of_runs in zip(some, zip(*by_run, strict=True), strict=True):
            values += format_distinctly(of_runs)
    return render(request, "tracking/search/compare/differences.html", context | {"page": page})


def scatter_page(request: HttpRequest) -> HttpResponse:
    context, query = _compared(request), request.GET
    runs = context["runs"]
    every_param = (name for run in runs for name, _ in flattened(run.params))
    params = list(dict.fromkeys([*(name for name, _ in comparison.param_differences(runs).rows), *every_param]))
    metrics = _metric_names(context)
    statistic = query["statistic"] if query.get("statistic") in STATISTICS else "last"
    x_name, y_name = query.get("x") or next(iter(params), ""), query.get("y") or next(iter(metrics), "")
    context |= {
        "params": params,
        "metrics": metrics,
        "x_menu": _menu("x", "Parameter", params, x_name),
        "y_menu": _menu("y", "Metric", metrics, y_name),
        "statistics": STATISTICS,
        "statistic": statistic,
        **_plot(request, runs, Key(PARAMS, x_name), Key(METRICS, y_name, statistic)),
    }
    return render(request, "tracking/search/compare/scatter.html", context)


def _plot(request: HttpRequest, runs: list[Run], x_key: Key, y_key: Key) -> dict[str, Any]:
    """Return the scatter plot's axes, and a dot for each run that has a place on both."""
    values = [[None if value is table.ABSENT else value for value in row] for row in table.cells(runs, [x_key, y_key])]
    x = scatter.axis([row[0] for row in values], _IS_LOG.get(request.GET.get("x_scale", "")))
    y = scatter.axis([row[1] for row in values], _IS_LOG.get(request.GET.get("y_scale", "")))
    dots = [
        {"run": run, "index": index, "left": left, "bottom": bottom, "x": row[0], "y": row[1]}
        for index, (run, row, left, bottom) in enumerate(zip(runs, values, x.places, y.places, strict=True))
        if left is not None and bottom is not None
    ]
    return {"x": x, "y": y, "x_name": x_key.name, "y_name": y_key.name, "dots": dots, "left_out": len(runs) - len(dots)}


def _menu(field: str, label: str, names: list[str], chosen: str) -> dict[str, Any]:
    """Return the context for tracking/search/compare/axis_menu.html."""
    offered = list(dict.fromkeys([*names[:OFFERED_NAMES], chosen]))
    return {"field": field, "label": label, "names": offered, "chosen": chosen, "is_cut": len(names) > OFFERED_NAMES}


def media_page(request: HttpRequest) -> HttpResponse:
    context = _compared(request)
    return render(request, "tracking/search/compare/media.html", context | media_context(request, context["runs"]))
