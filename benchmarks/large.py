"""Measures pages at sizes where trackers tend to stall: many runs compared, a long log and a deep zoom."""

from array import array
from collections.abc import Iterator

from playwright.sync_api import expect, sync_playwright

from benchmarks.harness import Result, median_ms
from benchmarks.trackers.base import spiked_series
from benchmarks.trackers.ours import Pooldeck
from benchmarks.tracking import running
from pooldeck.protocol.batch import Batch, Column
from tests.support import chromium

LINES = 1_000_000
WATCH_TASKS = """
    window.longest = 0;
    new PerformanceObserver((list) => list.getEntries().forEach((task) => (longest = Math.max(longest, task.duration))))
        .observe({ type: "longtask" });
"""


def _timed(measure: str, milliseconds: float, detail: str = "median") -> Result:
    return Result(measure, milliseconds, " ms", None, detail)


def _series(tracker: Pooldeck) -> Iterator[Result]:
    tracker.load_series(10**6)
    yield _timed("The slowest zoom, which decodes 1,000 chunks", median_ms(lambda: tracker.chart(end=990_000)))
    steps = array("q", range(10_000))
    batch = Batch({"loss": Column(steps, steps, array("d", spiked_series(len(steps))))})
    runs = ",".join(str(tracker.load([batch])) for _ in range(100))
    yield _timed(
        "A chart of 100 runs of 10,000 points", median_ms(lambda: tracker.site.get("series/", runs=runs, name="loss"))
    )


def _log(tracker: Pooldeck) -> Iterator[Result]:
    site = tracker.site
    site.run_script(f"""
        with pooldeck.init():
            for step in range({LINES}):
                print(f"epoch {{step // 1000}} step {{step}} loss {{1 / (step + 1):.6f}} lr 0.001 at 1234 samples/s")
    """)
    path = f"runs/{site.get('runs/')['results'][0]['number']}/logs/"
    yield _timed(
        "300 lines from the middle of a million", median_ms(lambda: site.get(path, after=LINES // 2, count=300))
    )

    def search_all() -> None:
        page = {"more": True, "cursor": 0}
        while page["more"]:
            page = site.get(path, q="not there", after=page["cursor"])

    yield _timed("Searching all of them", median_ms(search_all, 3))
    with sync_playwright() as playwright:
        page = chromium.launch(playwright).new_page()
        page.goto(f"{site.post('sign-in-links/')['url']}&next=/{path}")
        expect(page.locator(".log-line").last).to_contain_text(f"step {LINES - 1} ")
        page.evaluate(WATCH_TASKS)
        page.locator(".log-view").hover()
        for _ in range(100):
            page.mouse.wheel(0, -1500)
            page.wait_for_timeout(30)
        scrolled = LINES - int(page.locator(".log-line").first.get_attribute("data-number") or 0)
        detail = f"over {scrolled:,} lines; 0 means none over 50 ms"
        yield _timed("The browser's longest task while scrolling back", page.evaluate("longest"), detail)


def measure() -> Iterator[Result]:
    with running(Pooldeck) as tracker:
        for part in (_series, _log):
            yield from part(tracker)
