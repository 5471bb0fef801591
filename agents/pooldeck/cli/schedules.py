"""The `pooldeck schedule` commands."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pooldeck.cli import job_options, job_request, sweeps
from pooldeck.cli.common import AsJson, Pool, Priority, Project, Retries, connect, notify, print_result
from pooldeck.cli.job_request import JobOptions
from pooldeck.cli.listing import print_rows
from pooldeck.client.api import Api
from pooldeck.errors import PooldeckError
from pooldeck.protocol.jobs import DEDICATED

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name or number.")]


def add(
    command: Annotated[list[str] | None, typer.Argument(metavar="CMD", help="A command, or a Metaflow file.")] = None,
    cron: Annotated[str | None, typer.Option(help="When to run, such as '0 3 * * *' or @daily.")] = None,
    timezone: Annotated[
        str | None, typer.Option(help="The zone of --cron, such as Europe/Paris. Default: UTC.")
    ] = None,
    after_flow: Annotated[
        list[str] | None, typer.Option(metavar="FLOW", help="Run once each such flow has completed.")
    ] = None,
    on_alias: Annotated[str | None, typer.Option(metavar="NAME@ALIAS", help="Run when this alias moves.")] = None,
    overlap: Annotated[
        str, typer.Option(metavar="skip|wait|allow", help="What to do while the last run still goes.")
    ] = "",
    sweep: Annotated[Path | None, typer.Option(metavar="FILE", help="Run this sweep in place of a command.")] = None,
    parallel: sweeps.Parallel = None,
    trials: sweeps.Trials = None,
    gpu_hours: sweeps.GpuHours = None,
    name: Annotated[str | None, typer.Option(help="The schedule's name, and the flow of its runs.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace the schedule that has this name.")] = False,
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
    as_json: AsJson = False,
) -> None:
    """Run a job, a sweep or a Metaflow flow at set times or after an event, with this folder as it is now."""
    options, words = JobOptions.of_command(locals()), list(command or ())
    if bool(words) == bool(sweep):
        raise typer.BadParameter("Give either a command, such as `-- python train.py`, or --sweep FILE.")
    given = {"name": name, "cron": cron, "timezone": timezone, "after_flows": after_flow, "on_alias": on_alias}
    flow, words = _as_flow(words)
    line = flow.pop("line", None)
    fields = flow | {key: value for key, value in {**given, "overlap": overlap.lower()}.items() if value}
    if not any(map(fields.get, ("cron", "after_flows", "on_alias"))):
        raise PooldeckError("Say when it runs: give --cron, --after-flow or --on-alias.")
    if "cron" in fields:
        _check_cron(fields, f"Line {line} of the flow: " if line and not cron else "")
    if flow:
        # The launcher only waits for the steps, which may need every CPU of the same pool.
        options = dataclasses.replace(options, name=f"{fields['name']} launcher", cpus=cpus or 0)
    if sweep:
        api, request = sweeps.prepare(
            sweep, options, as_json, max_parallel=parallel, max_trials=trials, gpu_hours=gpu_hours
        )
        fields["sweep"] = request
    else:
        api, request, _ = job_request.prepare(connect, [words], options, notify, as_json)
        fields["job"] = {**request, "command": words}
    # A flow has one schedule, so deploying it again replaces that.
    found = api.post("schedules/", **fields, replace=replace or bool(flow))
    upcoming = "".join(f"\n  {moment}" for moment in found["next_times"][:3])
    print_result(found, f"Schedule {found['name']} runs {found['when']}: {found['url']}{upcoming}", as_json)


def _check_cron(fields: dict[str, Any], place: str) -> None:
    from pooldeck import cron

    try:
        cron.check(fields["cron"], fields.get("timezone", "UTC"))
    except PooldeckError as error:
        raise PooldeckError(f"{place}{error}") from None


def _as_flow(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return a Metaflow flow's own triggers, and the command in full."""
    from pooldeck.cli import flow_triggers

    file = next((word for word in words[:2] if word.endswith(".py") and Path(word).is_file()), None)
    if not (file and (flow := flow_triggers.read(Path(file)))):
        return {}, words
    return flow, [*["python"] * (words[0] == file), *words, *["run"] * ("run" not in words)]


def _path(api: Api, name: str, project: str) -> str:
    if found := api.get("schedules/", name=name, project=project)["results"]:
        return f"schedules/{found[0]['id']}/"
    if name.isascii() and name.isdecimal():
        return f"schedules/{name}/"
    raise PooldeckError(f"Project {project} has no schedule {name[:80]!r}. `pooldeck schedule list` lists them.")


def list_schedules(as_json: AsJson = False) -> None:
    """List the schedules of your projects."""
    page = connect().collect("schedules/")
    rows = [
        (
            one["name"],
            one["project"],
            one["owner"],
            one["when"],
            "paused" if one["is_paused"] else "".join(one["next_times"][:1]),
        )
        for one in page["results"]
    ]
    print_rows(
        page,
        ("Name", "Project", "Owner", "When", "Next"),
        rows,
        "None yet. `pooldeck schedule add` makes one.",
        as_json,
    )


def history(name: Name, project: Project = "default", as_json: AsJson = False) -> None:
    """List what a schedule has started, skipped and failed to start."""
    page = (api := connect()).get(f"{_path(api, name, project)}history/")
    rows = [
        (one["at"][:19], one["cause"], one["outcome"], one["run"] or "", one["state"] or "", one["detail"])
        for one in page["results"]
    ]
    print_rows(page, ("UTC", "Cause", "Outcome", "Run", "State", "Detail"), rows, "It has not run yet.", as_json)


def pause(name: Name, project: Project = "default", as_json: AsJson = False) -> None:
    """Start nothing until it is resumed."""
    print_result((api := connect()).post(f"{_path(api, name, project)}pause/"), f"Paused {name}.", as_json)


def resume(name: Name, project: Project = "default", as_json: AsJson = False) -> None:
    """Go on from now. What it missed is not made up for."""
    print_result((api := connect()).post(f"{_path(api, name, project)}resume/"), f"Resumed {name}.", as_json)


def run(name: Name, project: Project = "default", as_json: AsJson = False) -> None:
    """Have it run once, now."""
    print_result((api := connect()).post(f"{_path(api, name, project)}run/"), f"{name} is due now.", as_json)


def remove(name: Name, project: Project = "default", as_json: AsJson = False) -> None:
    """Remove a schedule. Its runs stay."""
    (api := connect()).delete(_path(api, name, project))
    print_result({}, f"Removed {name}.", as_json)


COMMANDS: dict[str, Callable[..., None]] = {
    "add": add,
    "list": list_schedules,
    **{one.__name__: one for one in (history, pause, resume, run, remove)},
}
