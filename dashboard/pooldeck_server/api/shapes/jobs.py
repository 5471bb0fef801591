import unicodedata
from typing import Any

from rest_framework import serializers

from pooldeck.benchmark import DEFAULT_DIM, DEFAULT_SECONDS, DTYPES, MAX_DIM, MAX_SECONDS, MIN_DIM
from pooldeck.protocol import limits
from pooldeck.protocol.tracking import Git
from pooldeck_server.api.base import FiniteField, Input, one_of
from pooldeck_server.runs.models import Job
from pooldeck_server.scheduling.benchmark import DEVICES

COMMAND_WORDS = 4096
COMMAND_CHARS = 100_000


class JobSerializer(serializers.ModelSerializer):
    run = serializers.UUIDField(source="run.uuid")
    pool = serializers.CharField(source="pool.name")
    cpus = serializers.FloatField()

    class Meta:
        model = Job
        fields = ["run", "pool", "gpus", "cpus", "memory_bytes", "waiting_reason", "created_at"]


class NewRun(Input):
    id = serializers.UUIDField(required=False, help_text="Makes the request safe to repeat.")
    project = serializers.CharField(required=False, max_length=250)
    pool = serializers.CharField(required=False, max_length=250)


class Rerun(Input):
    id = serializers.UUIDField(required=False, help_text="Of the new run. Makes the request safe to repeat.")
    pool = serializers.CharField(required=False, max_length=250, help_text="Default: the same.")


class GitState(Input):
    commit = serializers.CharField(max_length=64)
    branch = serializers.CharField(required=False, allow_blank=True, max_length=1000)
    remote = serializers.CharField(required=False, allow_blank=True, max_length=2000)
    diff = serializers.CharField(required=False, allow_blank=True, trim_whitespace=False, max_length=limits.TEXT_CHARS)
    diff_is_cut = serializers.BooleanField(required=False)


class NewJob(NewRun):
    command = serializers.ListField(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False),
        min_length=1,
        max_length=COMMAND_WORDS,
        help_text="The program and its arguments. No shell reads them.",
    )
    flow = serializers.CharField(required=False, max_length=limits.TITLE_CHARS)
    gpus = serializers.IntegerField(required=False, min_value=0, max_value=100_000)
    cpus = FiniteField(required=False, min_value=0, max_value=100_000)
    memory_bytes = serializers.IntegerField(required=False, min_value=0, max_value=limits.INTEGER)
    code_sha256 = serializers.CharField(required=False, max_length=64, help_text="Of a zip uploaded to the project.")
    git = GitState(required=False, help_text="Of the repository that the code came from.")

    def validate_command(self, command: list[str]) -> list[str]:
        if not command[0].strip():
            raise serializers.ValidationError("Its first word must name a program.")
        if sum(map(len, command)) > COMMAND_CHARS:
            raise serializers.ValidationError(f"It is over {COMMAND_CHARS:,} characters. Put it in a script.")
        return command

    def validate_flow(self, flow: str) -> str:
        if any(unicodedata.category(character) == "Cc" for character in flow):
            raise serializers.ValidationError("A name cannot hold line breaks or other control characters.")
        return flow

    def validate_git(self, git: dict[str, Any]) -> Git:
        return Git(**git)


class NewBenchmark(NewRun):
    node = serializers.CharField(required=False, max_length=250)
    dim = serializers.IntegerField(default=DEFAULT_DIM, min_value=MIN_DIM, max_value=MAX_DIM)
    seconds = serializers.IntegerField(default=DEFAULT_SECONDS, min_value=1, max_value=MAX_SECONDS)
    dtype = serializers.ChoiceField(DTYPES, default="fp32", error_messages=one_of(DTYPES))
    device = serializers.ChoiceField(DEVICES, default="auto", error_messages=one_of(DEVICES))
    threads = serializers.IntegerField(required=False, min_value=1, max_value=1024)
