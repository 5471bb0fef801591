"""The one filter behind the Runs page, the API and the CLI."""

from datetime import UTC, date, datetime, time
from typing import Any

import django_filters
from django.db.models import Q, QuerySet

from pooldeck_server.accounts.caller import Caller
from pooldeck_server.errors import Refused
from pooldeck_server.runs.models import Flow, Run, State, Tag
from pooldeck_server.runs.selectors import by_number_or_id
from pooldeck_server.search import conditions, expression, keys
from pooldeck_server.search.keys import Key

SEARCH_WORDS = 10
KEY_CHARS = 1100
_TEXT = {"max_length": 250}


class RunFilter(django_filters.FilterSet):
    q = django_filters.CharFilter(
        method="search", label="A run's number or id, or words of its name, flow, owner, tags or notes", **_TEXT
    )
    filter = django_filters.CharFilter(
        method="by_expression", strip=False, label="Such as `lr < 0.01 and val/acc > 0.9`"
    )
    state = django_filters.ChoiceFilter(
        choices=State.choices, error_messages={"invalid_choice": f"Use one of {', '.join(State.values)}."}
    )
    project = django_filters.CharFilter("project__name", lookup_expr="iexact", **_TEXT)
    flow = django_filters.CharFilter("flow__name", **_TEXT)
    pool = django_filters.CharFilter("pool__name", lookup_expr="iexact", **_TEXT)
    owner = django_filters.CharFilter("owner__username", lookup_expr="iexact", **_TEXT)
    tag = django_filters.CharFilter("tags__name", **_TEXT)
    since = django_filters.DateFilter(method="by_day", label="Created on this day (UTC) or later")
    until = django_filters.DateFilter(method="by_day", label="Created on this day (UTC) or earlier")
    sort = django_filters.CharFilter(
        method="ordered",
        max_length=KEY_CHARS,
        label="A field, parameter or metric, such as `min(loss)`; with `-` in front, highest first",
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Those that the filter and the sort name, once `qs` has been read.
        self.keys: list[Key] = []

    def search(self, queryset: QuerySet[Run], _: str, text: str) -> QuerySet[Run]:
        words = Q()
        for word in text.split()[:SEARCH_WORDS]:
            words &= (
                Q(name__icontains=word)
                | Q(flow__in=Flow.objects.filter(name__icontains=word))
                | Q(owner__username__icontains=word)
                | Q(pk__in=Tag.objects.filter(name__icontains=word).values("run_id"))
                | Q(notes__icontains=word)
            )
        return queryset.filter(words | by_number_or_id(text.lstrip("#")))

    def by_expression(self, queryset: QuerySet[Run], _: str, text: str) -> QuerySet[Run]:
        if not text.strip():
            return queryset
        tree = expression.parse(text)
        self.keys += map(conditions.key_of, expression.comparisons(tree))
        return queryset.filter(conditions.condition(tree, text))

    def by_day(self, queryset: QuerySet[Run], name: str, day: date) -> QuerySet[Run]:
        if name == "since":
            return queryset.filter(created_at__gte=datetime.combine(day, time.min, UTC))
        return queryset.filter(created_at__lte=datetime.combine(day, time.max, UTC))

    def ordered(self, queryset: QuerySet[Run], _: str, text: str) -> QuerySet[Run]:
        """Runs without a value, or with NaN, come last either way."""
        key = Key.of(text.removeprefix("-"))
        self.keys.append(key)
        way = "desc" if text.startswith("-") else "asc"
        return queryset.order_by(*(getattr(one, way)(nulls_last=True) for one in key.narrowed().expressions()), "-pk")


class Search:
    """The caller's runs that a query's parameters match, in its order. Raises Refused for a bad one."""

    def __init__(self, caller: Caller, query: Any) -> None:
        self.caller = caller
        run_filter = RunFilter(query, Run.objects.filter(caller.sees("project_id")).order_by("-pk"))
        if not run_filter.is_valid():
            raise Refused(
                " ".join(f"{name}: {' '.join(errors)}" for name, errors in run_filter.errors.items()), "invalid"
            )
        self.matches: QuerySet[Run] = run_filter.qs
        self.keys = run_filter.keys

    def numbers(self) -> QuerySet[Any]:
        return self.matches.values_list("pk", flat=True)

    def doubts(self, *more: Key) -> list[str]:
        return keys.doubts(self.caller, [*self.keys, *more])
