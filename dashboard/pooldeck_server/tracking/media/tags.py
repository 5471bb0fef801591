from typing import Any

from django import template
from django.urls import reverse
from django.utils.safestring import SafeString

from pooldeck.protocol import media
from pooldeck_server.core.pages.markdown import render_markdown
from pooldeck_server.tracking.media.selectors import File
from pooldeck_server.tracking.search import drawing

register = template.Library()
register.filter("markdown", render_markdown)


@register.simple_tag(takes_context=True)
def file_url(context: Any, file: File) -> str:
    """Return a file's address. A report puts its own `file_links` into the context."""
    if links := context.get("file_links"):
        return links.url_of(file)
    return f"{reverse('api:artifact-content', args=[file['id']])}?inline=true&v={file['sha256'][:12]}"


@register.simple_tag
def heat_map(frame: dict[str, Any], name: str) -> SafeString:
    return drawing.heat_map(frame["heat_map"], frame.get("step"), f"Heat map of {name}")


@register.simple_tag
def histogram(content: dict[str, Any], name: str) -> SafeString:
    return drawing.histogram(content["counts"], media.Histogram(**content).all_edges(), f"Histogram of {name}")


@register.simple_tag
def curves(panel: dict[str, Any]) -> SafeString:
    """Draw all runs' curves together. A colour stands for a run, or for a class if there is one run."""
    frames = [frame for frame in panel["frames"] if "content" in frame]
    lines = [
        drawing.Line(
            _curve_label(frame, curve, len(panel["frames"]) > 1),
            curve["x"],
            curve["y"],
            *((frame["entry"]["index"], place) if len(panel["frames"]) > 1 else (place, 0)),
        )
        for frame in frames
        for place, curve in enumerate(frame["content"]["curves"])
    ]
    return drawing.lines(lines, frames[0]["content"]["y_label"], frames[0]["content"]["x_label"])


def _curve_label(frame: dict[str, Any], curve: dict[str, Any], names_run: bool) -> str:
    area = "" if curve["area"] is None else f" ({frame['content']['area_label']} {curve['area']:.3f})"
    return (f"#{frame['entry']['id']} " if names_run else "") + curve["label"] + area


@register.filter
def matrix_rows(content: dict[str, Any]) -> list[tuple[str, list[tuple[int, int]]]]:
    """Return each true class, with each count and its percentage of the row."""
    pairs = zip(content["classes"], content["counts"], strict=True)
    return [(name, [(count, round(100 * count / (sum(row) or 1))) for count in row]) for name, row in pairs]


@register.simple_tag(takes_context=True)
def table_sort(context: Any, column: str, number: int = 0) -> dict[str, str]:
    key, query = f"{column}@{number}" if number else column, context["request"].GET.copy()
    order = {key: "ascending", f"-{key}": "descending"}.get(query.get("sort", ""), "")
    query["sort"] = f"-{key}" if order == "ascending" else key
    query.pop("page", None)
    return {"order": order, "query": query.urlencode()}


@register.filter
def cell_number(value: Any) -> str:
    """Round a fraction as elsewhere. A whole number may be an id, so it stays as it is."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)
