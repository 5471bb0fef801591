"""What the API's views and serializers share."""

import math
from collections.abc import Iterable, Mapping
from typing import IO, Any

from django.conf import settings
from django.db.models import QuerySet
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.accounts.caller import Caller
from pooldeck_server.api.authentication import caller_of
from pooldeck_server.storage.uploads import spooled_body

# Names may hold dots, which DRF's default pattern refuses.
NAME_IN_URL = "[^/]+"
# It must fit in 64 bits.
NUMBER_IN_URL = "[0-9]{1,18}"
RUN_ID = OpenApiParameter("id", str, OpenApiParameter.PATH, description="The run's id or number.")
BINARY = {(200, "application/octet-stream"): OpenApiTypes.BINARY}


def one_of(choices: Iterable[str]) -> dict[str, Any]:
    return {"invalid_choice": f"Use one of {', '.join(choices)}."}


class FiniteField(serializers.FloatField):
    def to_internal_value(self, data: Any) -> float:
        if not math.isfinite(number := super().to_internal_value(data)):
            self.fail("invalid")
        return number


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

    @classmethod
    def read_own(cls, query: Mapping[str, Any]) -> dict[str, Any]:
        """From a query that also holds a filter."""
        return cls.read({name: query[name] for name in cls._declared_fields if name in query})


class CallerViewSet(viewsets.GenericViewSet):
    @property
    def caller(self) -> Caller:
        return caller_of(self.request)

    def paged(self, rows: QuerySet) -> Response:
        return self.get_paginated_response(self.get_serializer(self.paginate_queryset(rows), many=True).data)


def absolute_url(request: Request, path: str) -> str:
    return settings.PUBLIC_ORIGIN + path if settings.PUBLIC_URL else request.build_absolute_uri(path)


def body_of(request: Request) -> IO[bytes]:
    return spooled_body(request._request)
