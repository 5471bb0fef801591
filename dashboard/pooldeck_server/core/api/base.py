import io
import math
from collections.abc import Iterable, Mapping
from typing import IO, Any, TypeVar

from django.conf import settings
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter
from rest_framework import serializers, viewsets
from rest_framework.request import Request
from rest_framework.routers import SimpleRouter

from pooldeck.protocol.records import Malformed, load, parse_object
from pooldeck_server.core.errors import Refused

# Names may contain dots, which DRF's default pattern refuses.
NAME_IN_URL = "[^/]+"
# A number of up to 18 digits always fits in 64 bits.
NUMBER_IN_URL = "[0-9]{1,18}"
RUN_ID = OpenApiParameter("id", str, OpenApiParameter.PATH, description="The run's id or number.")
BINARY = {(200, "application/octet-stream"): OpenApiTypes.BINARY}


def choice_errors(choices: Iterable[str]) -> dict[str, Any]:
    return {"invalid_choice": f"Use one of {', '.join(choices)}."}


class FiniteField(serializers.FloatField):
    def to_internal_value(self, data: Any) -> float:
        if not math.isfinite(number := super().to_internal_value(data)):
            self.fail("invalid")
        return number


class Input(serializers.Serializer):
    """A request serializer that refuses unknown keys, so that a misspelt option is not silently ignored."""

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
    def read_known(cls, query: Mapping[str, Any]) -> dict[str, Any]:
        """Validate only this serializer's fields, and ignore the rest of the query, such as a filter."""
        return cls.read({name: query[name] for name in cls._declared_fields if name in query})


def absolute_url(request: Request, path: str) -> str:
    return settings.PUBLIC_ORIGIN + path if settings.PUBLIC_URL else request.build_absolute_uri(path)


def body_of(request: Request) -> IO[bytes]:
    return spooled_body(request._request)


def spooled_body(request: HttpRequest) -> IO[bytes]:
    """Return the body as a file. Under ASGI this is Django's own spool file, so a large upload is not copied."""
    return request._stream if isinstance(request, ASGIRequest) else io.BytesIO(request._stream.read())


def viewset_routes(prefix: str, viewset: type[viewsets.GenericViewSet], basename: str) -> list[Any]:
    router = SimpleRouter()
    router.register(prefix, viewset, basename)
    return router.urls


T = TypeVar("T")


def parse_body(kind: type[T], content: Any) -> T:
    try:
        return load(kind, parse_object(content) if isinstance(content, bytes) else content)
    except Malformed as error:
        raise Refused(f"{error}. docs/internals/protocol.md has the format.") from None
