import itertools
from datetime import UTC, datetime

import pytest

from pooldeck import cron
from pooldeck_server.automation.schedules.models import Tick
from pooldeck_server.team.accounts.models import User
from pooldeck_server.team.alerts.models import Alert
from tests.support.cluster import FakeRun, api_of

HOUR = 3600


@pytest.fixture(autouse=True)
def node(cluster, settings):
    settings.LOST_AFTER_SECONDS = 10**7
    return cluster.add_node()


def add(cluster, api=None, name="nightly", **fields):
    answer = (api or cluster.api).post("/api/v1/schedules/", {"name": name, "job": {"command": ["true"]}, **fields})
    assert answer.status_code == 201, answer.content


def after(cluster, seconds=1):
    cluster.tick(seconds), cluster.work(), cluster.tick(1), cluster.work()
    return list(Tick.objects.order_by("pk").values_list("outcome", flat=True))


def end_last_run(cluster):
    run = FakeRun(cluster, Tick.objects.exclude(run=None).latest("pk").run_id)
    run.start(), run.exit()


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", (2027, 3, 27, 12), ["28 01:00", "29 00:30"]),
        ("30 2 * * *", (2027, 10, 30, 12), ["31 00:30", "01 01:30"]),
        ("30 2 * * *", (2027, 10, 31, 1, 10), ["01 01:30", "02 01:30"]),
        ("@hourly", (2027, 10, 30, 23, 30), ["31 00:00", "31 01:00"]),
    ],
)
def test_a_change_of_daylight_time_neither_drops_nor_doubles_a_daily_run(expression, start, expected):
    times = cron.times_after(expression, "Europe/Paris", datetime(*start, tzinfo=UTC))
    assert [f"{time:%d %H:%M}" for time in itertools.islice(times, 2)] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"cron": "61 * * * *"},
        {"cron": "0 0 30 2 *"},
        {"cron": "@daily", "timezone": "../x"},
        {},
        {"after_flows": ["true"]},
    ],
)
def test_a_bad_schedule_is_refused(cluster, fields):
    assert cluster.api.post("/api/v1/schedules/", {"job": {"command": ["true"]}, **fields}).status_code == 400


def test_downtime_gives_one_run_and_a_busy_schedule_skips(cluster, browser):
    add(cluster, cron="@hourly")
    assert after(cluster, 10 * HOUR) == ["started"]
    assert after(cluster, HOUR) == ["started", "skipped"]
    end_last_run(cluster)
    assert after(cluster, HOUR) == ["started", "skipped", "started"]
    assert "Run 1 was still going" in browser.get("/flows/schedules/1/").text


def test_a_paused_schedule_starts_nothing(cluster):
    add(cluster, cron="@hourly")
    cluster.api.post("/api/v1/schedules/1/pause/")
    assert after(cluster, 2 * HOUR) == []


def test_it_runs_after_all_its_flows_and_waits_for_its_last_run(cluster):
    add(cluster, after_flows=["a", "b"])
    cluster.finished(flow="a"), cluster.script(flow="b").exit(1)
    assert after(cluster) == ["waiting"]
    cluster.finished(flow="b")
    assert after(cluster).count("started") == 1
    cluster.finished(flow="b"), cluster.finished(flow="a")
    assert after(cluster).count("started") == 1
    end_last_run(cluster)
    assert after(cluster).count("started") == 2


def test_schedules_that_follow_each_other_stop(cluster):
    add(cluster, name="a", after_flows=["b"]), add(cluster, name="b", after_flows=["a"])
    cluster.finished(flow="b")
    for _ in range(2):
        after(cluster), end_last_run(cluster)
    assert after(cluster) == ["started", "started", "skipped"]


def test_it_has_its_owners_rights_of_the_moment_and_alerts_when_it_fails(cluster):
    add(cluster, api_of(cluster.add_user("ada", default="member")), cron="@hourly")
    cluster.api.post("/api/v1/alert-recipients/", {"address": "http://127.0.0.1:1/"})
    User.objects.filter(username="ada").update(is_active=False)
    cluster.tick(HOUR), cluster.work()
    assert Tick.objects.get().outcome == "failed" and "ada is deactivated" in Alert.objects.get().text


def test_it_can_start_a_sweep(cluster):
    config = {"program": "t.py", "method": "grid", "parameters": {"x": {"values": [1, 2]}}}
    assert cluster.api.post("/api/v1/schedules/", {"cron": "@daily", "sweep": {"config": config}}).status_code == 201
    assert after(cluster, 24 * HOUR) == ["started"] and cluster.get("runs/", filter="parent = 1")["count"] == 2
