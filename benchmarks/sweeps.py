"""Measures what pruning saves, how soon a freed slot is used, and a sweep of 5,000 trials."""

import itertools
import statistics
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from benchmarks import sweep_trial
from benchmarks.harness import Result, median_ms, new_site, p95
from tests.support.site import Site, wait_until

SEEDS, TRIALS, MANY = 5, 40, 5000
SPACE = {
    "rate": {"distribution": "log_uniform_values", "min": 1e-3, "max": 2},
    "decay": {"distribution": "log_uniform_values", "min": 1e-6, "max": 1e-1},
    "momentum": {"min": 0.0, "max": 0.95},
    "width": {"values": [8, 16, 32, 64, 128]},
}
_GIVE_RESULTS = """
from django.db.models.functions import Now, Random
from pooldeck_server.automation.sweeps.models import Trial
Trial.objects.filter(sweep={}, outcome="cancelled").update(outcome="completed", value=Random(), seconds=60)
"""


def _start(site: Site, command: list[str], config: dict[str, Any], **caps: int) -> int:
    config = {"method": "random", "parameters": SPACE, "command": command, **config}
    return site.post("sweeps/", config=config, job={"pool": "lab", "cpus": 0.05}, **caps)["number"]


def _trials(site: Site, sweep: int) -> list[dict[str, Any]]:
    site.wait_for(sweep, "completed", 3600)
    return site.get(f"sweeps/{sweep}/trials/", page_size=100)["results"][::-1]


def _pruning(site: Site) -> Iterator[Result]:
    digits, data = load_digits(), str(site.folder / "digits.npz")
    np.savez(data, images=digits.data / 16, labels=digits.target)
    config = {"metric": {"name": "accuracy", "goal": "maximize"}}
    config["early_terminate"] = {"type": "hyperband", "min_iter": 3}  # type: ignore[dict-item]
    command, gaps, shares = ["python", sweep_trial.__file__, data, "${args_json_file}"], [], []
    for seed in range(SEEDS):
        trials = _trials(site, sweep := _start(site, command, config, max_trials=TRIALS, seed=seed))
        # Random search tries the same parameters, each to its end.
        best = max(list(sweep_trial.accuracies(data, trial["params"]))[-1] for trial in trials)
        gaps.append(100 * (1 - site.get(f"sweeps/{sweep}/")["best"]["value"] / best))
        full_seconds = statistics.mean(one["seconds"] for one in trials if one["outcome"] == "completed")
        shares.append(100 * sum(one["seconds"] for one in trials) / (TRIALS * full_seconds))
    detail = f"mean of {SEEDS} seeds of {TRIALS} trials; the worst was"
    yield Result("Pruning's best, below random search's", statistics.mean(gaps), "%", 1, f"{detail} {max(gaps):.2f}%")
    yield Result("Its share of the compute", statistics.mean(shares), "%", 40, f"{detail} {max(shares):.0f}%")


def _freed_slot(site: Site) -> Result:
    trials = _trials(site, _start(site, ["date", "+%s.%N"], {}, max_trials=30, max_parallel=1))
    times = [float(site.lines(trial["run"])[-1]) for trial in trials]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return Result("From a trial's exit to the next one's start", p95(gaps), " s", 1, "p95 of 29")


def _start_seconds(site: Site) -> float:
    asked = datetime.now().timestamp()
    run = site.post("jobs/", command=["date", "+%s.%N"], pool="lab", cpus=0.05)["id"]
    site.wait_for(run, "completed")
    return float(site.lines(run)[-1]) - asked


def _many(site: Site) -> Iterator[Result]:
    """The trials wait in a pool with no node, are cancelled there, and then get random results."""
    idle = statistics.median(_start_seconds(site) for _ in range(9))
    site.post("pools/", name="empty")
    config = {"method": "random", "parameters": SPACE, "program": "t.py", "metric": {"name": "loss"}}
    sweep = site.post("sweeps/", config=config, job={"pool": "empty"}, max_trials=MANY, max_parallel=500)["number"]
    starts = []
    while sum(site.get(f"sweeps/{sweep}/")["trials"].values()) < MANY:
        starts.append(_start_seconds(site))
        waiting = site.get("runs/", filter=f"parent = {sweep} and state = queued", page_size=100)["results"]
        if waiting:
            site.post("runs/bulk/", action="cancel", numbers=[one["number"] for one in waiting])
    detail = f"median of {len(starts)} while it queued trials; {idle:.2f} s without it"
    yield Result("Another job's start beside a large sweep", statistics.median(starts), " s", 1, detail)
    site.cli("manage", "shell", "--command", _GIVE_RESULTS.format(sweep)).check_returncode()
    time.sleep(3)
    browser = site.browser()
    page_ms = median_ms(lambda: browser.get(f"/runs/{sweep}/").raise_for_status())
    yield Result(f"The page of a sweep of {MANY:,} trials", page_ms, " ms", 300, "median")


def measure() -> Iterator[Result]:
    with new_site() as site:
        site.start_server()
        site.start_agent()
        wait_until(lambda: site.get("pools/lab/")["nodes_online"])
        yield _freed_slot(site)
        yield from _pruning(site)
        yield from _many(site)
