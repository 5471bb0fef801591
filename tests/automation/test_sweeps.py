import statistics

import pytest

from pooldeck.protocol.sweeps import DISTRIBUTIONS
from pooldeck_server.automation.sweeps import studies
from pooldeck_server.automation.sweeps.models import Sweep, Trial
from pooldeck_server.team.accounts.models import Membership
from tests.support.cluster import FakeRun, api_of

GRID = {
    "program": "t.py",
    "method": "grid",
    "metric": {"name": "loss"},
    "parameters": {"x": {"values": list(range(9))}},
}


@pytest.fixture(autouse=True)
def node(cluster):
    return cluster.add_node(gpus=4)


def start(cluster, config=GRID, api=None, **fields):
    answer = (api or cluster.api).post("/api/v1/sweeps/", {"config": config, "seed": 1, **fields})
    assert answer.status_code == 201, answer.content
    return turn(cluster)


def turn(cluster, seconds=1):
    """Let the server work, and return the trials that this has started."""
    cluster.tick(seconds), cluster.work(), cluster.tick()
    started = [
        FakeRun(cluster, one.run_id) for one in Trial.objects.filter(run__attempts__state="assigned").order_by("number")
    ]
    for run in started:
        run.start()
    return started


def finish(cluster, started, loss_of):
    while started:
        for run in started:
            run.log(loss={0: loss_of(run.row.params)}), run.exit()
        started = turn(cluster)
    return cluster.get("sweeps/1/")


def test_a_grid_runs_each_point_once_within_its_cap_and_nan_is_never_best(cluster, browser):
    first = start(cluster, max_parallel=2)
    assert [run.assignment.command for run in first] == [["python", "t.py", f"--x={x}"] for x in (0, 1)]
    sweep = finish(
        cluster, first, lambda params: {0: float("nan"), 1: -float("inf")}.get(params["x"], abs(params["x"] - 5.0))
    )
    assert (sweep["state"], sweep["best"]["params"], sweep["trials"]["failed"]) == ("completed", {"x": 5}, 2)
    assert sorted(run["params"]["x"] for run in cluster.get("runs/", filter="parent = 1")["results"]) == list(range(9))
    assert "Register the best model" in browser.get("/runs/1/").text


def test_a_trial_that_falls_behind_is_pruned(cluster):
    good, bad = start(
        cluster, GRID | {"early_terminate": {"type": "hyperband", "min_iter": 2, "eta": 2}}, max_parallel=2
    )
    good.log(loss={0: 9, 1: 1}), bad.log(loss={0: 0.5}), turn(cluster)
    assert not bad.assignment.stop
    bad.log(loss={1: 2, 2: 0}), turn(cluster)
    assert bad.assignment.stop and not good.assignment.stop and not turn(cluster)
    bad.exit(None, reason="cancelled")
    assert len(turn(cluster)) == 1
    good.exit(seconds=3600), turn(cluster)
    sweep = cluster.get("sweeps/1/")
    assert (sweep["trials"]["pruned"], sweep["best"]["run"], bad.shown["tags"]) == (1, good.number, ["pruned"])
    assert sweep["estimated_saved_hours"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("code", "words"), [(1, "No module"), (0, "never logged loss. It logged Loss")])
def test_a_sweep_whose_first_trials_all_fail_stops_and_says_why(cluster, code, words):
    started = start(cluster, max_parallel=1)
    while started:
        started[0].log(Loss={0: 1}), started[0].exit(code, message="No module")
        started = turn(cluster)
    sweep = cluster.get("sweeps/1/")
    assert (sweep["state"], sweep["trials"]["failed"]) == ("failed", 5) and words in sweep["reason"]
    cluster.api.post("/api/v1/sweeps/1/resume/")
    assert len(turn(cluster)) == 1


def test_pause_resume_extend_and_cancel(cluster):
    (first,) = start(cluster, max_parallel=1, max_trials=2)
    assert cluster.api.post("/api/v1/sweeps/1/pause/").json()["state"] == "paused"
    assert finish(cluster, [first], lambda _: 1)["trials"]["completed"] == 1
    cluster.api.post("/api/v1/sweeps/1/resume/")
    assert finish(cluster, turn(cluster), lambda _: 1)["state"] == "completed"
    assert cluster.api.post("/api/v1/sweeps/1/extend/", {"trials": 5, "max_parallel": 2}).json()["state"] == "running"
    more = turn(cluster)
    cluster.api.post("/api/v1/runs/1/cancel/"), turn(cluster)
    for run in more:
        run.exit(None, reason="cancelled")
    turn(cluster)
    assert [run.state for run in more] == ["cancelled"] * 2 and cluster.get("sweeps/1/")["state"] == "cancelled"


def test_the_budget_stops_running_trials(cluster):
    first, second = start(cluster, max_parallel=2, gpu_hours=1, job={"gpus": 2})
    first.log(loss={0: 1}), first.exit(seconds=1800)
    assert not turn(cluster) and second.assignment.stop
    second.exit(None, reason="cancelled"), turn(cluster)
    assert "used its 1 GPU-hours" in cluster.get("sweeps/1/")["reason"]


def test_it_pauses_when_its_owner_has_lost_the_right(cluster):
    (first,) = start(cluster, api=api_of(cluster.add_user("ada", default="member")), max_parallel=1)
    Membership.objects.update(role="viewer")
    sweep = finish(cluster, [first], lambda _: 1)
    assert sweep["state"] == "paused" and "member role" in sweep["reason"]


def test_bayes_closes_in_and_importance_finds_what_matters(cluster):
    parameters = {"x": {"min": -10.0, "max": 10.0}, "noise": {"min": 0.0, "max": 1.0}}
    config = GRID | {"method": "bayes", "metric": {"name": "loss", "goal": "maximize"}, "parameters": parameters}
    sweep = finish(cluster, start(cluster, config, max_trials=32, max_parallel=4), lambda params: -abs(params["x"] - 7))
    assert statistics.median(one.value for one in Trial.objects.filter(number__gte=20)) > -2.5
    assert sweep["importances"]["x"] > sweep["importances"]["noise"]


def test_each_distribution_has_its_median():
    medians = {"uniform": 5, "log_uniform": 148, "log_uniform_values": 3, "normal": 0, "log_normal": 1, "beta": 0.5}
    medians |= {"int_uniform": 5, "inv_log_uniform": 1 / 148, "inv_log_uniform_values": 3}
    bounds = {name: {"min": 1, "max": 9} if "uniform" in name else {} for name in DISTRIBUTIONS}
    parameters = {name: {"distribution": name, "q": 0.001, **bounds[name]} for name in DISTRIBUTIONS}
    parameters["chosen"] = {"values": [0, 7], "probabilities": [0.1, 0.9]}
    trials = studies.ask(Sweep(given=GRID | {"method": "random", "parameters": parameters}, seed=1), 400)
    for name in parameters:
        median = statistics.median(trial.params[name] for trial in trials)
        assert median == pytest.approx((medians | {"chosen": 7})[name.removeprefix("q_")], rel=0.45, abs=0.15), name
