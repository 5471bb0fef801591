import csv
import io

import numpy as np
import pytest

from pooldeck.protocol.batch import Batch
from pooldeck_server.tracking.media import heat_maps, table_cache
from tests.support import media
from tests.support.cluster import downloaded

COLUMNS = ["id", 'say "x"', "score", "ok"]
BEFORE = [[1, "Paris", 0.5, True], [2, "=1+1", float("nan"), False], [3, "<i>é</i>", 10, True], [3, None, 9, None]]
AFTER = [[3.0, "<i>é</i>", 10.0, True], [1.0, "Lyon", 0.5, True], [4.0, "", -1.0, False]]


@pytest.fixture
def rows(cluster):
    run = cluster.script()
    media.log_table(run, "eval", COLUMNS, BEFORE), media.log_table(run, "eval", COLUMNS, AFTER, step=5)
    return lambda runs="1:0", **query: cluster.get("tables/", name="eval", runs=runs, **query)["rows"]


def test_a_table_is_sorted_filtered_and_paged(rows):
    assert rows()[:2] == [BEFORE[0], [2, "=1+1", "NaN", False]]
    assert [row[2] for row in rows(sort="-score")] == [10, 9, 0.5, "NaN"]
    assert [row[2] for row in rows(sort="score", offset=1, limit=2)] == [9, 10]
    for text, ids in {
        "score > 1": [3, 3],
        "not score > 1": [1, 2],
        "score = nan": [2],
        """'say "x"' ~ PAR or ok = False""": [1, 2],
        "ID not in (1, 3)": [2],
        "not has ok": [3],
    }.items():
        assert [row[0] for row in rows(filter=text)] == ids, text
    assert [row[0] for row in rows(q="É")] == [3]


def test_tables_are_joined_by_a_key(rows):
    joined = rows("1:0,1", key="id")
    assert [row[0] for row in joined] == [[1, 1], [2, None], [3, 3], [3, None], [None, 4]]
    assert [row[0][0] for row in rows("1:0,1", key="id", only_differing=True)] == [1, 2, 3, None]
    assert [row[1] for row in rows("1:0,1", key="id", filter="score@2 < 1", sort="score@2")] == [
        [None, ""],
        ["Paris", "Lyon"],
    ]


def test_the_page_marks_what_differs_and_keeps_cells_as_text(rows, browser):
    page = browser.get("/runs/tables/?name=eval&runs=1:0&runs=1:5&filter=id%3D1").text
    assert page.count("Differs: ") == 1 and "Join by id" in page
    assert "&lt;i&gt;é" in browser.get("/runs/tables/?name=eval&runs=1").text
    assert "the columns are id" in browser.get("/runs/tables/?name=eval&runs=1&filter=nope>1").text


def test_csv_has_every_row_and_no_formula(rows, cluster):
    text = downloaded(cluster.api.get("/api/v1/tables/?name=eval&runs=1:0&format=csv&limit=1")).decode()
    assert [row[1] for row in csv.reader(io.StringIO(text))] == ['say "x"', "Paris", "'=1+1", "<i>é</i>", ""]


@pytest.mark.parametrize("query", ["runs=1&sort=nope", "runs=1&filter=score>a", "runs=1,1&key=nope", "runs=x:y"])
def test_a_bad_query_is_refused(rows, cluster, query):
    assert cluster.api.get(f"/api/v1/tables/?name=eval&{query}").status_code == 400


def test_an_empty_table_is_empty_and_a_damaged_one_says_so(cluster):
    run = cluster.script()
    media.log_table(run, "empty", ["a"], [])
    assert cluster.get("tables/", name="empty", runs=1)["count"] == 0
    run.upload("x.jsonl", b"[[1],", kind="media")
    media.log(run, "broken", "table", file="x.jsonl", columns=["a"], types=["text"], row_count=1)
    assert "damaged" in cluster.api.get("/api/v1/tables/?name=broken&runs=1").json()["detail"]


def test_copies_of_tables_do_not_stay(rows, cluster):
    rows()
    assert list(table_cache.folder().glob("*.parquet"))
    table_cache.evict_unused.queue(), cluster.tick(7200), cluster.work()
    assert not list(table_cache.folder().glob("*.parquet"))


def test_an_unknown_kind_is_kept_and_holds_back_no_other(cluster):
    run = cluster.script()
    text = {"name": "a", "kind": "text", "step": 1, "time_ms": 0, "content": {"text": "hi"}}
    run.send(Batch(media=[{**text, "kind": "mesh"}, text, text]))
    assert [one["kind"] for one in cluster.get("runs/1/media/")["results"]] == ["text", "text"]
    assert run.attempt.backlog.count == 1


def test_the_slider_reaches_each_record_and_markdown_stays_harmless(cluster, browser):
    run, other = cluster.script(), cluster.script()
    for step, text in ((1, "first"), (1, "again"), (9, "**b** <script>x</script> [l](javascript:x) ![i](http://e/i)")):
        media.log(run, "t", "text", step, text=text, is_markdown=True)
    media.log(other, "t", "text", 5, text="other")
    pages = [browser.get(f"/media/?runs=1,2&name=t&kind=text&index={index}").text for index in range(4)]
    assert "first" in pages[0] and "None by this step" in pages[0] and "again" in pages[1]
    assert "other" in pages[2] and "From step 1" in pages[2] and "<strong>b" in pages[3]
    assert not any(harm in pages[3] for harm in ("<script", "<img", 'href="javascript'))


def test_histograms_keep_their_mass_on_shared_bins():
    contents = [
        {"counts": [1, 3], "edges": [0, 2]},
        {"counts": [1, 3], "edges": [0, 1, 4]},
        {"counts": [5], "edges": [2.5] * 2},
    ]
    shares = heat_maps.shares_between(contents, np.arange(5.0))
    assert shares == pytest.approx(np.array([[0.25, 0.75, 0, 0], [0.25] * 4, [0, 0, 1, 0]]))
