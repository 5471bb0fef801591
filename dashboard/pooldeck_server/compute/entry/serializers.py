import dataclasses
from typing import Any

from rest_framework import serializers

from pooldeck.protocol import entries, jobs, limits
from pooldeck_server.compute.entry import grouping, stacks
from pooldeck_server.compute.entry.models import Entry, StackDump
from pooldeck_server.compute.jobs.serializers import COMMAND_WORDS, NewJob
from pooldeck_server.core.api.base import Input, choice_errors

_BY_USERS = [kind for kind in entries.KINDS if kind != entries.STACKS]


class NewEntry(Input):
    kind = serializers.ChoiceField(_BY_USERS, error_messages=choice_errors(_BY_USERS))
    rank = serializers.IntegerField(required=False, min_value=0, max_value=limits.INTEGER)
    task = serializers.CharField(required=False, max_length=limits.TITLE_CHARS, help_text="A task's name or id.")
    command = serializers.ListField(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False), required=False, max_length=COMMAND_WORDS
    )
    terminal = serializers.RegexField(r"^[\w.+-]{1,100}$", required=False, help_text="TERM, to get a terminal.")
    port = serializers.IntegerField(required=False, min_value=1, max_value=65535)

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        if bool(data.get("command")) != (data["kind"] == entries.EXEC) or ("port" in data) != (
            data["kind"] == entries.FORWARD
        ):
            raise serializers.ValidationError("Give a `command` with exec and a `port` with forward, and nowhere else.")
        if sum(map(len, data.get("command", ()))) > jobs.COMMAND_CHARS:
            raise serializers.ValidationError(f"The command is over {jobs.COMMAND_CHARS:,} characters.")
        return data


class EntrySerializer(serializers.ModelSerializer):
    id = serializers.UUIDField(source="uuid")
    user = serializers.CharField(source="user.username", allow_null=True, help_text="Null if Pooldeck itself entered.")
    kind = serializers.CharField(help_text=", ".join(entries.KINDS))
    task = serializers.CharField(source="attempt.task.name")
    command = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Entry
        fields = ["id", "user", "kind", "task", "command", "port", "created_at", "opened_at", "ended_at"]


class StackDumpSerializer(serializers.ModelSerializer):
    user = serializers.CharField(source="user.username", allow_null=True)

    class Meta:
        model = StackDump
        fields = ["id", "user", "created_at", "is_complete", "summary"]


class StackDumpDetailSerializer(StackDumpSerializer):
    groups = serializers.ListField(child=serializers.DictField(), required=False, help_text="The odd rank is first.")
    others = serializers.ListField(child=serializers.DictField(), required=False, help_text="Launchers and workers.")
    problems = serializers.ListField(child=serializers.CharField(), required=False)

    class Meta(StackDumpSerializer.Meta):
        fields = [*StackDumpSerializer.Meta.fields, "groups", "others", "problems"]

    def to_representation(self, dump: StackDump) -> dict[str, Any]:
        found = stacks.analysis_of(dump) if dump.is_complete else grouping.Analysis("")
        return dataclasses.asdict(found) | super().to_representation(dump)


class NewNotebook(NewJob):
    command = array_index = None  # type: ignore[assignment]
    idle_seconds = serializers.IntegerField(
        required=False, min_value=2, max_value=jobs.MAX_TIME_SECONDS, help_text="It stops when idle for this long."
    )


class NotebookAccessSerializer(serializers.Serializer):
    url = serializers.CharField(help_text="It works for 5 minutes. It is empty if the server has no domain for it.")
    token = serializers.CharField(help_text="Jupyter's token, for use through an entry of the kind `notebook`.")


class Idleness(Input):
    stops_in_seconds = serializers.IntegerField(default=None, min_value=0, max_value=jobs.MAX_TIME_SECONDS)
