"""Uses the workspace, media and reports in Chromium, and checks each view with axe."""

import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.accessibility import faults_of


@pytest.fixture(scope="module")
def stocked(tracker):
    tracker.run_script("""
        import numpy as np
        for lr in (1, 2, 3):
            with pooldeck.init("net", {"lr": lr}) as run:
                for step in range(20):
                    run.log({"loss": lr / (step + 1), "tokens": 100 * step, "w": pooldeck.Histogram([0, step])})
                for step in (0, 9):
                    run.log_table("eval", {"id": [1, 2], "answer": ["same", f"at {step}"]}, step)
                    run.log_text("note", f"**at {step}**", step, markdown=True)
                run.log_audio("tone", np.zeros(80), sample_rate=8000), run.log_image("pictures", np.zeros((2, 1, 4, 4)))
                probe = "try { parent.document } catch { out.textContent = 'confined' }"
                run.log_html("page", f"<p id=out></p><script>{probe}</script>")
                run.log_roc_curve("roc", [0, 1, 1], [0.1, 0.4, 0.3]), run.log_confusion_matrix("matrix", [0, 1], [1, 1])
    """)
    return tracker


def add_panel(page, kind, label, *texts):
    count = page.locator("[data-panel]").count()
    page.get_by_role("button", name="Panel", exact=True).click()
    page.get_by_label("Type").select_option(label=kind)
    for place, text in enumerate(texts):
        page.get_by_label(label, exact=True).nth(place).fill(text)
    page.get_by_role("button", name="Show", exact=True).click()
    expect(page.locator("[data-panel]")).to_have_count(count + 1)
    page.wait_for_load_state("networkidle")


def choose(page, place, command):
    page.locator("[popovertarget=panel-menu]").nth(place).click()
    page.get_by_role("button", name=command).click()


def test_panels_are_added_arranged_brushed_saved_and_undone(stocked, visit, axe):
    page = visit(stocked, "/runs/")
    expect(page.locator(".uplot.has-data")).to_have_count(2)
    titles = page.locator("[data-panel] figcaption > span:first-child")
    add_panel(page, "Lines", "Metric or formula", "loss", "loss * 2")
    add_panel(page, "Bars", "Parameter or metric", "min(loss)")
    add_panel(page, "Parallel coordinates", "Parameter or metric", "lr", "loss")
    axis = page.locator("[data-axis]").first.bounding_box()
    page.mouse.move(axis["x"] + 9, axis["y"] + 2), page.mouse.down()
    page.mouse.move(axis["x"] + 9, axis["y"] + axis["height"] / 3), page.mouse.up()
    expect(page.locator(".brushed")).to_contain_text("1 in range")
    expect(page.locator("tr.is-faded")).to_have_count(2)
    titles.nth(1).drag_to(titles.first)
    expect(titles.first).to_have_text("min(loss)")
    page.go_back()
    expect(titles.first).to_have_text("Parallel coordinates")

    page.wait_for_load_state("networkidle")
    with page.expect_response(re.compile("axis=metrics.tokens")):
        page.get_by_label("Horizontal axis").first.select_option("metrics.tokens")
    page.locator("#legend-2").click()
    expect(page.locator("polyline[data-line]")).to_have_count(2)
    with page.expect_download() as download:
        choose(page, 2, "Save as PNG")
    assert Image.open(download.value.path()).width == 1440
    page.get_by_label("Filter").fill("lr > 1"), page.keyboard.press("Enter")
    page.wait_for_url(re.compile("(?=.*filter=lr)(?=.*axis=metrics.tokens)(?=.*panels=)"))
    page.get_by_label("Pin as the baseline").first.click()
    expect(page.locator(".difference").first).to_be_attached()
    page.get_by_role("button", name="Views").click()
    page.get_by_label("Save this view as").fill("Mine")
    page.get_by_role("button", name="Save view").dblclick()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Mine")
    expect(page.locator("[data-panel]")).to_have_count(5)
    assert not list(faults_of(page, axe, "workspace"))


@pytest.mark.parametrize("path", ["/runs/1/media/", "/runs/compare/media/?runs=1,2"])
def test_every_kind_of_media_shows_and_has_a_slider(stocked, visit, axe, path):
    page = visit(stocked, path)
    for gallery in page.locator("step-media").all():
        gallery.scroll_into_view_if_needed()
        expect(gallery.locator("output")).to_contain_text("step")
    expect(page.frame_locator("iframe").first.locator("#out")).to_have_text("confined")
    page.get_by_label("Step of note").fill("0")
    expect(page.locator(".markdown strong").first).to_have_text("at 0")
    assert not list(faults_of(page, axe, path))


def test_a_joined_table_is_shared_as_a_report(stocked, visit, axe, chromium_browser, tmp_path):
    page = visit(stocked, "/runs/1/media/")
    page.get_by_role("link", name="Sort, filter and compare").click()
    page.wait_for_load_state("networkidle")
    page.get_by_label("Compare with").select_option("1:0")
    expect(page.locator(".differs")).to_have_text("Differs: at 0")
    faults = list(faults_of(page, axe, "table"))
    page.get_by_role("button", name="Add to report").click()
    page.get_by_role("button", name="Add", exact=True).dblclick()
    page.get_by_role("button", name="Freeze").click()
    expect(page.get_by_text("Frozen on")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="HTML").click()
    download.value.save_as(tmp_path / "report.html")
    page.get_by_role("link", name="Share").click()
    page.get_by_role("button", name="Make a link").click()
    stranger = chromium_browser.new_page()
    for address in (page.locator(".command code").inner_text(), (tmp_path / "report.html").as_uri()):
        stranger.goto(address)
        expect(stranger.locator(".differs")).to_have_text("Differs: at 0")
        faults += faults_of(stranger, axe, "shared report")
    assert not faults
