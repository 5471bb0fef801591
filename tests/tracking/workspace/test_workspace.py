import json
from urllib.parse import urlencode
from xml.etree import ElementTree

import pytest

from pooldeck_server.tracking.search import legends
from tests.support.cluster import browser_of, downloaded


def lines(cluster, metric, runs="1", **query):
    found = cluster.get("lines/", metric=metric, runs=runs, **query)["results"]
    return [dict(zip(line["x"], line["mean"], strict=True)) for line in found]


@pytest.fixture
def trained(cluster):
    run = cluster.script()
    run.log(**{"train/loss": {step: 10.0 - step for step in range(1, 6)}, "val/loss": {0: 12, 2: 9, 4: 8}})
    run.log(tokens={1: 100, 3: 300, 5: 500}, **{"top-1 acc": {2: 0.5}})
    return run


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("val/loss - train/loss", {2: 1, 4: 2}),
        ("2 ^ (val/loss / 4 - 1)", {0: 4, 2: pytest.approx(2**1.25), 4: 2}),
        ('MAX("top-1 acc", 1e-3) * 100 + 1/2', {2: 50.5}),
        ("top-1 acc", {2: 0.5}),
        ("1 / (val/loss - 9)", {0: pytest.approx(1 / 3), 2: None, 4: -1}),
    ],
)
def test_a_formula_is_evaluated_where_its_rarest_metric_was_logged(cluster, trained, formula, expected):
    assert lines(cluster, formula) == [expected]


@pytest.mark.parametrize("formula", ["a +", "__import__('os')", "a.b(c)", "a if b else c", "2 * 3", "(" * 400 + "a"])
def test_anything_else_is_refused(cluster, trained, formula):
    assert cluster.api.get("/api/v1/lines/", {"runs": 1, "metric": formula}).status_code == 400


def test_any_metric_can_be_the_axis(cluster, trained):
    assert lines(cluster, "val/loss", axis="metrics.tokens") == [{100: 9, 300: 8}]
    assert lines(cluster, "train/loss", axis="metrics.tokens", start=200) == [{300: 6.5, 500: 5}]


def test_a_group_is_a_mean_with_a_band_and_no_run_counts_beyond_its_end(cluster):
    for values in ([1, 2, 3], [3, 6]):
        cluster.finished(metrics={"loss": values})
    (line,) = cluster.get("lines/", metric="loss", runs="-7:1.2")["results"]
    assert (line["run"], line["mean"], line["min"], line["max"]) == (-7, [2, 4, 3], [1, 2, 3], [3, 6, 3])


def test_a_resume_is_marked(cluster, trained):
    trained.exit(1)
    cluster.script(run=trained.id).log(**{"train/loss": {4: 1, 5: 1, 6: 1}})
    assert cluster.get("lines/", metric="train/loss", runs=1)["results"][0]["resumes"] == [4]
    assert [one["position"] for one in trained.series("train/loss")["resumes"]] == [4]


def test_legends_name_what_differs(cluster):
    for lr, seed in ((0.1, 1), (0.1, 2), (0.01, 1)):
        cluster.finished({"same": 1, "out": f"/data/a-long-folder-name/{lr}-{seed}", "opt": {"lr": lr}, "seed": seed})
    assert [one.label for one in legends.of_numbers([1, 2, 3])] == ["lr=0.1 seed=1", "lr=0.1 seed=2", "lr=0.01 seed=1"]


def test_panels_follow_the_filter_and_the_baseline_stays(cluster, browser):
    for lr in (1, 2, 3):
        cluster.finished({"lr": lr}, {"loss": lr / 4})
    page = browser.get("/runs/?filter=lr>2&baseline=1").text
    assert "lines/?runs=1,3" in page and 'From the baseline">+0.5<' in page
    assert "data-panels" not in browser.get("/runs/?layout=table").text
    for panels in ("[", '[{"type": "bar"}]', "[1]"):
        assert "A panel is" in browser.get("/runs/", {"panels": panels}).text


@pytest.mark.parametrize(
    "panel", [{"metrics": ["<a>"]}, {"type": "bar", "keys": ["<a>"]}, {"type": "parallel", "keys": ["p", "<a>"]}]
)
def test_a_chart_is_saved_as_svg_and_csv(cluster, browser, panel):
    for value in ("=x", "\x01&"):
        cluster.finished({"p": value}, {"<a>": [1, float("nan"), 0.25]})
    address = f"/runs/panel/?{urlencode({'panel': json.dumps({**panel, 'search': ''})})}"
    assert len(ElementTree.fromstring(browser.get(address).content).findall(".//{*}title")) >= 2
    text = downloaded(browser.get(f"{address}&format=csv")).decode()
    assert "0.25" in text and ",=x" not in text


def test_a_view_is_private_or_the_projects(cluster, browser):
    cluster.finished()
    member = browser_of(cluster.add_user("member", default="member"))
    browser.post("/runs/views/", {"name": "Secret plan", "query": "?q=a"})
    for query in ("?q=old", "?q=b&page=3"):
        browser.post("/runs/views/", {"name": "Ours", "project": "default", "query": query})
    assert "Secret plan" not in member.get("/runs/").text and member.get("/runs/views/1/").status_code == 404
    assert member.get("/runs/views/2/").url == "/runs/?q=b&view=2"
    assert member.post("/runs/views/", {"name": "Ours", "project": "default"}).status_code == 409
