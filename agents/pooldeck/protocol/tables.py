"""Writes and reads a table's file. Each line is a JSON array of rows, and each row is an array of cells.

A cell is null, a boolean, a number or text. NaN and the infinities are the texts that `float` reads. A cell with media
is the text "KIND:FILE", such as "image:3fa2.png".
"""

import itertools
import json
import math
from typing import IO, Any, Callable, Iterable, Iterator, List, NamedTuple, Sequence, Set

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, media
from pooldeck.protocol.records import storable

LINE_BYTES = 32 * limits.MIB
_CELLS_AT_ONCE = 20_000
_PLAIN = frozenset((type(None), bool, int, float, str))


class Attached(NamedTuple):
    kind: str
    file: str


class Writer:
    """`convert` turns any other object into a plain value or an `Attached`, and `clean` masks and shortens a text."""

    def __init__(self, columns: Sequence[str], convert: Callable[[Any], Any], clean: Callable[[str], str]) -> None:
        if not 0 < len(columns) <= media.TABLE_COLUMNS:
            raise PooldeckError(f"A table has 1 to {media.TABLE_COLUMNS:,} columns; this has {len(columns):,}.")
        self._columns = _distinct(columns)
        self._convert, self._clean = convert, clean
        self._seen: List[Set[type]] = [set() for _ in columns]
        self.is_cut = False

    def write(self, rows: Iterable[Sequence[Any]], file: IO[bytes], name: str) -> media.Table:
        remaining, count, size_bytes, width = iter(rows), 0, 0, len(self._columns)
        while some := list(itertools.islice(remaining, min(_CELLS_AT_ONCE // width, media.TABLE_ROWS - count))):
            if set(map(len, some)) != {width}:
                if max(map(len, some)) > width:
                    raise PooldeckError(f"A row has {max(map(len, some))} cells, but the table has {width} columns.")
                some = [[*row, *[None] * (width - len(row))] for row in some]
            lines = b"".join(_lines(list(zip(*map(self._cells, zip(*some), self._seen)))))
            if (size_bytes := size_bytes + len(lines)) > media.TABLE_BYTES:
                break
            file.write(lines)
            count += len(some)
        self.is_cut = bool(some) or next(remaining, None) is not None
        return media.Table(name, self._columns, list(map(_type_of, self._seen)), count)

    def _cells(self, cells: Sequence[Any], seen: Set[type]) -> Sequence[Any]:
        """Convert a part of one column. Each check looks at all its cells at once, which is most of the speed."""
        if not (types := set(map(type, cells))) <= _PLAIN:
            cells = [cell if type(cell) in _PLAIN else self._convert(cell) for cell in cells]
            types = set(map(type, cells))
        seen |= types
        if str in types:
            texts = cells if len(types) == 1 else [cell for cell in cells if type(cell) is str]
            # Several texts fit the length of one cell, so that `clean` leaves them as they are.
            count = max(1, media.CELL_CHARS // (max(map(len, texts)) + 1))
            joined = ("\n".join(texts[start : start + count]) for start in range(0, len(texts), count))
            if any(self._clean(text) != text for text in joined):
                cells = [self._clean(cell) if type(cell) is str else cell for cell in cells]
        if float in types and not (len(types) == 1 and math.isfinite(sum(cells))):
            cells = [json.dumps(cell) if type(cell) is float and not math.isfinite(cell) else cell for cell in cells]
        return [":".join(cell) if type(cell) is Attached else cell for cell in cells] if Attached in types else cells


def _lines(rows: List[Any]) -> Iterator[bytes]:
    line = json.dumps(rows, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    if len(line) < LINE_BYTES:
        yield line + b"\n"
    elif len(rows) == 1:
        raise PooldeckError(f"A row of a table holds up to {LINE_BYTES // limits.MIB} MB.")
    else:
        yield from itertools.chain(_lines(rows[: len(rows) // 2]), _lines(rows[len(rows) // 2 :]))


def _type_of(seen: Set[type]) -> str:
    types = seen - {type(None)}
    if Attached in types:
        return "media"
    return "boolean" if types == {bool} else "number" if types and types <= {int, float} else "text"


def _distinct(columns: Sequence[str]) -> List[str]:
    names: List[str] = []
    for column in columns:
        name = storable(column)[: limits.METRIC_NAME_CHARS]
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        names.append(next(one for one in itertools.chain([name], numbered) if one not in names))
    return names


def read(lines: Iterable[bytes], types: Sequence[str]) -> Iterator[List[Any]]:
    numeric = [place for place, kind in enumerate(types) if kind == "number"]
    for row in itertools.chain.from_iterable(map(json.loads, lines)):
        for place in numeric:
            if type(row[place]) is str:
                row[place] = float(row[place])
        yield row
