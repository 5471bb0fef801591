"""Charts in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.site import wait_until

# This finds the highest coloured pixel, as a share of the canvas's height. Axes and grid are grey.
HIGHEST_PAINT = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    for (let at = 0; at < data.length; at += 4) {
        const [low, high] = [Math.min, Math.max].map((pick) => pick(data[at], data[at + 1], data[at + 2]));
        if (data[at + 3] > 20 && high - low > 80) return Math.floor(at / 4 / canvas.width) / canvas.height;
    }
    return 1;
}"""


@pytest.fixture(scope="module")
def sweep(tracker):
    tracker.run_script("""
        import numpy
        script = 'try { parent.document.title } catch { out.innerText = "confined" }'
        open("page.html", "w").write(f'<p id="out"></p><script>{script}</script>')
        for number in (1, 2):
            with pooldeck.init("sweep", {"lr": 10.0**-number}) as run:
                for step in range(50_000):
                    run.log({"train/loss": 900 if (number, step) == (1, 25_001) else number, "train/lr": step})
                for step in (0, 10, 20):
                    run.log_image("sample", numpy.zeros((4, 4 + step)), step=step * number, caption=f"caption {step}")
                run.log_file("page.html")
    """)
    return tracker


def chart_named(page, name):
    return page.locator(".chart").filter(has=page.get_by_title(name, exact=True))


def point_at(page, chart, share):
    expect(chart.locator("canvas")).to_be_visible()
    box = chart.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2)


def test_a_spike_is_drawn_and_zooming_fetches_its_very_step(sweep, visit):
    page = visit(sweep, "/runs/1/charts/")
    loss, rate = chart_named(page, "train/loss"), chart_named(page, "train/lr")
    wait_until(lambda: loss.locator("canvas").evaluate(HIGHEST_PAINT) < 0.15)
    point_at(page, loss, 0.3)
    expect(rate.locator(".chart-value")).to_have_text(re.compile(r"step 1[45],\d+ · 1[45],\d00 – 1[45],\d99"))

    for _ in range(2):
        point_at(page, loss, 0.48)
        page.mouse.down()
        point_at(page, loss, 0.52)
        with page.expect_response(re.compile(r"train%2Floss.*start=")):
            page.mouse.up()
    page.reload()
    point_at(page, loss, 0.5)
    expect(rate.locator(".chart-value")).to_have_text(re.compile(r"step (2[45],\d+) · \1$"))
    wait_until(lambda: loss.locator("canvas").evaluate(HIGHEST_PAINT) < 0.15)
    page.get_by_role("button", name="Reset zoom").first.click()
    expect(rate.locator(".chart-value")).to_have_text("49,999")


def test_smoothing_scale_and_axis_change_the_picture_and_the_address(sweep, visit):
    page = visit(sweep, "/runs/1/charts/")
    rate = chart_named(page, "train/lr")
    expect(rate.locator(".chart-value")).to_have_text("49,999")
    picture = lambda: rate.locator("canvas").evaluate("canvas => canvas.toDataURL()")  # noqa: E731
    plain = picture()
    page.get_by_label("Smoothing").fill("0.95")
    wait_until(lambda: picture() != plain)
    page.get_by_label("Log scale").check()
    page.get_by_label("Horizontal axis").select_option("elapsed")
    page.get_by_label("Find a metric").fill("LR")
    page.get_by_label("Find a metric").press("Enter")
    expect(page.locator("#charts .chart")).to_have_count(1)
    expect(page.get_by_label("Smoothing")).to_have_value("0.95")
    expect(rate.locator(".chart-value")).to_contain_text("≤ 0 not drawn")
    rate.locator(".plot").press("ArrowRight")
    expect(rate.locator(".chart-value")).to_have_text(re.compile(r"^0:\d\d · "))


def test_runs_are_compared_by_curves_table_scatter_and_images(sweep, visit):
    page = visit(sweep, "/runs/")
    page.get_by_label("Select this page").check()
    page.get_by_role("link", name="Compare").click()
    loss = chart_named(page, "train/loss")
    point_at(page, loss, 0.2)
    expect(loss.locator(".tip p")).to_have_text(["#2lr=0.012", "#1lr=0.11"])
    page.locator("[data-run='1']").click()
    point_at(page, loss, 0.2)
    expect(loss.locator(".tip p")).to_have_text(["#2lr=0.012"])

    page.get_by_role("link", name="Differences").click()
    expect(page.locator("tr").filter(has=page.get_by_title("lr", exact=True)).locator("td")).to_have_text(
        ["0.01", "0.1"]
    )
    page.get_by_role("link", name="Scatter").click()
    first, second = (page.locator(f"#dot-{number}").bounding_box() for number in (1, 2))
    assert (second["x"] < first["x"], second["y"] < first["y"]) == (True, True)

    page.get_by_role("link", name="Media").click()
    expect(page.locator(".frames .hint")).to_have_text(["caption 20", "caption 20", "From step 20"])
    page.get_by_label("Step of sample").fill("1")
    page.wait_for_url("**step.sample=10")
    page.reload()
    expect(page.locator(".frames .hint")).to_have_text(["caption 0", "From step 0", "caption 10"])
    expect(page.locator(".frames img").last).to_have_js_property("naturalWidth", 14)


def test_a_logged_page_runs_in_its_preview_but_cannot_reach_the_dashboard(sweep, visit):
    page = visit(sweep, "/runs/1/files/")
    page.get_by_role("link", name="page.html", exact=True).click()
    expect(page.frame_locator("iframe").locator("#out")).to_have_text("confined")


def test_a_live_runs_page_gains_charts_and_images_and_a_comparison_follows(site, visit):
    site.start_script("""
        import itertools, os, time, numpy
        run = pooldeck.init()
        for step in itertools.count():
            run.log({"early": step, **({"late/name": step} if os.path.exists("go") else {})})
            if step % 5 == 0:
                run.log_image("sample", numpy.zeros((2, 2)))
            time.sleep(0.1)
    """)
    wait_until(lambda: site.get("runs/", filter="has early")["count"])
    page = visit(site, "/runs/1/charts/")
    expect(chart_named(page, "early").locator("canvas")).to_be_visible()
    (site.folder / "go").touch()
    for path, changing in ((None, "#group-late .chart-value"), ("/runs/1/media/", "step-media output")):
        page.goto(site.url + path) if path else None
        expect(page.locator(changing)).to_have_text(re.compile(r"\d"))
        expect(page.locator(changing)).not_to_have_text(page.locator(changing).inner_text())
    page.goto(f"{site.url}/runs/compare/?runs=1")
    canvas = chart_named(page, "early").locator("canvas")
    expect(canvas).to_be_visible()
    before = canvas.evaluate("canvas => canvas.toDataURL()")
    wait_until(lambda: canvas.evaluate("canvas => canvas.toDataURL()") != before)
