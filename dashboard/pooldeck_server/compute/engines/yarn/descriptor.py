"""The settings of a YARN pool, and what it supports."""

from dataclasses import replace

from django import forms

from pooldeck_server.compute.engines.interface import DEFAULT_SUPPORT, EngineDescriptor
from pooldeck_server.fleet.pools.settings_forms import (
    PATH_PATTERN,
    EngineSettings,
    LinesField,
    number_field,
    text_field,
)

# Pooldeck sets these for each job, and could not follow a job that had other values.
_OWN_SETTINGS = (
    *("spark.master", "spark.submit.deployMode", "spark.app.name", "spark.dynamicAllocation.enabled"),
    *("spark.executor.instances", "spark.executor.cores", "spark.executor.memory", "spark.executor.memoryOverhead"),
    *("spark.task.cpus", "spark.yarn.tags", "spark.yarn.queue", "spark.yarn.stagingDir", "spark.yarn.maxAppAttempts"),
    "spark.yarn.submit.waitAppCompletion",
)


class YarnSettings(EngineSettings):
    GROUPS = {
        "Cluster": ("hadoop_conf_dir", "queue", "server_url", "ticket_cache"),
        "Containers": ("environment", "node_python", "node_java_home", "memory_per_cpu_mb"),
        "Tasks": ("variables", "output_folder", "spark_conf"),
        "Timeouts and retries": ("delivery_seconds", "gang_seconds", "interruptions"),
    }
    LOCATION = "hadoop_conf_dir"

    image = None  # type: ignore[assignment]
    hadoop_conf_dir = text_field(
        "Hadoop's configuration",
        "A folder on the server. Default: its HADOOP_CONF_DIR.",
        PATH_PATTERN,
        "/etc/hadoop/conf",
    )
    queue = text_field("Queue", "For jobs that name none. Default: the cluster's choice.", r"[\w.@-]+", "research")
    ticket_cache = text_field(
        "Kerberos ticket cache",
        "A file on the server. Default: that of the server's account.",
        PATH_PATTERN,
        "/var/lib/pooldeck/krb5cc",
    )
    environment = text_field(
        "Python environment",
        "A virtual or conda environment on the server, which is shipped to the nodes. Default: the server's own.",
        PATH_PATTERN,
        "/opt/envs/torch",
    )
    node_python = text_field(
        "Python on the nodes",
        "If every node has this one, no environment is shipped.",
        PATH_PATTERN,
        "/usr/bin/python3",
    )
    node_java_home = text_field(
        "Java on the nodes", "Needed if Hadoop's own is too old for Spark.", PATH_PATTERN, "/usr/lib/jvm/java-17"
    )
    memory_per_cpu_mb = number_field(
        "Memory for each CPU, in MB", "For jobs that ask for no memory. YARN enforces it.", 4096, 256, 2**20
    )
    output_folder = text_field(
        "Output folder",
        "A folder that every node mounts. Without one, outputs are stored with the run.",
        PATH_PATTERN,
        "/data/outputs",
    )
    spark_conf = LinesField(
        r"spark\.[\w./-]+=.*",
        "spark.yarn.executor.nodeLabelExpression=gpu",
        label="Spark's settings",
        help_text="For every job. They are not secret.",
    )
    gang_seconds = number_field(
        "Wait for a gang, in seconds",
        "After this time, a gang with only some of its containers releases them and is queued again.",
        900,
        5,
        7 * 86400,
    )

    def clean_spark_conf(self) -> list[str]:
        lines = self.cleaned_data["spark_conf"]
        if own := [name for line in lines if (name := line.partition("=")[0]) in _OWN_SETTINGS]:
            raise forms.ValidationError(f"Pooldeck sets {own[0]} for each job. Leave it out.")
        return lines

    def clean(self) -> None:
        if self.cleaned_data.get("environment") and self.cleaned_data.get("node_python"):
            self.add_error("node_python", "Give either this or an environment to ship, and not both.")


DESCRIPTOR = EngineDescriptor(
    name="yarn",
    label="YARN",
    entry_advice="Sign in to the node that its card names, or use a pool of agents.",
    summary="Each job becomes a Spark application on a Hadoop cluster, and takes its Python environment along.",
    settings_form=YarnSettings,
    library="pyspark",
    extra="spark",
    support=replace(DEFAULT_SUPPORT, images=False, placement=("queue",)),
    lists_machines=True,
    ranks_share_nodes=True,
    shares_account=True,
    client=f"{__package__}.engine.Yarn",
    start_advice="Check that the nodes can run the pool's Python, and can reach the server's address in its settings.",
    rank_variable="POOLDECK_YARN_RANK",
    reference_variable="POOLDECK_YARN_APPLICATION",
)
