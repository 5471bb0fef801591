"""Counts values in bins, with torch or NumPy where the values come from one of them."""

from __future__ import annotations

import math
from typing import Any, Iterator

from pooldeck.errors import PooldeckError
from pooldeck.protocol.media import HISTOGRAM_BINS, Histogram

# The copies that counting needs are of this many values at most, which matters on a full GPU.
_PIECE = 2**22


def of(values: Any, bins: int) -> Histogram:
    if not 0 < bins <= HISTOGRAM_BINS:
        raise PooldeckError(f"A histogram has 1 to {HISTOGRAM_BINS:,} bins.")
    if isinstance(values, tuple) and len(values) == 2 and all(hasattr(part, "__len__") for part in values):
        counts, edges = (list(map(float, part)) for part in values)
        if len(edges) == len(counts) + 1:
            return Histogram.of_bins(counts, edges)
    if hasattr(values, "detach"):
        return _of_tensor(values, bins)
    return _of_array(values, bins) if hasattr(values, "__array__") else _of_list(list(_flat(values)), bins)


def pieces_of(tensor: Any) -> tuple[Any, ...]:
    """Split this process's part of a tensor, which may be sharded or sparse, into flat pieces."""
    local = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
    return (local.coalesce().values() if local.is_sparse else local).reshape(-1).split(_PIECE)


def _counted(counts: list[float], low: float, high: float, size: int) -> Histogram:
    return Histogram(counts, [low, high], size - int(sum(counts)))


def _of_array(values: Any, bins: int) -> Histogram:
    import numpy as np

    given = finite = np.asarray(values).reshape(-1)
    if given.dtype.kind not in "iuf" or given.dtype == np.float16:
        given = finite = given.astype(np.float64)
    low, high = (float(given.min()), float(given.max())) if given.size else (math.nan, math.nan)
    if not math.isfinite(high - low):
        finite = given[np.isfinite(given)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low == high:
        return _counted([finite.size], low, high, given.size)
    counts = np.zeros(bins + 1, np.int64)
    # np.histogram refuses a range that is narrow for its type. Small pieces stay in the processor's cache.
    for start in range(0, finite.size, 2**16):
        places = np.subtract(finite[start : start + 2**16], low, dtype=np.float64) / (high - low) * bins
        counts += np.bincount(places.astype(np.intp), minlength=bins + 1)
    counts[-2] += counts[-1]
    return _counted(counts[:-1].tolist(), low, high, given.size)


def _of_tensor(tensor: Any, bins: int) -> Histogram:
    """Count on the tensor's own device, so that only the counts are copied."""
    pieces = pieces_of(tensor)

    def finite_pieces() -> Iterator[Any]:
        for piece in pieces:
            wide = piece.double() if piece.element_size() > 4 else piece.float()
            # The sum is a quick test that all values are finite.
            if (finite := wide if wide.sum().isfinite() else wide[wide.isfinite()]).numel():
                yield finite

    bounds = [(float(one.min()), float(one.max()), one.numel()) for one in finite_pieces()] or [(0.0, 0.0, 0)]
    low, high, size = min(one[0] for one in bounds), max(one[1] for one in bounds), sum(map(len, pieces))
    if low == high:
        return _counted([sum(one[2] for one in bounds)], low, high, size)
    shares = ((one / 2).sub_(low / 2).div_(high / 2 - low / 2) for one in finite_pieces())
    counts: Any = sum(one.mul_(bins).int().clamp_(0, bins - 1).bincount(minlength=bins) for one in shares)
    return _counted(counts.tolist(), low, high, size)


def _flat(values: Any) -> Iterator[float]:
    for value in values:
        if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0:
            yield from _flat(value)
        else:
            yield float(value)


def _of_list(values: list[float], bins: int) -> Histogram:
    finite = list(filter(math.isfinite, values))
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    if low == high:
        return _counted([len(finite)], low, high, len(values))
    counts = [0] * bins
    for value in finite:
        counts[min(int((value - low) / (high - low) * bins), bins - 1)] += 1
    return _counted(list(counts), low, high, len(values))
