"""For each release in released/, users' programs still work and their stored data still opens."""

import contextlib
import json
import shutil
import subprocess

import httpx
import pytest

from tests.compatibility import leftovers, record
from tests.compatibility.surface import breaks
from tests.conftest import closed_cleanly
from tests.support.sample_data import PASSWORD, PRIVATE, SECRET
from tests.support.site import Site

RELEASES = sorted(record.RELEASED.iterdir())
# No user doc has shown these: the addresses of two tabs, and the schema's name for a list of values.
NEVER_DOCUMENTED = {
    "routes :: /runs/compare/images/",
    "routes :: /runs/{}/images/",
    "shape NewArtifactRequest :: kind: ArtifactKind",
}
each_release = pytest.mark.parametrize("release", RELEASES, ids=[release.name for release in RELEASES])


def as_far_as(then, now):
    """Return `now` without the keys that later versions have added."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_far_as(then[key], value) for key, value in now.items() if key in then}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(as_far_as, then, now))
    return now


def test_nothing_public_has_gone_or_become_required():
    current = set(record.surface().splitlines())
    assert RELEASES
    for release in RELEASES:
        assert breaks(set((release / "surface.txt").read_text().splitlines()), current | NEVER_DOCUMENTED) == []


def test_a_removal_and_a_new_demand_are_breaks_and_an_addition_is_none():
    released = {"f :: a", "f :: requires a", "f :: b"}
    assert breaks(released, {"f :: a", "f :: b", "f :: c", "g :: d", "g :: requires d"}) == []
    assert breaks(released, {"f :: a", "f :: c", "f :: requires c"}) == ["gone: f :: b", "new: f :: requires c"]


@each_release
def test_a_store_an_outbox_and_an_agents_folder_open_whole(release, tmp_path):
    site, answers = Site(tmp_path, **record.TIMELESS), json.loads((release / "answers.json").read_text())
    with contextlib.ExitStack() as ending:
        ending.callback(closed_cleanly, site)
        site.cli("restore", release / "store.zip").check_returncode()
        site.start_server()
        site.api = site.client(answers.pop("token"))
        for path, then in answers.items():
            assert as_far_as(then, record.answer(site, path)) == then, path

        browser = ending.enter_context(httpx.Client(base_url=site.url, trust_env=False))
        browser.get("/sign-in/")
        form = {"username": "owner", "password": PASSWORD, "csrfmiddlewaretoken": browser.cookies["pooldeck_csrf"]}
        assert browser.post("/sign-in/", data=form).status_code == 302
        for path in ("/", "/cards/1/", *(f"/runs/{run['number']}/" for run in answers["/api/v1/runs/"]["results"])):
            assert browser.get(path).status_code == 200, path

        site.start_agent(pool="later")
        check = f"import os; assert os.environ['{PRIVATE.upper()}_KEY'] == {SECRET!r}"
        site.wait_for(site.submit(check, pool="later"), "completed")

        shutil.unpack_archive(release / "outbox.zip", site.home)
        site.cli("sync").check_returncode()
        (run,) = site.get("runs/", flow="offline")["results"]
        assert (run["state"], run["params"], site.lines(run["id"])) == ("completed", {"lr": 0.1}, ["a line"])
        assert site.values(run["id"], "loss") == [(0, 1.0), (1, 0.5)]

        (running,) = (run for run in answers["/api/v1/runs/"]["results"] if run["state"] == "running" and run["pool"])
        (node_home := tmp_path / "node").mkdir()
        subprocess.run(["tar", "-xzf", release / "agent.tar.gz", "-C", node_home], check=True)
        (credential,) = node_home.rglob("credential.json")
        credential.write_text(credential.read_text().replace("http://127.0.0.1", site.url))
        site.start_agent(POOLDECK_HOME=node_home)
        site.wait_for(running["id"], "completed")
        assert site.values(running["id"], "loss")[-2:] == [(20, 1 / 20), (21, 0.25)]


@each_release
def test_an_estimators_checkpoint_opens_whole(release):
    estimator = leftovers.line_fitter().load_orca_checkpoint(release / "checkpoint.pt")
    line = estimator.get_model()
    assert (line.weight.item(), line.bias.item()) == pytest.approx((2, 1), abs=1e-3)
    assert len(estimator.history) == 30
