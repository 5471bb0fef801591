"""Submits the jobs of `submit --each` or `--array`, and reports on their runs."""

import sys
from typing import Any

from pooldeck.cli import following
from pooldeck.cli.common import notify, print_json
from pooldeck.client import bulk
from pooldeck.client.api import Api, run_path
from pooldeck.protocol.units import counted

SHOWN_WARNINGS = 10


def submit(api: Api, commands: list[Any], shared: dict[str, Any], note: str, wait: bool, as_json: bool) -> None:
    """Queue a run for each command. `note` says what was uploaded."""
    try:
        page = bulk.submit(api, commands, shared)
    except KeyboardInterrupt:
        notify(f"\nThe jobs may be queued all the same. To submit none twice, repeat this with --id {shared['id']}.")
        raise
    runs = page["results"]
    if not as_json:
        numbers, pool = [run["number"] for run in runs], runs[0]["pool"]
        span = f"{min(numbers)} to {max(numbers)}" if len(runs) > 1 else numbers[0]
        queue = f"{api.url}/compute/queue/?pool={pool}"
        print(f"{counted(len(runs), 'run')} ({span}) submitted to pool {pool}{note}: {queue}", flush=True)
        following.warn(list(dict.fromkeys(warning for run in runs for warning in run["warnings"]))[:SHOWN_WARNINGS])
    if wait:
        _wait_for_all(api, runs, as_json)
    if as_json:
        print_json(page)
    if wait:
        sys.exit(0 if all(run["state"] == "completed" for run in runs) else 1)


def _wait_for_all(api: Api, runs: list[dict[str, Any]], as_json: bool) -> None:
    """Add each run's final `state` and `cause`. The runs are followed in order, which is roughly how they end."""
    try:
        for run in runs:
            *_, ended = following.updates(
                api, following.get_with_retries(api, run_path(run["id"])), explain_waits=False
            )
            run |= {"state": ended["state"], "cause": ended["cause"]}
            if not as_json:
                notify(following.outcome_message(ended))
    except KeyboardInterrupt:
        notify("\nThe runs carry on. `pooldeck cancel --filter` stops many at once.")
        raise
    if not as_json:
        notify(f"{sum(run['state'] == 'completed' for run in runs):,} of {counted(len(runs), 'run')} completed.")
