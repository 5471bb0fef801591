"""Sweeps, the registry and schedules on a real server and agent, which is killed on the way."""

import itertools
import json
import sqlite3
import time

import pytest

from tests.support.site import wait_until

TRAIN = """
import json, pathlib, sys, time, pooldeck
x = json.loads(pathlib.Path(sys.argv[1]).read_text())["x"]
with pooldeck.init() as run:
    target = int((run.use_dataset("numbers") / "target").read_text())
    time.sleep(0.3)
    run.log({"loss": abs(x - target)})
    pathlib.Path("best.txt").write_text(str(x))
    run.log_file("best.txt")
"""
SWEEP = """
method: grid
metric: {name: loss}
parameters: {x: {min: 1, max: 8}}
command: [python, train.py, "${args_json_file}"]
"""
SERVE = 'import pooldeck; print("model", pooldeck.init().use_model("default/net@champion").read_text())'
FLOW = """
from metaflow import FlowSpec, step, trigger_on_finish

@trigger_on_finish(flow="prepare")
class Nightly(FlowSpec):
    @step
    def start(self):
        self.next(self.end)

    @step
    def end(self):
        pass

Nightly()
"""


def cli(site, *arguments, **options):
    done = site.cli(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def runs_of(site, schedule, count):
    def ended():
        ticks = site.get(f"schedules/{schedule}/history/")["results"]
        return len(ticks) == count and all(tick["state"] in ("completed", "failed") for tick in ticks) and ticks

    return [tick["run"] for tick in wait_until(ended, 90)]


@pytest.mark.services
def test_from_a_sweep_to_a_scheduled_job_in_another_project_and_back_to_the_data(site):
    site.start_agent()
    (data := site.folder / "data").mkdir(), (work := site.folder / "work").mkdir()
    (data / "target").write_text("6"), (work / "train.py").write_text(TRAIN), (work / "sweep.yaml").write_text(SWEEP)
    site.run_script(f"pooldeck.init().log_dataset({data.as_uri()!r}, 'numbers')")
    sweep = json.loads(cli(site, "sweep", "sweep.yaml", "--parallel", 2, "--json", cwd=work))["number"]
    for ended in (1, 4):
        wait_until(lambda: site.get(f"sweeps/{sweep}/")["trials"]["completed"] >= ended)  # noqa: B023
        site.kill(site.server), site.start_server()
    site.wait_for(sweep, "completed", 120)
    trials = site.get("runs/", filter=f"parent = {sweep}")["results"]
    assert sorted((one["params"]["x"], one["state"]) for one in trials) == [(x, "completed") for x in range(1, 9)]

    best = site.get(f"sweeps/{sweep}/")["best"]["run"]
    cli(site, "models", "register", best, "best.txt", "net")
    site.post("projects/", name="serving"), cli(site, "models", "share", "net", "serving")
    trigger = ("--project", "serving", "--on-alias", "default/net@champion", "--no-upload")
    cli(site, "schedule", "add", *trigger, "--", "python", "-c", SERVE)
    cli(site, "models", "alias", "net", 1, "champion")
    (served,) = runs_of(site, 1, 1)
    assert "model 6" in site.lines(served)
    version = json.loads(cli(site, "models", "show", "net@champion", "--json"))["id"]
    edges = set(map(tuple, site.get(f"registry/versions/{version}/lineage/")["edges"]))
    path = ["run/1", "version/1", f"run/{best}", f"version/{version}", f"run/{served}"]
    assert edges >= {*itertools.pairwise(path), ("code", f"run/{best}")}

    cli(site, "models", "register", trials[0]["number"], "best.txt", "net", "--alias", "champion")
    assert "model 8" in site.lines(runs_of(site, 1, 2)[0])
    assert "model 6" in cli(site, "rerun", served, "--wait")


@pytest.mark.sqlite_only
def test_a_server_that_is_killed_at_a_tick_starts_one_run(site):
    site.start_agent()
    cli(site, "schedule", "add", "--cron", "0 0 1 1 *", "--overlap", "allow", "--no-upload", "--", "true")
    for count, delay in enumerate((0, 0.02, 0.05), 1):
        with sqlite3.connect(site.home / "server/pooldeck.sqlite3", timeout=30) as database:
            database.execute("UPDATE schedules_schedule SET next_at = datetime('now')")
            database.execute(
                "UPDATE background_backgroundjob SET due_at = datetime('now') WHERE kind = 'tick-schedule'"
            )
        time.sleep(delay)
        site.kill(site.server), site.start_server()
        assert len(set(runs_of(site, 1, count))) == site.get("runs/")["count"] == count


def test_one_command_deploys_a_metaflow_flow(site):
    site.start_agent()
    (work := site.folder / "work").mkdir(), (work / "flow.py").write_text(FLOW)
    for _ in range(2):
        assert "runs after prepare" in cli(site, "schedule", "add", "flow.py", cwd=work)
    site.run_script("pooldeck.init('prepare')")
    runs_of(site, 1, 1)
    assert [one["state"] for one in site.get("runs/", flow="Nightly")["results"]] == ["completed"]
