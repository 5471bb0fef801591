"""Sorts, filters, pages and joins tables. Users' names and values reach SQL only as column numbers and parameters."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pooldeck.protocol import media
from pooldeck.protocol.records import load
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.core.spreadsheets import as_csv, escape_formula
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.media import selectors, table_cache
from pooldeck_server.tracking.media.models import Item
from pooldeck_server.tracking.runs.descriptions import number_in
from pooldeck_server.tracking.search import expression

JOINED_TABLES = 10
CELLS_PER_PAGE = 20_000


@dataclass(frozen=True)
class Source:
    run_id: int
    item_id: int
    step: int
    table: media.Table
    file: Artifact

    @classmethod
    def of(cls, run_id: int, item: Item) -> "Source":
        table = load(media.Table, selectors.content_of(item))
        if (file := selectors.attachments(run_id, [table.file]).get(table.file)) is None:
            raise NotFound(f"The rows of step {item.step:,} are still on their way, or retention has removed them.")
        return cls(run_id, item.pk, item.step, table, file)

    @classmethod
    def at(cls, run_id: int, name: str, step: int | None) -> "Source":
        """Return the run's last table of that name, at or before the step."""
        items = selectors.items(run_id, name, media.TABLE)
        if (item := (items if step is None else items.filter(step__lte=step)).last()) is None:
            raise NotFound(f"Run {run_id} has no table named {name[:80]!r}{'' if step is None else ' by that step'}.")
        return cls.of(run_id, item)

    def type_of(self, column: str) -> str:
        return self.table.types[self.table.columns.index(column)] if column in self.table.columns else ""


@dataclass(frozen=True)
class Query:
    # Without a key, tables are joined by the place of their rows.
    key: str = ""
    filter: str = ""
    q: str = ""
    sort: str = ""
    only_differing: bool = False


class Joined:
    """One table, or several side by side. `score@2` names the column `score` of the second."""

    def __init__(self, sources: Sequence[Source], query: Query) -> None:
        if not 0 < len(sources) <= JOINED_TABLES:
            raise Refused(f"Choose 1 to {JOINED_TABLES} tables.")
        self.sources, self.query = sources, query if len(sources) > 1 else dataclasses.replace(query, key="")
        if self.query.key and not all(source.type_of(query.key) for source in sources):
            raise Refused(f"Not all of these tables have the column {query.key[:80]!r}. Choose another key.")
        named = (column for source in sources for column in source.table.columns)
        self.columns = list(dict.fromkeys([*filter(None, [self.query.key]), *named]))
        self._values: list[Any] = []
        self._rows_sql = f"FROM {self._from()} WHERE {self._where()}"
        self._order_sql = self._order()

    @property
    def count(self) -> int:
        return _count(self._rows_sql, *self._values)

    def page_size(self, wanted: int) -> int:
        return max(1, min(wanted, CELLS_PER_PAGE // (len(self.columns) * len(self.sources))))

    def rows(self, offset: int, limit: int) -> list[list[list[Any]]]:
        """Return rows. Each has, for each column, the value in each table. A value with media is a dict."""
        with table_cache.cursor() as cursor:
            found = cursor.execute(f"{self._select()} LIMIT {limit:d} OFFSET {offset:d}", self._values).fetchall()
        cells: list[Any] = list(zip(*found, strict=True))
        for place, (column, source) in enumerate(self._pairs() if found else ()):
            cells[place] = _typed(cells[place], source, column)
        width = len(self.sources)
        return [[list(row[at : at + width]) for at in range(0, len(row), width)] for row in zip(*cells, strict=True)]

    def csv(self) -> Iterator[str]:
        pairs = self._pairs()
        spelled = "{0}" if len(self.sources) == 1 else "{0} (run {1.run_id}, step {1.step})"
        yield from as_csv([[escape_formula(spelled.format(*pair)) for pair in pairs]])
        are_texts = [source.type_of(column) != "number" for column, source in pairs]
        with table_cache.cursor() as cursor:
            cursor.execute(self._select(), self._values)
            while some := cursor.fetchmany(self.page_size(2000)):
                yield from as_csv(map(_for_spreadsheet, row, are_texts) for row in some)

    def _pairs(self) -> list[tuple[str, Source]]:
        return [(column, source) for column in self.columns for source in self.sources]

    def _select(self) -> str:
        cells = (self._cell(column, at) for column in self.columns for at in range(len(self.sources)))
        return f"SELECT {', '.join(cells)} {self._rows_sql} ORDER BY {self._order_sql}"

    def _cell(self, column: str, at: int, prefix: str = "c") -> str:
        columns = self.sources[at].table.columns
        return f"t{at}.{prefix}{columns.index(column)}" if column in columns else "NULL::VARCHAR"

    def _bound(self, value: Any) -> str:
        self._values.append(value)
        return f"${len(self._values)}"

    def _from(self) -> str:
        parts = []
        for at, source in enumerate(self.sources):
            rows = f"read_parquet({self._bound(str(table_cache.parquet_of(source.file.blob, source.table.types)))})"
            if key := self.query.key:
                is_number = all(one.type_of(key) == "number" for one in self.sources)
                text = f"c{source.table.columns.index(key)}"
                # 1 and 1.0 are one key. Rows that repeat a key are matched in their order.
                text = rf"regexp_replace({text}, '\.0$', '')" if is_number else text
                turn = "row_number() OVER (PARTITION BY key ORDER BY place)"
                rows = f"(SELECT *, {turn} AS turn FROM (SELECT *, coalesce({text}, '') AS key FROM {rows}))"
            else:
                rows = f"(SELECT *, place AS turn FROM {rows})"
            parts.append(f"{rows} t{at}" + (f" USING ({'key, ' if key else ''}turn)" if at else ""))
        return " FULL JOIN ".join(parts)

    def _where(self) -> str:
        query, conditions = self.query, ["true"]
        if query.filter.strip():
            conditions.append(self._condition(expression.parse(query.filter)))
        searched = [
            self._cell(column, at)
            for at, source in enumerate(self.sources)
            for column in source.table.columns
            if source.type_of(column) != "media"
        ]
        if searched and (words := query.q.strip()):
            needle = self._bound(words)
            conditions.append(_any([f"contains(lower({cell}), lower({needle}))" for cell in searched]))
        if query.only_differing and len(self.sources) > 1:
            conditions.append(_any(list(self._differences())))
        return " AND ".join(conditions)

    def _differences(self) -> Iterator[str]:
        for column in self.columns:
            types = {source.type_of(column) for source in self.sources}
            # The names of files always differ, so they say nothing.
            for at in range(1, len(self.sources)) if types.isdisjoint(("media", "")) else ():
                prefixes = "cn" if types == {"number"} else "c"
                pairs = (
                    f"{self._cell(column, 0, one)} IS DISTINCT FROM {self._cell(column, at, one)}" for one in prefixes
                )
                yield " AND ".join(pairs)

    def _named(self, name: str) -> tuple[str, list[int]] | None:
        """Return the column that a name means, and the tables that it means it in."""
        column, _, number = name.rpartition("@")
        chosen = [at for at in range(len(self.sources)) if number == str(at + 1) and name not in self.columns]
        wanted = column if chosen else name
        found = wanted if wanted in self.columns else {one.lower(): one for one in self.columns}.get(wanted.lower(), "")
        having = [at for at in chosen or range(len(self.sources)) if self.sources[at].type_of(found)]
        return (found, having) if having else None

    def _condition(self, node: expression.Node) -> str:
        if isinstance(node, expression.Junction):
            parts = list(map(self._condition, node.parts))
            return f"(NOT {parts[0]})" if node.word == "not" else f"({f' {node.word} '.join(parts)})"
        if node.statistic or not (named := self._named(node.name.text)):
            raise node.name.error(f"the columns are {', '.join(self.columns[:12])}")
        return _any([self._comparison(node, named[0], at) for at in named[1]])

    def _comparison(self, node: expression.Comparison, column: str, at: int) -> str:
        text, kind = self._cell(column, at), self.sources[at].type_of(column)
        if node.operator == "has":
            return f"{text} IS NOT NULL"
        if node.operator in ("~", "!~"):
            return (
                f"{'NOT ' * (node.operator == '!~')}contains(lower({text}), lower({self._bound(node.values[0].text)}))"
            )
        tests = []
        for value in node.values:
            operator, number = "=" if node.operator == "!=" else node.operator, number_in(value.text)
            if kind == "number" and number is not None:
                tests.append(f"{self._cell(column, at, 'n')} {operator} {self._bound(number)}")
            elif kind == "number" and (value.text.lower() != "nan" or operator != "="):
                raise value.error(f"{column} holds numbers")
            else:
                spelled = {"boolean": value.text.lower(), "number": "NaN"}.get(kind, value.text)
                tests.append(f"{text} {operator} {self._bound(spelled)}")
        return f"{text} IS NOT NULL AND NOT {_any(tests)}" if node.operator == "!=" else _any(tests)

    def _order(self) -> str:
        places, sort = ", ".join(f"t{at}.place" for at in range(len(self.sources))), self.query.sort
        if not sort:
            return places
        if not (named := self._named(sort.removeprefix("-"))):
            raise Refused(f"There is no column {sort[:80]!r} to sort by.")
        prefix = "n" if all(self.sources[at].type_of(named[0]) == "number" for at in named[1]) else "c"
        value = f"coalesce({', '.join(self._cell(named[0], at, prefix) for at in named[1])})"
        return f"{value} {'DESC' if sort.startswith('-') else 'ASC'} NULLS LAST, {places}"


@functools.lru_cache(maxsize=64)
def _count(rows_sql: str, *values: Any) -> int:
    """Each file is named after its content, so paging and sorting need not count again."""
    with table_cache.cursor() as cursor:
        return cursor.execute(f"SELECT count(*) {rows_sql}", values).fetchone()[0]


def _any(conditions: list[str]) -> str:
    return f"coalesce({' OR '.join(f'({one})' for one in conditions) or 'false'}, false)"


def _for_spreadsheet(cell: str | None, is_text: bool) -> str | None:
    # A column's type is only what the sender says.
    return escape_formula(cell) if is_text or number_in(cell or "") is None else cell


def _typed(cells: Sequence[str | None], source: Source, column: str) -> list[Any]:
    kind = source.type_of(column)
    if kind == "media":
        parts = [(cell or "").partition(":") for cell in cells]
        files = selectors.attachments(source.run_id, (name for _, _, name in parts))
        return [
            {"kind": own, "file": selectors.file_of(files.get(name))} if own in _CELL_KINDS else cell
            for cell, (own, _, name) in zip(cells, parts, strict=True)
        ]
    return list(cells if kind == "text" else map(_parsed, cells))


_CELL_KINDS = (media.IMAGE, media.AUDIO, media.VIDEO, media.HTML)


def _parsed(cell: str | None) -> Any:
    """Return a number or a boolean. NaN and the infinities stay text, since JSON lacks them."""
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        if math.isfinite(value := json.loads(cell or "")):
            return value
    return cell


def differs(one: Any, other: Any) -> bool:
    first, second = (
        cell["file"] and cell["file"]["sha256"] if isinstance(cell, dict) else cell for cell in (one, other)
    )
    return first != second


def likely_key(sources: Sequence[Source]) -> str:
    """Return a column that all the tables have and whose name says that it identifies a row, if there is one."""
    shared = [column for column in sources[0].table.columns if all(source.type_of(column) for source in sources)]
    names = ("id", "key", "idx", "index", "prompt", "question", "input")
    return next((column for name in names for column in shared if column.lower() == name), "")
