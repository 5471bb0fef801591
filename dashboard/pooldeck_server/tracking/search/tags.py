import html
import json
import math
from typing import Any, NamedTuple

from django import template
from django.utils.safestring import SafeString, mark_safe

from pooldeck.protocol import units
from pooldeck_server.core.pages.tags import ago, elapsed, number
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.search.keys import EITHER, FIELD, METRICS, PARAMS, Key
from pooldeck_server.tracking.search.table import ABSENT

register = template.Library()
VALUE_CHARS = 2000
EXACT_CHARS = 12


class Compared(NamedTuple):
    value: Any
    difference: float


@register.filter
def colour_in(run: Run, colours: dict[int, int]) -> int:
    return colours.get(run.pk, 0)


@register.filter
def param(value: Any) -> str:
    """Format a parameter as it was given, without rounding."""
    if type(value) in (int, float):
        return repr(value)
    if value is ABSENT:
        return "–"
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= VALUE_CHARS else f"{text[:VALUE_CHARS]}…"


@register.filter
def metric(value: Any) -> str:
    return number(None if value is ABSENT else value)


@register.simple_tag
def cell(run: Run, key: Key, value: Any) -> SafeString:
    if value is ABSENT:
        content = '<span class="muted">–</span>'
    elif key.type == "date":
        content = ago(value)
    elif key.type == "duration":
        content = elapsed(value, run.state)
    elif key.type == "bytes":
        content = units.format_bytes(value)
    elif isinstance(value, Compared):
        signed = f"{'−' if value.difference < 0 else '+'}{number(abs(value.difference))}"
        difference = f'<small class="difference" title="From the baseline">{signed}</small>'
        content = number(value.value) + difference * math.isfinite(value.difference)
    elif key.type == METRICS:
        content = number(value)
    else:
        text = html.escape(value[:10] if key.type == "word" and key.name == "commit" else param(value)[:200])
        # A sweep samples floats of 17 digits, which would push the metrics out of view.
        shown = f"≈{value:.5g}" if isinstance(value, float) and len(text) > EXACT_CHARS else text
        content = f'<span class="clipped" title="{text}">{shown}</span>'
    # The content is already escaped. format_html would double the time for a page's hundreds of cells.
    return mark_safe(f'<td class="{"muted" if key.type == "date" else alignment(key)}">{content}</td>')


@register.filter
def alignment(key: Key) -> str:
    return "amount" if key.type in (METRICS, "duration", "bytes") else ""


def _is_same(column: Key, sorted_by: Key | None) -> bool:
    return sorted_by in (column, Key(EITHER, column.name)) if column.source == PARAMS else column == sorted_by


@register.inclusion_tag("tracking/search/sort_heading.html", takes_context=True)
def sort_heading(context: Any, key: Key | str, label: str = "") -> dict[str, Any]:
    key, query = Key.of(key) if isinstance(key, str) else key, context["request"].GET.copy()
    is_sorted, is_descending = _is_same(key, context.get("sorted_by")), query.get("sort", "").startswith("-")
    # Dates and amounts sort descending first, because people look for the newest and the largest.
    starts_high = key.source == FIELD and key.type not in ("text", "word")
    query["sort"] = f"{'-' if (not is_descending if is_sorted else starts_high) else ''}{key}"
    query.pop("page", None)
    order = ("descending" if is_descending else "ascending") if is_sorted else ""
    label = label or (key.name.capitalize() if key.source == FIELD else key.label)
    return {"key": key, "label": label, "order": order, "query": query.urlencode()}
