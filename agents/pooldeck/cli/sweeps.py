"""`pooldeck sweep` starts a sweep, and the `pooldeck sweeps` commands look after it."""

import dataclasses
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pooldeck.cli import following, job_options, job_request
from pooldeck.cli.common import (
    AsJson,
    Pool,
    Priority,
    Project,
    Retries,
    RunReference,
    Wait,
    connect,
    notify,
    print_result,
)
from pooldeck.cli.job_request import JobOptions
from pooldeck.cli.listing import print_rows
from pooldeck.client.api import Api, run_path
from pooldeck.protocol.jobs import DEDICATED, FINAL_STATES
from pooldeck.protocol.units import format_number

Parallel = Annotated[int | None, typer.Option(help="Run at most this many trials at once. Default: 8.")]
Trials = Annotated[int | None, typer.Option(help="Run at most this many trials. Default: the file's run_cap.")]
GpuHours = Annotated[float | None, typer.Option(help="Stop once the trials have used this many GPU-hours.")]


def prepare(file: Path, options: JobOptions, is_quiet: bool, **caps: Any) -> tuple[Api, dict[str, Any]]:
    """Read the file, lock and upload, and return the request for the sweep."""
    from pooldeck.cli import sweep_file

    given, config = sweep_file.read(file, notify)
    variables = {
        **job_request.parse_variables(set(config.variable_names()) - set(options.variables)),
        **options.variables,
    }
    options = dataclasses.replace(options, variables=variables)
    api, job, _ = job_request.prepare(connect, [config.command_for({}, {})], options, notify, is_quiet)
    if not (config.run_cap or config.grid_size or caps["max_trials"] or caps["gpu_hours"] or config.target):
        notify("This sweep has no limit, so it runs until you cancel it. --trials or --gpu-hours sets one.")
    return api, {"config": given, "job": job, **{name: value for name, value in caps.items() if value is not None}}


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A sweep file, as W&B has them.")],
    parallel: Parallel = None,
    trials: Trials = None,
    gpu_hours: GpuHours = None,
    name: job_options.Name = None,
    pool: Pool = None,
    project: Project = "default",
    gpus: job_options.Gpus = 0,
    nodes: job_options.Nodes = None,
    gpu_type: job_options.GpuType = None,
    cpus: job_options.Cpus = None,
    memory: job_options.Memory = None,
    mode: job_options.Mode = DEDICATED,
    priority: Priority = 0,
    retries: Retries = 0,
    time: job_options.Time = None,
    variables: job_options.Variables = None,
    tags: job_options.Tags = None,
    queue: job_options.Queue = None,
    account: job_options.Account = None,
    qos: job_options.Qos = None,
    constraint: job_options.Constraint = None,
    output_path: job_options.OutputPath = None,
    env: job_options.Env = None,
    image: job_options.Image = None,
    allow_incompatible: job_options.AllowIncompatible = False,
    no_upload: job_options.NoUpload = False,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Search for parameters, with a job on a pool for each trial.

    The server runs the sweep, so you can close your laptop. The options for jobs apply to each trial.
    """
    options = JobOptions.of_command(locals())
    api, request = prepare(file, options, as_json, max_parallel=parallel, max_trials=trials, gpu_hours=gpu_hours)
    found = api.post("sweeps/", id=str(uuid.uuid4()), **request)
    if not as_json:
        print(f"Sweep {found['number']} started on pool {found['pool']}: {found['url']}", flush=True)
        following.warn(found["warnings"])
    if wait:
        found = _wait(api, found, as_json)
    if wait or as_json:
        print_result(found, _summary(found), as_json)
    sys.exit(int(wait and found["state"] != "completed"))


def _wait(api: Api, found: dict[str, Any], is_quiet: bool) -> dict[str, Any]:
    shown = ""
    try:
        while found["state"] not in FINAL_STATES:
            if not is_quiet and shown != (shown := _summary(found).partition("\n")[0]):
                notify(shown)
            time.sleep(1)
            found = following.get_with_retries(api, f"sweeps/{found['id']}/")
    except KeyboardInterrupt:
        notify(f"\nSweep {found['number']} carries on. To stop it: pooldeck cancel {found['number']}")
        raise
    return found


def _summary(found: dict[str, Any]) -> str:
    counts = ", ".join(f"{count:,} {name}" for name, count in found["trials"].items() if count) or "no trials yet"
    text = f"Sweep {found['number']} is {found['state']}: {counts}. {found['reason']}".strip()
    if best := found["best"]:
        params = " ".join(f"{name}={value}" for name, value in best["params"].items())
        text += f" Best {found['metric']}: {format_number(best['value'])}.\nThat is run {best['run']}, with {params}."
    return text


def _path(reference: str) -> str:
    return run_path(reference).replace("runs/", "sweeps/", 1)


def list_sweeps(as_json: AsJson = False) -> None:
    """List the latest sweeps."""
    page = connect().get("sweeps/")
    rows = [
        (
            one["number"],
            one["name"],
            one["state"],
            sum(one["trials"].values()),
            format_number(one["best"]["value"]) if one["best"] else "",
        )
        for one in page["results"]
    ]
    print_rows(
        page,
        ("Run", "Name", "State", "Trials", "Best"),
        rows,
        "No sweeps yet. `pooldeck sweep FILE` starts one.",
        as_json,
    )


def show(run: RunReference, as_json: AsJson = False) -> None:
    """Show a sweep's progress and its best trial."""
    print_result(found := connect().get(_path(run)), _summary(found), as_json)


def pause(run: RunReference, as_json: AsJson = False) -> None:
    """Start no more trials. Those that have started go on."""
    print_result(connect().post(f"{_path(run)}pause/"), "Paused. The trials that have started go on.", as_json)


def resume(run: RunReference, as_json: AsJson = False) -> None:
    """Go on with a sweep that was paused, cancelled or stopped by crashes."""
    print_result(connect().post(f"{_path(run)}resume/"), "Resumed.", as_json)


def extend(
    run: RunReference,
    trials: Annotated[int | None, typer.Option(help="Allow this many more trials.")] = None,
    gpu_hours: Annotated[float | None, typer.Option(help="Allow this many more GPU-hours.")] = None,
    parallel: Parallel = None,
    as_json: AsJson = False,
) -> None:
    """Raise a sweep's limits, even after its end."""
    found = connect().post(f"{_path(run)}extend/", trials=trials, gpu_hours=gpu_hours, max_parallel=parallel)
    print_result(found, _summary(found), as_json)


COMMANDS: dict[str, Callable[..., None]] = {
    "list": list_sweeps,
    **{one.__name__: one for one in (show, pause, resume, extend)},
}
