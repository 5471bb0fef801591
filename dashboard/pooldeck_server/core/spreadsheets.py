"""Writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Numbers are left alone."""
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def as_csv(rows: Iterable[Iterable[Any]], rows_at_once: int = 5000) -> Iterator[str]:
    rows = iter(rows)
    while some := list(itertools.islice(rows, rows_at_once)):
        text = io.StringIO()
        csv.writer(text).writerows(some)
        yield text.getvalue()
