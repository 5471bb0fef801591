"""The commands for `.isc` files. Both `pooldeck` and `isc` offer them."""

import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pooldeck.cli import launching
from pooldeck.cli.common import AsJson, Pool, Priority, Retries, Wait, connect, notify, print_json, printable
from pooldeck.cli.job_options import MODE_CHOICES
from pooldeck.cli.job_request import clean_mode
from pooldeck.errors import PooldeckError
from pooldeck.protocol.units import counted

if TYPE_CHECKING:
    from pooldeck.cli.experiment_files.experiment import Experiment


def train(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="An experiment file, such as tutorial.isc.", readable=False)
    ],
    pool: Pool = None,
    project: Annotated[str | None, typer.Option(help="Default: the file's, else POOLDECK_PROJECT.")] = None,
    mode: Annotated[str | None, typer.Option(metavar=MODE_CHOICES, help="Default: the file's mode.")] = None,
    priority: Priority = 0,
    retries: Retries = 0,
    check: Annotated[bool, typer.Option("--check", help="Only validate the file. It needs no server.")] = False,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Launch the experiment that an .isc file describes.

    Its command runs in bash, in place on each node. Nothing is uploaded.
    """
    from pooldeck.cli.experiment_files.experiment import read

    experiment = read(file, project)
    mode = clean_mode(mode or experiment.mode)
    if check:
        _report(experiment, mode, as_json)
        return
    if experiment.placeholders:
        raise PooldeckError(printable(f"{file}: {' '.join(experiment.placeholders)}"))
    api = connect()
    run = api.post(
        "experiments/",
        id=str(uuid.uuid4()),
        project=experiment.project or os.environ.get("POOLDECK_PROJECT") or None,
        start_in=str(file.absolute().parent),
        warnings=experiment.remarks,
        **{
            key: getattr(experiment, key) or None
            for key in ("name", "command", "gpus", "nodes", "gpu_type", "output_path")
        },
        pool=pool,
        mode=mode,
        priority=priority,
        retries=retries,
    )
    if not as_json:
        size = f"{counted(run['gpus'], 'GPU')} on {counted(run['nodes'], 'node')}"
        print(
            f"Experiment {run['id']} is run {run['number']} in pool {run['pool']}, with {size}: {run['url']}",
            flush=True,
        )
    launching.report_submission(api, run, wait, as_json, final_path=f"experiments/{run['id']}/")


def _report(experiment: "Experiment", mode: str, as_json: bool) -> None:
    shape: dict[str, Any] = {key: getattr(experiment, key) for key in ("name", "gpus", "nodes")}
    shape |= {"mode": mode, "command": experiment.command}
    shape |= {key: getattr(experiment, key) or None for key in ("gpu_type", "project", "output_path")}
    if as_json:
        print_json(shape | {"warnings": experiment.warnings})
        return
    unsettled = {"gpus": "all that its nodes have", "nodes": "the fewest that divide its GPUs"}
    lines = [f"{key}: {value or unsettled[key]}" for key, value in shape.items() if value or key in unsettled]
    lines += (
        ["warnings:", *(f"  - {one}" for one in experiment.warnings)] if experiment.warnings else ["warnings: none"]
    )
    print(printable("\n".join(lines)))


def experiments(
    project: Annotated[str | None, typer.Option(help="Only this project.")] = None,
    everyone: Annotated[bool, typer.Option("--all", help="List everyone's experiments in your projects.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to list.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List your experiments, the newest first."""
    page = connect().collect("experiments/", limit, project=project, mine=None if everyone else "true")
    if as_json:
        print_json(page)
        return
    from pooldeck.cli import compute_tables, tables

    tables.console().print(compute_tables.experiments(page["results"]))
    if not page["results"]:
        notify("No experiments yet. `isc train FILE` launches one.")
    elif page["count"] > limit:
        notify(f"The newest {limit} of {page['count']:,}. --limit shows more.")
