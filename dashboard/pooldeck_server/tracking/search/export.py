"""Streams runs and metric points as CSV."""

import itertools
import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from pooldeck.protocol import limits
from pooldeck_server.core.database import batched
from pooldeck_server.core.errors import Refused
from pooldeck_server.core.spreadsheets import as_csv, escape_formula
from pooldeck_server.tracking.runs.models import Param, Run
from pooldeck_server.tracking.search import table
from pooldeck_server.tracking.search.keys import FIELD, FIELDS, METRICS, PARAMS, Key
from pooldeck_server.tracking.series import selectors as series

# Spreadsheets have at most 16,384 columns.
CSV_COLUMNS = 16_000
RUNS_AT_ONCE = 500
_HEADINGS = {"tag": "tags", "duration": "duration_seconds", "disk": "size_bytes"}
_HEADINGS |= {name: f"{name}_at" for name in ("created", "started", "ended")}


def load_in_batches(numbers: Sequence[int]) -> Iterator[list[Run]]:
    """Yield the runs in groups that have few enough runs and metrics to fit in memory."""
    for some in batched(numbers, RUNS_AT_ONCE):
        portion: list[Run] = []
        metric_count = 0
        for run in table.load_runs(some):
            portion.append(run)
            if (metric_count := metric_count + run.metric_count) > limits.METRIC_NAMES:
                yield portion
                portion, metric_count = [], 0
        if portion:
            yield portion


def runs_csv(numbers: Sequence[int], chosen: Sequence[Key], asked_about: Sequence[Key] = ()) -> Iterator[str]:
    """Stream each run's fields and the chosen columns.

    If none are chosen, export every parameter, every metric's last value and the statistics in `asked_about`.
    """
    statistics = [key for key in dict.fromkeys(asked_about) if key.statistic != "last"]
    logged = [key for key in chosen if key.source != FIELD] if chosen else [*_all_logged(numbers), *statistics]
    fields = [Key(FIELD, name) for name in FIELDS]
    if table.PARENT not in chosen and not _has_children(numbers):
        fields.remove(table.PARENT)
    columns = [*fields, *logged]
    headings = [
        "id",
        *(_HEADINGS.get(key.name, key.name) if key.source == FIELD else escape_formula(str(key)) for key in columns),
    ]
    rows = (
        [run.uuid, *map(_csv_cell, cells)]
        for portion in load_in_batches(numbers)
        for run, cells in zip(portion, table.cells(portion, columns), strict=True)
    )
    return as_csv(itertools.chain([headings], rows), 100)


def _has_children(numbers: Sequence[int]) -> bool:
    return any(Run.objects.filter(pk__in=some, parent__isnull=False).exists() for some in batched(numbers))


def _all_logged(numbers: Sequence[int]) -> list[Key]:
    found: set[Key] = set()
    for some in batched(numbers):
        params = Param.objects.filter(run__in=some).order_by().values_list("name", flat=True).distinct()
        for source, names in ((PARAMS, params), (METRICS, series.metric_names(some))):
            found.update(Key(source, name) for name in names)
        if len(found) > CSV_COLUMNS:
            raise Refused(f"These runs have over {CSV_COLUMNS:,} parameters and metrics. Choose columns, or use JSON.")
    return sorted(found, key=lambda key: (key.source != PARAMS, key.name))


def _csv_cell(value: Any) -> Any:
    if value is table.ABSENT or value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else escape_formula(value)
