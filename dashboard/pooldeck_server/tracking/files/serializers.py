from typing import Any

from django.urls import reverse
from rest_framework import serializers

from pooldeck.protocol import limits
from pooldeck.protocol.registry import VERSION_FILE
from pooldeck_server.core.api.base import FiniteField, Input, absolute_url
from pooldeck_server.tracking.files.models import Artifact

UPLOADED_KINDS = [*Artifact.Kind.values, VERSION_FILE]
_NAME: dict[str, Any] = {"max_length": limits.FILE_NAME_CHARS, "trim_whitespace": False}
_STEP: dict[str, Any] = {"required": False, "min_value": -limits.INTEGER, "max_value": limits.INTEGER}


class ArtifactSerializer(serializers.ModelSerializer):
    sha256 = serializers.CharField(source="blob.sha256")
    size_bytes = serializers.IntegerField(source="blob.size_bytes")
    media_type = serializers.CharField()
    url = serializers.SerializerMethodField(help_text="Where to download the content.")

    class Meta:
        model = Artifact
        fields = ["id", "kind", "name", "step", "caption", "sha256", "size_bytes", "media_type", "logged_at", "url"]

    def get_url(self, artifact: Artifact) -> str:
        return absolute_url(self.context["request"], reverse("api:artifact-content", args=[artifact.pk]))


class NewArtifact(Input):
    name = serializers.CharField(help_text="A relative path.", **_NAME)
    full_name = serializers.CharField(
        required=False, help_text="Identifies the source. A file with another full name does not replace it.", **_NAME
    )
    sha256 = serializers.RegexField(r"\A[0-9a-f]{64}\Z")
    kind = serializers.ChoiceField(UPLOADED_KINDS, default=Artifact.Kind.FILE)
    step = serializers.IntegerField(**_STEP)
    caption = serializers.CharField(required=False, allow_blank=True, max_length=limits.CAPTION_CHARS)
    attempt = serializers.UUIDField(required=False, help_text="The attempt that logged it, for a delayed upload.")
    elapsed_seconds = FiniteField(
        required=False, help_text="Time since that attempt began.", min_value=0, max_value=limits.ELAPSED_SECONDS
    )


class ArtifactChoice(Input):
    name = serializers.CharField(required=False, **_NAME)
    kind = serializers.ChoiceField(Artifact.Kind.choices, required=False)
    step = serializers.IntegerField(**_STEP)
    page = serializers.CharField(required=False)
    page_size = serializers.CharField(required=False)


class ImageName(Input):
    name = serializers.CharField(**_NAME)


class ImageStepsSerializer(serializers.Serializer):
    """Parallel arrays with one entry for each image, ordered by step."""

    step = serializers.ListField(child=serializers.IntegerField())
    id = serializers.ListField(child=serializers.IntegerField())
    sha256 = serializers.ListField(child=serializers.CharField())
    caption = serializers.ListField(child=serializers.CharField())


class Showing(Input):
    inline = serializers.BooleanField(default=False, help_text="Show it in the browser, in a sandbox.")
    v = serializers.CharField(required=False, help_text="Ignored; it lets a page tell versions apart.")
