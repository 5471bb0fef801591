"""Prints the API's lists. Rich is imported only to draw a table, so that commands start quickly."""

from collections.abc import Sequence
from typing import Any

from pooldeck.cli.common import print_result


def print_page(page: dict[str, Any], table: str, if_empty: str, as_json: bool) -> None:
    """Print a list from the API. `table` names the function in `compute_tables` that draws it."""
    if as_json or not page["results"]:
        print_result(page, if_empty, as_json)
    else:
        from pooldeck.cli import compute_tables, tables

        tables.console().print(getattr(compute_tables, table)(page["results"]), crop=False)


def print_rows(
    content: Any, headings: Sequence[str], rows: Sequence[Sequence[Any]], if_empty: str, as_json: bool
) -> None:
    """Print `content` as JSON, or else the rows as a table."""
    if as_json or not rows:
        print_result(content, if_empty, as_json)
    else:
        from pooldeck.cli import tables

        tables.console().print(tables.plain_table(list(headings), [list(map(str, row)) for row in rows]), crop=False)
