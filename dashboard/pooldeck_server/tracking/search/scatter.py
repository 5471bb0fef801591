"""Computes the positions of a scatter plot's dots and ticks, in percent of each axis."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pooldeck.protocol.units import format_number
from pooldeck_server.tracking.runs.descriptions import number_in

MAX_TICKS = 6
# Values that span this factor get a logarithmic axis by default.
LOG_FROM_RATIO = 50


@dataclass(frozen=True)
class Axis:
    # There is one position for each value. It is None if the value cannot be plotted.
    places: list[float | None]
    ticks: list[tuple[float, str]]
    is_log: bool = False
    may_be_log: bool = False


def axis(values: Sequence[Any], log: bool | None) -> Axis:
    """Build an axis for values that may include None. If any value is not a number, the axis shows categories."""
    numbers = [_number(value) for value in values]
    if any(value is not None and number is None for value, number in zip(values, numbers, strict=True)):
        return _categories(values)
    finite = [number for number in numbers if number is not None and abs(number) < 1e300]
    if not finite:
        return Axis([None] * len(values), [])
    may_be_log = min(finite) > 0
    is_log = may_be_log and (max(finite) / min(finite) >= LOG_FROM_RATIO if log is None else log)
    scaled = math.log10 if is_log else float
    low, high = scaled(min(finite)), scaled(max(finite))
    margin = _margin(low, high)
    low, high = low - margin, high + margin

    def place(number: float) -> float:
        return round(100 * (scaled(number) - low) / (high - low), 2)

    ticks = log_ticks(low, high) if is_log else even_ticks(low, high)
    places = [place(number) if number is not None and abs(number) < 1e300 else None for number in numbers]
    return Axis(places, [(place(tick), format_number(tick)) for tick in ticks], is_log, may_be_log)


def _margin(low: float, high: float) -> float:
    if high > low:
        return max((high - low) * 0.06, abs(high) * 1e-9, 1e-290)
    return max(abs(high) * 0.1, 1e-290) if high else 1


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        return math.nan if value == "NaN" else number_in(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return math.inf if abs(value) > 1e300 else float(value)


def even_ticks(low: float, high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / MAX_TICKS))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= MAX_TICKS)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def log_ticks(low: float, high: float) -> list[float]:
    if high - low < 1:
        return [tick for tick in even_ticks(10**low, 10**high) if tick > 0]
    powers = range(max(-300, math.floor(low)), min(300, math.ceil(high)) + 1, math.ceil((high - low) / MAX_TICKS))
    ticks = (factor * 10.0**power for power in powers for factor in ((1, 3) if high - low < 3 else (1,)))
    return [tick for tick in ticks if low <= math.log10(tick) <= high]


def _categories(values: Sequence[Any]) -> Axis:
    labels = [None if value is None else value if isinstance(value, str) else json.dumps(value) for value in values]
    distinct = sorted({label for label in labels if label is not None})
    place = {label: round(100 * (index + 0.5) / len(distinct), 2) for index, label in enumerate(distinct)}
    labelled = distinct[:: math.ceil(len(distinct) / 10)]
    return Axis([None if label is None else place[label] for label in labels], [(place[one], one) for one in labelled])
