"""The options that describe a job. `submit`, `notebook`, `sweep` and `schedule add` share them."""

from typing import Annotated

import typer

from pooldeck.protocol.jobs import MODES

MODE_CHOICES = "|".join(MODES)

Name = Annotated[str | None, typer.Option(help="The run's flow. Default: the script's name.")]
Gpus = Annotated[int, typer.Option(help="Total GPUs, split evenly over the fewest nodes.")]
Nodes = Annotated[int | None, typer.Option(help="Run on exactly this many nodes, once on each.")]
GpuType = Annotated[str | None, typer.Option(help="A model, minimum memory or both, like 'A100 80GB'.")]
Cpus = Annotated[float | None, typer.Option(help="CPUs on each node. Default: 1, or none beside GPUs.")]
Memory = Annotated[str | None, typer.Option(help="Memory on each node, such as 16GB.")]
Mode = Annotated[str, typer.Option(metavar=MODE_CHOICES, help="How the job shares the pool.")]
Time = Annotated[
    str | None, typer.Option("--time", metavar="TIME", help="Stop the job after this long, such as 90m or 2h.")
]
Queue = Annotated[str | None, typer.Option("--queue", "--partition", help="The cluster's partition or queue.")]
Account = Annotated[str | None, typer.Option(help="The Slurm account to charge.")]
Qos = Annotated[str | None, typer.Option(help="Slurm's quality of service.")]
Constraint = Annotated[str | None, typer.Option(help="The features that Slurm's nodes must have.")]
OutputPath = Annotated[str | None, typer.Option(help="The nodes' folder for $OUTPUT_PATH. Default: ~/outputs/NAME.")]
Env = Annotated[
    str | None,
    typer.Option(metavar="FILE|none", help="The file that declares its environment. Default: this folder's own lock."),
]
Image = Annotated[str | None, typer.Option(help="Run in this container image.")]
AllowIncompatible = Annotated[
    bool, typer.Option("--allow-incompatible", help="Run even if its torch cannot use the GPUs.")
]
NoUpload = Annotated[bool, typer.Option("--no-upload", help="Start in an empty folder.")]
Variables = Annotated[
    list[str] | None, typer.Option("--var", metavar="NAME[=VALUE]", help="Set a variable. Without a value, copy yours.")
]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Tag the run.")]
