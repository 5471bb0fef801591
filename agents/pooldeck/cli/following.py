"""Follows a run's state and log from the terminal, and waits out any outage of the server."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from pooldeck.cli.common import notify
from pooldeck.client.api import Api, retry_while_unreachable, run_path
from pooldeck.protocol import limits
from pooldeck.protocol.jobs import FINAL_STATES

MAX_WATCHED_TASKS = 256
Run = dict[str, Any]


def get_with_retries(api: Api, path: str, **query: Any) -> dict[str, Any]:
    notice = f"No connection to {api.url}. The run carries on; trying again."
    return retry_while_unreachable(lambda: api.get(path, **query), lambda: notify(notice))


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        notify(f"Warning: {warning}")


def outcome_message(run: Run) -> str:
    words = "was cancelled" if run["state"] == "cancelled" else run["state"]
    return f"Run {run['number']} {words}{': ' + run['cause'] if run['cause'] else '.'}"


def updates(api: Api, run: Run, watch: str = "", explain_waits: bool = True) -> Iterator[Run]:
    """Yield the run each time it changes, until it has ended. The last one yielded has its final state.

    With `watch="log"`, it also yields on new output. With "card", it keeps each running attempt's `metrics` current.
    """
    from pooldeck.cli.subscription import Subscription

    explained, warned, run_topic = "", 0, f"run/{run['id']}"
    with contextlib.closing(Subscription(api)) as subscription:
        while True:
            waiting_message = _waiting_message(run)
            if explain_waits:
                warn(run["warnings"][warned:])
                if waiting_message and not explained.startswith(waiting_message):
                    notify(f"{run['state'].capitalize()}: {waiting_message}")
            explained, warned = waiting_message, len(run["warnings"])
            yield run
            if run["state"] in FINAL_STATES:
                return
            attempts = [one for task in run["tasks"] for one in task["attempts"] if one["state"] != "ended"]
            watched = {f"card/attempt/{one['id']}": one for one in attempts[:MAX_WATCHED_TASKS] if watch == "card"}
            log_topics = [f"log/{run_topic}"] if watch == "log" else []
            for message in (messages := subscription.wait({run_topic, *watched, *log_topics})):
                if message["topic"] in watched:
                    watched[message["topic"]]["metrics"] |= _latest_metrics(message)
            if any(message["topic"] == run_topic for message in messages):
                run = get_with_retries(api, run_path(run["id"]))


def _waiting_message(run: Run) -> str:
    cause = "" if run["state"] in FINAL_STATES else run["cause"]
    return f"{cause} {'' if run['waiting_reason'].startswith('Starting') else run['waiting_reason']}".strip()


def _latest_metrics(message: dict[str, Any]) -> dict[str, Any]:
    series = message.get("series", {}).items()
    return {key.removeprefix("metric:"): points["value"][-1] for key, points in series if key.startswith("metric:")}


class LogPrinter:
    """Prints a run's log lines once each, in the order in which the server stored them."""

    def __init__(self, api: Api, run: Run, as_json: bool = False, **choice: str | None) -> None:
        self._api = api
        self._path = f"{run_path(run['id'])}logs/"
        self._choice = choice
        self._as_json = as_json
        self._name_tasks = len(run["tasks"]) > 1 and not choice.get("task")
        self._cursor = 0
        self._open_lines: list[dict[str, Any]] = []
        self._bar_shown = False

    def skip_to_last(self, count: int) -> None:
        page: dict[str, Any] = {"cursor": limits.INTEGER, "more": True}
        while count and page["more"]:
            page = get_with_retries(self._api, self._path, before=page["cursor"], count=count, **self._choice)
            count -= len(page["results"])
        self._cursor = page["cursor"] - 1

    def pages(self) -> Iterator[list[dict[str, Any]]]:
        more = True
        while more:
            page = get_with_retries(self._api, self._path, after=self._cursor, **self._choice)
            self._cursor, self._open_lines, more = page["cursor"], page["open_lines"], page["more"]
            yield page["results"]

    def print_new(self) -> None:
        for lines in self.pages():
            self._erase_bar()
            sys.stdout.write("".join(map(self._format, lines)))
        if self._open_lines and sys.stdout.isatty() and not self._as_json:
            # Turn line wrapping off, so that erasing one row removes the whole bar.
            last_row = self._format(self._open_lines[-1])[:-1].rpartition("\n")[2]
            sys.stdout.write(f"\x1b[?7l{last_row}\x1b[?7h")
            self._bar_shown = True
        sys.stdout.flush()

    def print_open_lines(self) -> None:
        self._erase_bar()
        sys.stdout.write("".join(map(self._format, self._open_lines)))

    def _erase_bar(self) -> None:
        if self._bar_shown:
            sys.stdout.write("\r\x1b[K")
        self._bar_shown = False

    def _format(self, line: dict[str, Any]) -> str:
        if self._as_json:
            return json.dumps(line) + "\n"
        prefix = f"[{line['task']}] " if self._name_tasks else ""
        # An open line may contain several rows of a progress bar.
        return "".join(f"{prefix}{row}\n" for row in line["text"].split("\n"))
