"""Reads the shapes in which users have tables."""

from __future__ import annotations

import contextlib
import itertools
import json
from typing import Any, Iterable, Mapping, Sequence

from pooldeck.protocol import media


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
    given = given.tolist() if hasattr(given, "tolist") else iter(given)
    if columns is not None:
        return columns, (_cells(row, columns) for row in given)
    # Any row may add a column, so all are read first. One row past the limit shows that the table is cut.
    rows = list(itertools.islice(given, media.TABLE_ROWS + 1))
    if rows and all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
        return names, (list(map(row.get, names)) for row in rows)
    rows = [row if _is_row(row) else [row] for row in rows]
    numbered = [f"column {number + 1}" for number in range(max(map(len, rows), default=1))]
    return getattr(rows[0], "_fields", numbered) if rows else numbered, rows


def _cells(row: Any, columns: Sequence[str]) -> Sequence[Any]:
    if isinstance(row, (list, tuple)):
        return row
    return list(map(row.get, columns)) if isinstance(row, Mapping) else row if _is_row(row) else [row]


def _is_row(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
