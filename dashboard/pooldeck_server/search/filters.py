"""The one filter behind the Runs page, the API and the CLI."""

from datetime import UTC, date, datetime, time
from typing import Any

import django_filters
import numpy as np
from django.db.models import Q, QuerySet

from pooldeck_server.accounts.caller import Caller
from pooldeck_server.errors import Refused
from pooldeck_server.runs.models import Flow, Run, State, Tag
from pooldeck_server.runs.selectors import by_number_or_id
from pooldeck_server.search import conditions, expression, keys, numbers
from pooldeck_server.search.keys import Key

SEARCH_WORDS = 10
KEY_CHARS = 1100
_TEXT = {"max_length": 250}


class RunFilter(django_filters.FilterSet):
    q = django_filters.CharFilter(
        method="search", label="A run's number or id, or words of its name, flow, owner, tags or notes", **_TEXT
    )
    filter = django_filters.CharFilter(
        method="left_to_search", strip=False, label="Such as `lr < 0.01 and val/acc > 0.9`"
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
        method="left_to_search",
        max_length=KEY_CHARS,
        label="A field, parameter or metric, such as `min(loss)`; with `-` in front, highest first",
    )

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

    def by_day(self, queryset: QuerySet[Run], name: str, day: date) -> QuerySet[Run]:
        if name == "since":
            return queryset.filter(created_at__gte=datetime.combine(day, time.min, UTC))
        return queryset.filter(created_at__lte=datetime.combine(day, time.max, UTC))

    def left_to_search(self, queryset: QuerySet[Run], *_: str) -> QuerySet[Run]:
        return queryset


class Search:
    """The caller's runs that a query's parameters match, in its order. Raises Refused for a bad one."""

    def __init__(self, caller: Caller, query: Any) -> None:
        self.caller = caller
        run_filter = RunFilter(query, Run.objects.filter(caller.sees("project_id")))
        if not run_filter.is_valid():
            raise Refused(
                " ".join(f"{name}: {' '.join(errors)}" for name, errors in run_filter.errors.items()), "invalid"
            )
        text, sort = run_filter.form.cleaned_data["filter"], run_filter.form.cleaned_data["sort"]
        # Those that the filter and the sort name.
        self.keys: list[Key] = []
        found = np.sort(numbers.of(run_filter.qs, "id"))[::-1]
        if text.strip():
            tree = expression.parse(text)
            self.keys += map(conditions.key_of, expression.comparisons(tree))
            found = conditions.matching(found, tree, text)
        if sort:
            self.keys.append(Key.of(sort.removeprefix("-")))
            found = numbers.ordered(found, self.keys[-1].narrowed(), sort.startswith("-"))
        self.numbers: list[int] = found.tolist()

    def doubts(self, *more: Key) -> list[str]:
        return keys.doubts(self.caller, [*self.keys, *more])
