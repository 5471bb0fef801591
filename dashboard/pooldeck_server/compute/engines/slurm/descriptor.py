"""The settings of a Slurm pool, and what it supports."""

import re
from dataclasses import replace

from django import forms

from pooldeck.errors import PooldeckError
from pooldeck.protocol.jobs import MAX_TIME_SECONDS, PLACEMENT
from pooldeck.protocol.units import parse_duration
from pooldeck_server.compute.engines.interface import DEFAULT_SUPPORT, EngineDescriptor
from pooldeck_server.fleet.pools.settings_forms import (
    PATH_PATTERN,
    EngineSettings,
    LinesField,
    number_field,
    text_field,
    variables_field,
)

# Pooldeck sets these options itself, or could not follow a job that had them.
_RESERVED = (
    *("array", "chdir", "clusters", "error", "export", "job-name", "nodes", "ntasks", "ntasks-per-node", "output"),
    *("parsable", "requeue", "signal", "test-only", "wait", "wrap"),
)


class SlurmSettings(EngineSettings):
    GROUPS = {
        "Placement": ("partition", "account", "qos", "constraint", "time", "options"),
        "Jobs": ("setup", "variables", "output_folder"),
        "Containers": ("image", "container_runtime", "binds"),
        "Timeouts and retries": ("resumes", "interruptions", "delivery_seconds", "poll_seconds"),
    }

    # Jobs use the address that the agent uses.
    server_url = None  # type: ignore[assignment]
    partition = text_field("Partition", "For jobs that name none. Default: the cluster's.", r"\S+", "gpu")
    account = text_field("Account", "For jobs that name none. Default: the Slurm user's.", example="my-lab")
    qos = text_field("QOS", "For jobs that name none.", r"\S+", "normal")
    constraint = text_field("Constraint", "The features that nodes must have, unless a job names others.", example="ib")
    time = text_field("Time limit", "For jobs without --time. Default: the partition's.", example="12h")
    options = LinesField(
        r"--[a-z][a-z-]*(=.*)?", "--cpus-per-gpu=8", label="Options of sbatch", help_text="One to a line."
    )
    setup = LinesField(
        r"[^\0]*",
        "module load cuda/12.4",
        label="Set-up lines",
        help_text="Bash runs them before each job, on its first node. If one fails, so does the job.",
    )
    variables = variables_field("SLURM_")
    output_folder = text_field(
        "Output folder", "A folder that every node mounts. Default: ~/outputs.", PATH_PATTERN, "/scratch/me/outputs"
    )
    image = text_field("Default image", "An image's name, or the path of a .sif file. Default: jobs run on the host.")
    container_runtime = text_field(
        "Container runtime", "Default: Apptainer if it is there, else Pyxis.", "apptainer|pyxis", "apptainer or pyxis"
    )
    binds = LinesField(
        r"/[^:,]*(:/[^:,]*(:ro)?)?",
        "/scratch",
        label="Folders for containers",
        help_text="Each is /path, or /path:/mount with an optional :ro.",
    )
    resumes = number_field(
        "Resumes", "How often an interruptible job is queued again at its time limit.", 20, 0, 10_000
    )
    poll_seconds = number_field(
        "Seconds between polls", "How often the agent calls squeue while it has jobs.", 10, 1, 600
    )

    def clean_time(self) -> str:
        try:
            if (time := self.cleaned_data["time"]) and not 1 <= parse_duration(time) <= MAX_TIME_SECONDS:
                raise forms.ValidationError("A time limit is from 1 s to 365 days.")
        except PooldeckError as error:
            raise forms.ValidationError(str(error)) from None
        return time

    def clean_options(self) -> list[str]:
        for option in self.cleaned_data["options"]:
            name = option[2:].partition("=")[0]
            # sbatch also takes the start of an option's name.
            if taken := next((one for one in _RESERVED if one.startswith(name)), None):
                raise forms.ValidationError(f"Pooldeck decides --{taken} itself. Leave that out.")
        return self.cleaned_data["options"]

    def clean_image(self) -> str:
        return image if re.fullmatch(r"/.*\.(sif|sqsh)", image := self.cleaned_data["image"]) else super().clean_image()


DESCRIPTOR = EngineDescriptor(
    name="slurm",
    label="Slurm",
    summary="An agent on a login node submits each job with sbatch, under the account that started it.",
    settings_form=SlurmSettings,
    support=replace(DEFAULT_SUPPORT, gpu_types=True, entry=True, placement=PLACEMENT),
    lists_machines=True,
    enforces_time_limits=True,
    agent_option="--slurm",
    has_shared_home=True,
    needs_leases=False,
    client="pooldeck_server.compute.engines.login_agents.engine.ThroughAgent",
    rank_variable="SLURM_PROCID",
    unit="batch job",
    start_advice="Check the pool's set-up lines, and that the compute nodes mount the agent's POOLDECK_HOME.",
)
