from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from pooldeck.protocol.jobs import MOST_GPUS
from pooldeck_server.api.authentication import caller_of
from pooldeck_server.api.base import Input
from pooldeck_server.pools.actions import JOIN_TOKEN_HOURS, LONGEST_JOIN_TOKEN_HOURS
from pooldeck_server.pools.models import Gpu, Node, NodeShape, Pool, PoolEvent
from pooldeck_server.runs import capacity
from pooldeck_server.runs.selectors import queued_jobs


class AmountSerializer(serializers.Serializer):
    gpus = serializers.IntegerField()
    cpus = serializers.FloatField()
    memory_bytes = serializers.IntegerField()


class CapacitySerializer(serializers.Serializer):
    """Of the nodes that are online. A GPU in outside use is neither used nor free."""

    total = AmountSerializer()
    used = AmountSerializer()
    free = AmountSerializer()


class NodeShapeSerializer(serializers.ModelSerializer):
    class Meta:
        model = NodeShape
        exclude = ["id", "pool"]


class GpuSerializer(serializers.ModelSerializer):
    class Meta:
        model = Gpu
        fields = ["uuid", "index", "model", "memory_bytes", "capability", "power_limit_watts", "simulated"]


class NodeSerializer(serializers.ModelSerializer):
    pool = serializers.CharField(source="pool.name")
    state = serializers.CharField(help_text="online or offline.")
    gpus = GpuSerializer(source="present_gpus", many=True)
    cordon = serializers.SerializerMethodField(help_text="Empty, or cordoned, draining or drained.")
    interfaces = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Node
        fields = [
            *("id", "name", "pool", "state", "last_seen_at", "clock_skew_seconds", "unreadable_messages"),
            *("agent_version", "isolated", "hostname", "os", "platform", "glibc", "python", "cpus", "memory_bytes"),
            *("driver", "cuda", "gpu_error", "gpus", "address", "interfaces", "cordon", "cordon_reason"),
            *("container_engine", "image_builder"),
        ]

    def get_cordon(self, node: Node) -> str:
        return node.cordon and capacity.of_nodes([node])[0].cordon


class PoolSerializer(serializers.ModelSerializer):
    has_gpus = serializers.BooleanField(help_text="Real GPUs only. It stays true while the nodes are away.")
    has_simulated_gpus = serializers.BooleanField()
    may_submit = serializers.SerializerMethodField(help_text="Whether the caller may.")
    node_count = serializers.IntegerField(source="nodes.count")
    nodes_online = serializers.SerializerMethodField()
    queued_jobs = serializers.SerializerMethodField()
    capacity = serializers.SerializerMethodField()
    shapes = NodeShapeSerializer(many=True)
    quotas = serializers.SerializerMethodField(help_text="In GPUs, for those of the caller's projects that have one.")

    class Meta:
        model = Pool
        fields = [
            *("name", "backend", "has_gpus", "has_simulated_gpus", "access", "shares_account", "may_submit"),
            *("runs_images_on_host", "registry", "base_image"),
            *(*Pool.RANGES, "quotas", "node_count", "nodes_online", "queued_jobs", "capacity", "shapes", "created_at"),
        ]

    def get_may_submit(self, pool: Pool) -> bool:
        return pool.admits(caller_of(self.context["request"]).user)

    def get_quotas(self, pool: Pool) -> dict[str, int]:
        caller = caller_of(self.context["request"])
        return {quota.project.name: quota.gpus for quota in pool.quotas.all() if caller.role_in(quota.project_id)}

    def get_nodes_online(self, pool: Pool) -> int:
        return sum(node.is_online for node in pool.nodes.all())

    def get_queued_jobs(self, pool: Pool) -> int:
        return queued_jobs().filter(pool=pool).count()

    @extend_schema_field(CapacitySerializer)
    def get_capacity(self, pool: Pool) -> dict[str, Any]:
        return CapacitySerializer(capacity.summed(capacity.of_nodes(pool.nodes.all()))).data


class PoolEventSerializer(serializers.ModelSerializer):
    node = serializers.CharField(source="node.name", allow_null=True)

    class Meta:
        model = PoolEvent
        fields = ["at", "level", "node", "message"]


class PoolChange(Input):
    access = serializers.ChoiceField(Pool.Access.choices, required=False)
    runs_images_on_host = serializers.BooleanField(required=False)
    registry = serializers.CharField(required=False, allow_blank=True, help_text="For baked images.")
    base_image = serializers.CharField(required=False, allow_blank=True)
    submitters = serializers.ListField(child=serializers.CharField(max_length=150), required=False, max_length=10_000)
    quotas = serializers.DictField(
        child=serializers.IntegerField(allow_null=True, min_value=0, max_value=MOST_GPUS),
        required=False,
        help_text="GPUs by project; null lifts a quota. Other projects keep theirs.",
    )

    def get_fields(self) -> dict[str, Any]:
        return super().get_fields() | {
            name: serializers.IntegerField(
                required=False, min_value=low, max_value=high, allow_null=name == "dedicated_gpus"
            )
            for name, (low, high) in Pool.RANGES.items()
        }


class NewCordon(Input):
    reason = serializers.CharField(required=False, allow_blank=True, max_length=Node.REASON_CHARS)


class NewJoinToken(Input):
    hours = serializers.IntegerField(default=JOIN_TOKEN_HOURS, min_value=1, max_value=LONGEST_JOIN_TOKEN_HOURS)


class Joining(serializers.Serializer):
    """Not an `Input`: a newer agent may send more."""

    pool = serializers.CharField()
    name = serializers.CharField()


class JoinedSerializer(serializers.Serializer):
    id = serializers.IntegerField()
    credential = serializers.CharField(help_text="Shown only this once.")
