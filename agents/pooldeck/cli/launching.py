"""Commands that start runs."""

import sys
import time
import uuid
from typing import Annotated, Any

import typer

from pooldeck.benchmark import DEFAULT_ALL_REDUCE_SECONDS, DEFAULT_DIM, DEFAULT_SECONDS, DTYPES
from pooldeck.cli import following, job_file, job_options, job_request, many_jobs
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
    print_json,
)
from pooldeck.cli.following import Run, outcome_message
from pooldeck.cli.job_request import JobOptions
from pooldeck.client.api import Api, ApiError, run_path
from pooldeck.errors import PooldeckError
from pooldeck.protocol.jobs import DEDICATED
from pooldeck.protocol.units import counted

# An agent that was started together with this command needs a moment to join.
JOIN_WAIT_SECONDS = 5


def submit(
    command: Annotated[list[str] | None, typer.Argument(metavar="CMD", help="The program and its arguments.")] = None,
    each: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Submit a job for each line, whose words are added to CMD. - is stdin."),
    ] = None,
    array: Annotated[
        str | None, typer.Option(metavar="0-9[%CAP]", help="Submit a job for each $POOLDECK_ARRAY_INDEX.")
    ] = None,
    max_running: Annotated[
        int | None, typer.Option(min=1, help="With --array or --each: run at most this many at once.")
    ] = None,
    after: Annotated[
        list[str] | None, typer.Option(metavar="RUN", help="Start once this run has completed. If it fails, cancel.")
    ] = None,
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
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would be sent and left out. It needs no server.")
    ] = False,
    id: Annotated[
        uuid.UUID | None, typer.Option(metavar="UUID", help="With the same id, a repeat submits nothing twice.")
    ] = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Run a command on a pool, in a copy of this folder.

    It uploads the files that git does not ignore, up to 200 MB. Untracked credentials are left out.
    """
    options = JobOptions.of_command(locals())
    commands = job_file.commands(each, command or []) if each is not None else [command] if command else []
    if dry_run:
        from pooldeck.cli.upload import report

        report.dry_run(commands, no_upload, job_request.environment_file(options, notify), as_json)
        return
    if not commands:
        raise typer.BadParameter("Give the command to run, such as `-- python train.py`.", param_hint="CMD")
    if array is not None and each is not None:
        raise typer.BadParameter("Give either --array or --each.")
    if max_running and array is None and each is None:
        raise typer.BadParameter("It limits the jobs of --array or --each.", param_hint="--max-running")
    indexes, cap = ([], None) if array is None else job_request.parse_array(array)
    parents = job_request.parse_runs(after or [])
    api, request, chosen = job_request.prepare(connect, commands, options, notify, as_json)
    request |= {"id": str(id or uuid.uuid4()), "after": parents or None}
    uploaded = f" with {counted(len(chosen.names), 'file')}" if chosen else ""
    if each is not None or indexes:
        jobs: list[Any] = [{"command": command, "array_index": index} for index in indexes] or commands
        many_jobs.submit(api, jobs, request | {"max_running": max_running or cap}, uploaded, wait, as_json)
        return
    run = api.post("jobs/", command=command, **request)
    if not as_json:
        print(f"Run {run['number']} submitted to pool {run['pool']}{uploaded}: {run['url']}", flush=True)
    report_submission(api, run, wait, as_json)


def report_submission(api: Api, run: Run, wait: bool, as_json: bool, final_path: str = "") -> None:
    """Report a run that was just queued, and follow it to its end if the user asked to wait."""
    if wait:
        run = _wait_for_command(api, run, as_json)
        exit_with_outcome(following.get_with_retries(api, final_path) if final_path and as_json else run, as_json)
    elif as_json:
        print_json(run)
    else:
        following.warn(run["warnings"])


def rerun(
    run: RunReference,
    pool: Annotated[str | None, typer.Option(help="Default: the run's pool.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Use its $OUTPUT_PATH, with the checkpoints.")] = False,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Repeat a run on a pool, with the same code and settings."""
    api = connect()
    new = api.post(f"{run_path(run)}rerun/", id=str(uuid.uuid4()), pool=pool, resume=resume or None)
    if not as_json:
        print(f"Run {new['number']} submitted to pool {new['pool']}: {new['url']}", flush=True)
    report_submission(api, new, wait, as_json)


def _wait_for_command(api: Api, run: Run, as_json: bool) -> Run:
    """Print a run's output until it ends. Ctrl-C leaves the run running."""
    printer = following.LogPrinter(api, run)
    try:
        for latest in following.updates(api, run, "" if as_json else "log", explain_waits=not as_json):
            run = latest
            if not as_json:
                printer.print_new()
    except KeyboardInterrupt:
        notify(f"\nRun {run['number']} carries on. To stop it: pooldeck cancel {run['number']}")
        raise
    return run


_SECONDS_HELP = f"How long to measure. Default: {DEFAULT_SECONDS}, or {DEFAULT_ALL_REDUCE_SECONDS} for an all-reduce."


def benchmark(
    pool: Pool = None,
    node: Annotated[str | None, typer.Option(help="Only this node of the pool.")] = None,
    project: Project = "default",
    dim: Annotated[int, typer.Option(help="The tensor's rows and columns.")] = DEFAULT_DIM,
    seconds: Annotated[int | None, typer.Option(help=_SECONDS_HELP)] = None,
    dtype: Annotated[str, typer.Option(metavar="|".join(DTYPES), help="The number format.")] = "fp32",
    device: Annotated[str, typer.Option(metavar="auto|gpu|cpu", help="auto: a node's GPUs if it has any.")] = "auto",
    threads: Annotated[int | None, typer.Option(help="torch's threads on the CPU.")] = None,
    all_reduce: Annotated[bool, typer.Option("--all-reduce", help="Measure the network between nodes.")] = False,
    nodes: Annotated[int | None, typer.Option(help="With --all-reduce. Default: all that are online.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a pool in squarings per second, or its network with --all-reduce.

    Squares a random tensor on each GPU, or on the CPUs, and waits. Ctrl-C cancels it.
    """
    api = connect()
    options = {"dim": dim, "seconds": seconds, "dtype": dtype.lower(), "device": device.lower(), "threads": threads}
    if all_reduce and (dim != DEFAULT_DIM or options["dtype"] != "fp32" or threads):
        raise PooldeckError("--dim, --dtype and --threads are for squaring. Leave them out of an all-reduce.")
    options |= {"all_reduce": all_reduce or None, "nodes": nodes}
    run = start_benchmark(api, pool=pool, node=node, project=project, **options)
    exit_with_outcome(watch_benchmark(api, run, as_json), as_json)


def start_benchmark(api: Api, **request: Any) -> Run:
    deadline = time.monotonic() + JOIN_WAIT_SECONDS
    while True:
        try:
            return api.post("benchmarks/", id=str(uuid.uuid4()), **request)
        except ApiError as error:
            if error.code != "no_node_online" or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def watch_benchmark(api: Api, run: Run, as_json: bool = False) -> Run:
    """Show a benchmark's progress until it ends. Ctrl-C cancels the benchmark."""
    from rich.live import Live

    from pooldeck.cli import tables

    console = tables.console()
    console.quiet = as_json
    watch = "card" if console.is_terminal and not as_json else ""
    console.out(f"Run {run['number']} on pool {run['pool']}: {run['url']}", highlight=False)
    try:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for latest in following.updates(api, run, watch, explain_waits=not as_json):
                run = latest
                live.update(tables.benchmark(run), refresh=True)
    except KeyboardInterrupt:
        *_, run = following.updates(api, api.post(f"{run_path(run['id'])}cancel/"), explain_waits=False)
        notify(outcome_message(run))
        raise
    console.print(tables.benchmark(run))
    return run


def exit_with_outcome(run: Run, as_json: bool) -> None:
    if as_json:
        print_json(run)
    else:
        notify(outcome_message(run))
    sys.exit(0 if run["state"] == "completed" else 1)
