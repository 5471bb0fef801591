"""The metrics of a wide run are stored in packs. Every view must show them as it shows any other metric."""

import math
import random
import uuid
from array import array

import numpy as np
import pytest
from django.db import connection, transaction
from django.db.models import Sum
from django.db.models.functions import Length
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from pooldeck.protocol import limits
from pooldeck.protocol.batch import Batch, Rows
from pooldeck.protocol.ranked import with_rank
from pooldeck_server.core.background import slices
from pooldeck_server.tracking.series import buckets, journal, points, reordering, sealing, selectors
from pooldeck_server.tracking.series.models import Chunk, MetricSummary, NameList, Pack, PackBlock, Series, Stream
from pooldeck_server.tracking.series.packs import blocks, compaction, contents, names, writing
from tests.support.cluster import browser_of
from tests.tracking.series.test_resumes_and_ranks import exported, launch, line


def rows_of(*calls):
    """Make a batch from (step, {name: value}) pairs. A call's time is its step, in seconds."""
    rows = Rows(joined_names="\0".join(name for _, metrics in calls for name in metrics).encode())
    for step, metrics in calls:
        rows.append(step, 1000 * abs(step), array("d", metrics.values()))
    return Batch(rows=rows)


def layers(count, value=0.5):
    return {f"layer/{number}": value for number in range(count)}


@pytest.fixture
def small_packs(monkeypatch):
    """Give a run's first two names rows of their own, and put the others in packs of three."""
    for module, name, value in [
        (names, "FIRST_NAMES", 2),
        (names, "PACK_NAMES", 3),
        (writing, "UNPACKED_NAMES", 3),
        (points, "CARD_METRICS", 0),
        (compaction, "COUNT_AT_STEPS", 2),
        (compaction, "SEAL_AT_STEPS", 3),
        (compaction, "POINTS_AT_ONCE", 20),
        (contents, "RECOUNTED_POINTS", 10),
        (sealing, "CHUNK_POINTS", 4),
    ]:
        monkeypatch.setattr(module, name, value)


def wide_script(cluster, **opening):
    """Start a script whose further names will be packed."""
    script = cluster.script(**opening)
    script.log(first={0: 0.0}, second={0: 0.0})
    return script


def compact(script):
    compaction.compact.queue(run=script.number)
    script.cluster.work()


@given(
    st.lists(st.tuples(st.integers(0, 499), st.integers(-(2**53), 2**53), st.integers(0, 3), st.floats()), min_size=1),
    st.booleans(),
    st.booleans(),
)
def test_a_block_keeps_every_bit(listed, as_table, compress):
    if as_table:
        listed = [(slot, *rest) for slot in {row[0] for row in listed} for _, *rest in listed]
    logged = blocks.joined([np.array(listed, journal.ROW)])
    _, slots, data = blocks.encode(logged, compress).values()
    assert blocks.decode(slots, data).tobytes() == logged.tobytes()
    one = logged["series"][-1:]
    assert blocks.decode(slots, data, one).tobytes() == logged[logged["series"] == one].tobytes()


def random_steps(rng, is_regular):
    steps = [rng.randrange(12)]
    for _ in range(rng.choice([0, 1, 5, 14])):
        steps.append(steps[-1] + rng.choice([1, 1, 2] if is_regular else [1] * 6 + [0, 4, -3]))
    return steps


def random_batches(cluster, rng):
    """Return a queue of batches for each rank of some launches. `a` and `b` have rows, and their twins are packed."""
    run, queues, is_regular = str(uuid.uuid4()), [], rng.random() < 0.6
    for index in range(rng.randint(1, 3)):
        count, shares_stream, steps = rng.choice([1, 1, 2, 3]), rng.random() < 0.3, random_steps(rng, is_regular)
        scripts = launch(cluster, run, 1000 - 100 * index, 1 if shares_stream else count)
        for rank in range(count):
            calls = []
            for step in steps[: rng.randint(max(1, len(steps) - 2), len(steps))]:
                logged = {name: rng.choice([rng.uniform(-9, 9)] * 12 + [math.nan, math.inf]) for name in "ab"}
                if calls and rng.random() < 0.3:
                    del logged["b"]
                logged |= {f"{name}{twin}": value for twin in "12" for name, value in logged.items()}
                calls.append((step, {with_rank(name, rank * shares_stream): one for name, one in logged.items()}))
            size, script = rng.choice([1, 1, 4]), scripts[0 if shares_stream else rank]
            queues.append([(script, rows_of(*calls[at : at + size])) for at in range(0, len(calls), size)])
    return queues


def check_twins(run):
    summary, streams = selectors.summaries([run])[run.pk], selectors.streams(run)
    for name in "ab":
        chart = buckets.read(streams, buckets.Query(name))
        for twin in (f"{name}1", f"{name}2"):
            assert summary[twin] == pytest.approx(summary[name])
        assert buckets.read(streams, buckets.Query(twin)) == chart | {"name": twin}


def check_random_run(cluster, seed):
    rng = random.Random(seed)
    queues, in_turn = random_batches(cluster, rng), rng.random() < 0.5
    while queues := [queue for queue in queues if queue]:
        script, batch = rng.choice(queues[: 2 if in_turn else None]).pop(0)
        script.send(batch)
        if rng.random() < 0.4:
            # The run is live again for the job, which then leaves the newest points loose.
            script.row.attempts.update(silent=False, ended_at=None)
            compact(script)
        if rng.random() < 0.3:
            check_twins(script.row)
    check_twins(script.row)
    script.row.attempts.update(ended_at=cluster.now)
    compact(script)
    check_twins(script.row)
    assert set(MetricSummary.objects.values_list("name", flat=True)) == {"a", "b"}
    assert not PackBlock.objects.filter(is_loose=True).exists()


@pytest.mark.parametrize("seed", range(6))
def test_with_any_ranks_and_resumes_a_packed_metric_equals_its_twin_with_rows(cluster, small_packs, seed):
    check_random_run(cluster, seed)


def test_all_views_agree_while_points_are_loose_counted_and_sealed(cluster, small_packs):
    script, stages = wide_script(cluster), []
    for step in range(5):
        script.send(rows_of((step, {"x": step / 4, "y": 1.0})))
        compact(script)
        assert line(script, "x") == [past / 4 for past in range(step + 1)]
        stages.append(sorted(PackBlock.objects.values_list("is_loose", "count")))
    assert stages == [[(True, 2)], [(False, 4)], [(False, 4), (True, 2)], [(False, 4), (False, 4)], [(True, 2)]]
    script.exit()
    cluster.work()
    sizes = (model.objects.aggregate(size=Sum(Length("data")))["size"] for model in (Chunk, PackBlock))
    assert script.shown["size_bytes"] == sum(sizes)
    assert script.attempt.stream.next_step == 5


def test_a_live_run_is_compacted_when_it_has_many_points_or_after_a_while(cluster, small_packs):
    script = wide_script(cluster)
    loose = PackBlock.objects.filter(is_loose=True)
    script.send(rows_of((0, layers(3)), (1, layers(3))))
    cluster.work()
    assert not loose.exists()
    script.send(rows_of((2, layers(1)))), script.send(rows_of((3, layers(1))))
    cluster.work()
    assert loose.count() == 2
    cluster.now += 2 * compaction.LOOK_EVERY
    cluster.work()
    assert not loose.exists()


def test_ranks_and_resumes_that_go_on_need_no_recount(cluster, small_packs, monkeypatch):
    run = str(uuid.uuid4())
    older = wide_script(cluster, run=run, age_seconds=100)
    older.send(rows_of(*((step, {"x": 9.0, "first": 0.0}) for step in range(4))))
    older.exit(1)
    ranks = [cluster.script(run=run, rank=rank, ranks=2, age_seconds=10) for rank in range(2)]
    for step in range(2, 12):
        for rank, script in enumerate(ranks):
            script.send(rows_of((step, {"x": float(rank), "first": 0.0})))
            if step > 3:
                monkeypatch.setattr(contents.Contents, "_recount", None)
            if step == 3 or (step > 3 and not rank):
                compact(script)
    assert line(older, "x") == [9, 9, *[0.5] * 10]


def test_a_packed_metric_alone_can_show_that_a_resume_trains_again(cluster, small_packs):
    run = str(uuid.uuid4())
    first = wide_script(cluster, run=run, age_seconds=100)
    first.log(acc={0: 0.1, 1: 0.6, 2: 0.5}, loss={0: 1.0, 1: 1.0, 2: 1.0}, first={1: 1.0, 2: 2.0})
    first.exit(1)
    second = cluster.script(run=run, age_seconds=10)
    second.log(acc={1: 0.7}, first={1: 7.0})
    assert (line(first, "acc"), line(first, "first")) == ([0.1, 0.6, 0.5, 0.7], [0, 1, 2, 7])
    second.log(loss={1: 2.0, 2: 2.0})
    second.exit()
    cluster.work()
    assert (line(first, "acc"), line(first, "first")) == ([0.1, 0.7], [0, 7])
    assert exported(cluster, first.number, "acc", attempt=1) == [(0, 0.1), (1, 0.6), (2, 0.5)]


@pytest.mark.parametrize("is_compacted", [False, True])
def test_runs_are_found_and_sorted_together_however_they_store_a_metric(cluster, small_packs, is_compacted):
    for value, is_packed in ((0.3, True), (0.2, False), (0.1, True), (math.nan, True), (math.nan, False)):
        script = wide_script(cluster) if is_packed else cluster.script()
        script.log(
            **{f"before{value}": {0: 0.0}, "acc": {0: value}, 'only "é"': {0: 1.0}}
            if is_packed
            else {"acc": {0: value}}
        )
        script.exit()
    if is_compacted:
        cluster.work()

    def found(**query):
        answer = cluster.get("runs/", **query)
        assert not answer.get("warnings")
        return [run["number"] for run in answer["results"]]

    assert (found(sort="acc"), found(sort="-max(acc)")) == ([3, 2, 1, 5, 4], [1, 2, 3, 5, 4])
    for condition, numbers in {
        "acc > 0.15": [2, 1],
        "acc = nan": [5, 4],
        "acc != 0.2": [5, 4, 3, 1],
        "acc != nan": [3, 2, 1],
        "min(acc) in (0.1, 0.2)": [3, 2],
        "has acc": [5, 4, 3, 2, 1],
        'count(acc) = 1 and has `only "é"`': [4, 3, 1],
    }.items():
        assert found(filter=condition) == numbers, condition
    compared = cluster.get("series/", name="acc", runs="1,2,3")["results"]
    assert {one["run"]: one["last"] for one in compared} == {1: [0.3], 2: [0.2], 3: [0.1]}
    assert 'only "é"' in str(cluster.get("names/", q='Y "é'))
    cluster.finished({"acc": 0.25}), cluster.finished({"acc": "text"})
    assert found(sort="acc") == [3, 2, 6, 1, 7, 5, 4]


def test_a_wide_step_writes_no_row_for_each_name_and_runs_share_their_lists(cluster):
    for cut in (1, 3):
        script = cluster.script()
        items = list(layers(5000).items())
        calls = [(0, dict(items[start : start + 500])) for start in range(0, len(items), 500)]
        script.send(rows_of(*calls[:cut])), script.send(rows_of(*calls[cut:]))
    with CaptureQueriesContext(connection) as queries:
        script.send(rows_of((1, layers(5000, 1.5))))
    assert len(queries) < 30
    counts = [model.objects.count() for model in (Series, MetricSummary, Pack, NameList)]
    assert counts == [200, 200, 20, 10]
    summary = script.shown["summary"]
    assert (list(summary), script.shown["metric_count"]) == (list(layers(5000)), 5000)
    assert {tuple(one.values()) for one in summary.values()} == {(1.5, 0.5, 1.5, 1.0, 2)}
    assert selectors.metric_names_of(script.attempt) == list(layers(5000))


def test_packed_names_past_the_limit_are_dropped_and_counted(cluster, small_packs, monkeypatch):
    monkeypatch.setattr(limits, "METRIC_NAMES", 6)
    script = cluster.script()
    script.send(rows_of((0, layers(8)), (1, layers(9))))
    assert (list(script.shown["summary"]), script.shown["metric_count"]) == (list(layers(6)), 6)
    assert script.shown["tasks"][0]["attempts"][0]["delivery"]["dropped_records"] == 5


def test_names_that_were_rolled_back_leave_no_trace(cluster, small_packs):
    script = wide_script(cluster)
    script.log(x={0: 1.0})
    with transaction.atomic():
        script.log(lost={0: 9.0})
        transaction.set_rollback(True)
    script.seq -= 1
    script.log(y={0: 2.0}, lost={0: 3.0})
    assert [script.shown["summary"][name]["last"] for name in ("x", "y", "lost")] == [1, 2, 3]


def test_a_batch_or_a_regrouping_during_a_compaction_is_not_lost(cluster, small_packs, monkeypatch):
    script = wide_script(cluster)
    script.log(x={0: 1.0, 1: 2.0})
    commit, interruptions = slices.Slice.commit, [lambda: script.log(x={3: 4.0}), lambda: restored(script)]

    def restored(script):
        script.log(x={2: 3.0})
        stream = script.attempt.stream
        for step in reordering.steps(stream.attempt):
            step(stream)
        stream.save()

    def interrupted(job):
        if interruptions and job.row.kind == compaction.compact.kind:
            interruptions.pop(0)()
        return commit(job)

    monkeypatch.setattr(slices.Slice, "commit", interrupted)
    script.exit()
    cluster.work()
    assert (line(script, "x"), interruptions) == ([1, 2, 3, 4], [])


def test_sealed_points_that_were_stored_late_go_back_to_their_place(cluster, small_packs):
    script = wide_script(cluster)
    for steps in ((0, 2), (4, 6), (2, 4)):
        script.log(x={step: float(step) for step in range(*steps)})
    script.exit()
    cluster.work()
    assert line(script, "x") == [0, 1, 4, 5, 2, 3]
    stream = Stream.objects.get()
    for step in reordering.steps(stream.attempt):
        step(stream)
    stream.save()
    assert line(script, "x") == [0, 1, 2, 3, 4, 5]
    cluster.work()
    assert line(script, "x") == [0, 1, 2, 3, 4, 5]


def test_a_packed_loss_that_becomes_nan_is_a_finding(cluster, small_packs):
    script = wide_script(cluster)
    script.send(rows_of((6, {"val/loss": 1.0}), (7, {"norm": math.inf, "val/loss": math.nan})))
    assert script.row.findings.get().message.startswith("val/loss became NaN at step 7;")


def test_the_runs_page_offers_exactly_the_packed_names_of_its_runs(cluster, small_packs, browser):
    def offered(viewer=browser, **query):
        workspace = viewer.get("/runs/", query).context["workspace"]
        return list(workspace["chart_page"]), workspace["axis_names"][0]

    script = wide_script(cluster)
    script.log(layer10={0: 1.0}, layer2={0: 1.0})
    assert offered() == offered() == (["first", "layer2", "layer10", "second"], "first")
    script.log(Tokens={0: 1.0})
    assert offered() == (["first", "layer2", "layer10", "second", "Tokens"], "Tokens")
    cluster.add_user("owner", other="member")
    wide_script(cluster, project="other").log(layer3={0: 1.0})
    assert offered(charts="LAYER") == (["layer2", "layer3", "layer10"], "Tokens")
    member = browser_of(cluster.add_user("member", default="member"))
    assert offered(member, charts="layer") == (["layer2", "layer10"], "Tokens")
