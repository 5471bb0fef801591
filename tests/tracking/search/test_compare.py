"""The Compare page."""

import math
import re

import pytest

from pooldeck_server.tracking.search.digits import format_distinctly
from tests.support.pages import page_text


def test_a_comparison_lists_only_what_differs(cluster, browser):
    for lr, torch in ((1e-3, "2.1"), (1e-2, "2.2")):
        packages = {"torch": torch, "numpy": "2"}
        cluster.finished({"lr": lr, "depth": 3, "amp": lr > 0.005 or 1}, provenance={"packages": packages})
    page = browser.get("/runs/compare/differences/?runs=1,2").text
    assert re.findall(r'<th><span class="clipped" title="([^"]+)"', page) == ["amp", "lr", "torch"]
    assert page.count("1 more is the same") == 2


def test_a_hundred_runs_are_compared_and_one_more_is_refused(cluster, browser):
    numbers = [str(cluster.finished({"lr": number / 100}, {"acc": number / 2}).number) for number in range(100)]
    assert browser.get("/runs/compare/scatter/", {"runs": ",".join(numbers)}).text.count("swatch dot") == 100
    assert "1 to 100 runs" in browser.get("/runs/compare/", {"runs": ",".join([*numbers, "101"])}).text


def test_differences_has_every_metric_with_the_digits_that_tell_runs_apart(cluster, browser):
    for value in (0.99996, 0.99995):
        cluster.finished(metrics={f"m{index:03}": value for index in range(130)})
    assert page_text(browser.get("/runs/compare/differences/?runs=1,2")).count("0.99996 0.99995") == 130
    assert "0.99995" in page_text(browser.get("/runs/"))


def test_a_sampled_parameter_is_rounded_in_the_table_and_whole_in_its_title(cluster, browser):
    for lr in (0.002367335138224112, 0.0001234567):
        cluster.finished({"lr": lr})
    page = browser.get("/runs/").text
    assert 'title="0.002367335138224112">≈0.0023673<' in page
    assert 'title="0.0001234567">0.0001234567<' in page


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([0.5, 0.5, 0.25, None, math.inf], [0.5, 0.5, 0.25, None, math.inf]),
        ([0.123451, 0.123452, 0.9], ["0.123451", "0.123452", 0.9]),
        ([1234567.1, 1234567.2], ["1,234,567.1", "1,234,567.2"]),
        ([0.1 + 0.2, 0.3], ["0.30000000000000004", "0.29999999999999999"]),
    ],
)
def test_only_figures_that_look_alike_get_more_digits(values, shown):
    assert format_distinctly(values) == shown


def test_a_comparison_goes_on_without_a_run_that_has_gone(cluster, browser):
    for _ in range(3):
        cluster.finished({"lr": 1}, {"loss": 1.0})
    cluster.api.delete("/api/v1/runs/2/")
    for tab in ("", "differences/", "scatter/", "media/"):
        assert "Compare 2 runs Show in the table Run 2 is left out" in page_text(
            browser.get(f"/runs/compare/{tab}?runs=1,2,3")
        )
    answer = cluster.get("series/", name="loss", runs="1,2,3")
    assert ([one["run"] for one in answer["results"]], answer["missing"]) == ([1, 3], ["2"])
    assert browser.get("/runs/compare/?runs=2").status_code == 404
