"""The filters and orders of `Api().runs()`, which are written as in MongoDB."""

import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from pooldeck.protocol import limits
from pooldeck.protocol.params import flattened
from pooldeck_server.core.errors import Refused
from pooldeck_server.integrations.wandb.calls import Json

_FIELDS = {
    name: name
    for name in (
        "name",
        "displayName",
        "state",
        "group",
        "jobType",
        "tags",
        "createdAt",
        "heartbeatAt",
        "commit",
        "notes",
    )
}
_FIELDS |= {
    "display_name": "displayName",
    "job_type": "jobType",
    "created_at": "createdAt",
    "heartbeat_at": "heartbeatAt",
}
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_JOINS = {"$and": all, "$or": any, "$nor": lambda results: not any(results)}


class _Fields:
    def __init__(self, message: Json) -> None:
        self._message = message
        config = {name: one["value"] for name, one in json.loads(message["config"]).items()}
        summary = json.loads(message["summaryMetrics"])
        self._nested = {"config": config, "summary_metrics": summary, "summary": summary}

    def get(self, key: str) -> Any:
        source, _, name = key.partition(".")
        if source in self._nested:
            values = self._nested[source] | dict(flattened(self._nested[source]))
            return values.get(name, values.get(name.replace(".value", "", 1)))
        if key == "username":
            return self._message["user"]["username"]
        if key not in _FIELDS:
            raise Refused(
                f"Pooldeck cannot filter or sort by {key[:80]!r}. "
                f"Use config.…, summary_metrics.… or one of {', '.join(_FIELDS)}."
            )
        return self._message[_FIELDS[key]]


def _matches(fields: _Fields, wanted: Any, depth: int = 0) -> bool:
    if not isinstance(wanted, dict) or depth > limits.NESTING:
        raise Refused(f"A filter is an object, nested up to {limits.NESTING} deep.")
    return all(
        _JOINS[key](_matches(fields, one, depth + 1) for one in _listed(condition))
        if key in _JOINS
        else _meets(fields.get(key), condition)
        for key, condition in wanted.items()
    )


def _listed(given: Any) -> list[Any]:
    if not isinstance(given, list):
        raise Refused("$and, $or, $nor, $in, $nin and $all take a list.")
    return given


def _meets(value: Any, condition: Any) -> bool:
    if not (isinstance(condition, dict) and any(key.startswith("$") for key in condition)):
        condition = {"$eq": condition}
    return all(_compares(value, word, wanted) for word, wanted in condition.items())


def _compares(value: Any, word: str, wanted: Any) -> bool:
    parts = [value, *value] if isinstance(value, list) else [value]
    if word in ("$eq", "$ne"):
        return (wanted in parts) == (word == "$eq")
    if word in ("$in", "$nin"):
        return any(one in parts for one in _listed(wanted)) == (word == "$in")
    if word == "$all":
        return all(one in parts for one in _listed(wanted))
    if word == "$exists":
        return (value is not None) == bool(wanted)
    if word == "$regex":
        return isinstance(value, str) and _has_match(value, str(wanted))
    if word not in _ORDERS:
        raise Refused(f"Pooldeck does not know the operator {word[:40]}.")
    are_alike = all(isinstance(one, str) for one in (value, wanted)) or all(
        isinstance(one, int | float) for one in (value, wanted)
    )
    return are_alike and _ORDERS[word](value, wanted)


def _has_match(text: str, pattern: str) -> bool:
    """DuckDB has RE2, which takes linear time. With Python's engine, one pattern could stall the server."""
    import duckdb

    try:
        return bool(duckdb.cursor().execute("SELECT regexp_matches(?, ?)", [text, pattern[:1000]]).fetchall()[0][0])
    except duckdb.Error:
        raise Refused(f"{pattern[:80]!r} is no regular expression.") from None


def rows_of(numbers: Sequence[int], messages: Sequence[Json], wanted: Json, order: str) -> Iterator[tuple[int, Any]]:
    """Yield each matching run's number, with its value to sort by."""
    for number, fields in zip(numbers, map(_Fields, messages), strict=False):
        if _matches(fields, wanted):
            yield number, fields.get(order.lstrip("+-"))


def in_order(rows: list[tuple[int, Any]], order: str) -> list[int]:
    """Runs without a value, or with NaN, come last in either direction."""
    valued = {number: value for number, value in rows if isinstance(value, str | int | float) and value == value}
    ranked = sorted(
        valued, key=lambda number: (isinstance(valued[number], str), valued[number]), reverse=order.startswith("-")
    )
    return ranked + [number for number, _ in rows if number not in valued]
