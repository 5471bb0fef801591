from typing import Any

import django_filters
from django.db.models import QuerySet

from pooldeck_server.core.errors import Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.audit.models import Event


class EventFilter(django_filters.FilterSet):
    q = django_filters.CharFilter("text", lookup_expr="icontains", max_length=250)
    actor = django_filters.CharFilter(lookup_expr="iexact", max_length=250)
    project = django_filters.CharFilter(lookup_expr="iexact", max_length=250)
    kind = django_filters.ChoiceFilter(choices=Event.Kind.choices)
    since = django_filters.DateFilter("at__date", lookup_expr="gte", label="This day in UTC, or later")
    until = django_filters.DateFilter("at__date", lookup_expr="lte", label="This day in UTC, or earlier")


def events(caller: Caller, query: Any) -> QuerySet[Event]:
    caller.require_admin()
    if not (chosen := EventFilter(query, Event.objects.order_by("-pk"))).is_valid():
        raise Refused(" ".join(f"{name}: {' '.join(errors)}" for name, errors in chosen.errors.items()), "invalid")
    return chosen.qs
