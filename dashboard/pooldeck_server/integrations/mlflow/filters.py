"""MLflow's syntax for filters and orders. It has comparisons joined by AND, and nothing else."""

import fnmatch
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pooldeck_server.core.errors import Refused

T = TypeVar("T")

FILTER_CHARS, COMPARISONS = 100_000, 50
ATTRIBUTES, METRICS, PARAMS, TAGS, DATASETS = "attributes", "metrics", "params", "tags", "datasets"
_SOURCES = {
    **dict.fromkeys(("attribute", "attributes", "attr", "run"), ATTRIBUTES),
    **dict.fromkeys(("metric", "metrics"), METRICS),
    **dict.fromkeys(("param", "params", "parameter", "parameters"), PARAMS),
    **dict.fromkeys(("tag", "tags"), TAGS),
    **dict.fromkeys(("dataset", "datasets"), DATASETS),
}
_TEXT = r"""'(?:[^']|'')*+'|"(?:[^"]|"")*+\""""
_NUMBER = r"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:e[-+]?\d+)?"
_KEY = rf"\s*+(?:(?P<source>\w++)\.)?(?P<name>`[^`]++`|{_TEXT}|[\w./:-]++)\s*+"
_COMPARISON = re.compile(
    rf"{_KEY}(?:(?P<null>is\s+(?:not\s+)?null)|(?P<operator>[<>!]?=|[<>]|i?like\b|(?:not\s+)?in\b)\s*+"
    rf"(?P<value>{_TEXT}|{_NUMBER}|\((?:[\s,]*+(?:{_TEXT}|{_NUMBER}))*+[\s,]*+\)))\s*+(?:and\s++(?=\S)|\Z)",
    re.IGNORECASE,
)
_ORDER = re.compile(rf"{_KEY}(?P<way>asc|desc)?\s*", re.IGNORECASE)
_OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Key:
    source: str
    name: str


@dataclass(frozen=True)
class Comparison:
    key: Key
    operator: str
    value: Any

    def test(self) -> Callable[[Any], bool]:
        """Return the test for a value, which is None where there is none."""
        if self.operator.endswith("null"):
            return lambda value: (value is None) == (self.operator == "is null")
        if self.operator.endswith("in"):
            return lambda value: value is not None and (str(value) in self.value) == (self.operator == "in")
        if self.operator.endswith("like"):
            # fnmatch's translation cannot backtrack without end.
            glob = "".join({"%": "*", "_": "?"}.get(one, f"[{one}]" if one in "*?[" else one) for one in self.value)
            pattern = re.compile(fnmatch.translate(glob), re.IGNORECASE if self.operator == "ilike" else 0)
            return lambda value: value is not None and bool(pattern.match(str(value)))
        compare, wanted = _OPERATORS[self.operator], self.value
        if isinstance(wanted, str):
            return lambda value: value is not None and compare(str(value), wanted)
        return lambda value: isinstance(value, (int, float)) and compare(value, wanted)


def _unquoted(text: str) -> str:
    return text[1:-1].replace(text[0] * 2, text[0]) if text[0] in "'\"`" else text


def _key(found: re.Match[str]) -> Key:
    if (source := _SOURCES.get((found["source"] or ATTRIBUTES).lower())) is None:
        raise Refused(
            f"Invalid entity type {found['source'][:80]!r}. Use metrics, params, tags, datasets or attributes."
        )
    return Key(source, _unquoted(found["name"]))


def comparisons(text: str) -> Iterator[Comparison]:
    at, text = 0, text.strip()
    for _ in range(COMPARISONS if len(text) <= FILTER_CHARS else 0):
        if at == len(text):
            return
        if not (found := _COMPARISON.match(text, at)):
            example = "metrics.loss < 1 and params.model = 'mlp'"
            raise Refused(f"Invalid clause in the filter, at {text[at : at + 60]!r}. Write it like: {example}")
        at = found.end()
        yield _comparison(found)
    if at < len(text):
        raise Refused(f"A filter has up to {COMPARISONS} comparisons and {FILTER_CHARS:,} characters.")


def _comparison(found: re.Match[str]) -> Comparison:
    key, word, text = _key(found), " ".join((found["null"] or found["operator"]).lower().split()), found["value"]
    if found["null"]:
        return Comparison(key, word, None)
    if word.endswith("in") != text.startswith("("):
        raise Refused("A list in parentheses goes with IN and NOT IN, and only with them.")
    if text.startswith("("):
        return Comparison(key, word, set(map(_unquoted, re.findall(f"{_TEXT}|{_NUMBER}", text))))
    is_text = text[0] in "'\""
    if is_text and key.source == METRICS:
        raise Refused(f"Expected numeric value type for metric. Found {text[:80]}")
    if not is_text and (key.source in (PARAMS, TAGS, DATASETS) or word.endswith("like")):
        raise Refused(f"Expected a quoted string value, as in {key.source}.{key.name[:80]} = '{text[:80]}'.")
    if is_text and word[0] in "<>":
        raise Refused(f"Invalid comparator {word!r} for text. Use =, !=, LIKE or ILIKE.")
    return Comparison(key, word, _unquoted(text) if is_text else float(text))


def select(
    items: Sequence[T], text: str, order_by: Sequence[str], values_of: Callable[[Key], Callable[[T], Any]]
) -> Sequence[T]:
    """Filter and sort. `values_of` gives the function that reads a key from an item."""
    for comparison in comparisons(text):
        test, value_of = comparison.test(), values_of(comparison.key)
        if comparison.key.source == DATASETS:
            items = [one for one in items if any(map(test, value_of(one) or ()))]
        else:
            items = [one for one in items if test(value_of(one))]
    for clause in reversed(order_by[:COMPARISONS]):
        if not (found := _ORDER.fullmatch(clause)) or (key := _key(found)).source == DATASETS:
            raise Refused(f"Invalid order_by clause {clause[:80]!r}. Write it like: metrics.loss DESC")
        items = _sorted(items, values_of(key), (found["way"] or "").lower() == "desc")
    return items


def _sorted(items: Sequence[T], value_of: Callable[[T], Any], is_descending: bool) -> list[T]:
    """NaN comes after all values in either direction, and a missing value last."""
    valued: list[T] = []
    nan: list[T] = []
    missing: list[T] = []
    for item in items:
        value = value_of(item)
        (missing if value is None else nan if isinstance(value, float) and math.isnan(value) else valued).append(item)
    return [*sorted(valued, key=value_of, reverse=is_descending), *nan, *missing]


def of_messages(attributes: Mapping[str, str]) -> Callable[[Key], Callable[[Mapping[str, Any]], Any]]:
    """Return `values_of` for items that are already messages. `attributes` maps each name to its field."""

    def values_of(key: Key) -> Callable[[Mapping[str, Any]], Any]:
        if key.source != ATTRIBUTES:
            return lambda item: _value_in(item.get(key.source, ()), key)
        if key.name not in attributes:
            raise Refused(f"Invalid attribute key {key.name[:80]!r}. Use one of {', '.join(attributes)}.")
        return lambda item: item.get(attributes[key.name])

    return values_of


def _value_in(pairs: Sequence[Mapping[str, Any]], key: Key) -> Any:
    value = next((pair["value"] for pair in reversed(pairs) if pair["key"] == key.name), None)
    # MLflow leaves out prompts by asking for `is_prompt != 'true'`, which a model without that tag must pass.
    if value is None and key.name == "mlflow.prompt.is_prompt":
        return "false"
    return float(value) if value is not None and key.source == METRICS else value
