"""Chooses the charts for a page. Metrics are grouped by the prefix of their names, and paged."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest

from pooldeck_server.core.pages.base import page_of
from pooldeck_server.tracking.series.catalog import Catalog, natural_order
from pooldeck_server.tracking.series.gauges import Gauge
from pooldeck_server.tracking.series.models import Kind

GROUPS_PER_PAGE = 12
CHARTS_PER_GROUP = 6
CHARTS_PER_PAGE = 36
OFFERED_AXES = 200
# In a query's `group`, this stands for the names without a prefix.
NO_PREFIX = "/"


@dataclass(frozen=True)
class ChartGroup:
    prefix: str
    count: int
    charts: list[Gauge]

    @property
    def title(self) -> str:
        return "Metrics" if self.prefix == NO_PREFIX else self.prefix


def axis_names(request: HttpRequest, catalog: Catalog) -> list[str]:
    """Return the metrics to offer as the horizontal axis, starting with those that sound like counters."""
    source, _, chosen = request.GET.get("axis", "").partition(".")
    offered = [*catalog.counters[: OFFERED_AXES // 2], *catalog.ordered[:OFFERED_AXES]]
    return list(dict.fromkeys([*offered, *[chosen] * (source == "metrics")]))


def metric_charts(names: Iterable[str]) -> list[Gauge]:
    return [Gauge(Kind.METRIC, name, name) for name in names]


def chart_groups(request: HttpRequest, catalog: Catalog) -> dict[str, Any]:
    """Return the context for chart_groups.html. The query's `q` filters the names, and `group` opens one group."""
    names = catalog.ordered
    needle, by_prefix = request.GET.get("q", "").strip().casefold(), defaultdict(list)
    for name in names:
        if needle in name.casefold():
            prefix, slash, _ = name.partition("/")
            by_prefix[prefix if slash and prefix else NO_PREFIX].append(name)
    context: dict[str, Any] = {"metric_count": len(names), "matching_count": sum(map(len, by_prefix.values()))}
    context["axis_names"] = axis_names(request, catalog)
    opened = next(iter(by_prefix)) if len(by_prefix) == 1 else request.GET.get("group", "")
    if opened in by_prefix:
        page = page_of(request, by_prefix[opened], CHARTS_PER_PAGE)
        return context | {
            "page": page,
            "groups": [ChartGroup(opened, len(by_prefix[opened]), metric_charts(page))],
            "is_opened": True,
        }
    # Small groups, such as train and val, come before those with a chart for every layer.
    prefixes = sorted(
        by_prefix, key=lambda one: (one != NO_PREFIX, len(by_prefix[one]) > CHARTS_PER_PAGE, natural_order(one))
    )
    page = page_of(request, prefixes, GROUPS_PER_PAGE)
    most = CHARTS_PER_PAGE if context["matching_count"] <= CHARTS_PER_PAGE else CHARTS_PER_GROUP
    groups = [ChartGroup(prefix, len(by_prefix[prefix]), metric_charts(by_prefix[prefix][:most])) for prefix in page]
    return context | {"page": page, "groups": groups}
