"""The API through which a script outside any pool reports. docs/internals/protocol.md describes it."""

from functools import partial
from uuid import UUID

from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck.protocol.tracking import Opening
from pooldeck_server.core import writer
from pooldeck_server.core.api.base import body_of
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.ingest import scripts, serializers
from pooldeck_server.tracking.runs import locking


@extend_schema(request=serializers.NewAttempt, responses=serializers.ReceiptSerializer)
@api_view(["POST"])
def attempts(request: Request) -> Response:
    """Start an attempt, creating its run if needed. For an existing attempt, return how much is already stored."""
    serializer = serializers.NewAttempt(data=request.data)
    serializer.is_valid(raise_exception=True)
    given = dict(serializer.validated_data)
    sent_at, joined_name = given.pop("sent_at"), given.pop("joined_name")
    opening = Opening(str(given.pop("attempt")), str(given.pop("run")), **given)
    work = partial(scripts.open_attempt, caller_of(request), opening, sent_at, timezone.now(), joined_name)
    return Response(vars(writer.run(work, opening.run)))


@extend_schema(
    parameters=[serializers.BatchPlace],
    request={"application/octet-stream": OpenApiTypes.BINARY},
    responses=serializers.ReceiptSerializer,
)
@api_view(["PUT"])
def batches(request: Request, id: UUID) -> Response:
    """Store the attempt's next batch. The response is sent after the commit."""
    position = serializers.BatchPlace.read(request.query_params)["position"]
    work = partial(scripts.handle_batch, caller_of(request), id, body_of(request).read(), position, timezone.now())
    return Response(vars(writer.run(work, locking.writer_key(str(id)))))
