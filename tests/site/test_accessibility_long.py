"""Checks each page of the access table with axe."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests import ROOT
from tests.compatibility.record import TIMELESS
from tests.conftest import closed_cleanly
from tests.support.accessibility import faults_of
from tests.support.site import Site

NUMBERS = {"script": 1, "flow": 2, "failed": 4, "running": 5, "task": 8, "file": 1, "lock": 1, "report": 1, "view": 1}
NUMBERS |= {"sweep": 7, "model": 1, "schedule": 1}
# These paths are not Pooldeck's own pages. For example, users write their cards, and Django writes its admin.
NOT_OURS = (
    "/api/",
    "/metaflow/",
    "/mlflow/",
    "/wandb/",
    "{signed_download}",
    "/admin/",
    "/cards/",
    "/healthz",
    "/favicon",
    "/metrics",
    "/sign-in/",
    "/runs/numbers/",
    "/media/",
    "/runs/panel/",
    "/shared/",
    "{shared",
    "/runs/{notebook}/",
    "/runs/reports/{report}/export/",
    "/runs/reports/{report}/file/",
    # tests/compute/entry/test_entering_long.py checks this with a real dump.
    "/runs/{running}/stacks/{dump}/",
)


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("stocked"), **TIMELESS)
    # Django is set up for another store there, so it needs its own process.
    writing = "import sys; from tests.compatibility.record import write_store; write_store(sys.argv[1])"
    subprocess.run([sys.executable, "-c", writing, site.folder / "store.zip"], cwd=ROOT, env=site.env(), check=True)
    site.cli("restore", site.folder / "store.zip").check_returncode()
    yield site.start_server()
    closed_cleanly(site)


def pages():
    listed = re.findall(r"^GET +(\S+)", (ROOT / "tests/team/accounts/access_table.txt").read_text(), re.MULTILINE)
    return [path.format(**NUMBERS) for path in listed if not path.startswith(NOT_OURS)] + ["/runs/1/", "/runs/4/"]


@pytest.mark.timeout(1200)
def test_no_page_has_a_serious_fault_or_an_error_in_its_console(stocked, visit, axe):
    page, faults = visit(stocked), []
    page.on("console", lambda message: message.type == "error" and faults.append(f"{page.url}: {message.text}"))
    for path in pages():
        assert page.goto(stocked.url + path).ok, path
        page.wait_for_timeout(300)
        faults += faults_of(page, axe, path)
    # A page that is still open would get 401 for its next request.
    page.goto("about:blank")
    page.context.clear_cookies()
    page.goto(stocked.url)
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    faults += faults_of(page, axe, "/sign-in/")
    assert not faults, "\n".join(faults)
