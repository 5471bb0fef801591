"""The one filter behind the Runs page, the API and the CLI."""

import django_filters
from django.db.models import Q, QuerySet

from pooldeck_server.runs.models import Run, State
from pooldeck_server.runs.selectors import by_number_or_id

_TEXT = {"max_length": 250}


class RunFilter(django_filters.FilterSet):
    q = django_filters.CharFilter(method="search", label="A run's number or id, or part of its flow or owner", **_TEXT)
    state = django_filters.ChoiceFilter(
        choices=State.choices, error_messages={"invalid_choice": f"Use one of {', '.join(State.values)}."}
    )
    project = django_filters.CharFilter("project__name", lookup_expr="iexact", **_TEXT)
    flow = django_filters.CharFilter("flow__name", **_TEXT)
    pool = django_filters.CharFilter("pool__name", lookup_expr="iexact", **_TEXT)
    owner = django_filters.CharFilter("owner__username", lookup_expr="iexact", **_TEXT)

    def search(self, queryset: QuerySet[Run], _: str, text: str) -> QuerySet[Run]:
        words = Q(flow__name__icontains=text) | Q(owner__username__icontains=text)
        return queryset.filter(words | by_number_or_id(text.lstrip("#")))
