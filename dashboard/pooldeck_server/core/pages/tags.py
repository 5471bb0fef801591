import functools
import json
import math
import re
from datetime import datetime
from decimal import Decimal
from typing import Any

from django import template
from django.conf import settings
from django.urls import reverse
from django.utils import timezone
from django.utils.html import escape, format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe
from lucide.templatetags.lucide import lucide

from pooldeck.protocol import units
from pooldeck_server.core.replicas import membership

register = template.Library()

STATE_ICONS = {
    "queued": "clock",
    "running": "circle-dot",
    "paused": "circle-pause",
    "completed": "circle-check",
    "failed": "circle-x",
    "cancelled": "circle-slash",
    "lost": "wifi-off",
    "stopping": "circle-stop",
    "stopped": "circle-stop",
    "pruned": "scissors",
    "waiting": "clock",
    "skipped": "skip-forward",
    "retried": "rotate-cw",
    "caught": "triangle-alert",
    "online": "circle-check",
    "offline": "wifi-off",
    "removed": "circle-slash",
    "cordoned": "fence",
    "draining": "fence",
    "drained": "fence",
    "ok": "circle-check",
    "unknown": "circle-dashed",
    "warning": "triangle-alert",
    "incompatible": "circle-x",
    "added": "circle-plus",
    "changed": "circle-arrow-right",
}

register.filter("bytes", lambda size: "Unavailable" if size is None else units.format_bytes(size))
register.filter("counted", units.counted)
register.filter("hours", units.format_hours)
register.filter("duration", units.format_duration)
register.filter("rough", units.format_rough)
register.filter("shell_words", units.format_command)
register.filter("percent", lambda share: f"{share:.0%}")
register.filter("words", lambda code: code.replace("_", " ").capitalize())


@register.simple_tag
def missing_roles() -> tuple[str, ...]:
    return membership.this_server.missing_roles


@register.filter
def prose(message: str) -> SafeString:
    """Escape a message that is shared with the CLI, and render its `backticks` as code."""
    return mark_safe(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(message)))


@register.filter
def ending(path: str, chars: int) -> str:
    return path if len(path) <= chars else f"…{path[-chars:]}"


@register.filter
def short_path(path: str) -> str:
    """Leave out the folder of a library's installation, or of a task's code."""
    return re.split(r"-packages/|/lib/python3[\d.]*/|/work/(?:[0-9a-f-]{36}/)?", path)[-1]


@register.filter
def skew(seconds: float) -> str:
    return f"{units.format_duration(abs(seconds))} {'ahead of' if seconds > 0 else 'behind'} the server's"


@register.simple_tag(takes_context=True)
def page_query(context: Any, name: str, number: int) -> str:
    """Return the query string that turns one pager to page `number`, on a page that may have several pagers."""
    query = context["request"].GET.copy()
    query[name or "page"] = number
    return f"?{query.urlencode()}"


@register.filter
def number(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or "–"
    return units.format_number(value) if math.isfinite(value) else json.dumps(value)


@register.filter
def money(amount: float | None) -> str:
    return "–" if amount is None else f"{units.format_hours(float(amount))} {settings.CURRENCY}"


@register.filter
def price(amount: Decimal) -> str:
    """Format a price with all its decimals, never rounded."""
    decimals = len(f"{amount.normalize():f}".partition(".")[2])
    return f"{amount:,.{max(2, decimals)}f} {settings.CURRENCY}"


@register.simple_tag(takes_context=True)
def kept_query(context: Any, *left_out: str) -> SafeString:
    """Render the query as hidden fields, so that a form which sets some parameters keeps the rest."""
    pairs = [(name, value) for name, values in context["request"].GET.lists() for value in values]
    kept = ((name, value) for name, value in pairs if name not in (*left_out, "page"))
    return format_html_join("", '<input type="hidden" name="{}" value="{}">', kept)


@register.simple_tag(takes_context=True)
def tab(context: Any, url_name: str, label: str, *arguments: Any, exact: bool = False, query: str = "") -> SafeString:
    url, path = reverse(url_name, args=arguments), context["request"].path
    # A run's page may be opened by id instead of number, so its path alone does not identify the tab.
    name = context["request"].resolver_match.url_name
    is_current = name == url_name or (path.startswith(url) and not exact)
    current = mark_safe(' aria-current="page"') if is_current else ""
    return format_html('<a href="{}{}"{}>{}</a>', url, query and f"?{query}", current, label)


@register.simple_tag
@functools.cache
def icon(name: str) -> str:
    return lucide(name, size=16, aria_hidden="true", **{"class": "icon"})


@register.simple_tag(takes_context=True)
def nav_link(context: Any, url_name: str, label: str, icon_name: str = "", exact: bool = False) -> SafeString:
    url, path = reverse(url_name), context["request"].path
    current = mark_safe(' aria-current="page"') if path == url or (path.startswith(url) and not exact) else ""
    return format_html('<a href="{}"{}>{}{}</a>', url, current, icon_name and icon(icon_name), label)


@register.simple_tag
@functools.cache
def state(name: str) -> SafeString:
    """Render a state with an icon and its name, so that it does not rely on colour alone."""
    return format_html('<span class="state is-{0}">{1}{0}</span>', name, icon(STATE_ICONS[name]))


@register.simple_tag
def ago(moment: datetime | None) -> str:
    """Render a relative time. The server computes the age, so a wrong clock in the browser does not matter."""
    if moment is None:
        return "–"
    age_seconds = round((timezone.now() - moment).total_seconds())
    return format_html('<time-ago seconds="{}" datetime="{}" data-client></time-ago>', age_seconds, moment.isoformat())


@register.simple_tag
def elapsed(seconds: float | None, current_state: str = "") -> str:
    if seconds is None:
        return "–"
    ticking = "ticking" if current_state == "running" else ""
    return format_html('<elapsed-time seconds="{}" {} data-client></elapsed-time>', round(seconds, 1), ticking)
