from typing import Annotated

import typer

from pooldeck.cli.common import AsJson, print_json
from pooldeck.client import config as saved


def login(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server's address.")],
    token: Annotated[
        str | None, typer.Option(envvar="POOLDECK_TOKEN", help="Default: ask the browser, or read stdin.")
    ] = None,
    fingerprint: Annotated[str, typer.Option(help="Pin the server's certificate, which must have this.")] = "",
    by_browser: Annotated[bool, typer.Option("--browser", help="Ask the browser, even without a terminal.")] = False,
    as_json: AsJson = False,
) -> None:
    """Sign in through the browser or with a token, for later commands."""
    from pooldeck.sdk import commands

    commands.login(url, token, as_json, fingerprint, by_browser)


def sync(
    project: Annotated[
        str | None, typer.Option(help="Put runs that are new to the server in this project instead.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep running, and relay for Slurm jobs on nodes without a network.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Send the runs that scripts on this machine could not deliver."""
    from pooldeck.sdk import commands

    commands.sync(project, as_json, watch)


def config(as_json: AsJson = False) -> None:
    """Show which server and token the commands use."""
    sign_in = saved.current_sign_in()
    if as_json:
        print_json({"url": sign_in.url or None, "token": sign_in.token or None})
        return
    print(f"Server  {sign_in.url or 'none; run `pooldeck up` or `pooldeck login URL`'}")
    print(f"Token   {f'{sign_in.token[:8]}… (--json prints all of it)' if sign_in.token else 'none'}")
    print(f"Home    {saved.home()}")
