"""Gangs whose nodes share no disk, lose the server, or run in separate network namespaces."""

import json
import shutil
from pathlib import Path

import pytest

from tests import ROOT
from tests.support import network
from tests.support.site import POOLDECK, wait_until

EXAMPLE = ROOT / "examples/ddp"


def test_an_output_path_that_the_nodes_do_not_share_is_warned_of(site):
    for name in "ab":
        site.start_agent(name=name, HOME=site.folder / name)
    submitted = site.cli("submit", "--no-upload", "--nodes", 2, "--wait", "--", "true")
    assert (submitted.returncode, "is not shared between the nodes" in submitted.stderr) == (0, True)


def test_a_task_that_loses_the_server_has_stopped_before_its_retry_starts_elsewhere(new_site):
    site = new_site
    site.settings["POOLDECK_LOST_AFTER_SECONDS"] = 3
    agent = site.start_server().start_agent(name="a")
    site.api.patch("pools/lab/", json={"lease_seconds": 5, "grace_seconds": 1})
    stubborn = """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        attempt, started = os.environ["POOLDECK_ATTEMPT_NUMBER"], time.time()
        while attempt == "1" or time.time() < started + 1:
            print(attempt, round(time.time() - started))
            time.sleep(0.05)
    """
    run = site.submit(stubborn, retries=1)
    site.start_agent(name="b")
    # Wait past the task's first lease, to show that it was renewed.
    site.wait_for_line(run, "1 7")
    site.kill(agent)
    shown = site.wait_for(run, "completed")
    assert [(one["node"], one["end_reason"]) for one in shown["tasks"][0]["attempts"]] == [
        ("a", "node_lost"),
        ("b", "exited"),
    ]
    written = [line.split()[0] for line in Path(shown["jobs"][0]["output_path"], "rank_0.txt").read_text().splitlines()]
    assert written == sorted(written) and set(written) == {"1", "2"}

    # The task's records from the outage still arrive, and change no state.
    site.start_agent(name="a")
    wait_until(lambda: len(site.lines(run)) == len(written))
    assert site.run(run)["state"] == "completed"


@pytest.fixture
def hosts():
    with network.hosts(3) as names:
        yield names


@pytest.mark.timeout(400)
def test_ddp_across_hosts_is_interrupted_and_resumes_to_the_same_weights(hosts, new_site):
    torch, site = pytest.importorskip("torch"), new_site
    site.settings["no_proxy"] = "*"
    site.attach(
        site.spawn(
            [*network.on(hosts[0]), *POOLDECK, "up", "--host", "0.0.0.0", "--plain-http", "--no-agent", "--no-browser"]
        )
    )
    for number, host in enumerate(hosts):
        # Rank 0 reaches the server over loopback, which is no use to the other ranks.
        url = f"http://{network.address_of(0) if number else '127.0.0.1'}:{site.port}"
        command = [*network.on(host), *POOLDECK, "agent", "--pool=lab", f"--name=node-{number}", "--simulate-gpus=1"]
        site.wait_for_output(
            site.spawn(command, HOME=site.user_home, POOLDECK_URL=url, POOLDECK_TOKEN=site.token), "is online"
        )

    def pooldeck(*arguments):
        process = site.spawn([*network.on(hosts[0]), *POOLDECK, *arguments, "--json"])
        assert process.wait() == 0, site.output(process)
        # torchrun prints a traceback when it is told to stop.
        return json.loads(site.outputs.pop(process).read_text())

    def experiment(pause):
        file = shutil.copytree(EXAMPLE, site.folder / "ddp", dirs_exist_ok=True) / "ddp.isc"
        file.write_text(file.read_text().replace("train.py", f"train.py --steps 200 --save-every 3 --pause {pause}"))
        return file

    def checkpoint(run):
        return Path(run["output_path"], "checkpoints/latest.pt")

    undisturbed = pooldeck("train", experiment(0), "--wait")
    # Training is slow only at first, so that it is still running when the cycle job arrives.
    disturbed = pooldeck("train", experiment("$((POOLDECK_ATTEMPT_NUMBER == 1))"))
    wait_until(checkpoint(disturbed).exists, seconds=120)
    trial = pooldeck(
        "submit",
        "--no-upload",
        "--gpus=2",
        "--mode=cycle",
        "--wait",
        "--json",
        "--",
        "sh",
        "-c",
        "echo $MASTER_ADDR",
        "sh",
    )
    master = network.address_of(int(trial["tasks"][0]["attempts"][0]["node"].removeprefix("node-")))
    assert Path(trial["jobs"][0]["output_path"], "rank_1.txt").read_text() == f"{master}\n"
    lines = [json.loads(line)["text"] for line in follow(site, hosts[0], disturbed["id"])]

    ended = pooldeck("show", disturbed["id"])
    assert (ended["state"], ended["warnings"], ended["jobs"][0]["retries_used"]) == ("completed", [], 0)
    assert [len(task["attempts"]) for task in ended["tasks"]] == [2, 2, 2]
    assert sum("resumes at step" in line for line in lines) == 3
    expected, found = (torch.load(checkpoint(run)) for run in (undisturbed, disturbed))
    assert found["step"] == 200
    assert all(torch.equal(found["model"][name], weights) for name, weights in expected["model"].items())


def follow(site, host, run_id):
    process = site.spawn([*network.on(host), *POOLDECK, "logs", run_id, "--follow", "--json"])
    process.wait()
    return site.outputs.pop(process).read_text().splitlines()
