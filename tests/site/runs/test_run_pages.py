"""What the pages of a run and of its tasks show."""

import re
from datetime import timedelta

from pytest_django.asserts import assertNotContains

from pooldeck.protocol.batch import Batch
from pooldeck_server.tracking.runs.models import Attempt, Run, StateChange, Task
from tests.support.cluster import api_of, browser_of, columns
from tests.support.pages import section_text, text_between

MARKUP = "<script>alert(1)</script>"
TABS = ["", "charts/", "media/", "logs/", "files/", "code/"]
COMPARISONS = ["", "differences/", "scatter/", "media/"]


def test_users_text_stays_text_on_every_page(cluster, browser):
    git = {"commit": MARKUP, "branch": MARKUP, "remote": MARKUP, "diff": f"+{MARKUP}\n"}
    for value in (MARKUP, "other"):
        provenance = {"git": git, "python": MARKUP, "host": MARKUP, "packages": {MARKUP: value}}
        words = {"name": MARKUP, "notes": MARKUP, "tags": [MARKUP], "provenance": provenance}
        script = cluster.finished({MARKUP: value, "items": 1}, {MARKUP: 1.0}, flow=MARKUP, **words)
        script.upload(MARKUP, MARKUP.encode())
        script.upload(MARKUP, b"GIF89a", kind="image", step=0, caption=MARKUP)
    paths = [f"/runs/1/{tab}" for tab in TABS] + [f"/runs/compare/{tab}?runs=1,2" for tab in COMPARISONS]
    paths += [f"/runs/?{key}={MARKUP}" for key in ("q", "filter", "group", "sort", "column", "tag")]
    for path in [*paths, "/", "/runs/", "/runs/1/files/1/", "/runs/1/tasks/1/", "/settings/storage/"]:
        page = browser.get(path)
        assert (page.status_code, MARKUP in page.text, "&lt;script&gt;" in page.text) == (200, False, True), path


def test_another_projects_run_is_on_no_page_and_behind_no_route(cluster):
    script = cluster.finished({"secret-param": 1}, {"loss": 1.0}, flow="secret-flow", tags=["secret-tag"])
    script.upload("file", b"x")
    outsider = cluster.add_user("far", other="admin")
    browser, api = browser_of(outsider), api_of(outsider)
    paths = [f"/runs/1/{tab}" for tab in [*TABS, "files/1/"]] + [f"/runs/compare/{tab}?runs=1" for tab in COMPARISONS]
    routes = ["points/", "logs/download/", "artifacts/", "images/?name=a", "code/", "provenance/"]
    paths += [*(f"/api/v1/runs/1/{route}" for route in routes), "/api/v1/series/?runs=1&name=loss"]
    assert {browser.get(path).status_code for path in paths} == {404}
    assert {browser.post(path).status_code for path in ("/runs/1/edit/", "/runs/1/rerun/", "/files/1/delete/")} == {404}
    assert (api.patch("/api/v1/runs/1/", {}).status_code, api.delete("/api/v1/runs/1/").status_code) == (404, 404)
    for path in ("/runs/", "/runs/?group=tag", "/settings/storage/", "/api/v1/runs/groups/?group=flow"):
        assertNotContains(browser.get(path), "secret")
    assert browser.get("/runs/numbers/").json() == {"numbers": []}


def test_thousands_of_names_are_grouped_paged_and_searched(cluster, browser):
    names = ["loss", "val/acc", *(f"grad/layer{number}" for number in range(3000))]
    cluster.finished(metrics=dict.fromkeys(names, 1.0))

    def charted(query=""):
        return re.findall(r'data-kind="metric" data-name="([^"]+)"', browser.get(f"/runs/1/charts/?{query}").text)

    assert charted() == names[:8]
    assert charted("group=grad&page=2") == names[38:74]
    assert charted("q=LAYER299") == ["grad/layer299", *names[-10:]]


def test_an_earlier_attempt_has_its_own_state_cause_and_duration(cluster, browser):
    agent = cluster.add_node()
    run = cluster.running(retries=1)
    run.exit(1, 7, message="ValueError: first")
    cluster.wait(20, agent)
    run.start()
    run.exit(0, 3)
    path = f"/runs/{run.number}/tasks/{run.attempt.task_id}/"
    first, last = (browser.get(path + query).text.partition('id="logs"')[0] for query in ("?attempt=1", ""))
    assert re.findall(r'state="(\w+)"|seconds="([\d.]+)"', first) == [("failed", ""), ("", "7.0")]
    assert re.findall(r'state="(\w+)"|seconds="([\d.]+)"', last) == [("completed", ""), ("", "3.0")]
    assert ("ValueError: first" in first, "ValueError" in last) == (True, False)
    assert "retried main, attempt 1 ValueError: first" in section_text(browser.get(f"/runs/{run.number}/"), "survived")


def test_an_interruption_is_not_listed_as_a_retry(cluster, browser):
    agent = cluster.add_node(gpus=1)
    run = cluster.running(gpus=1, mode="interruptible")
    urgent = cluster.submit(gpus=1, priority=10)
    cluster.tick()
    run.exit(None, reason="cancelled")
    cluster.tick()
    urgent.start()
    urgent.exit()
    cluster.wait(1, agent)
    run.start()
    assert [attempt["end_reason"] for attempt in run.shown["tasks"][0]["attempts"]] == ["interrupted", ""]
    assert 'id="survived"' not in browser.get(f"/runs/{run.number}/").text
    earlier = browser.get(f"/runs/{run.number}/tasks/{run.attempt.task_id}/?attempt=1").text
    assert re.findall(r'state="(\w+)"', earlier) == ["stopped"]


def test_after_a_gangs_retry_only_the_rank_that_failed_is_shown_as_failed(cluster, browser):
    agents = [cluster.add_node(name, gpus=1) for name in ("node-1", "node-2")]
    run = cluster.gang(nodes=2, gpus=2, retries=1)
    run.ranks[1].exit(1, message="ValueError: first")
    run.stop_ranks()
    cluster.wait(20, *agents)
    run.start_ranks()
    pages = [browser.get(f"/runs/{run.number}/tasks/{rank.attempt.task_id}/?attempt=1").text for rank in run.ranks]
    assert [re.findall(r'state="(\w+)"', page) for page in pages] == [["stopped"], ["failed"]]


def test_a_script_that_runs_on_after_a_cancel_says_so_and_has_no_delete(cluster, browser):
    script = cluster.script()
    script.cancel()
    for path in ("/", f"/runs/{script.number}/"):
        page = text_between(browser.get(path))
        assert "told to stop, but still runs on laptop" in page and "Delete" not in page


def test_a_run_says_which_of_its_files_are_still_on_their_way(cluster, browser):
    cluster.add_node(gpus=1)
    run = cluster.running(gpus=1)
    Attempt.objects.update(is_released=True)
    assert "exited and its GPUs are free. Its files are being stored" in text_between(browser.get("/"))
    run.exit()
    Attempt.objects.update(undelivered=3)
    page = text_between(browser.get(f"/runs/{run.number}/"))
    assert page.count("3 files or child runs are still on node node-1") == 1 and "being stored" not in page


def test_the_failure_of_a_process_that_joined_is_not_shown_as_the_runs(cluster, browser):
    script = cluster.script()
    script.exit(1, message="KeyError")
    Task.objects.update(has_joined=True)
    page = browser.get(f"/runs/{script.number}/")
    assert 'id="failure"' not in page.text and "KeyError This process joined the run" in text_between(page)


def test_parent_and_children_lead_to_each_other(cluster, browser):
    parent, *children = (cluster.finished(name=name) for name in ("search", "trial-a", "trial-b"))
    Run.objects.exclude(pk=parent.number).update(parent=parent.number)
    page = browser.get(f"/runs/{parent.number}/")
    assert re.findall(r"(trial-\w) (\w+)", section_text(page, "children")) == [
        (f"trial-{x}", "completed") for x in "ba"
    ]
    listed = browser.get(re.search(r'href="(/runs/\?filter=parent[^"]+)"', page.text)[1]).text
    assert set(re.findall('title="(search|trial-.)"', listed)) == {"trial-a", "trial-b"}
    assert "Parent search #1" in text_between(browser.get(f"/runs/{children[0].number}/"))


def test_long_lists_of_a_run_lead_to_their_rest(cluster, browser):
    script = cluster.script()
    script.send(Batch(metrics=columns({f"m{number}": {0: number} for number in range(60)})))
    StateChange.objects.bulk_create(StateChange(run=script.row, state="lost", at=cluster.now) for _ in range(25))
    first, second = (browser.get(f"/runs/{script.number}/?{query}") for query in ("", "metrics=2&history=2"))
    names = [re.findall(r"\bm\d+", section_text(page, "metrics")) for page in (first, second)]
    assert names[0] + names[1] == [f"m{number}" for number in range(60)]
    assert "?metrics=2#metrics" in first.text and "?history=2#history" in first.text
    assert sum(section_text(page, "history").count("lost") for page in (first, second)) == 25


def test_a_duration_says_how_much_of_it_was_paused(cluster, browser):
    run, start = cluster.finished().row, cluster.now - timedelta(hours=1)
    course = {-50: "queued", 0: "running", 100: "paused", 190: "running", 200: "failed", 230: "running"}
    run.changes.all().delete()
    for seconds, state in (course | {300: "completed"}).items():
        run.changes.create(state=state, at=start + timedelta(seconds=seconds))
    Run.objects.update(started_at=start, ended_at=start + timedelta(seconds=300))
    assert re.search("of which 2.{1,3}00.{0,2} paused or waiting", text_between(browser.get(f"/runs/{run.pk}/")))
