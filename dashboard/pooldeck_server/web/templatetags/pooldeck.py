import functools
import math
import re
from datetime import datetime
from typing import Any

from django import template
from django.urls import reverse
from django.utils import timezone
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe
from lucide.templatetags.lucide import lucide

from pooldeck.protocol import units
from pooldeck_server.runs import selectors
from pooldeck_server.runs.models import Run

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
    "online": "circle-check",
    "offline": "wifi-off",
    "removed": "circle-slash",
}

register.filter("bytes", lambda size: "Unavailable" if size is None else units.format_bytes(size))
register.filter("counted", units.counted)
register.filter("duration", units.format_duration)
register.filter("shell_words", units.format_command)
register.filter("waiting_reason", selectors.waiting_reason)
register.filter("gpu_hours", selectors.gpu_hours)
# In a template, `mapping.items` would find a user's key named "items" first.
register.filter("pairs", lambda mapping: mapping.items())
register.filter("words", lambda code: code.replace("_", " ").capitalize())


@register.filter
def prose(message: str) -> SafeString:
    """A message that the terminal shows too, with its `commands` as code."""
    return mark_safe(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(message)))


@register.filter
def skew(seconds: float) -> str:
    return f"{units.format_duration(abs(seconds))} {'ahead of' if seconds > 0 else 'behind'} the server's"


@register.filter
def outline(run: Run) -> str:
    """What a run was asked to do, in one short line."""
    return (units.format_command(run.command) or ", ".join(f"{name}={value}" for name, value in run.params.items()))[
        :200
    ]


@register.filter
def number(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or "–"
    return units.format_number(value) if math.isfinite(value) else str(value)


@functools.cache
def _icon(name: str) -> str:
    return lucide(name, size=16, aria_hidden="true", **{"class": "icon"})


@register.simple_tag
def icon(name: str) -> str:
    return _icon(name)


@register.simple_tag(takes_context=True)
def nav_link(context: Any, url_name: str, label: str, icon_name: str = "", exact: bool = False) -> SafeString:
    url, path = reverse(url_name), context["request"].path
    current = mark_safe(' aria-current="page"') if path == url or (path.startswith(url) and not exact) else ""
    return format_html('<a href="{}"{}>{}{}</a>', url, current, icon_name and _icon(icon_name), label)


@register.simple_tag
def state(name: str) -> SafeString:
    """By icon and word as well as colour."""
    return format_html('<span class="state is-{0}">{1}{0}</span>', name, _icon(STATE_ICONS[name]))


@register.simple_tag
def ago(moment: datetime | None) -> str:
    """The age comes from the server, so a wrong clock in the browser does not matter."""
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
