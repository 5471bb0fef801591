"""Gathers what a panel shows as JSON, and turns that into a drawing or a table."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from django.utils.safestring import SafeString

from pooldeck_server.core.errors import Refused
from pooldeck_server.core.spreadsheets import as_csv, escape_formula
from pooldeck_server.tracking.media import panels as media_panels
from pooldeck_server.tracking.media import selectors as media
from pooldeck_server.tracking.media import tables
from pooldeck_server.tracking.runs.descriptions import number_in
from pooldeck_server.tracking.search import drawing, table
from pooldeck_server.tracking.search.keys import FIELD
from pooldeck_server.tracking.search.legends import Entry
from pooldeck_server.tracking.workspace import lines

DRAWN_BUCKETS = 6000
TABLE_ROWS = 100

Panel = dict[str, Any]
Data = dict[str, Any]


def title_of(panel: Panel) -> str:
    names = panel.get("metrics") or panel.get("keys") or [panel["name"]]
    return panel.get("title") or ("Parallel coordinates" if panel["type"] == "parallel" else ", ".join(names))


def gather(panel: Panel, entries: Sequence[Entry]) -> Data:
    try:
        if not entries:
            raise Refused("No run matches.")
        found = {"line": _lines, "bar": _bars, "parallel": _parallel, "media": _media, "table": _table}[panel["type"]](
            panel, entries
        )
    except Refused as refusal:
        found = {"problem": str(refusal)}
    return {"type": panel["type"], "title": title_of(panel), **found}


def _lines(panel: Panel, entries: Sequence[Entry]) -> Data:
    count = min(400, max(50, DRAWN_BUCKETS // (len(entries) * len(panel["metrics"]))))
    query = lines.Query(panel["metrics"], panel.get("x", "step"), count, *panel.get("zoom", ()))
    by_id = {entry.id: entry for entry in entries}
    if not (found := lines.read({entry.id: entry.runs for entry in entries}, query)):
        raise Refused("These runs have no such points.")
    drawn = [{**line, "entry": vars(by_id[line["run"]])} for line in found]
    view: Data = {key: panel[key] for key in ("log", "smoothing") if key in panel}
    return {"lines": drawn, "axis": query.axis, "has_many_metrics": len(query.metrics) > 1, **view}


def _values(panel: Panel, entries: Sequence[Entry]) -> tuple[list[str], dict[int, list[Any]]]:
    keys = table.columns_named(panel["keys"])
    runs = table.load_runs(list({number for entry in entries for number in entry.runs}))
    by_run = {run.pk: list(map(_plain, row)) for run, row in zip(runs, table.cells(runs, keys), strict=True)}
    return [key.name.capitalize() if key.source == FIELD else key.label for key in keys], by_run


def _plain(value: Any) -> Any:
    if value is table.ABSENT or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value if value is None or isinstance(value, bool | int | float) else str(value)[:100]


def _label(entry: dict[str, Any]) -> str:
    return f"#{entry['id']} {entry['label']}" if entry["id"] > 0 else f"{entry['label']} ×{len(entry['runs'])}"


def _bars(panel: Panel, entries: Sequence[Entry]) -> Data:
    (names, by_run), rows = _values(panel, entries), []
    for place, name in enumerate(names):
        for entry in entries:
            numbers = (number_in(str(by_run[number][place])) for number in entry.runs if number in by_run)
            values = [number for number in numbers if number is not None and math.isfinite(number)]
            spread = {"low": min(values), "high": max(values)} if len(values) > 1 else {}
            label = _label(vars(entry)) + (f" · {name}" if len(names) > 1 else "")
            mean = sum(value / len(values) for value in values) if values else None
            rows.append({"label": label, "index": entry.index, "value": mean, **spread})
    return {"rows": rows}


def _parallel(panel: Panel, entries: Sequence[Entry]) -> Data:
    names, by_run = _values(panel, entries)
    rows = [
        {"id": number, "label": f"#{number} {entry.label}", "index": entry.index, "values": by_run[number]}
        for entry in entries
        for number in entry.runs
        if number in by_run
    ]
    return {"names": names, "rows": rows}


def single_runs(entries: Sequence[Entry], most: int = 12) -> list[Entry]:
    """Return the entries whose media are shown. Media have no mean, so a group gives its first run."""
    return [Entry(one.runs[0], one.label, one.runs[:1], one.index) for one in entries[:most]]


def _media(panel: Panel, entries: Sequence[Entry]) -> Data:
    shown = single_runs(entries)
    named = media.Named(panel["name"], media.kind_of([one.id for one in shown], panel["name"]))
    return media_panels.gather(shown, named, panel.get("step"))


def _table(panel: Panel, entries: Sequence[Entry]) -> Data:
    by_id = {entry.id: entry for entry in single_runs(entries, tables.JOINED_TABLES)}
    numbers = panel.get("runs", list(by_id))
    if not by_id.keys() >= set(numbers):
        raise Refused("Some of this table's runs are deleted, or in another project.")
    steps = [*panel.get("steps", ()), *[None] * len(numbers)]
    sources = [tables.Source.at(number, panel["name"], step) for number, step in zip(numbers, steps, strict=False)]
    query = tables.Query(**{key: panel[key] for key in tables.Query.__dataclass_fields__ if key in panel})
    joined = tables.Joined(sources, query)
    page = media_panels.page_of_table(joined, [by_id[number] for number in numbers], 0, joined.page_size(TABLE_ROWS))
    return {"name": panel["name"], "count": 1, "table": page}


def svg_of(data: Data) -> SafeString:
    if data["type"] == "bar":
        return drawing.bars(data["rows"], f"Bar chart of {data['title']}")
    if data["type"] == "parallel":
        return drawing.parallel(data["names"], data["rows"], data["title"])
    shown = [
        drawing.Line(
            _label(line["entry"]) + (f" · {line['name']}" if data["has_many_metrics"] else ""),
            line["x"],
            _smoothed(line["mean"], data.get("smoothing", 0)),
            line["entry"]["index"],
            line["place"],
            line["min"],
            line["max"],
            line["resumes"],
            [x for x, count in zip(line["x"], line["nonfinite"], strict=True) if count],
            line["entry"]["is_baseline"],
        )
        for line in data["lines"]
    ]
    x_label = {"elapsed": "seconds"}.get(data["axis"], data["axis"].removeprefix(lines.METRIC_AXIS))
    return drawing.lines(shown, f"Chart of {data['title']}", x_label, data.get("log", False))


def _smoothed(values: list[float | None], weight: float) -> list[float | None]:
    """Do what `smoothed` in lines.js does, so that a saved chart looks like the live one."""
    total, share, result = 0.0, 0.0, []
    for value in values:
        if value is not None:
            total, share = weight * total + (1 - weight) * value, weight * share + (1 - weight)
        result.append(None if value is None else total / share)
    return result


def csv_of(data: Data) -> Iterator[str]:
    rows: list[Sequence[Any]]
    if data["type"] == "bar":
        rows = [
            ("run", "value", "low", "high"),
            *((one["label"], one["value"], one.get("low"), one.get("high")) for one in data["rows"]),
        ]
    elif data["type"] == "parallel":
        rows = [("run", *data["names"]), *((one["label"], *one["values"]) for one in data["rows"])]
    else:
        rows = [("run", "metric", data["axis"].removeprefix(lines.METRIC_AXIS), "mean", "min", "max", "count")]
        for line in data["lines"]:
            columns = (line[field] for field in ("x", "mean", "min", "max", "count"))
            rows += [(_label(line["entry"]), line["name"], *row) for row in zip(*columns, strict=True)]
    return as_csv(map(escape_formula, row) for row in rows)
