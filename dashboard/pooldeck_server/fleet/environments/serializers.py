import dataclasses
from typing import Any

from django.urls import reverse
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from pooldeck.environments.checks import VERDICTS
from pooldeck.protocol import environments as formats
from pooldeck_server.core.api.base import Input, absolute_url
from pooldeck_server.fleet.environments import compatibility
from pooldeck_server.fleet.environments.models import Build, Environment, Lock
from pooldeck_server.fleet.pools import selectors as pools


class EnvironmentSerializer(serializers.ModelSerializer):
    project = serializers.CharField(source="project.name")
    origin = serializers.CharField(help_text="The folder of the environment's file, in a repository or on a machine.")
    kind = serializers.CharField(help_text=", ".join(formats.KINDS))
    lock_count = serializers.IntegerField()
    locked_at = serializers.DateTimeField()
    is_used = serializers.BooleanField(help_text="A run has used it, so it cannot be deleted.")

    class Meta:
        model = Environment
        fields = ["id", "project", "name", "origin", "kind", "lock_count", "is_used", "locked_at", "created_at"]


class VerdictSerializer(serializers.Serializer):
    pool = serializers.CharField()
    verdict = serializers.ChoiceField(VERDICTS)
    reason = serializers.CharField()
    fix = serializers.CharField()


class LockSerializer(serializers.ModelSerializer):
    url = serializers.SerializerMethodField(help_text="The URL of the lock's page.")
    project = serializers.CharField(source="environment.project.name")
    environment = serializers.CharField(source="environment.name")
    origin = serializers.CharField(source="environment.origin", help_text="The folder of its environment's file.")
    made_by = serializers.CharField(source="made_by.username")
    target = serializers.DictField(child=serializers.CharField())
    torch = serializers.DictField(source="torch_fields", child=serializers.CharField())
    baked_images = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Lock
        fields = [
            *("id", "url", "project", "environment", "key", "fingerprint", "target", "python", "package_count"),
            *("origin", "torch", "baked_images", "made_by", "locked_at"),
        ]

    def get_url(self, lock: Lock) -> str:
        return absolute_url(self.context["request"], reverse("lock", args=[lock.pk]))


class LockDetailSerializer(LockSerializer):
    declaration = serializers.JSONField(source="content.declaration_json")
    lock = serializers.JSONField(source="content.lock_json")
    verdicts = serializers.SerializerMethodField()

    class Meta(LockSerializer.Meta):
        fields = [*LockSerializer.Meta.fields, "declaration", "lock", "verdicts"]

    @extend_schema_field(VerdictSerializer(many=True))
    def get_verdicts(self, lock: Lock) -> list[dict[str, Any]]:
        return [
            {"pool": pool.name, **dataclasses.asdict(compatibility.verdict_with_builds(lock, pool)[0])}
            for pool in pools.pools()
        ]


class BuildSerializer(serializers.ModelSerializer):
    node = serializers.CharField(source="node.name")
    pool = serializers.CharField(source="node.pool.name")
    kind = serializers.CharField(help_text="build, pull or bake.")
    state = serializers.CharField(source="present_state", help_text="running, lost, completed, failed or cancelled.")

    class Meta:
        model = Build
        fields = ["id", "lock", "pool", "node", "kind", "state", "error", "started_at", "ended_at"]


class BuildDetailSerializer(BuildSerializer):
    class Meta(BuildSerializer.Meta):
        fields = [*BuildSerializer.Meta.fields, "log"]


class NewLock(Input):
    project = serializers.CharField(default="default", max_length=250)
    declaration = serializers.DictField()
    lock = serializers.DictField()
