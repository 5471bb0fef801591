"""Reads the shapes in which users have tables."""

from __future__ import annotations

import contextlib
import itertools
import json
from typing import Any, Iterable, Mapping, Sequence


def plain(cell: Any) -> Any:
    """Convert a cell to None, a boolean, a number or text."""
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, (list, tuple, dict)):
        with contextlib.suppress(TypeError, ValueError):
            return json.dumps(value, ensure_ascii=False, default=plain)
    return next((kind for kind in (bool, int, float) if isinstance(value, kind)), str)(value)


def columns_and_rows(given: Any, columns: Sequence[str] | None) -> tuple[Sequence[Any], Iterable[Sequence[Any]]]:
    if hasattr(given, "itertuples"):
        # An index with a name is data, such as the key of a `groupby`.
        is_data = any(given.index.names) or given.index.dtype.kind not in "iu"
        frame = given.reset_index(allow_duplicates=True) if is_data else given
        parts = (frame.iloc[:, place] for place in range(frame.shape[1]))
        cells = [(part if part.dtype.kind == "f" else part.astype(object).where(part.notna(), None)) for part in parts]
        return list(frame.columns), zip(*(part.tolist() for part in cells))
    if hasattr(given, "iter_rows"):
        return given.columns, given.iter_rows()
    if isinstance(given, Mapping):
        if not all(map(_is_row, given.values())):
            return list(given), [list(given.values())]
        return list(given), itertools.zip_longest(*given.values())
    rows = given.tolist() if hasattr(given, "tolist") else list(given)
    if rows and all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(itertools.chain.from_iterable(rows))) if columns is None else columns
        return names, (list(map(row.get, names)) for row in rows)
    rows = [row if _is_row(row) else [row] for row in rows]
    numbered = [f"column {number + 1}" for number in range(max(map(len, rows), default=1))]
    return (getattr(rows[0], "_fields", numbered) if rows else numbered) if columns is None else columns, rows


def _is_row(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
