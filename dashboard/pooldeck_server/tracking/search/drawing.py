"""Draws charts as SVG that needs no script and no style sheet, for pages, reports, notebooks and downloads."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from django.utils.html import escape
from django.utils.safestring import SafeString, mark_safe

from pooldeck.protocol.names import one_line
from pooldeck.protocol.units import format_number
from pooldeck_server.tracking.search import scatter

WIDTH = 480
LEGEND_ROWS = 8
DASHES = ("none", "6 4", "2 3", "10 3 2 3")
_LEFT, _RIGHT, _TOP = 56, 14, 12
_GREY = "#8a93a3"
_FROM_LMS = ((4.0767, -3.3077, 0.2310), (-1.2684, 2.6098, -0.3413), (-0.0042, -0.7034, 1.7076))

Values = Sequence[float | None]


@dataclass(frozen=True)
class Line:
    label: str
    x: Sequence[float]
    y: Values
    index: int = 0
    dash: int = 0
    low: Values = ()
    high: Values = ()
    resumes: Sequence[float] = ()
    # These are the places of values that were NaN or infinite.
    broken: Sequence[float] = ()
    is_baseline: bool = False


def colour(index: int) -> str:
    """Return the hue of `.swatch` in charts.css, between its light and dark shades, as RGB that any program reads."""
    light, angle = 0.6 + 0.05 * (index % 3), math.radians(264 + 137.5 * index)
    a, b = 0.15 * math.cos(angle), 0.15 * math.sin(angle)
    cones = [(light + x * a + y * b) ** 3 for x, y in ((0.3963, 0.2158), (-0.1056, -0.0639), (-0.0895, -1.2915))]
    linear = (min(max(sum(map(float.__mul__, row, cones)), 0), 1) for row in _FROM_LMS)
    return "#" + "".join(f"{round(255 * value ** (1 / 2.2)):02x}" for value in linear)


def _text(x: float, y: float, words: str, anchor: str = "start", chars: int = 60) -> str:
    shown = one_line(words if len(words) <= chars else f"{words[: chars - 1]}…")
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="currentColor">{escape(shown)}</text>'


def _title(words: str) -> str:
    return f"<title>{escape(one_line(words))}</title>"


def _svg(parts: Iterable[str], height: float, label: str, width: int = WIDTH) -> SafeString:
    size = f'viewBox="0 0 {width} {height:.0f}" width="{width}" height="{height:.0f}"'
    font = 'font-family="Inter, system-ui, sans-serif" font-size="11"'
    role = f'class="drawing" role="img" aria-label="{escape(one_line(label))}"'
    return mark_safe(f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font} {role}>{"".join(parts)}</svg>')


def titled(svg: str, title: str) -> str:
    """Return a drawing as a file of its own, with a title and a white ground."""
    width, height = map(int, svg.partition('viewBox="0 0 ')[2].partition('"')[0].split())
    heading = f'<g font-size="13" font-weight="600">{_text(10, 20, title, chars=64)}</g>'
    parts = ['<rect width="100%" height="100%" fill="#fff"/>', heading, f'<g transform="translate(0 28)">{svg}</g>']
    return _svg([f'<g color="#171a21">{"".join(parts)}</g>'], height + 32, title, width)


class _Frame:
    """Two axes with their ticks, and the pixel of each value."""

    def __init__(self, xs: Values, ys: Values, height: int, log: bool = False, x_label: str = "") -> None:
        self.bottom, self.height = height - (36 if x_label else 22), height
        self.x, x_ticks = _scale(xs, _LEFT, WIDTH - _RIGHT, False)
        self.y, y_ticks = _scale(ys, self.bottom, _TOP, log)
        self.parts = [_text((_LEFT + WIDTH) / 2, height - 4, x_label, "middle")] * bool(x_label)
        for tick in y_ticks:
            rule = f'<path d="M{_LEFT} {self.y(tick):.1f}H{WIDTH - _RIGHT}" stroke="{_GREY}" opacity=".25"/>'
            self.parts += [rule, _text(_LEFT - 7, self.y(tick) + 4, _tick(tick), "end")]
        self.parts += [_text(self.x(tick), self.bottom + 16, _tick(tick), "middle") for tick in x_ticks]

    def path(self, points: Iterable[tuple[float, Any]]) -> str:
        return "M" + "L".join(f"{self.x(x):.1f} {self.y(y):.1f}" for x, y in points)


def _tick(value: float) -> str:
    if 1e4 <= abs(value) < 1e15:
        power = int(math.log10(abs(value))) // 3
        return f"{value / 1000**power:.4g}{' KMBT'[power]}"
    return format_number(value)


def _is_drawable(value: float | None, log: bool = False) -> bool:
    return value is not None and abs(value) < 1e300 and (value > 0 or not log)


def _scale(values: Values, start: float, end: float, log: bool) -> tuple[Callable[[float], float], list[float]]:
    scaled = math.log10 if log else float
    known = [scaled(value) for value in values if value is not None and _is_drawable(value, log)] or [0.0]
    low, high = min(known), max(known)
    if high - low <= max(abs(high) * 1e-9, 1e-290):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)

    def place(value: float) -> float:
        share = (scaled(value) - low) / (high - low) if value > 0 or not log else 0
        return start + min(max(share, 0), 1) * (end - start)

    return place, scatter.log_ticks(low, high) if log else scatter.even_ticks(low, high)


def lines(shown: Sequence[Line], label: str, x_label: str, log: bool = False, has_legend: bool = True) -> SafeString:
    ys = [value for line in shown for values in (line.y, line.low, line.high) for value in values]
    frame = _Frame([x for line in shown for x in line.x], ys, 240, log, x_label)
    parts = list(frame.parts)
    for line in shown:
        own, stroke = [_title(line.label)], colour(line.index)
        are_drawn = [_is_drawable(value, log) for value in line.y]
        for is_drawn, indexes in itertools.groupby(range(len(line.x)), are_drawn.__getitem__):
            stretch = list(indexes) if is_drawn else []
            if stretch and line.low and line.low != line.high:
                edge = [
                    *((line.x[at], line.high[at]) for at in stretch),
                    *((line.x[at], line.low[at]) for at in stretch[::-1]),
                ]
                own.append(f'<path d="{frame.path(edge)}z" fill="{stroke}" opacity=".15" stroke-width=".7"/>')
            if stretch:
                width = 5 if len(stretch) == 1 else 3 if line.is_baseline else 1.5
                path = frame.path((line.x[at], line.y[at]) for at in stretch)
                dash = DASHES[line.dash % len(DASHES)]
                own.append(f'<path d="{path}h0" fill="none" stroke-width="{width}" stroke-dasharray="{dash}"/>')
        own += [f'<path d="M{frame.x(x):.1f} {_TOP}V{frame.bottom}" stroke-dasharray="2 4"/>' for x in line.resumes]
        own += [f'<path d="M{frame.x(x) - 3:.1f} 3h6l-3 5z" fill="{stroke}"/>' for x in line.broken]
        parts.append(
            f'<g class="line" stroke="{stroke}" stroke-linecap="round" stroke-linejoin="round">{"".join(own)}</g>'
        )
    legend = _legend(shown, frame.height + 14) if has_legend else []
    return _svg([*parts, *legend], frame.height + 6 + 16 * -(-len(legend) // 2), label)


def _legend(shown: Sequence[Line], top: float) -> list[str]:
    parts: list[str] = []
    most = 2 * LEGEND_ROWS
    for place, line in enumerate(shown[:most]):
        x, y = 10 + place % 2 * WIDTH / 2, top + place // 2 * 16
        if place == most - 1 and len(shown) > most:
            return [*parts, _text(x, y, f"and {len(shown) - place} more")]
        dash = DASHES[line.dash % len(DASHES)]
        mark = f'<path d="M{x} {y - 4}h16" stroke="{colour(line.index)}" stroke-width="2.5" stroke-dasharray="{dash}"/>'
        parts.append(f"<g>{_title(line.label)}{mark}{_text(x + 22, y, line.label, chars=36)}</g>")
    return parts


def bars(rows: Sequence[dict[str, Any]], label: str) -> SafeString:
    """Draw rows that have a `label`, an `index` and a `value`. A group's row also has `low` and `high`."""
    ends = [row.get(name) for row in rows for name in ("value", "low", "high")]
    place, _ = _scale([0, *ends], 190, WIDTH - 64, False)
    parts = []
    for number, row in enumerate(rows):
        y, value = 6 + 22 * number, row["value"]
        parts += [f"<g>{_title(row['label'])}", _text(182, y + 12, row["label"], "end", 30), "</g>"]
        if _is_drawable(value):
            left, right = sorted((place(0), place(value)))
            size = f'x="{left:.1f}" y="{y}" width="{max(1, right - left):.1f}" height="16" rx="2"'
            parts.append(f'<rect {size} fill="{colour(row["index"])}"/>')
        if _is_drawable(row.get("low")) and _is_drawable(row.get("high")):
            whisker = f"M{place(row['low']):.1f} {y + 4}v8m0 -4H{place(row['high']):.1f}m0 -4v8"
            parts.append(f'<path d="{whisker}" fill="none" stroke="currentColor"/>')
        parts.append(_text(WIDTH - 4, y + 12, "–" if value is None else format_number(value), "end"))
    return _svg(parts, 12 + 22 * len(rows), label)


def parallel(names: Sequence[str], rows: Sequence[dict[str, Any]], label: str) -> SafeString:
    """Draw rows that have an `id`, a `label`, an `index` and a list of `values`. parallel.js adds the brushes."""
    width, top, bottom = max(WIDTH, 110 * len(names)), 26, 250
    axes = [scatter.axis([row["values"][at] for row in rows], None) for at in range(len(names))]
    xs = [64 + at * (width - 128) / max(1, len(names) - 1) for at in range(len(names))]

    def y_of(place: float | None) -> float:
        # A run without the value passes below the axis.
        return bottom + 14 if place is None else bottom - place / 100 * (bottom - top)

    parts = []
    for number, row in enumerate(rows):
        points = " ".join(f"{x:.1f},{y_of(axis.places[number]):.1f}" for x, axis in zip(xs, axes, strict=True))
        look = f'fill="none" stroke="{row.get("colour") or colour(row["index"])}" opacity=".7" stroke-width="1.4"'
        parts.append(f'<polyline data-line="{row["id"]:d}" points="{points}" {look}>{_title(row["label"])}</polyline>')
    for x, name, axis in zip(xs, names, axes, strict=True):
        parts += [f'<path d="M{x:.1f} {top}V{bottom}" stroke="{_GREY}"/>', _text(x, 13, name, "middle", 18)]
        parts += [_text(x - 5, y_of(place) + 4, words, "end", 10) for place, words in axis.ticks]
        parts += [_text(x - 5, bottom + 18, "none", "end")] * (None in axis.places)
        parts.append(f'<rect data-axis="" x="{x - 14:.1f}" y="{top}" width="28" height="{bottom - top}" opacity="0"/>')
    return _svg(parts, bottom + 24, label, width)


def heat_map(drawn: dict[str, Any], step: int | None, label: str) -> SafeString:
    frame = _Frame(drawn["x"], drawn["y"], 210, x_label="step")
    size = f'x="{_LEFT}" y="{_TOP}" width="{WIDTH - _LEFT - _RIGHT}" height="{frame.bottom - _TOP}"'
    image = f'<image href="{escape(drawn["image"])}" {size} preserveAspectRatio="none" image-rendering="pixelated"/>'
    cursor = "" if step is None else f'<path d="M{frame.x(step):.1f} {_TOP}V{frame.bottom}" stroke="currentColor"/>'
    return _svg([*frame.parts, image, cursor], frame.height, label)


def histogram(counts: Sequence[float], edges: Sequence[float], label: str) -> SafeString:
    frame = _Frame(edges, [0, max(counts) or 1], 120)
    parts = list(frame.parts)
    for count, (low, high) in zip(counts, itertools.pairwise(edges), strict=True):
        if count:
            width, height = max(1, frame.x(high) - frame.x(low)), max(1, frame.bottom - frame.y(count))
            size = f'y="{frame.bottom - height:.1f}" width="{width:.1f}" height="{height:.1f}"'
            words = _title(f"{format_number(low)} to {format_number(high)}: {format_number(count)}")
            parts.append(f'<rect x="{frame.x(low):.1f}" {size} fill="#4c6ef5">{words}</rect>')
    return _svg(parts, frame.height, label)
