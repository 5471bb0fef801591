"""Variables, tags, arrays, dependencies and resumes, and a pool's caps and fair share."""

import pytest

from pooldeck.cli.job_request import parse_array, parse_runs
from pooldeck.errors import PooldeckError
from pooldeck_server.tracking.runs.models import Run
from tests.support.cluster import FakeRun, api_of, browser_of


def settle(cluster):
    cluster.tick()
    cluster.work()
    cluster.tick()


def array(cluster, count, **shared):
    jobs = [{"command": ["train"], "array_index": index} for index in range(count)]
    answer = cluster.api.post("/api/v1/jobs/bulk/", {"jobs": jobs, "cpus": 0, **shared})
    assert answer.status_code == 201, answer.content
    return [FakeRun(cluster, one["number"]) for one in answer.json()["results"]]


def placed(runs):
    return [number for number, run in enumerate(runs) if run.job.stage == "placed"]


def test_variables_reach_the_task_and_a_secret_one_is_never_shown(cluster, browser):
    cluster.add_node()
    given = {"variables": {"SEED": "7", "HF_TOKEN": "hf_abcdefgh12345678"}, "tags": ["paper", "paper"]}
    run = FakeRun(cluster, cluster.api.post("/api/v1/jobs/", {"command": ["train"], **given}).json()["number"])
    cluster.tick()
    assert (run.assignment.needs.variables, run.assignment.secrets) == (
        {"SEED": "7"},
        {"HF_TOKEN": "hf_abcdefgh12345678"},
    )
    page = browser.get(f"/runs/{run.number}/").text
    assert "SEED=7" in page and "hf_abc" not in page + str(run.shown) and run.shown["tags"] == ["paper"]
    again = FakeRun(cluster, cluster.api.post(f"/api/v1/runs/{run.number}/rerun/").json()["number"])
    assert (again.job.variables, again.shown["tags"]) == (given["variables"], ["paper"])
    for name in ("CUDA_VISIBLE_DEVICES", "POOLDECK_TOKEN", "A B"):
        assert cluster.api.post("/api/v1/jobs/", {"command": ["a"], "variables": {name: ""}}).status_code == 400


def test_an_array_runs_no_more_than_its_cap_whichever_way_its_jobs_end(cluster):
    cluster.add_node()
    runs = array(cluster, 5, max_running=2)
    settle(cluster)
    assert placed(runs) == [0, 1] and runs[4].shown["waiting_reason"] == "Its array runs at most 2 at once."
    assert runs[1].assignment.needs.variables == {"POOLDECK_ARRAY_INDEX": "1"} and runs[1].row.params == {
        "array_index": 1
    }
    runs[0].start()
    runs[0].exit(1)
    runs[2].cancel()
    settle(cluster)
    assert placed(runs) == [1, 3]


def test_a_job_starts_after_all_its_parents_and_a_failure_cancels_the_whole_chain(cluster):
    cluster.add_node()
    first, second = cluster.running(), cluster.running()
    child = cluster.submit(after=[str(first.number), str(second.row.uuid)])
    grandchildren = array(cluster, 120, after=[child.number])
    first.exit()
    settle(cluster)
    assert child.shown["waiting_reason"] == f"It starts after run {second.number}."
    second.exit()
    settle(cluster)
    child.start()
    child.exit(1)
    settle(cluster)
    cause = f"It was to start after run {child.number}, which failed."
    assert set(Run.objects.filter(pk__gt=child.number).values_list("state", "cause")) == {("cancelled", cause)}
    late = cluster.submit(after=[str(grandchildren[0].number)])
    settle(cluster)
    assert late.row.cause.endswith("which was cancelled.")


def test_a_parent_must_be_visible_and_a_deleted_one_cancels(cluster):
    cluster.add_node()
    lost, stranger = cluster.script(), cluster.add_user("zoe", other="member")
    answer = api_of(stranger).post("/api/v1/jobs/", {"command": ["a"], "project": "other", "after": [lost.number]})
    assert answer.status_code == 404
    child = cluster.submit(after=[str(lost.number)])
    cluster.tick(seconds=600)
    cluster.work()
    assert (lost.state, child.state) == ("lost", "queued")
    assert cluster.api.delete(f"/api/v1/runs/{lost.number}/").status_code == 204
    settle(cluster)
    assert child.row.cause.endswith("which was deleted.")


def test_a_resumed_run_has_the_first_folder_and_steps_and_nobody_else_writes_there(cluster):
    cluster.add_node()
    owner = cluster.add_user("ada", default="member")
    first = cluster.submit(by=owner)
    cluster.tick()
    first.start(output_path="/out/first")
    first.log(loss={0: 1.0, 41: 0.5})
    resume = lambda api: api.post(f"/api/v1/runs/{first.number}/rerun/", {"resume": True})  # noqa: E731
    assert "still uses those checkpoints" in resume(api_of(owner)).json()["detail"]
    first.exit(1)
    assert resume(cluster.api).status_code == 403 and ">Resume<" in browser_of(owner).get(
        f"/runs/{first.number}/"
    ).text.replace("</svg>", ">")
    second = FakeRun(cluster, resume(api_of(owner)).json()["number"])
    assert resume(api_of(owner)).status_code == 409
    cluster.tick()
    given = second.assignment
    assert (given.gang.output_path, given.gang.resumes, given.first_step) == (first.job.output_path, True, 42)


def test_a_pool_caps_the_time_of_each_job(cluster):
    cluster.add_node()
    cluster.api.patch("/api/v1/pools/lab/", {"max_time_seconds": 600})
    with pytest.raises(PooldeckError, match="at most 10 min"):
        cluster.submit(time_seconds=601)
    short, endless = cluster.running(time_seconds=60), cluster.running()
    assert (short.assignment.time_limit_seconds, endless.assignment.time_limit_seconds) == (60, 600)
    endless.exit(None, 600, "time_limit")
    assert "The pool allows no more" in endless.row.cause


@pytest.mark.parametrize("mode", ["dedicated", "interruptible"])
def test_a_pool_caps_the_gpus_of_each_user_and_lets_others_pass(cluster, mode):
    cluster.add_node(gpus=4)
    cluster.api.patch("/api/v1/pools/lab/", {"user_gpus": 2})
    ada, bob = (cluster.add_user(name, default="member") for name in ("ada", "bob"))
    with pytest.raises(PooldeckError, match="each user at most 2 GPUs"):
        cluster.submit(by=ada, gpus=3)
    runs = [cluster.submit(by=user, gpus=1, mode=mode) for user in (ada, ada, ada, bob, bob)]
    cluster.tick()
    assert placed(runs) == [0, 1, 3, 4] and "cap for each user" in runs[2].shown["waiting_reason"]


def test_of_equal_priorities_the_user_who_has_had_less_goes_first(cluster):
    agent = cluster.add_node(gpus=1)
    ada, bob = (cluster.add_user(name, default="member") for name in ("ada", "bob"))
    running = cluster.running(by=ada, gpus=1)
    cluster.wait(20, agent)
    running.exit(seconds=20)
    runs = [cluster.submit(by=user, gpus=1) for user in (ada, bob, ada)]
    positions = {one["run_number"]: one["position"] for one in cluster.get("jobs/")["results"]}
    assert [positions[run.number] for run in runs] == [2, 1, 3]
    cluster.api.post(f"/api/v1/runs/{runs[2].number}/priority/", {"priority": 1})
    cluster.tick()
    assert placed(runs) == [2]
    runs[2].start()
    runs[2].exit()
    cluster.wait(1, agent)
    assert placed(runs) == [1]


def test_arrays_and_spans_are_read_as_slurm_writes_them():
    assert parse_array("0-10:5, 3,3%2") == ([0, 3, 5, 10], 2) and parse_runs(["#4,7-9"]) == ["4", "7", "8", "9"]
    for text in ("", "9-0", "1-", "0-9%0", "0-99999999", "a"):
        with pytest.raises(PooldeckError):
            parse_array(text)
