"""`login` and `config`."""

import os
import sys
from typing import Annotated

import typer

from pooldeck.cli.common import AsJson, notify, print_json
from pooldeck.client import config as saved
from pooldeck.client.api import Api
from pooldeck.errors import PooldeckError


def login(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server's address.")],
    token: Annotated[str | None, typer.Option(envvar="POOLDECK_TOKEN", help="Default: ask, or read stdin.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a token and save it for later commands."""
    url = saved.clean_url(url)
    if token is None and sys.stdin.isatty():
        notify(f"Make a token at {url}/settings/tokens/ and paste it here.")
        token = typer.prompt("Token", hide_input=True, err=True)
    token = (token or sys.stdin.readline()).strip()
    if not token:
        raise PooldeckError(f"No token given. Make one at {url}/settings/tokens/ and pass it on stdin.")
    user = Api(saved.SignIn(url, token)).get("me/")
    saved.write_sign_in(saved.sign_in_path(), saved.SignIn(url, token))
    if as_json:
        print_json(user)
    else:
        print(f"Signed in to {url} as {user['username']}.")
    if os.environ.get("POOLDECK_URL", url).rstrip("/") != url:
        notify("POOLDECK_URL is set to another server, and overrides this sign-in.")


def config(as_json: AsJson = False) -> None:
    """Show which server and token the commands use."""
    sign_in = saved.current_sign_in()
    if as_json:
        print_json({"url": sign_in.url or None, "token": sign_in.token or None})
        return
    print(f"Server  {sign_in.url or 'none; run `pooldeck up` or `pooldeck login URL`'}")
    print(f"Token   {f'{sign_in.token[:8]}… (--json prints all of it)' if sign_in.token else 'none'}")
    print(f"Home    {saved.home()}")
