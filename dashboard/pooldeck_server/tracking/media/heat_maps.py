"""Merges histograms into the columns of a heat map, on bins that all of them share."""

import base64
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from pooldeck.protocol import media, png
from pooldeck_server.tracking.media import selectors
from pooldeck_server.tracking.series.samples import Floats, Integers

COLUMNS, ROWS = 240, 64
# A run with more than its share of these is drawn from an even sample.
READ_AT_MOST = 20_000
_COLOUR = (76, 110, 245)


@dataclass(frozen=True)
class Histograms:
    steps: Integers
    contents: list[dict[str, Any]]
    total: int

    @property
    def bounds(self) -> list[float]:
        return [one["edges"][end] for one in self.contents if any(one["counts"]) for end in (0, -1)]


def read(run_id: int, name: str, most: int) -> Histograms:
    items = selectors.items(run_id, name, media.HISTOGRAM)
    if (total := items.count()) > most:
        keys = np.array(items.values_list("pk", flat=True))[np.linspace(0, total - 1, most).astype(int)]
        # Without the series' own filter, the database looks up only these rows.
        items = items.model.objects.filter(pk__in=keys.tolist()).order_by("step", "pk")
    rows = list(items.values_list("step", "content"))
    contents = orjson.loads(b"[%s]" % b",".join(row[1] for row in rows))
    return Histograms(np.array([row[0] for row in rows], np.int64), contents, total)


def draw(all_runs: list[Histograms]) -> list[dict[str, Any] | None]:
    """Return each run's heat map. They share their range of values, so that they can be compared."""
    bounds = [bound for one in all_runs for bound in one.bounds] or [0.0]
    low, high = min(bounds), max(bounds)
    margin = max((high - low) / 100, abs(high) * 1e-9) if high > low else max(abs(high) / 10, 1e-3)
    edges = np.linspace(low - margin, high + margin, ROWS + 1)
    return [_heat_map(one, edges) if one.total else None for one in all_runs]


def _heat_map(histograms: Histograms, edges: Floats) -> dict[str, Any]:
    steps, shares = histograms.steps, shares_between(histograms.contents, edges)
    first, last = int(steps[0]), int(steps[-1])
    places = ((steps - first) / (last - first or 1) * (COLUMNS - 1)).round().astype(np.intp)
    filled, starts = np.unique(places, return_index=True)
    merged = np.add.reduceat(shares, starts)
    # A column without a histogram of its own shows the nearest one.
    merged = merged[np.searchsorted((filled[1:] + filled[:-1]) / 2, np.arange(COLUMNS))]
    # The root keeps thin tails visible.
    strength = np.sqrt(merged / np.maximum(merged.max(axis=1, keepdims=True), 1e-300))
    pixels = np.empty((ROWS, COLUMNS, 4), np.uint8)
    pixels[:, :, :3], pixels[:, :, 3] = _COLOUR, np.where(strength > 1e-6, 20 + 235 * strength, 0).T[::-1]
    return {
        "image": f"data:image/png;base64,{base64.b64encode(png.encode([pixels])).decode()}",
        "x": [first, last],
        "y": [float(edges[0]), float(edges[-1])],
        "count": histograms.total,
        "drawn_count": len(steps),
        "nonfinite_count": sum(bool(one["nonfinite"]) for one in histograms.contents),
    }


def shares_between(contents: list[dict[str, Any]], edges: Floats) -> Floats:
    """Return the share of each histogram's values between neighbouring edges. Values spread evenly within a bin."""
    below = np.zeros((len(contents), len(edges)))
    alike: dict[int, list[int]] = {}
    for index, one in enumerate(contents):
        if len(one["edges"]) == 2:
            alike.setdefault(len(one["counts"]), []).append(index)
        else:
            below[index] = np.interp(edges, one["edges"], [0, *itertools.accumulate(one["counts"])])
    for bins, indexes in alike.items():
        flat = itertools.chain.from_iterable(contents[index]["counts"] for index in indexes)
        counts = np.fromiter(flat, np.float64, bins * len(indexes)).reshape(-1, bins)
        low, high = np.array([contents[index]["edges"] for index in indexes], np.float64).T[:, :, None]
        with np.errstate(over="ignore"):
            place = ((edges - low) * (bins / np.maximum(high - low, 1e-300))).clip(0, bins)
        whole = np.minimum(place.astype(np.intp), bins - 1)
        cells = whole + bins * np.arange(len(indexes))[:, None]
        below[indexes] = counts.cumsum(axis=1).take(cells) - counts.take(cells) * (1 - (place - whole))
    return np.diff(below).clip(0) / np.maximum(below[:, -1:], 1e-300)
