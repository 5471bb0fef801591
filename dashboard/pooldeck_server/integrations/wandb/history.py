"""Puts a run's points together again as W&B's rows, one for each step."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from pooldeck.protocol import limits, media
from pooldeck_server.core.database import consistent_read, filter_in
from pooldeck_server.core.errors import Refused
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import field, parse
from pooldeck_server.integrations.wandb.calls import Call, Json
from pooldeck_server.tracking.media.models import Item
from pooldeck_server.tracking.media.selectors import content_of
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.series import sources
from pooldeck_server.tracking.series.models import Kind
from pooldeck_server.tracking.series.packs import reading as packs
from pooldeck_server.tracking.series.samples import Samples
from pooldeck_server.tracking.series.sources import BEYOND_END, Source

ROWS, VALUES = 100_000, 5_000_000
_OWN_KEYS = ("_step", "_timestamp", "_runtime")


def _sources(client_run: ClientRun, names: Collection[str] | None, kind: str) -> list[Source]:
    streams, summary_names = series.streams(client_run.run), set(client_run.state.get("summary_names", ()))
    with consistent_read():
        found = sources.find(streams, kind, names)
        if kind == Kind.METRIC:
            wanted = series.metric_names([client_run.run_id]) if names is None else names
            found += (
                packs.find(streams, missing, False) if (missing := set(wanted) - {one.name for one in found}) else []
            )
    return [one for one in found if one.name not in summary_names]


def _between(source: Source, low: int, high: int) -> Iterator[Samples]:
    is_plain = source.steps is None and source.is_metric
    for part in source.between(*((low + source.shift, high + source.shift) if is_plain else (-BEYOND_END, BEYOND_END))):
        yield part[(low <= part.step) & (part.step <= high)]


def _rows(client_run: ClientRun, keys: list[str] | None, spec: Json, kind: str = Kind.METRIC) -> list[Json]:
    """Return an even sample of the rows. With `keys`, only rows that have them all count."""
    low, high = (
        max(field(spec, "minStep", int, -limits.INTEGER), -limits.INTEGER),
        min(field(spec, "maxStep", int, limits.INTEGER), limits.INTEGER) - 1,
    )
    names = None if keys is None else [key for key in keys if key not in _OWN_KEYS] or None
    found = _sources(client_run, names, kind)
    texts = Item.objects.filter(series__run=client_run.run_id, series__kind=media.TEXT, step__range=(low, high))
    texts = texts.none() if kind != Kind.METRIC else texts.filter(series__name__in=names) if names else texts
    steps_of: dict[str, Any] = defaultdict(lambda: np.empty(0, np.int64))
    for source in found:
        name = source.name if names else ""
        steps_of[name] = np.unique(
            np.concatenate([steps_of[name], *(part.step for part in _between(source, low, high))])
        )
    for name in names or [""]:
        own = (texts.filter(series__name=name) if name else texts).values_list("step", flat=True)
        steps_of[name] = np.union1d(steps_of[name], np.fromiter(own, np.int64))
    steps, *others = steps_of.values()
    for other in others:
        steps = np.intersect1d(steps, other)
    count = min(len(steps), max(1, field(spec, "samples", int, 0) or field(spec, "pageSize", int, 500)))
    if count > ROWS or count * len(found) > VALUES:
        raise Refused(f"Ask for up to {ROWS:,} rows and {VALUES:,} values at once, or use scan_history.")
    rows = _filled(
        found,
        steps[np.linspace(0, len(steps) - 1, count).round().astype(np.int64)],
        client_run.run.created_at.timestamp(),
    )
    for item in filter_in(texts.select_related("series"), "step", rows):
        rows[item.step][item.series.name] = content_of(item)["text"]
    return [row if keys is None else {key: row[key] for key in keys if key in row} for row in rows.values()]


def _filled(found: list[Source], steps: Any, origin: float) -> dict[int, Json]:
    """Ranks that log one metric give their mean, as in Pooldeck's own charts."""
    rows: dict[int, Json] = {step: {"_step": step} for step in steps.tolist()}
    counts: dict[tuple[str, int], int] = defaultdict(int)
    for source in found if rows else ():
        own: dict[int, tuple[int, float]] = {}
        for part in _between(source, int(steps[0]), int(steps[-1])):
            chosen = part[np.isin(part.step, steps)]
            own.update(
                zip(chosen.step.tolist(), zip(chosen.time_ms.tolist(), chosen.last.tolist(), strict=True), strict=True)
            )
        for step, (time_ms, value) in own.items():
            row, time, count = rows[step], (time_ms + source.owner.origin_ms) / 1000, counts[source.name, step]
            mean = (row[source.name] * count + value) / (count + 1) if count else value
            row |= {
                "_timestamp": time,
                "_runtime": round(time - origin, 3),
                source.name: int(mean) if mean.is_integer() and abs(mean) <= limits.INTEGER else mean,
            }
            counts[source.name, step] += 1
    return rows


def full(call: Call) -> Json:
    client_run = call.client_run("name", "run")
    is_system = "events(" in call.query
    rows = _rows(client_run, None, call.given, Kind.READING if is_system else Kind.METRIC)
    return {"project": {"run": {"events" if is_system else "history": list(map(json.dumps, rows))}}}


def sampled(call: Call) -> Json:
    client_run, found = call.client_run("name", "run"), []
    for text in call.get("specs", list, [])[:10] or [call.get("spec", str)]:
        spec = parse(field({"spec": text}, "spec", str), dict, "spec")
        rows = _rows(client_run, [field({"key": key}, "key", str) for key in field(spec, "keys", list)[:500]], spec)
        # These rows are part of the answer's own JSON, which has no NaN.
        found.append(
            [
                {
                    key: json.dumps(one) if isinstance(one, float) and not np.isfinite(one) else one
                    for key, one in row.items()
                }
                for row in rows
            ]
        )
    return {"project": {"run": {"sampledHistory": found}}}


def exports(call: Call) -> Json:
    """There are no Parquet files, so the client asks for pages of rows from the first step on."""
    call.client_run("runName")
    return {"project": {"run": {"parquetHistory": {"parquetUrls": [], "liveData": [{"_step": 0}]}}}}
