"""Names the lines of a chart by what differs between their runs."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pooldeck.protocol.params import flattened
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.search import table
from pooldeck_server.tracking.search.keys import Key

LABEL_PARAMS = 3
_VALUE_CHARS = 24


@dataclass(frozen=True)
class Entry:
    """A run, or a group of runs that is drawn as their mean."""

    # This is the run's number. A group has a negative one, which depends only on its value.
    id: int
    label: str
    runs: list[int]
    # This chooses the colour.
    index: int
    is_baseline: bool = False


def of_numbers(numbers: Sequence[int]) -> list[Entry]:
    found = Run.objects.select_related("flow").only("name", "params", "flow__name").in_bulk(numbers)
    return of_runs([found[number] for number in numbers if number in found])


def of_runs(runs: Sequence[Run]) -> list[Entry]:
    pairs = enumerate(zip(runs, labels(runs), strict=True))
    return [Entry(run.pk, label, [run.pk], index) for index, (run, label) in pairs]


def of_groups(groups: Sequence[table.Group], key: Key, first_index: int = 0) -> list[Entry]:
    return [
        Entry(
            -1 - zlib.crc32(group.filter.encode(errors="replace")),
            f"No {key.label}" if group.value is None else f"{key.label}={_short(group.value)}",
            group.numbers,
            index,
        )
        for index, group in enumerate(groups, first_index)
    ]


def labels(runs: Sequence[Run]) -> list[str]:
    """Label runs by their titles if those differ, and add the fewest parameters that tell the others apart."""
    has_one_title = len({run.title for run in runs}) == 1
    parts = [() if has_one_title else (run.title,) for run in runs]
    params = [dict(flattened(run.params)) for run in runs] if len(set(parts)) < len(runs) else []
    columns = {
        name: [f"{name.rpartition('.')[2]}={_short(own[name])}" if name in own else "" for own in params]
        for name in dict.fromkeys(name for own in params for name in own)
        # Paths and ids differ in every run, and say nothing.
        if not any(len(str(own.get(name))) > _VALUE_CHARS for own in params)
    }
    differing = {name: column for name, column in columns.items() if len(set(column)) > 1}
    extended: list[tuple[str, ...]] = list(parts)
    for _ in range(LABEL_PARAMS if differing else 0):
        best = max(differing.values(), key=lambda column: len(set(zip(extended, column, strict=True))))
        if len(set(zip(extended, best, strict=True))) > len(set(extended)):
            extended = [(*before, more) for before, more in zip(extended, best, strict=True)]
    return [" ".join(filter(None, own)) or run.title for run, own in zip(runs, extended, strict=True)]


def _short(value: Any) -> str:
    return f"{value:.4g}" if type(value) is float else value if isinstance(value, str) else json.dumps(value)
