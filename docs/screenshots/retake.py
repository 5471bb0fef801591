"""Takes the screenshots in this folder again, from a real server on which it follows the tutorial.

docs/internals/contributing.md has the command.
"""

import io
import json
import re
import socket
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode

from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright

from tests.support import chromium, manual
from tests.support.site import Site, wait_until

WIDTH = 1100
NODE = "laptop"
FIT = """
import argparse, json, random, pooldeck

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float), parser.add_argument("--momentum", type=float)
options, weight, speed = parser.parse_args(), 0.0, 0.0
with pooldeck.init() as run:
    for step in range(60):
        x = random.gauss(0, 1)
        speed = options.momentum * speed - options.lr * 2 * x * (weight * x - 3 * x)
        weight += speed
        run.log({"loss": (weight - 3) ** 2})
    with open("model.json", "w") as file:
        json.dump(weight, file)
    run.log_model("model.json", "line")
"""
SWEEP = """
program: fit.py
method: random
run_cap: 12
metric: {name: loss}
parameters: {lr: {min: 0.001, max: 0.03}, momentum: {min: 0.0, max: 0.6}}
"""
PANELS = [{"metrics": ["loss"], "log": True}, {"type": "parallel", "keys": ["lr", "momentum", "loss"]}]
WORKSPACE = {"filter": "parent = 1", "panels": json.dumps(PANELS)}


@contextmanager
def new_server(browser: Browser) -> Iterator[tuple[Site, Page]]:
    """Start a server with no runs, and open a page that is signed in to it."""
    with tempfile.TemporaryDirectory() as folder, closing(Site(folder, POOLDECK_NODE=NODE)) as site:
        site.start_server(agent=True)
        wait_until(lambda: [pool for pool in site.get("pools/")["results"] if pool["nodes_online"]])
        page = browser.new_page(base_url=site.url, viewport={"width": WIDTH, "height": 900}, device_scale_factor=1.5)
        page.goto(site.post("sign-in-links/")["url"])
        yield site, page


def save(site: Site, page: Page, name: str, height: int, width: int = WIDTH) -> None:
    page.set_viewport_size({"width": width, "height": height})
    page.mouse.move(0, 0)
    page.wait_for_timeout(1000)
    for private in {socket.gethostname(), site.folder.name, str(manual.ROOT)} - {NODE}:
        for element in page.get_by_text(re.compile(rf"(^|\W){re.escape(private)}\b")).all():
            box = element.bounding_box()
            assert box is None or box["y"] >= height, f"{name} would show {private}."
    # A palette makes the file about a third of the size.
    image = Image.open(io.BytesIO(page.screenshot())).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1)
    image.save(Path(__file__).with_name(f"{name}.png"), optimize=True)


def wait_for_points(site: Site, number: int, metric: str, count: int) -> None:
    def is_logged() -> bool:
        runs = [run for run in site.get("runs/")["results"] if run["number"] == number]
        return any(run["summary"].get(metric, {}).get("count", 0) >= count for run in runs)

    wait_until(is_logged, seconds=120, pause=0.2)


def take_benchmark(site: Site, page: Page) -> None:
    site.post("benchmarks/", pool="local", dim=1024, threads=1)
    wait_for_points(site, 1, "squarings", 160)
    page.goto("/runs/1/")
    save(site, page, "benchmark", 445)


def take_tutorial(site: Site, page: Page) -> None:
    _install, *steps = manual.steps(manual.TUTORIAL)
    shell = site.spawn(manual.terminal(*steps), cwd=manual.ROOT, HOME=site.user_home)
    wait_for_points(site, 2, "loss", 60)
    page.goto("/runs/2/")
    save(site, page, "card", 445)
    assert shell.wait(120) == 0, site.output(shell)
    page.goto("/runs/1/charts/")
    save(site, page, "charts", 490)
    page.goto("/runs/")
    page.get_by_label("Select this page").check()
    save(site, page, "runs", 360)
    page.get_by_role("link", name="Compare").click()
    save(site, page, "compare", 600)


def take_sweep(site: Site, page: Page) -> None:
    (work := site.folder / "fit").mkdir()
    (work / "fit.py").write_text(FIT)
    (work / "sweep.yaml").write_text(SWEEP)
    site.cli("sweep", "sweep.yaml", "--parallel", 2, cwd=work).check_returncode()
    site.wait_for(1, "completed", 120)
    wait_until(lambda: site.get("sweeps/1/")["importances"])
    for name, path, height in (
        ("sweep", "/runs/1/", 1020),
        ("models", "/models/1/", 600),
        ("overview", "/", 600),
        ("compute", "/compute/pools/local/", 500),
    ):
        page.goto(path)
        save(site, page, name, height)
    page.goto(f"/runs/?{urlencode(WORKSPACE)}")
    save(site, page, "workspace", 760, width=1800)


def take_flows(site: Site, page: Page) -> None:
    site.cli(
        "submit", "--wait", "--", "python", "sweep.py", "run", cwd=manual.ROOT / "examples/metaflow"
    ).check_returncode()
    # The page shows the end of an environment's path, which must not reach the name of the temporary folder.
    (work := site.folder / "projects/recommender/retraining-jobs/nightly").mkdir(parents=True)
    (work / "fit.py").write_text(FIT)
    (work / "requirements.txt").write_text("numpy\ntqdm\n")
    command = ("--env", "requirements.txt", "--", "python", "fit.py", "--lr", 0.01, "--momentum", 0.5)
    site.cli("submit", "--wait", *command, cwd=work).check_returncode()
    site.cli("schedule", "add", "--name", "nightly", "--cron", "0 3 * * *", *command, cwd=work).check_returncode()
    for name, path, height in (
        ("flow", "/runs/2/", 745),
        ("schedules", "/flows/schedules/", 300),
        ("environments", "/environments/", 300),
        ("settings", "/settings/audit/", 480),
    ):
        page.goto(path)
        save(site, page, name, height)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        launched = chromium.launch(playwright)
        for take in (take_tutorial, take_benchmark, take_sweep, take_flows):
            with new_server(launched) as (running, signed_in):
                take(running, signed_in)
