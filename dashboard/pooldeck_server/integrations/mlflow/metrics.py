"""Stores metrics. MLflow's client repeats a request whose answer was lost, and an identical point counts once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pooldeck.protocol import limits
from pooldeck.protocol.assembly import is_metric_name
from pooldeck_server.core import raw_sql
from pooldeck_server.core.database import batched
from pooldeck_server.core.errors import Refused
from pooldeck_server.integrations.mlflow import reading
from pooldeck_server.integrations.mlflow.models import LatestPoint
from pooldeck_server.integrations.trackers import recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import field

_FIELDS = ("step", "time_ms", "value", "newest_ms", "is_overtaken")


class Point(NamedTuple):
    step: int
    time_ms: int
    value: float


def read(given: Sequence[Any]) -> dict[str, list[Point]]:
    by_name = defaultdict(list)
    for one in given:
        try:
            name, value = one["key"], one["value"]
            point = Point(
                int(one.get("step", 0)),
                int(one["timestamp"]),
                value if type(value) is float else field(one, "value", float),
            )
            by_name[name].append(point)
        except KeyError as error:
            raise Refused(f"Missing value for required parameter {error} of a metric.") from None
        except (TypeError, ValueError, AttributeError, OverflowError):
            raise Refused("Invalid value in a metric. It has a key, a value, a timestamp and a step.") from None
    for name, points in by_name.items():
        if not (isinstance(name, str) and is_metric_name(name)):
            raise Refused(f"Invalid value for parameter 'key': give 1 to {limits.METRIC_NAME_CHARS} characters.")
        steps, times_ms, _ = zip(*points, strict=True)
        if max(map(abs, steps + times_ms)) > limits.INTEGER:
            raise Refused("Invalid value for a step or a timestamp: it must be within ±2⁵³.")
    return by_name


def _identity(step: int, time_ms: int, value: float) -> tuple[int, int, float | None]:
    return step, time_ms, None if math.isnan(value) else value


def _distinct(points: list[Point]) -> list[Point]:
    if len({point.step for point in points}) == len(points):
        return points
    return list({_identity(*point): point for point in points}.values())


def _rank(point: Point) -> tuple[int, int, float]:
    return point.step, point.time_ms, -math.inf if math.isnan(point.value) else point.value


def store(client_run: ClientRun, by_name: dict[str, list[Point]]) -> None:
    assembly, rows = recording.assembly_for(client_run), []
    origin_ms = round(assembly.origin * 1000)
    known = {
        one.name: one
        for names in batched(list(by_name))
        for one in raw_sql.load(LatestPoint, run=client_run.run_id, name__in=names)
    }
    for name, given in by_name.items():
        points, latest = _distinct(given), known.get(name)
        if latest and any(one.step <= latest.step and one.time_ms <= latest.newest_ms for one in points):
            stored = {
                _identity(step, time_ms, value) for time_ms, step, value in reading.points_of(client_run.run, name)
            }
            # A time before the attempt's start is stored as that start.
            points = [
                one
                for one in points
                if not {_identity(*one), _identity(one.step, max(one.time_ms, origin_ms), one.value)} & stored
            ]
        if not points:
            continue
        for step, time_ms, value in points:
            assembly.point(name, step, time_ms / 1000, value)
        before = (
            [Point(latest.step, latest.time_ms, math.nan if latest.value is None else latest.value)] if latest else []
        )
        top = max([*points, *before], key=_rank)
        newest_ms = max(latest.newest_ms if latest else 0, *(one.time_ms for one in points))
        rows.append((client_run.run_id, name, *_identity(*top), newest_ms, top is not points[-1]))
    recording.store(client_run, *assembly.take())
    _save_latest(rows)


def _save_latest(rows: list[tuple[Any, ...]]) -> None:
    changes = ", ".join(f"{name} = excluded.{name}" for name in _FIELDS)
    ending = f"ON CONFLICT (run_id, name) DO UPDATE SET {changes}"
    raw_sql.upsert(LatestPoint, ("run_id", "name", *_FIELDS), rows, ending)
