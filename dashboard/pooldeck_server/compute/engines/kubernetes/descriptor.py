"""The settings of a Kubernetes pool, and what it supports."""

from dataclasses import replace

from pooldeck_server.compute.engines.interface import DEFAULT_SUPPORT, EngineDescriptor
from pooldeck_server.fleet.pools.settings_forms import (
    PATH_PATTERN,
    EngineSettings,
    LinesField,
    number_field,
    text_field,
)

_LABEL = r"[A-Za-z0-9]([A-Za-z0-9./_-]{0,315}[A-Za-z0-9])?"
_VALUE = r"[A-Za-z0-9._-]{0,63}"
_DNS_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"


class KubernetesSettings(EngineSettings):
    GROUPS = {
        "Cluster": ("namespace", "server_url", "kubeconfig", "context"),
        "Pods": ("image", "runtime_class", "service_account", "pull_secrets", "variables", "volumes", "output_folder"),
        "Placement": ("node_selector", "tolerations", "kueue_queue", "priority_class"),
        "Timeouts and retries": ("delivery_seconds", "pull_seconds", "gang_seconds", "interruptions"),
    }
    LOCATION = "namespace"

    namespace = text_field(
        "Namespace",
        "Use a namespace that has nothing but tasks.",
        r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?",
        "pooldeck-tasks",
        initial="pooldeck-tasks",
        required=True,
    )
    kubeconfig = text_field(
        "Kubeconfig",
        "A file on the server. Default: its pod's account, else its user's file.",
        PATH_PATTERN,
        "/etc/pooldeck/kubeconfig",
    )
    context = text_field("Context", "Default: the file's current one.")
    service_account = text_field(
        "Service account", "Without one, pods get no token for the cluster.", _DNS_NAME, "trainer"
    )
    runtime_class = text_field("Runtime class", "For pods with GPUs. k3s needs nvidia.", _DNS_NAME, "nvidia")
    pull_secrets = LinesField(_DNS_NAME, "registry-login", label="Pull secrets", help_text="In that namespace.")
    volumes = LinesField(
        rf"((pvc|secret|configmap):{_DNS_NAME}|host:{PATH_PATTERN}|nfs:[^:\s]+:{PATH_PATTERN}):{PATH_PATTERN}(:ro)?",
        "pvc:datasets:/data:ro",
        label="Volumes",
        help_text="pvc, secret, configmap, host or nfs; its source; where to mount it.",
    )
    node_selector = LinesField(
        f"{_LABEL}={_VALUE}", "pool=gpu", label="Node selector", help_text="Labels that a node must have."
    )
    tolerations = LinesField(
        f"{_LABEL}(={_VALUE})?(:(NoSchedule|PreferNoSchedule|NoExecute))?",
        "dedicated=ml:NoSchedule",
        label="Tolerations",
        help_text="A GPU job always tolerates nvidia.com/gpu.",
    )
    kueue_queue = text_field("Kueue queue", "A LocalQueue, which then admits each gang whole.", _DNS_NAME, "team-queue")
    priority_class = text_field("Priority class", "For all of the pool's pods.", _DNS_NAME, "batch-low")
    pull_seconds = number_field(
        "Wait for an image, in seconds", "A job fails if its image cannot be pulled for this long.", 120, 0, 86400
    )
    gang_seconds = number_field(
        "Wait for a gang, in seconds",
        "After this time, a gang with only some of its pods releases them and is queued again.",
        900,
        5,
        7 * 86400,
    )


DESCRIPTOR = EngineDescriptor(
    name="kubernetes",
    label="Kubernetes",
    entry_advice="Use `kubectl exec` or `kubectl port-forward` on its pod, or a pool of agents.",
    summary="Each job becomes an Indexed Job. The cluster places it, and its autoscaler adds the nodes.",
    settings_form=KubernetesSettings,
    library="kubernetes",
    extra="kubernetes",
    support=replace(DEFAULT_SUPPORT, gpu_types=True),
    lists_machines=True,
    ranks_share_nodes=True,
    client=f"{__package__}.engine.Kubernetes",
    rank_variable="JOB_COMPLETION_INDEX",
)
