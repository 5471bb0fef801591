"""The `login` and `sync` commands. On a machine with only the SDK, this module is the whole `pooldeck` command."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys

from pooldeck import __version__
from pooldeck.client import config, signing_in
from pooldeck.client.api import Api
from pooldeck.delivery import backlog, local_run
from pooldeck.errors import PooldeckError, exit_with_one_line


def _notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def login(url: str, token: str | None, as_json: bool, fingerprint: str = "", by_browser: bool = False) -> None:
    url = config.clean_url(signing_in.with_scheme(url))
    signing_in.settle_trust(url, fingerprint, _notify)
    if by_browser or (token is None and sys.stdin.isatty()):
        token = signing_in.token_by_browser(url, _notify)
    token = (sys.stdin.readline() if token is None else token).strip()
    if not token:
        raise PooldeckError(
            f"No token given. Add --browser, or make one at {url}/settings/tokens/ and pass it on stdin."
        )
    user = Api(config.SignIn(url, token)).get("me/")
    config.write_sign_in(config.sign_in_path(), config.SignIn(url, token))
    print(json.dumps(user, indent=2) if as_json else f"Signed in to {url} as {user['username']}.")
    if os.environ.get("POOLDECK_URL", url).rstrip("/") != url:
        _notify("POOLDECK_URL is set to another server, and overrides this sign-in.")
    if local_run.any_left_behind():
        _notify("Runs are waiting on this machine. `pooldeck sync` delivers them.")


def sync(project: str | None, as_json: bool, watches: bool = False) -> None:
    if watches:
        _watch(project, as_json)
        return
    runs, outcomes = local_run.waiting(), []
    if runs:
        for outcome in backlog.deliver(runs, Api(config.current_sign_in()), _notify, asked=True, project=project):
            outcomes.append(outcome)
            if not as_json:
                _print_outcome(outcome)
    if as_json:
        print(json.dumps({"results": list(map(vars, outcomes))}, indent=2))
    elif not outcomes:
        print("Nothing is waiting: every run of this machine has been delivered.")
    if any(outcome.result == backlog.KEPT for outcome in outcomes):
        sys.exit(1)


def _watch(project: str | None, as_json: bool) -> None:
    from pooldeck.delivery import watching

    # An exit lets the relay finish its open requests, and tell the jobs at once that it has gone.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.closing(watching.watch(Api(config.current_sign_in()), _notify, project)) as outcomes:
        for outcome in outcomes:
            if as_json:
                print(json.dumps(vars(outcome)), flush=True)
            else:
                _print_outcome(outcome)


def _print_outcome(outcome: backlog.Outcome) -> None:
    print(f"{outcome.result.capitalize()}: {outcome.flow}. {outcome.detail}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="pooldeck", description="Pooldeck's SDK. The full package has more commands.")
    parser.add_argument("--version", action="version", version=f"pooldeck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    login_parser = commands.add_parser("login", help="Sign in through the browser, or with a token.")
    login_parser.add_argument("url", metavar="URL")
    login_parser.add_argument(
        "--token", default=os.environ.get("POOLDECK_TOKEN") or None, help="Default: ask the browser, or read stdin."
    )
    login_parser.add_argument("--fingerprint", default="", help="Pin the server's certificate, which must have this.")
    login_parser.add_argument("--browser", action="store_true", help="Ask the browser, even without a terminal.")
    sync_parser = commands.add_parser("sync", help="Deliver the runs that wait on this machine.")
    sync_parser.add_argument("--project", help="Put runs that are new to the server in this project instead.")
    sync_parser.add_argument("--watch", action="store_true", help="Keep running, and relay for jobs without a network.")
    for subparser in (login_parser, sync_parser):
        subparser.add_argument("--json", action="store_true", help="Print only JSON.")
    options = parser.parse_args()
    with exit_with_one_line():
        if options.command == "login":
            login(options.url, options.token, options.json, options.fingerprint, options.browser)
        else:
            sync(options.project, options.json, options.watch)
