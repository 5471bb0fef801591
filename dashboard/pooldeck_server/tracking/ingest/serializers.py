from typing import Any

from rest_framework import serializers

from pooldeck.protocol import limits
from pooldeck_server.core.api.base import FiniteField, Input

MAX_RANKS = 100_000


class NewAttempt(serializers.Serializer):
    """A request to start an attempt. Unknown keys are ignored, since a newer SDK may send more."""

    attempt = serializers.UUIDField()
    run = serializers.UUIDField()
    project = serializers.CharField(max_length=250)
    flow = serializers.CharField(max_length=limits.TITLE_CHARS)
    host = serializers.CharField(max_length=255, allow_blank=True)
    started_at = FiniteField(help_text="Unix seconds, by the sender's clock.")
    sent_at = FiniteField(help_text="The sender's current time, used to correct for its clock's skew.")
    rank = serializers.IntegerField(default=0, min_value=0)
    ranks = serializers.IntegerField(default=1, min_value=1, max_value=MAX_RANKS)
    task = serializers.IntegerField(
        default=0, min_value=0, max_value=limits.INTEGER, help_text="A Metaflow task's number."
    )

    joins = serializers.BooleanField(default=False, help_text="Another process keeps the run alive.")
    joined_name = serializers.CharField(
        default="",
        allow_blank=True,
        max_length=limits.TITLE_CHARS,
        help_text="Those that join under one name resume one another.",
    )
    parent_run = serializers.CharField(
        default="", allow_blank=True, max_length=36, help_text="The id of the run in whose task it was started."
    )

    def validate(self, opening: dict[str, Any]) -> dict[str, Any]:
        if opening["rank"] >= opening["ranks"]:
            raise serializers.ValidationError("rank must be below ranks.")
        return opening


class BatchPlace(Input):
    position = serializers.IntegerField(
        default=0, min_value=0, max_value=limits.INTEGER, help_text="Kept with the batch, and given back in receipts."
    )


class ReceiptSerializer(serializers.Serializer):
    seq = serializers.IntegerField(help_text="The number of the last batch that the server has handled.")
    position = serializers.IntegerField()
    first_step = serializers.IntegerField(help_text="The step after those of the task's earlier attempts.")
    ended = serializers.BooleanField()
    stop = serializers.BooleanField(help_text="Someone has cancelled the run.")
