from pathlib import Path
from typing import Annotated

import typer

from pooldeck.cli.common import AsJson, RunReference, connect, print_json, printable
from pooldeck.client.api import run_path
from pooldeck.client.reading import Reader
from pooldeck.errors import PooldeckError


def artifacts(run: RunReference, as_json: AsJson = False) -> None:
    """List a run's files and images."""
    page = connect().collect(f"{run_path(run)}artifacts/")
    if as_json:
        print_json(page)
    elif page["results"]:
        from pooldeck.cli import tables

        tables.console().print(tables.artifacts(page["results"]))
    else:
        print("The run has no files. A script adds them with `run.log_file(path)`.")


def download(
    run: RunReference,
    name: Annotated[str, typer.Argument(help="A file or a folder of the run. Default: all of its files.")] = "",
    to: Annotated[Path, typer.Option(help="The folder to save in.")] = Path(),
    step: Annotated[int | None, typer.Option(help="Default: the newest of each name.")] = None,
    as_json: AsJson = False,
) -> None:
    """Save a run's files, checked against their hashes."""
    name, client = name.strip("/"), Reader()
    listed = connect().collect(f"{run_path(run)}artifacts/", step=step)["results"]
    names = {
        one["name"]
        for one in listed
        if one["name"] == name or (one["kind"] == "file" and one["name"].startswith(name and f"{name}/"))
    }
    if not names:
        raise PooldeckError(f"The run has no such file. `pooldeck artifacts {run}` lists them.")
    paths = []
    for one in sorted(names):
        paths.append(str(client.download(run, one, to, step)))
        if not as_json:
            print(printable(paths[-1]), flush=True)
    if as_json:
        print_json({"results": paths})
