"""Measures the workspace, a table of a million rows, a heat map, and `log_histogram`."""

import statistics
import time
from array import array
from collections.abc import Iterator

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.harness import Result, median_ms
from benchmarks.large import WATCH_TASKS
from benchmarks.trackers.ours import Pooldeck
from benchmarks.tracking import running
from pooldeck.protocol.batch import Batch, Column
from tests.support import chromium

RUNS, METRICS, POINTS = 50, 200, 10_000
_ALL_DRAWN = """() => {
    const seen = [...document.querySelectorAll(".plot")].filter((one) => one.getBoundingClientRect().y < innerHeight);
    return seen.length && seen.every((plot) => plot.querySelector(".has-data")) && [performance.now(), seen.length];
}"""
_MEDIA = """
    import statistics, time, timeit, numpy as np
    random = np.random.default_rng(0)
    with pooldeck.init(console=False) as run:
        values = random.normal(size=10**6).astype(np.float32)
        calls = (lambda: run.log_histogram("timed", values), lambda: np.histogram(values, 64))
        pairs = ([timeit.timeit(call, number=3) for call in calls] for _ in range(15))
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        for step in range(10_000):
            run.log_histogram("weights", random.normal(0, 1 + step / 5000, 2000), step)
        texts = [f"The answer to question {row} is {row * 7919 % 10007}, as far as I can tell." for row in range(10**6)]
        began = time.perf_counter()
        run.log_table("eval", {"id": range(10**6), "answer": texts, "score": random.random(10**6).tolist()})
        print(ratio, time.perf_counter() - began)
"""


def _media(tracker: Pooldeck) -> Iterator[Result]:
    site = tracker.site
    ratio, seconds = map(float, site.run_script(_MEDIA).splitlines()[-1].split())
    yield Result("`log_histogram` of a million values, against NumPy", ratio, "×", 1.5, "median of 15 pairs")
    yield Result("`log_table` of a million rows", seconds, " s", None, "one call")
    browser, run = site.browser(), site.newest_run()["number"]
    table = {"name": "eval", "runs": run, "sort": "-score", "filter": "score < 0.9 and answer ~ 42", "page": 3}

    def page_ms(path: str, times: int = 9, **query: object) -> float:
        return median_ms(lambda: browser.get(path, params=query).raise_for_status(), times)

    yield Result("The first view of that table", page_ms("/runs/tables/", 1, **table), " ms", None, "makes its copy")
    yield Result("A page of it, sorted and filtered", page_ms("/runs/tables/", **table), " ms", 300, "median")
    heat_map_ms = page_ms("/media/", runs=run, name="weights", kind="histogram")
    yield Result("A heat map of 10,000 histograms", heat_map_ms, " ms", 200, "median; nothing is cached")


def _batches(seed: int) -> Iterator[Batch]:
    random = np.random.default_rng(seed)
    for start in range(0, POINTS, 500):
        steps = array("q", range(start, start + 500))
        values = (1 / np.sqrt(np.array(steps) + 1) + random.normal(0, 0.01, (METRICS, 500))).astype(np.float32)
        yield Batch({f"m/{index}": Column(steps, steps, array("d", row.tolist())) for index, row in enumerate(values)})


def _workspace(tracker: Pooldeck) -> Iterator[Result]:
    for seed in range(RUNS):
        tracker.load(list(_batches(seed)))
    time.sleep(5)
    with sync_playwright() as playwright:
        page = chromium.launch(playwright).new_page(viewport={"width": 1440, "height": 900})
        page.add_init_script(WATCH_TASKS)
        page.goto(tracker.site.post("sign-in-links/")["url"])
        spans, tasks = [], []
        for _ in range(7):
            page.goto(f"{tracker.site.url}/runs/?filter=has+m/0", wait_until="commit")
            milliseconds, count = page.wait_for_function(_ALL_DRAWN, polling=20).json_value()
            page.wait_for_timeout(1000)
            for x in range(900, 1100, 10):
                page.mouse.move(x, 450)
            spans.append(milliseconds)
            tasks.append(page.evaluate("longest"))
    detail = f"median of 7 loads, {count} charts in sight"
    yield Result(f"A workspace of {RUNS} × {METRICS} × {POINTS:,}", statistics.median(spans), " ms", 1000, detail)
    detail = f"median of those loads, with the pointer on a chart; the worst was {max(tasks)} ms"
    yield Result("The browser's longest task", statistics.median(tasks), " ms", 100, detail)


def measure() -> Iterator[Result]:
    with running(Pooldeck) as tracker:
        yield from _media(tracker)
        yield from _workspace(tracker)
