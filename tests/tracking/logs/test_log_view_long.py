"""The log viewer in a real browser."""

from pathlib import Path

from playwright.sync_api import expect


def open_task(site, visit, run):
    return visit(site, f"/runs/{run}/tasks/{site.run(run)['tasks'][0]['number']}/")


def test_colours_render_and_everything_else_stays_text(lab, visit):
    run = lab.submit(r"""
        import sys, time
        print("x" * 2_000_000)
        print("\x1b[31mred <i>markup</i>\x1b[2K \x1b]8;;http://elsewhere.example\x07link\x1b]8;;\x07")
        print("<img src=x onerror=alert(1)> \x1b]unfinished")
        sys.stdout.buffer.write(b"bad \xff byte\n")
        sys.stderr.write("10%\r55%")
        time.sleep(600)
    """)
    page = open_task(lab, visit, run)
    expect(page.locator("[data-open]")).to_have_text("55%")
    expect(page.locator("[data-lines] .log-line").last).to_have_text("bad \ufffd byte")
    expect(page.locator("live-log .ansi-red-fg")).to_have_text("red <i>markup</i> link")
    expect(page.locator("live-log")).to_contain_text("<img src=x onerror=alert(1)> ]unfinished")
    assert page.locator("[data-lines] :is(img, i, a)").count() == 0
    lab.post(f"runs/{run}/cancel/")


def test_the_log_follows_holds_still_for_a_reader_and_reaches_back(lab, visit):
    run = lab.submit("""
        import os, time
        print("\\n".join(f"line {number}" for number in range(1, 5001)))
        while not os.path.exists("go"):
            time.sleep(0.02)
        print("\\n".join(f"line {number}" for number in range(5001, 60_001)))
    """)
    lab.wait_for_line(run, "line 5000")
    page = visit(lab, f"/runs/{run}/logs/")
    lines = page.locator("[data-lines] .log-line")
    expect(lines.last).to_have_text("line 5000")
    expect(lines.last).to_be_in_viewport()

    for first in range(4401, 3000, -300):
        reading = page.get_by_text(f"line {first + 300}", exact=True)
        page.locator(".log-view").evaluate("view => view.scrollTop = 0")
        expect(lines.first).to_have_text(f"line {first}")
        expect(reading).to_be_in_viewport()
    Path(lab.attempt(run)["work_dir"], "go").touch()
    expect(page.locator("[data-status]")).to_have_text("60,000 lines")
    expect(page.locator("h1 .state")).to_have_text("completed")
    expect(reading).to_be_in_viewport()
    assert lines.count() <= 1200

    page.get_by_role("button", name="Jump to the end").click()
    expect(lines.last).to_have_text("line 60000")
    numbers = [int(text.split()[1]) for text in lines.all_text_contents()]
    assert numbers == list(range(numbers[0], 60_001))
    page.locator(".log-view").press("Home")
    expect(lines.first).to_have_text("line 1")


def test_a_search_is_filtered_downloaded_and_leads_to_its_context(lab, visit):
    lab.run_script("""
        import sys
        with pooldeck.init():
            for number in range(1, 20_001):
                stream = sys.stderr if number == 10_000 else sys.stdout
                print("hay" if number % 5000 else "a <Needle>", number, file=stream)
    """)
    page = visit(lab, f"/runs/{lab.newest_run()['number']}/logs/")
    lines = page.locator("[data-lines] .log-line")
    page.get_by_label("Search the log").fill("<needle")
    expect(lines.locator("mark")).to_have_text(["<Needle"] * 4)
    page.get_by_label("Stream").select_option("stderr")
    expect(lines).to_have_text(["a <Needle> 10000"])
    page.reload()
    expect(lines).to_have_text(["a <Needle> 10000"])
    with page.expect_download() as download:
        page.get_by_label("Download").click()
    assert download.value.path().read_text() == "a <Needle> 10000\n"

    page.get_by_label("Stream").select_option("")
    expect(lines).to_have_count(4)
    lines.nth(1).click(position={"x": 20, "y": 8})
    expect(page.locator(".is-marked")).to_have_text("a <Needle> 10000")
    for number in (9999, 10_001):
        expect(page.get_by_text(f"hay {number}", exact=True)).to_be_in_viewport()


def test_a_task_page_opened_while_it_waits_fills_in_when_it_starts(site, visit):
    site.post("pools/", name="lab")
    page = open_task(site, visit, site.submit("import time; print('started'); time.sleep(600)"))
    expect(page.locator("live-card")).to_contain_text("Waiting for a node")
    site.start_agent()
    expect(page.locator("[data-lines]")).to_have_text("started")
    expect(page.locator("[data-line]")).to_have_text("started")
    page.locator("#readings").scroll_into_view_if_needed()
    expect(page.locator(".chart").filter(has_text="Memory").locator(".chart-value")).to_contain_text("MB")
