"""Saves this version in released/: its public surface, a store with its API responses, and the clients' files.

Run it once for each release, as `python -m tests.compatibility.record`. Never change what it wrote.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from packaging.version import Version

from pooldeck import __version__
from tests.compatibility import leftovers
from tests.support.site import Site

RELEASED = Path(__file__).with_name("released")
NEWEST = max(RELEASED.glob("*"), key=lambda path: Version(path.name), default=RELEASED)
DAY = timedelta(days=1)
# These settings keep an old store from changing as time passes.
TIMELESS = {"POOLDECK_FULL_RATE_READINGS_DAYS": 10**5, "POOLDECK_LOST_AFTER_SECONDS": 10**5}
# These keys depend on the clock, the port or a connection, so they are not compared.
PASSING = {"url", "last_used_at", "waiting_reason", "capacity", "nodes_online", "next_check_at", "last_seen_at"}


def surface():
    command = [sys.executable, "-m", "tests.compatibility.surface"]
    env = os.environ | {"DJANGO_SETTINGS_MODULE": "tests.settings"}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def answer(site, path):
    response = site.api.get(site.url + path).raise_for_status()
    is_json = response.headers["content-type"].startswith("application/json")
    return response.json() if is_json else hashlib.sha256(response.content).hexdigest()


def _lasting(first, second):
    """Return the parts that two responses have in common."""
    if isinstance(first, list):
        return list(map(_lasting, first, second))
    if not isinstance(first, dict):
        return first
    same = (key for key in first if isinstance(first[key], dict | list) or first[key] == second[key])
    growing = {"gpu_hours", "duration_seconds"} if first.get("ended_at", True) is None else set()
    return {key: _lasting(first[key], second[key]) for key in same if key not in PASSING | growing}


def _fill(home):
    """Fill a store. Return the sample data, an admin's token and the API paths that show all the data."""
    os.environ.update(POOLDECK_HOME=str(home), DJANGO_SETTINGS_MODULE="pooldeck_server.core.settings")
    import django

    django.setup()
    from pooldeck_server.site.process.startup import migrate
    from pooldeck_server.team.accounts.actions import create_token
    from tests.support.cluster import Cluster
    from tests.support.sample_data import SampleData

    migrate()
    sample = SampleData(Cluster())
    # Otherwise they would add runs to the store whenever a later version opens it.
    for path in (f"sweeps/{sample.sweep}", f"schedules/{sample.schedule}"):
        assert sample.cluster.api.post(f"/api/v1/{path}/pause/").status_code == 200
    # A W&B run that stays open would be lost after some minutes.
    sample.wandb.stream(exitcode=0)
    sample.cluster.work()
    ended, running, day = (sample.script.number, sample.failed.number), sample.running.number, sample.cluster.now.date()
    paths = ["runs/", "flows/", "users/", "projects/", "projects/default/members/", "projects/default/secrets/"]
    paths += ["pools/", "gpus/1/measurements/", "gpus/8/", "alerts/", "alert-recipients/", "names/", "jobs/"]
    paths += [
        "environments/",
        "locks/1/",
        "builds/1/",
        "experiments/",
        f"usage/?start={day - DAY}&end={day + DAY}&run={ended[1]}",
    ]
    paths += [f"runs/{run}/{part}" for run in (*ended, sample.flow.id) for part in ("", "artifacts/", "provenance/")]
    paths += [f"runs/{run}/{part}" for run in (*ended, running) for part in ("logs/", "points/?exact=true")]
    paths += [f"runs/{run}/series/?kind=reading&name=gpu/0/power_watts&buckets=20" for run in (ended[1], running)]
    paths += [f"runs/{ended[1]}/code/", "artifacts/1/content/", "artifacts/2/content/"]
    paths += [f"sweeps/{sample.sweep}/", "schedules/", "registry/entries/", "registry/versions/1/lineage/"]
    paths += [f"runs/{ended[0]}/media/"]
    step = f"{sample.flow.path}/{sample.step_task}"
    of_metaflow = [sample.flow.path, f"{step}/metadata", f"{step}/artifacts", f"files/{sample.stored_path}"]
    paths = [*map("/api/v1/{}".format, paths), *map("/metaflow/default/{}".format, of_metaflow)]
    return sample, create_token(sample.cluster.admin, "compatibility")[1], paths


def write_store(target):
    """Write a backup of the sample data as this version stores it."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Site(folder, **TIMELESS)) as site:
        _fill(site.home)
        site.cli("backup", target).check_returncode()


def record(target):
    target.mkdir(parents=True)
    (target / "surface.txt").write_text(surface())
    leftovers.write_client(target)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Site(folder, **TIMELESS)) as site:
        sample, token, paths = _fill(site.home)
        leftovers.write_checkpoint(target, site.home)
        leftovers.write_outbox(target, site.home)
        leftovers.write_agents_folder(target, sample.running, sample.agent.credential)
        site.cli("backup", target / "store.zip").check_returncode()
        site.start_server().api.close()
        site.api = site.client(token)
        first = {path: answer(site, path) for path in paths}
        time.sleep(2)
        answers = _lasting(first, {path: answer(site, path) for path in paths})
        lines = ",\n".join(
            f"{json.dumps(key)}: {json.dumps(value)}" for key, value in {"token": token, **answers}.items()
        )
        (target / "answers.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record(RELEASED / __version__)
