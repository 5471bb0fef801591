"""Commands that run the server. They start it as another program, so that this package never imports Django."""

import contextlib
import os
import subprocess
import sys
import time
from typing import Annotated

import typer

from pooldeck import browser, lifetime
from pooldeck.benchmark import DEFAULT_DIM, DEFAULT_SECONDS
from pooldeck.cli import following, launching
from pooldeck.cli.common import AsJson, notify
from pooldeck.client import config, systems
from pooldeck.client.api import Api
from pooldeck.errors import PooldeckError

DEFAULT_PORT = 8600
ROLES_VARIABLE = "POOLDECK_ROLES"
# This gives some tens of products a second on one laptop core. At the full size, each would take seconds.
CPU_DEMO_DIM = 1024

Host = Annotated[str, typer.Option(envvar="POOLDECK_HOST", help="0.0.0.0 lets other machines in.")]
Port = Annotated[int, typer.Option(min=0, max=65535, envvar="POOLDECK_PORT", help="0 picks a free port.")]
NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Only print the sign-in link.")]


def up(
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    no_agent: Annotated[bool, typer.Option("--no-agent", help='Start no agent in pool "local".')] = False,
    no_browser: NoBrowser = False,
    roles: Annotated[
        str,
        typer.Option(envvar=ROLES_VARIABLE, help="Run only some of web, ingest and worker, with commas, and no agent."),
    ] = "",
    certificate: Annotated[
        str, typer.Option(metavar="FILE", help="Serve TLS with this, in place of the server's own.")
    ] = "",
    key: Annotated[str, typer.Option(metavar="FILE", help="The certificate's key, if it is in another file.")] = "",
    plain_http: Annotated[
        bool, typer.Option("--plain-http", help="Serve no TLS, as behind a proxy that does.")
    ] = False,
) -> None:
    """Start the server and an agent for this machine. Beyond loopback, it speaks TLS."""
    given = {ROLES_VARIABLE: roles, "POOLDECK_TLS_CERTIFICATE": certificate, "POOLDECK_TLS_KEY": key}
    os.environ.update(
        {name: value for name, value in (given | {"POOLDECK_PLAIN_HTTP": "1" * plain_http}).items() if value}
    )
    flags = ["--no-agent"] * no_agent + ["--no-browser"] * no_browser
    _exec_server("serve", host, str(port), *flags)


def backup(
    file: Annotated[str, typer.Argument(help="A new file, or a folder. Default: the server's own backups.")] = "",
    no_files: Annotated[
        bool, typer.Option("--no-files", help="Only the database, if the store has its own copy.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write the server's database and files to a ZIP file. The server may be running."""
    _exec_server("backup", file, *["--no-files"] * no_files, *["--json"] * as_json)


def restore(
    file: Annotated[str, typer.Argument(help="What `pooldeck backup` wrote.")],
    replace: Annotated[bool, typer.Option("--replace", help="Move the present database aside.")] = False,
    as_json: AsJson = False,
) -> None:
    """Restore a backup into a stopped or new server."""
    _exec_server("restore", file, *["--replace"] * replace, *["--json"] * as_json)


def move_to_postgres() -> None:
    """Copy a stopped server's SQLite data to POOLDECK_DATABASE_URL.

    With POOLDECK_STORAGE, its files are copied there too.
    """
    _exec_server("move")


def manage(context: typer.Context) -> None:
    """Run one of Django's commands for the server, such as `check --deploy`."""
    _exec_server("manage", *context.args)


def _exec_server(*arguments: str) -> None:
    systems.require_posix("The server")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "pooldeck_server", *arguments])


def demo(
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    seconds: Annotated[int, typer.Option(min=1, help="How long the benchmark runs.")] = DEFAULT_SECONDS,
    no_browser: NoBrowser = False,
    then_exit: Annotated[bool, typer.Option("--exit", help="Stop when the benchmark ends.")] = False,
) -> None:
    """Start the server and watch the benchmark live."""
    systems.require_posix("The server")
    with contextlib.ExitStack() as stack:
        server, api = None, _running_server()
        if api is None:
            arguments = ["serve", host, str(port), "--quiet"]
            server = stack.enter_context(lifetime.tied_child("pooldeck_server", arguments, {}))
            api = _wait_for(server)
        run = launching.start_benchmark(api, pool="local", seconds=seconds, **_demo_size(api))
        link = api.post("sign-in-links/", run=run["id"])["url"]
        print(f"Pooldeck is running at {api.url}\nLive card, signed in (works once): {link}", flush=True)
        if not no_browser:
            browser.open_link(link)
        run = launching.watch_benchmark(api, run)
        if server is None or then_exit:
            launching.exit_with_outcome(run, as_json=False)
        else:
            notify(f"{following.outcome_message(run)}\nThe dashboard stays up at {api.url}; Ctrl-C stops it.")
            sys.exit(server.wait())


def _running_server() -> Api | None:
    try:
        api = Api(config.read_sign_in(config.own_server_sign_in_path()))
        api.get("me/")
    except PooldeckError:
        return None
    return api


def _wait_for(server: subprocess.Popen[bytes]) -> Api:
    while (api := _running_server()) is None:
        if server.poll() is not None:
            sys.exit(1)  # The server has already printed the reason.
        time.sleep(0.1)
    return api


def _demo_size(api: Api) -> dict[str, int]:
    for _ in range(10 * launching.JOIN_WAIT_SECONDS):
        pools = [pool for pool in api.get("pools/", name="local")["results"] if pool["nodes_online"]]
        if pools:
            # Half of the cores are left for the server and the browser.
            threads = max(1, int(pools[0]["capacity"]["total"]["cpus"]) // 2)
            return {"dim": DEFAULT_DIM} if pools[0]["has_gpus"] else {"dim": CPU_DEMO_DIM, "threads": threads}
        time.sleep(0.2)
    raise PooldeckError(
        'Pool "local" has no node online. Run `pooldeck agent --pool local`, or `up` without --no-agent.'
    )
