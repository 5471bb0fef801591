"""Filtering, sorting, grouping and exporting runs."""

import csv
import io
import json
import math
import re

import pytest
from pytest_django.asserts import assertNotContains

from tests.support.cluster import api_of, browser_of, downloaded


@pytest.fixture
def runs(cluster):
    adam = {"lr": 0.001, "opt": {"name": "adam"}, "amp": True, "seed": 2**63 + 1, "version": "1.10"}
    cluster.finished(adam, {"val/acc": [0.5, 0.99, 0.95], "lr": 5.0}, tags=["best", "paper"], name="Warm Start")
    sgd = {"lr": 0.1, "opt": {"name": "sgd"}, "amp": False, "seed": 2**63, "version": "1.1"}
    cluster.finished(sgd, {"val/acc": 0.92, "my loss": 1.0}, flow="vit", tags=["paper"], notes="diverged twice")
    cluster.finished({"lr": "1e-4", "opt": {"name": "adam"}, "clip": None}, {"val/acc": math.nan})
    cluster.add_node()
    cluster.running(by=cluster.add_user("ada", default="member"), flow="pooled").log(lr={0: 0.002})


def numbers(cluster, **query):
    return [run["number"] for run in cluster.get("runs/", **query)["results"]]


FILTERS = {
    "lr < 0.01 and val/acc > 0.9": [1],
    "lr<0.01": [4, 3, 1],
    "params.lr < 0.01": [3, 1],
    "metrics.lr > 1": [1],
    "lr > 1": [],
    'lr = "0.001"': [1],
    "lr in (0.1, 0.0001)": [3, 2],
    "lr != 0.1": [4, 3, 1],
    "not (opt.name = adam or opt.name == 'sgd')": [4],
    "opt.name not in (adam)": [2],
    "not opt.name in (adam)": [4, 2],
    "val/acc not in (0.92, 0.95)": [3],
    "tag not in (best, x)": [4, 3, 2],
    "opt.name != adam": [2],
    "opt.name ~ DA AND opt.name !~ x": [3, 1],
    "amp = True": [1],
    "clip = None": [3],
    "has clip or not has params.lr": [4, 3],
    "has val/acc": [3, 2, 1],
    "seed = 9223372036854775808": [2],
    "version = '1.10'": [1],
    "max(val/acc) > 0.98 and min(val/acc) = 0.5 and count(val/acc) = 3": [1],
    "val/acc = nan": [3],
    "val/acc != 0.92": [3, 1],
    "val/acc < inf": [2, 1],
    "`my loss` = 1 and metrics.'my loss' = 1 and “my loss” = 1": [2],
    "tag = paper and tag != best": [2],
    "not has tag": [4, 3],
    "state = RUNNING and owner = ADA and pool = lab": [4],
    "pool != lab": [3, 2, 1],
    "flow in (vit, pooled)": [4, 2],
    "name ~ warm or notes contains diverged": [2, 1],
    "created > -1h and created < 2999-01-01": [4, 3, 2, 1],
    "created <= 2020-01-01 or ended > 2999-01-01T10:00": [],
    "duration = 1s and number >= 2 and disk < 1MB": [3, 2],
    "\ufeff lr = 0.1\r\n": [2],
}


def test_filters(cluster, runs):
    assert {text: numbers(cluster, filter=text) for text in FILTERS} == FILTERS


def test_the_other_parameters_of_the_filter(cluster, runs):
    today = cluster.now.date().isoformat()
    assert [numbers(cluster, q=words) for words in ("START warm", "paper vit", "twice", "#3")] == [[1], [2], [2], [3]]
    assert numbers(cluster, tag="paper", flow="train", since=today, until="2999-12-31") == [1]
    assert numbers(cluster, until="2020-01-01") == []


@pytest.mark.parametrize(
    ("text", "position", "words"),
    [
        ("lr < 1 and val/acc > high", 21, "compared with a number"),
        ("params.lr < fast", 12, "needs a number"),
        ("state = done", 8, "one of queued"),
        ("created > yesterday", 10, "expected a date"),
        ("duration > long", 11, "such as 90s"),
        ("flow > 3", 0, "params.flow"),
    ],
)
def test_a_value_of_the_wrong_kind_is_pointed_at(cluster, runs, text, position, words):
    answer = cluster.api.get("/api/v1/runs/", {"filter": text})
    assert (answer.status_code, answer.json()["position"], words in answer.json()["detail"]) == (400, position, True)
    assert (
        f"<mark>{text[position:].replace('>', '&gt;')}"
        in browser_of(cluster.admin).get("/runs/", {"filter": text}).text
    )


def test_a_name_that_no_run_has_gets_a_guess_but_not_from_another_project(cluster, runs):
    assert cluster.get("runs/", filter="val/ac > 0")["warnings"] == [
        "No run has a parameter or metric named 'val/ac'. Did you mean 'val/acc'?"
    ]
    outsider = api_of(cluster.add_user("far", other="admin"))
    assertNotContains(outsider.get("/api/v1/runs/?filter=val/ac>0"), "val/acc")
    assert outsider.get("/api/v1/names/").json() == {"params": [], "metrics": []}


def test_sorting_puts_runs_without_a_value_last_either_way(cluster, runs):
    orders = {
        "val/acc": [2, 1, 4, 3],
        "-val/acc": [1, 2, 4, 3],
        "min(val/acc)": [1, 2, 4, 3],
        "lr": [3, 1, 4, 2],
        "-params.opt.name": [2, 3, 1, 4],
        "flow": [4, 3, 1, 2],
        "number": [1, 2, 3, 4],
    }
    assert {sort: numbers(cluster, sort=sort) for sort in orders} == orders


def test_page_api_and_export_find_the_same_runs_in_the_same_order(cluster, runs):
    query = {"filter": "val/acc > 0.9", "sort": "val/acc"}
    page = browser_of(cluster.admin).get("/runs/", query).text
    exported = json.loads(downloaded(cluster.api.get("/api/v1/runs/export/", {**query, "format": "json"})))
    assert re.findall(r'<tr id="run-(\d+)"', page) == ["2", "1"]
    assert exported["results"] == cluster.get("runs/", **query)["results"]


def test_groups_count_average_and_lead_to_their_runs(cluster, runs):
    groups = cluster.get("runs/groups/", group="opt.name", column="val/acc")["results"]
    assert [(one["value"], one["count"], one["means"]["metrics.val/acc"]) for one in groups] == [
        (None, 1, None),
        ("adam", 2, 0.95),
        ("sgd", 1, 0.92),
    ]
    for key in ("opt.name", "tag", "lr", "pool", "amp", "clip", "name", "seed", "version"):
        for group in cluster.get("runs/groups/", group=key)["results"]:
            assert len(numbers(cluster, filter=group["filter"])) == group["count"], group
    assert "cannot be grouped" in cluster.api.get("/api/v1/runs/groups/?group=created").json()["detail"]


def test_a_csv_has_every_value_and_no_formula(cluster):
    params = {"=name": '=HYPERLINK("x")', "offset": -1.5, "minus": " -2+3", "layers": [1, 2], "說明": "a,\n'b"}
    cluster.finished(params, {"loss": -math.inf}, name="@home", flow="+flow", tags=["=a", "b"])
    (row,) = csv.DictReader(
        io.StringIO(downloaded(cluster.api.get("/api/v1/runs/export/", HTTP_ACCEPT="text/csv")).decode())
    )
    assert [row[key] for key in ("name", "flow", "tags", "metrics.loss")] == ["'@home", "'+flow", "'=a, b", "-inf"]
    assert [row[f"params.{name}"] for name in params] == ['\'=HYPERLINK("x")', "-1.5", "' -2+3", "[1, 2]", "a,\n'b"]
    chosen = downloaded(cluster.api.get("/api/v1/runs/export/?column=count(loss)")).decode().splitlines()
    assert (chosen[0].endswith("size_bytes,count(metrics.loss)"), chosen[1].endswith(",1")) == (True, True)


def test_only_ascii_letters_spell_a_statistic_or_a_unit(cluster, runs):
    """Python's case-insensitive matching would take these letters for a capital i and a small s."""
    assert "No run has" in cluster.get("runs/", sort="M\u0130N(val/acc)")["warnings"][0]
    assert cluster.api.get("/api/v1/runs/", {"filter": "duration > 5\u017f"}).json()["code"] == "bad_filter"


@pytest.mark.parametrize(
    "odd", ["\0", "\ud7ff", "1e999", "9" * 400, "-", "min()", "params.", "%", "0001-01-01", "9999-12-31"], ids=ascii
)
def test_odd_queries_never_give_a_server_error(cluster, runs, odd):
    browser, fields = browser_of(cluster.admin), ("lr", "count(lr)", "number", "created", "duration", "disk", "tag")
    queries = [{key: odd} for key in ("filter", "sort", "column", "group", "since", "until", "tag", "limit")]
    queries += [{"filter": f"{field} {sign} {odd}"} for field in fields for sign in "=>"]
    for query in queries:
        for path in ("/runs/", "/api/v1/runs/"):
            assert browser.get(path, query).status_code < 500, (path, query)
    for path in ("compare/", "compare/scatter/", "1/charts/", "1/files/", "1/media/", "1/code/"):
        query = dict.fromkeys(("q", "x", "y", "group", "folder", "start", "page"), odd)
        assert browser.get(f"/runs/{path}", {**query, "runs": "1,2,3"}).status_code < 500, path
    assert browser.get("/runs/compare/", {"runs": odd}).status_code in (400, 404)
