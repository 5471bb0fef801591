import random
import time

import pytest

from pooldeck_server.integrations.mlflow.views import ROUTES
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.team.alerts.models import Alert
from tests.support.cluster import api_with
from tests.support.trackers import Mlflow


@pytest.fixture
def mlflow(cluster):
    return Mlflow(cluster.api)


def found(mlflow, text, *order):
    runs = mlflow.post("runs/search", experiment_ids=["0"], filter=text, order_by=order)["runs"]
    return [run["info"]["run_name"] for run in runs]


def test_a_repeated_request_stores_nothing_twice(cluster, mlflow):
    start = {"start_time": (at := round(time.time() * 1000)), "run_name": "a"}
    run = mlflow.start(**start)
    ClientRun.objects.update(created_at=cluster.now.replace(year=2020))
    assert mlflow.start(**start) == run
    for points in ([(0, 1.0), (1, float("nan"))], [(0, 1.0), (1, float("nan"))], [(0, 2.0)]):
        mlflow.log(run, at, loss=points)
    history = mlflow.get("metrics/get-history", run_id=run, metric_key="loss")["metrics"]
    assert [(one["step"], one["value"]) for one in history] == [(0, 1), (0, 2), (1, "NaN")]
    assert mlflow.start(**start) != run


def test_a_quiet_run_is_not_lost_and_cancel_ends_it(cluster, mlflow):
    run = mlflow.start()
    cluster.tick(86400), cluster.work(), cluster.tick(100), cluster.work()
    assert cluster.get("runs/1/")["state"] == "running"
    cluster.api.post("/api/v1/runs/1/cancel/")
    assert mlflow.get("runs/get", run_id=run)["run"]["info"]["status"] == "KILLED"


def test_filters_orders_and_deletion(cluster, mlflow):
    for name, loss in (("a", 2.0), ("b's", float("nan")), ("c", 1.0), ("d", None)):
        run = mlflow.start(run_name=name, tags=[{"key": "my tag", "value": name}])
        mlflow.log(run, loss=[(0, loss)] * (loss is not None))
    assert found(mlflow, "", "metrics.loss DESC") == ["a", "c", "b's", "d"]
    assert found(mlflow, "metrics.loss >= 1e0 and tags.`my tag` != 'c'") == ["a"]
    assert found(mlflow, """tags."my tag" ILIKE "B'%" """) == ["b's"]
    assert found(mlflow, f"run_id IN ('{run}') AND params.x IS NULL") == ["d"]
    for text in ("metrics.loss < 1 or metrics.loss > 2", "params.x = 1", "size = 'a'", "'" * 50_000):
        assert mlflow.send("runs/search", experiment_ids=["0"], filter=text).status_code == 400
    mlflow.post("runs/delete", run_id=run)
    assert "d" not in found(mlflow, "") and "deleted" in cluster.get("runs/4/")["tags"]
    mlflow.post("runs/restore", run_id=run)
    assert "d" in found(mlflow, "")


def test_secrets_are_masked_and_an_old_failure_is_no_alert(cluster, mlflow):
    cluster.api.post("/api/v1/alert-recipients/", {"address": "http://127.0.0.1:9/", "kinds": ["run_failed"]})
    run = mlflow.start(start_time=17 * 10**11)
    mlflow.post("runs/log-parameter", run_id=run, key="db_password", value="sesame-4711")
    mlflow.post("runs/set-tag", run_id=run, key="url", value="x?p=sesame-4711")
    mlflow.post("runs/update", run_id=run, status="FAILED", end_time=17 * 10**11 + 5000)
    assert "sesame" not in str([mlflow.get("runs/get", run_id=run), *ClientRun.objects.values()])
    assert cluster.get("runs/1/")["duration_seconds"] == 5 and not Alert.objects.exists()


def test_a_retry_of_a_task_goes_on_with_its_curve(cluster):
    cluster.add_node()
    job = cluster.running(retries=1)
    for points in ([(0, 4.0), (1, 3.0), (2, 9.0)], [(2, 2.0), (3, 1.0)]):
        mlflow = Mlflow(api_with(job.assignment.env["POOLDECK_TOKEN"]))
        mlflow.log(run := mlflow.start(), loss=points)
        mlflow.post("runs/update", run_id=run, status="FINISHED")
        if points[0][0] == 0:
            job.exit(1), cluster.tick(20)
            ClientRun.objects.update(created_at=cluster.now.replace(year=2020))
            job.start()
    assert cluster.get("runs/")["count"] == 1
    assert cluster.get("runs/1/")["summary"]["loss"].items() >= {"last": 1, "max": 4}.items()


def test_no_odd_value_makes_a_server_error(cluster, mlflow):
    run, dice = mlflow.start(), random.Random(0)
    mlflow.post("registered-models/create", name="net")
    good = {"run_id": run, "experiment_id": "0", "name": "net", "key": "k", "value": "1", "timestamp": 1, "version": 1}
    names = [*good, "tags", "params", "metrics", "filter", "order_by", "page_token", "start_time", "end_time", "source"]
    odd = [None, -(10**18), 10**30, 1e308, "\0", "é" * 9000, [], [None], [{"key": []}], {}, True, "-1"]
    for route, handlers in ROUTES.items():
        for _ in range(12 * ("POST" in handlers and "delete" not in route)):
            assert mlflow.send(route, **good | {dice.choice(names): dice.choice(odd)}).status_code < 500
