"""What the API's views and serializers share."""

from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.db.models import QuerySet
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.accounts.caller import Caller
from pooldeck_server.api.authentication import caller_of

# Names may hold dots, which DRF's default pattern refuses.
NAME_IN_URL = "[^/]+"


class Input(serializers.Serializer):
    """Refuses unknown keys, so that a misspelt option is not silently left out."""

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, Mapping) and (unknown := sorted(data.keys() - self.fields.keys())):
            message = f"Unknown key {unknown[0][:80]!r}. The keys are: {', '.join(self.fields)}."
            raise serializers.ValidationError({"non_field_errors": [message]})
        return super().to_internal_value(data)

    @classmethod
    def read(cls, data: Any) -> dict[str, Any]:
        serializer = cls(data=data)
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)


class CallerViewSet(viewsets.GenericViewSet):
    @property
    def caller(self) -> Caller:
        return caller_of(self.request)

    def paged(self, rows: QuerySet) -> Response:
        return self.get_paginated_response(self.get_serializer(self.paginate_queryset(rows), many=True).data)


def absolute_url(request: Request, path: str) -> str:
    return settings.PUBLIC_URL + path if settings.PUBLIC_URL else request.build_absolute_uri(path)
