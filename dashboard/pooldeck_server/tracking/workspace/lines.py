"""Computes the lines of a panel: metrics and formulas, against any axis, for runs and for groups of runs."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pooldeck_server.core.database import batched, consistent_read
from pooldeck_server.tracking.series import buckets
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.series.models import Stream
from pooldeck_server.tracking.series.samples import Floats, Integers, Samples, group_starts, json_numbers, nan_as_none
from pooldeck_server.tracking.workspace import formulas

METRIC_AXIS = "metrics."
# A longer series is averaged to this many points before it is combined with another.
EXACT_POINTS = 250_000
_RUNS_AT_ONCE = 10

Line = dict[str, Any]


@dataclass(frozen=True)
class Query:
    # Each is a metric's name or a formula.
    metrics: Sequence[str]
    axis: str = "step"
    buckets: int = 300
    start: float = -math.inf
    end: float = math.inf


@dataclass(frozen=True)
class _Curve:
    x: Floats
    rows: Samples
    resumes: list[float]


@consistent_read()
def read(groups: Mapping[int, Sequence[int]], query: Query) -> list[Line]:
    """Return a line for each metric and each group, by the group's id. A group of several runs is their mean."""
    numbers, lines = sorted({number for members in groups.values() for number in members}), []
    for place, text in enumerate(query.metrics):
        curves = dict(_curves(numbers, text, query))
        for key, members in groups.items():
            if own := [curves[number] for number in members if number in curves and len(curves[number].x)]:
                line = _single(own[0]) if len(own) == 1 else _mean(own, query.buckets)
                lines.append({"run": key, "name": text, "place": place, **line})
    return lines


def _streams(numbers: Sequence[int]) -> Any:
    return Stream.objects.filter(attempt__run__in=numbers)


def _curves(numbers: Sequence[int], text: str, query: Query) -> Iterator[tuple[int, _Curve]]:
    if query.axis.startswith(METRIC_AXIS):
        is_metric = text in series.metric_names(numbers)
    else:
        plain = buckets.Query(text, buckets=query.buckets, axis=query.axis, start=query.start, end=query.end)
        found = buckets.rows_by("run_id", _streams(numbers), plain)
        for number, one in found.items():
            resumes = [_place(resume, one.origin_ms, query.axis) for resume in one.resumes]
            yield (
                number,
                _Curve(_place((one.rows.position, one.rows.time_ms), one.origin_ms, query.axis), one.rows, resumes),
            )
        if found:
            return
        is_metric = False
    formula = formulas.Formula.of_metric(text) if is_metric else formulas.parse(text)
    x_name = query.axis.removeprefix(METRIC_AXIS) if query.axis.startswith(METRIC_AXIS) else None
    for some in batched(numbers, _RUNS_AT_ONCE):
        operands = {
            name: buckets.rows_by("run_id", _streams(some), buckets.Query(name, buckets=EXACT_POINTS), EXACT_POINTS)
            for name in {*formula.names, *filter(None, [x_name])}
        }
        for number in some:
            if all(number in by_run and len(by_run[number].rows) for by_run in operands.values()):
                yield number, _combined(formula, x_name, {name: one[number] for name, one in operands.items()}, query)


def _place(point: tuple[Any, Any], origin_ms: int, axis: str) -> Any:
    position, time_ms = point
    return position * 1.0 if axis == "step" else (time_ms - origin_ms) / 1000


def _combined(formula: formulas.Formula, x_name: str | None, read: dict[str, buckets.Reduced], query: Query) -> _Curve:
    """Evaluate at each point of the rarest metric. The others give their latest value, so nothing is invented."""
    base = min((read[name] for name in formula.names), key=lambda one: len(one.rows))
    # Where steps repeat, only the time says which points belong together.
    is_regular = all(np.array_equal(one.rows.position, one.rows.step) for one in read.values())
    steps_agree = all(np.array_equal(one.rows.step, base.rows.step) for one in read.values())

    def keys_of(rows: Samples) -> Integers:
        return rows.position if is_regular or steps_agree else np.maximum.accumulate(rows.time_ms)

    places = {name: keys_of(one.rows).searchsorted(keys_of(base.rows), "right") - 1 for name, one in read.items()}
    values = {name: np.where(one.rows.finite, one.rows.mean, one.rows.last)[places[name]] for name, one in read.items()}
    x = values[x_name] if x_name else _place((base.rows.position, base.rows.time_ms), base.origin_ms, query.axis)
    is_known = np.isfinite(x) & (np.abs(x) < 1e300) & np.all([place >= 0 for place in places.values()], axis=0)
    resumed = base.rows.position.searchsorted([position for position, _ in base.resumes]).clip(max=len(x) - 1)
    kept = np.flatnonzero(is_known & (query.start <= x) & (x <= query.end))
    kept = kept[x[kept].argsort(kind="stable")]
    rows = Samples.of_points(base.rows.step[kept], base.rows.time_ms[kept], formula.evaluate(values)[kept])
    curve = _Curve(x[kept], rows, x[resumed[is_known[resumed]]].tolist())
    if not len(kept):
        return curve
    width = (curve.x[-1] - curve.x[0]) / query.buckets if len(kept) > query.buckets else 0
    starts = group_starts((curve.x - curve.x[0]) // width if width else curve.x)
    return dataclasses.replace(curve, x=curve.x[np.append(starts[1:], len(kept)) - 1], rows=rows.merged(starts))


def _single(curve: _Curve) -> Line:
    rows = curve.rows
    return {
        "x": curve.x.tolist(),
        "step": rows.step.tolist(),
        **({} if np.array_equal(rows.position, rows.step) else {"position": rows.position.tolist()}),
        **{field: nan_as_none(getattr(rows, field)) for field in ("mean", "min", "max")},
        "last": json_numbers(rows.last),
        "count": (rows.finite + rows.nonfinite).tolist(),
        "nonfinite": rows.nonfinite.tolist(),
        "resumes": curve.resumes,
    }


def _mean(curves: list[_Curve], most: int) -> Line:
    """Average runs, each only within its own range. The band goes from the lowest run to the highest."""
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x if len(x) <= most else x[np.linspace(0, len(x) - 1, most).astype(int)]
    values = np.array([np.interp(x, one.x, one.rows.mean, left=np.nan, right=np.nan) for one in curves])
    broken = np.concatenate([curve.x[curve.rows.nonfinite > 0] for curve in curves])
    with warnings.catch_warnings(action="ignore"):
        mean, low, high = (reduce(values, axis=0) for reduce in (np.nanmean, np.nanmin, np.nanmax))
    return {
        "x": x.tolist(),
        "mean": nan_as_none(mean),
        "min": nan_as_none(low),
        "max": nan_as_none(high),
        "last": json_numbers(mean),
        "count": np.isfinite(values).sum(axis=0).tolist(),
        "nonfinite": np.bincount(x.searchsorted(broken).clip(max=len(x) - 1), minlength=len(x)).tolist(),
        "resumes": [],
    }
