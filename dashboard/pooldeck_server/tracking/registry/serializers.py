from typing import Any

from django.urls import reverse
from rest_framework import serializers

from pooldeck.protocol import limits, registry
from pooldeck_server.core.api.base import Input, absolute_url
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.registry.models import AliasMove, Entry, Version


class RegistryEntrySerializer(serializers.ModelSerializer):
    project = serializers.CharField(source="project.name")
    aliases = serializers.SerializerMethodField(help_text="Each alias with its version's number.")
    readers: Any = serializers.SlugRelatedField("name", many=True, read_only=True)
    url = serializers.SerializerMethodField()

    class Meta:
        model = Entry
        fields = [
            "id",
            "project",
            "kind",
            "name",
            "description",
            "last_number",
            "aliases",
            "readers",
            "changed_at",
            "url",
        ]

    def get_aliases(self, entry: Entry) -> dict[str, int]:
        return {alias.name: alias.version.number for alias in entry.aliases.all()}

    def get_url(self, entry: Entry) -> str:
        return absolute_url(self.context["request"], reverse("entry", args=[entry.pk]))


class VersionSerializer(serializers.ModelSerializer):
    reference = serializers.SerializerMethodField()
    aliases: Any = serializers.SlugRelatedField("name", many=True, read_only=True)
    creator = serializers.CharField(source="creator.username")
    run = serializers.SerializerMethodField(help_text="The number of its run. Null for readers from other projects.")
    metrics = serializers.DictField()

    class Meta:
        model = Version
        fields = [
            *("id", "reference", "number", "aliases", "creator", "created_at", "description", "run", "metrics"),
            *("digest", "file_count", "size_bytes", "is_file", "source"),
        ]

    def get_reference(self, version: Version) -> str:
        return f"{version.entry.project.name}/{version}"

    def get_run(self, version: Version) -> int | None:
        return version.run_number if caller_of(self.context["request"]).role_in(version.entry.project_id) else None


class VersionDetailSerializer(VersionSerializer):
    files = serializers.SerializerMethodField(help_text="Each has `path`, `size_bytes` and `checksum`.")

    class Meta(VersionSerializer.Meta):
        fields = [*VersionSerializer.Meta.fields, "files"]

    def get_files(self, version: Version) -> list[dict[str, Any]]:
        return [{"path": one.path, "size_bytes": one.size_bytes, "checksum": one.checksum} for one in version.files]


class MoveSerializer(serializers.ModelSerializer):
    user = serializers.CharField(source="user.username")

    class Meta:
        model = AliasMove
        fields = ["alias", "from_number", "to_number", "user", "at"]


class LineageSerializer(serializers.Serializer):
    nodes = serializers.ListField(child=serializers.DictField(), help_text="Each has `id`, `kind` and `label`.")
    edges = serializers.ListField(child=serializers.ListField(), help_text="Pairs of ids, from cause to effect.")
    is_cut = serializers.BooleanField()


class EntryChoice(Input):
    kind = serializers.ChoiceField(Entry.Kind.choices, required=False)
    project = serializers.CharField(required=False, max_length=250)
    name = serializers.CharField(required=False, max_length=limits.TITLE_CHARS)


class EntryChanges(Input):
    description = serializers.CharField(required=False, allow_blank=True, max_length=limits.NOTES_CHARS)
    readers = serializers.ListField(
        child=serializers.CharField(max_length=250),
        required=False,
        max_length=500,
        help_text="Projects that may read it.",
    )


class Registration(Input):
    id = serializers.UUIDField(required=False, help_text="Makes the request safe to repeat.")
    kind = serializers.ChoiceField(Entry.Kind.choices, default=registry.MODEL)
    name = serializers.CharField(max_length=limits.TITLE_CHARS)
    run = serializers.CharField(max_length=40)
    path = serializers.CharField(
        max_length=limits.FILE_NAME_CHARS, help_text="A file or folder that the run has logged."
    )
    aliases = serializers.ListField(child=serializers.CharField(), required=False, max_length=registry.ALIASES)


class AliasTarget(Input):
    version = serializers.IntegerField(min_value=1, max_value=limits.INTEGER, help_text="The version's number.")


class NewUse(Input):
    kind = serializers.ChoiceField(Entry.Kind.choices, default=registry.MODEL)
    reference = serializers.CharField(max_length=1000, help_text="Such as `lenet@champion` or `vision/lenet:3`.")
    project = serializers.CharField(default="default", max_length=250)
    run = serializers.CharField(required=False, max_length=40, help_text="The run that uses it.")


class ContentChoice(Input):
    sha256 = serializers.RegexField(r"\A[0-9a-f]{64}\Z")
    name = serializers.CharField(default="content", max_length=limits.FILE_NAME_CHARS)
