from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from pooldeck_server.scheduling.policy import GpuState, Need, NodeState, Placed, Request, Waiting, plan

GIB = 1024**3


def node(name, gpus="", cpus=8, **more):
    """One letter a GPU: f free, b booked, o in outside use."""
    states = (GpuState(f"{name}{i}", i, kind == "b", "1 process" * (kind == "o")) for i, kind in enumerate(gpus))
    return NodeState(name, tuple(states), cpus * 1000, 64 * GIB, **more)


def decide(nodes, *needs):
    return list(plan([Request(number, need) for number, need in enumerate(needs)], nodes).values())


def test_the_tightest_fit_is_taken_and_cpu_jobs_avoid_gpu_nodes():
    nodes = [node("big", "ffff"), node("small", "bf"), node("plain")]
    assert decide(nodes, Need(millicpus=1000), Need(gpus=1)) == [Placed("plain", ()), Placed("small", ("small1",))]


def test_each_shortage_is_explained():
    busy = [node("a", "bf", used_millicpus=7000, used_memory_bytes=60 * GIB)]
    assert decide(busy, Need(gpus=2)) == [Waiting("Needs 2 GPUs on one node; a has 1 free.")]
    assert decide(busy, Need(millicpus=2000)) == [Waiting("Needs 2 CPUs; a has 1 free.")]
    assert decide(busy, Need(memory_bytes=8 * GIB)) == [Waiting("Needs 8 GB of memory; a has 4 GB free.")]


def test_each_obstacle_is_explained():
    def reason(*nodes):
        return decide(nodes, Need(gpus=1))[0].reason

    assert reason(node("a", "o")) == "GPU 0 of a is in use outside Pooldeck (1 process)."
    assert reason(node("a", gpu_error="Reboot.")) == "a takes no GPU work: Reboot."
    assert reason(node("a", "f", online=False)) == "Waiting for a to come online."
    assert reason() == "Waiting for a node with 1 GPU to join the pool."


def test_small_jobs_cannot_starve_a_large_one_but_may_use_what_it_does_not_need():
    large, small, plain = decide([node("a", "bbff")], Need(gpus=4), Need(gpus=1), Need(millicpus=1000))
    assert isinstance(large, Waiting)
    assert small == Waiting("An earlier job is waiting for room on a.")
    assert plain == Placed("a", ())


def test_a_job_held_up_by_outside_use_blocks_no_one():
    assert decide([node("a", "of")], Need(gpus=2), Need(gpus=1))[1] == Placed("a", ("a1",))


def test_a_pinned_job_takes_its_own_gpu_only():
    requests = [Request(0, Need(gpus=1), "a", "a1"), Request(1, Need(gpus=1), "a", "a2")]
    decisions = plan(requests, [node("a", "ffb"), node("b", "f")])
    assert decisions == {0: Placed("a", ("a1",)), 1: Waiting("Another task is using that GPU on a.")}


@given(
    st.lists(st.tuples(st.text("fbo", max_size=4), st.integers(1, 8), st.booleans()), max_size=4),
    st.lists(st.builds(Need, st.integers(0, 4), st.integers(0, 6000), st.integers(0, 70 * GIB)), max_size=12),
)
def test_nothing_is_booked_twice_and_every_wait_has_a_reason(machines, needs):
    nodes = {f"n{i}": node(f"n{i}", gpus, cpus, online=online) for i, (gpus, cpus, online) in enumerate(machines)}
    free = {gpu.uuid for one in nodes.values() for gpu in one.gpus if not (gpu.booked or gpu.outside_use)}
    millicpus, memory = Counter(), Counter()
    for need, decision in zip(needs, decide(list(nodes.values()), *needs), strict=True):
        if isinstance(decision, Waiting):
            assert decision.reason.endswith(".")
            continue
        chosen = nodes[decision.node]
        assert chosen.online
        assert len(decision.gpus) == need.gpus
        assert set(decision.gpus) <= free & {gpu.uuid for gpu in chosen.gpus}
        free -= set(decision.gpus)
        millicpus[chosen] += need.millicpus
        memory[chosen] += need.memory_bytes
        assert millicpus[chosen] <= chosen.millicpus
        assert memory[chosen] <= chosen.memory_bytes
