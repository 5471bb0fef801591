"""Commands that reach into a running job."""

import os
import sys
import time
import uuid
from typing import Annotated, Any

import typer

from pooldeck.cli import following, job_options, job_request
from pooldeck.cli.common import AsJson, Pool, Priority, Project, RunReference, connect, notify, print_json, printable
from pooldeck.client.api import Api, ApiError, run_path
from pooldeck.errors import PooldeckError
from pooldeck.protocol import entries
from pooldeck.protocol.units import parse_duration

Rank = Annotated[int | None, typer.Option(help="In a gang, the node's rank. Default: 0.")]
TaskName = Annotated[str | None, typer.Option("--task", help="The task's name, as in a flow with several steps.")]
LocalPort = Annotated[int | None, typer.Option(min=0, max=65535, help="The port on this machine. 0 takes a free one.")]
SHOWN_FRAMES = 20


def _run_command(run: str, **request: Any) -> None:
    import asyncio

    from pooldeck.cli import tunnels

    has_terminal = sys.stdin.isatty() and sys.stdout.isatty() and os.name == "posix"
    terminal = (os.environ.get("TERM") or "xterm") if has_terminal else None
    sys.exit(asyncio.run(tunnels.run_command(connect(), run, request | {"terminal": terminal})))


def exec_(
    run: RunReference,
    command: Annotated[list[str], typer.Argument(metavar="-- CMD", help="The program and its arguments.")],
    rank: Rank = None,
    task: TaskName = None,
) -> None:
    """Run a command inside a running job, and exit with its code.

    It gets the task's folder, variables, account, container and GPUs.
    """
    _run_command(run, kind=entries.EXEC, command=command, rank=rank, task=task)


def shell(run: RunReference, rank: Rank = None, task: TaskName = None) -> None:
    """Open a shell inside a running job."""
    _run_command(run, kind=entries.SHELL, rank=rank, task=task)


def forward(
    run: RunReference,
    port: Annotated[int, typer.Argument(min=1, max=65535, help="The port on the task's node.")],
    local_port: LocalPort = None,
    rank: Rank = None,
    task: TaskName = None,
) -> None:
    """Reach a port of a running job from this machine, until Ctrl-C."""
    import asyncio

    from pooldeck.cli import tunnels

    try:
        listener = tunnels.listen(port if local_port is None else local_port)
    except PooldeckError:
        if local_port is not None:
            raise
        listener = tunnels.listen(0)
    text = f"127.0.0.1:{listener.getsockname()[1]} leads to port {port} of run {run}. Ctrl-C ends that."
    request = {"kind": entries.FORWARD, "port": port, "rank": rank, "task": task}
    asyncio.run(tunnels.forward(connect(), run, request, listener, lambda: print(text, flush=True)))


def stack(
    run: RunReference,
    everything: Annotated[bool, typer.Option("--all", help="Show every frame, thread and process.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where each rank's Python is. Ranks that agree are grouped, and the odd one comes first."""
    api, path = connect(), f"{run_path(run)}stacks/"
    dump = api.post(path)
    while not dump["is_complete"]:
        time.sleep(0.1)
        dump = following.get_with_retries(api, f"{path}{dump['id']}/")
    if as_json:
        print_json(dump)
    else:
        print(printable("\n".join([dump["summary"], *_stack_lines(dump, everything)])))
    sys.exit(0 if dump["groups"] else 1)


def _stack_lines(dump: dict[str, Any], everything: bool) -> list[str]:
    lines = []
    for group in dump["groups"] + (dump["others"] if everything else []):
        lines += ["", f"{group['title']} ({', '.join(group['places'])})"]
        for thread in group["threads"][: None if everything else 1]:
            frames = thread["frames"][: None if everything else SHOWN_FRAMES]
            lines += [
                f"  {thread['name']}",
                *(f"    {one['function']} ({one['file']}:{one['line']})" for one in frames),
            ]
            lines += ["    … --all shows the rest."] * (len(frames) < len(thread["frames"]))
    return lines + ["", *dump["problems"]] * bool(dump["problems"] and dump["groups"])


def notebook(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Open this notebook, and start none.")] = None,
    gpus: job_options.Gpus = 0,
    gpu_type: job_options.GpuType = None,
    cpus: job_options.Cpus = None,
    memory: job_options.Memory = None,
    pool: Pool = None,
    project: Project = "default",
    name: Annotated[str, typer.Option(help="The run's flow.")] = "notebook",
    idle: Annotated[str, typer.Option(metavar="TIME", help="Stop it once it has been idle for this long.")] = "1h",
    time: job_options.Time = None,
    priority: Priority = 0,
    variables: job_options.Variables = None,
    tags: job_options.Tags = None,
    queue: job_options.Queue = None,
    account: job_options.Account = None,
    qos: job_options.Qos = None,
    constraint: job_options.Constraint = None,
    env: job_options.Env = None,
    image: job_options.Image = None,
    allow_incompatible: job_options.AllowIncompatible = False,
    no_upload: job_options.NoUpload = False,
    local_port: LocalPort = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the link.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start JupyterLab on a pool, in a copy of this folder, and open it in the browser."""
    if run is None:
        options, idle_seconds = job_request.JobOptions.of_command(locals()), parse_duration(idle)
        api, request, _ = job_request.prepare(connect, [], options, notify, as_json)
        found = api.post("notebooks/", id=str(uuid.uuid4()), idle_seconds=idle_seconds, **request)
        notify(f"Run {found['number']} submitted to pool {found['pool']}: {found['url']}")
    else:
        found = (api := connect()).get(run_path(run))
    try:
        _open_notebook(api, found, local_port, no_browser or as_json, as_json)
    except KeyboardInterrupt:
        number = found["number"]
        notify(
            f"\nThe notebook runs on. `pooldeck notebook {number}` opens it, and `pooldeck cancel {number}` stops it."
        )
        raise
    except ApiError as error:
        if error.code != "not_running":
            raise
        notify(f"{error} `pooldeck download {found['number']}` fetches its files.")
        sys.exit(0 if api.get(run_path(found["id"]))["state"] != "failed" else 1)


def _open_notebook(api: Api, run: dict[str, Any], local_port: int | None, is_quiet: bool, as_json: bool) -> None:
    import asyncio

    from pooldeck import browser
    from pooldeck.cli import tunnels

    for run in following.updates(api, run):  # noqa: B020
        if run["state"] == "running":
            break
    access = api.post(f"{run_path(run['id'])}notebook/")

    def announce(url: str) -> None:
        print_json({**run, "notebook_url": url}) if as_json else print(f"JupyterLab: {url}", flush=True)
        if not is_quiet:
            browser.open_link(url)

    if access["url"] and local_port is None:
        announce(access["url"])
        return
    listener = tunnels.listen(local_port or 0)
    # Cookies ignore ports. With a name of its own, the notebook gets none of a dashboard that is also on this machine.
    url = f"http://nb-{uuid.UUID(run['id']).hex}.localhost:{listener.getsockname()[1]}/lab?token={access['token']}"

    notify("Keep this command running while you use the notebook.")
    asyncio.run(tunnels.forward(api, run["id"], {"kind": entries.NOTEBOOK}, listener, lambda: announce(url)))
