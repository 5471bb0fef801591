"""The settings of an AWS Batch pool, and what it supports."""

from pooldeck_server.compute.engines.interface import EngineDescriptor
from pooldeck_server.fleet.pools.settings_forms import (
    PATH_PATTERN,
    AwsAccountSettings,
    EngineSettings,
    LinesField,
    text_field,
    variables_field,
)


class BatchSettings(EngineSettings, AwsAccountSettings):
    GROUPS = {
        "Queue": ("queue", "server_url", "region", "profile", "share_identifier"),
        "Containers": ("image", "variables", "job_role", "execution_role", "volumes", "output_folder"),
        "Timeouts and retries": ("delivery_seconds", "interruptions"),
    }
    LOCATION = "queue"

    variables = variables_field("AWS_BATCH")
    queue = text_field("Job queue", "Its name or ARN.", r"[\w:/-]+", "gpu-queue", required=True)
    share_identifier = text_field(
        "Share identifier", "Only for a queue with a fair-share policy.", r"[\w*-]+", "research"
    )
    job_role = text_field("Job role", "What tasks may do in AWS.", r"arn:\S+", "arn:aws:iam::123456789012:role/trainer")
    execution_role = text_field(
        "Execution role", "For pulling images.", r"arn:\S+", "arn:aws:iam::123456789012:role/puller"
    )
    volumes = LinesField(
        rf"(host:{PATH_PATTERN}|efs:fs-[0-9a-f]+):{PATH_PATTERN}(:ro)?",
        "efs:fs-0123abcd:/data",
        label="Volumes",
        help_text="host or efs; its source; where to mount it.",
    )


DESCRIPTOR = EngineDescriptor(
    name="aws_batch",
    label="AWS Batch",
    entry_advice="Reach its instance with Session Manager, or use a pool of agents.",
    summary="Each job goes to a job queue, which starts the instances for it.",
    settings_form=BatchSettings,
    library="boto3",
    extra="aws",
    client=f"{__package__}.engine.AwsBatch",
    rank_variable="AWS_BATCH_JOB_NODE_INDEX",
    reference_variable="AWS_BATCH_JOB_ID",
    # A node of a multi-node job has the id JOB#INDEX.
    job_reference=lambda value: value.partition("#")[0],
    rank_zero_ends_job=True,
)
