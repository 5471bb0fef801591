import dataclasses

import pytest

from pooldeck.protocol.entries import Frame, PythonProcess, Stacks, Thread
from pooldeck_server.compute.entry import grouping
from pooldeck_server.compute.entry.models import Entry
from tests.support.cluster import api_of, api_with, browser_of
from tests.support.traces import paused, training

TORCH = "/env/lib/python3.12/site-packages/torch"
REDUCING = [("all_reduce", f"{TORCH}/distributed/distributed_c10d.py"), ("wrapper", f"{TORCH}/distributed/logger.py")]
LOADING = [("poll", "/usr/lib/python3.12/selectors.py"), ("__next__", f"{TORCH}/utils/data/dataloader.py")]
SPAWNING = [("join", f"{TORCH}/multiprocessing/spawn.py")]


def process(pid, parent, frames, local_rank=None, rank=None):
    stack = [Frame(*frame, 1) for frame in frames] + [Frame("step", f"/work/{pid}/<b>train.py", 9)]
    return PythonProcess(pid, parent, local_rank, rank, [Thread("MainThread", False, stack)])


def task(rank, *processes):
    return grouping.TaskStacks(f"rank-{rank}", rank, f"node-{rank}", Stacks(list(processes)))


def test_the_odd_rank_of_a_torchrun_gang_comes_first_and_helpers_do_not_count():
    tasks = [
        task(
            node,
            process(1, 0, []),
            *(process(10 + n, 1, LOADING if 4 * node + n == 3 else REDUCING, n, 4 * node + n) for n in range(4)),
            process(20, 10, [], 0, 4 * node),
        )
        for node in range(2)
    ]
    found = grouping.analyse(tasks)
    assert found.summary == "Rank 3 waits in the data loader, 7 ranks wait in all_reduce."
    assert [group.ranks for group in found.groups] == [[3], [0, 1, 2, 4, 5, 6, 7]] and len(found.others) == 1


@pytest.mark.parametrize(
    "processes",
    [
        [process(1, 0, REDUCING), process(2, 1, [], local_rank=1), process(3, 1, LOADING)],
        [process(1, 0, SPAWNING), process(2, 1, REDUCING), process(3, 1, [])],
    ],
    ids=["lightning", "spawn"],
)
def test_ranks_are_found_without_torchrun(processes):
    summary = grouping.analyse([task(1, *processes)]).summary
    assert summary == "Rank 3 waits in step (<b>train.py:9), rank 2 waits in all_reduce."


def answer(agent, frames):
    entry = Entry.objects.get(attempt__node=agent.node, is_awaited=True)
    report = dataclasses.asdict(Stacks([process(1, 0, frames)]))
    assert api_with(agent.credential).post(f"/api/v1/entries/{entry.uuid}/stacks/", report).status_code == 204


def test_an_idle_gang_is_dumped_once_and_only_those_who_may_enter_see_where(cluster, browser):
    agents = [cluster.add_node(name, gpus=1) for name in "ab"]
    run = cluster.gang(nodes=2, gpus=2)
    first, second = run.ranks
    trace = training(60) + paused(400)
    while not Entry.objects.exists():
        first.read(trace[:20], others=[(second, [trace[:20]])])
        trace = trace[20:] + paused(20)
    cluster.now = Entry.objects.first().created_at
    for agent, frames in zip(agents, (REDUCING, LOADING), strict=True):
        answer(agent, frames)
    cluster.work()
    first.read(paused(200), others=[(second, [paused(200)])])

    summary = "Rank 1 waits in the data loader, rank 0 waits in all_reduce."
    findings = [one for task in run.shown["tasks"] for one in task["attempts"][0]["findings"] if one["kind"] == "idle"]
    assert [one["stacks"] for one in findings] == [summary] * 2 and summary in browser.get(f"/runs/{run.number}/").text
    assert "&lt;b&gt;train.py" in browser.get(f"/runs/{run.number}/stacks/").text
    assert [(one["user"], one["kind"]) for one in cluster.get(f"runs/{run.number}/entries/")["results"]] == [
        (None, "stacks")
    ]
    member = cluster.add_user("ada", default="member")
    seen = api_of(member).get(f"/api/v1/runs/{run.number}/").text + browser_of(member).get(f"/runs/{run.number}/").text
    assert "did no work" in seen and "all_reduce" not in seen


def test_a_dump_ends_without_a_node_that_does_not_answer(cluster):
    agents = [cluster.add_node(name) for name in "ab"]
    run = cluster.gang(nodes=2)
    number = cluster.api.post(f"/api/v1/runs/{run.number}/stacks/").json()["id"]
    assert cluster.api.post(f"/api/v1/runs/{run.number}/stacks/").json()["id"] == number
    answer(agents[0], LOADING)
    cluster.wait(60, *agents)
    cluster.work()
    dump = cluster.get(f"runs/{run.number}/stacks/{number}/")
    assert dump["summary"] == "Rank 0 waits in the data loader, 1 could not be read."
    assert dump["problems"][0].startswith("rank-1 on b: Its agent did not answer")


def test_a_run_that_cannot_be_entered_says_why(cluster):
    cluster.add_node()
    for run, words in ((cluster.script(), "runs on no pool"), (cluster.submit(), "is queued")):
        assert words in cluster.api.post(f"/api/v1/runs/{run.number}/entries/", {"kind": "shell"}).json()["detail"]
    running = cluster.running()
    refusal = cluster.api.post(f"/api/v1/runs/{running.number}/entries/", {"kind": "shell", "rank": 1}).json()
    assert refusal["detail"].endswith("with --rank or --task: main.")
