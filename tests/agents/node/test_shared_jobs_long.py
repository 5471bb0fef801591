"""A pool's task on a node without a network. The test plays the engine, and all else is real."""

import dataclasses
import os
import signal
import sys
import textwrap

import pytest

from pooldeck.client.file_relay.layout import RelayFolder
from pooldeck.environments import building, targets
from pooldeck.environments.store import Store
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import REQUIREMENTS, Declaration
from pooldeck.protocol.login_agents import Order
from tests.support.flows import UserFlow
from tests.support.offline_pool import OfflinePool
from tests.support.site import wait_until

# It logs until the file "go" appears in the folder GATE, and then runs the test's own lines.
UNTIL_GO = """
import itertools, os, time, pooldeck
run = pooldeck.init()
print("ready")
for step in itertools.count():
    run.log({"n": step}, step=step)
    if os.path.exists(os.environ["GATE"] + "/go"):
        break
    time.sleep(0.05)
print("steps", step + 1)
"""


@pytest.fixture
def caches():
    return False


@pytest.fixture
def hpc(new_site, caches, monkeypatch):
    monkeypatch.setenv("POOLDECK_HOME", str(new_site.folder / "shared"))
    cluster = OfflinePool(new_site, caches)
    yield cluster
    cluster.close()


def test_code_secrets_files_and_child_runs_travel_and_nothing_stays_behind(hpc, tmp_path):
    site, folder = hpc.site, tmp_path / "project"
    folder.mkdir()
    tail = """
        import socket
        print("hosts", socket.gethostname(), [name for _, name in socket.if_nameindex()])
        print("token", os.environ["HF_TOKEN"], len(os.environ["HF_TOKEN"]), "POOLDECK_RUNNER_TOKEN" in os.environ)
        open("model.bin", "wb").write(bytes(range(256)) * 160_000)
        run.log_file("model.bin")
        with pooldeck.init("trial") as child:
            child.log({"score": 7})
        print("read", pooldeck.Client().run(run.id)["state"])
    """
    (folder / "train.py").write_text(UNTIL_GO + textwrap.dedent(tail))
    assert site.cli("secret", "set", "HF_TOKEN", stdin="open-sesame\n").returncode == 0
    assert site.cli("submit", "--pool", "far", "--", "python", "train.py", cwd=folder).returncode == 0
    run = site.newest_run()["id"]
    hpc.take()
    runner = hpc.start(python=os.environ.get("OLDEST_PYTHON", sys.executable))
    wait_until(lambda: "n" in site.run(run)["summary"])
    hpc.go()
    site.wait_for(run, "completed", 120)
    hpc.check_steps(run)
    assert {"hosts node-0 ['lo']", "token [secret] 11 False", "read running"} <= set(site.lines(run))
    assert hpc.files(run)["model.bin"] == bytes(range(256)) * 160_000
    child = site.newest_run()
    assert (child["parent"], child["state"], site.values(child["id"], "score")) == (run, "completed", [(0, 7)])
    assert runner.wait(60) == 0
    hpc.jobs.remove(hpc.key)
    relay = RelayFolder(site.url)
    wait_until(lambda: not [path for path in relay.path.glob("*/*") if path.parent != relay.pulses])
    assert (hpc.jobs.keys(), list(hpc.scratch.iterdir()), relay.path.stat().st_mode & 0o777) == ([], [], 0o700)


def test_cancel_reaches_the_task(hpc):
    saving = (
        "import signal, sys, time; signal.signal(15, lambda *_: sys.exit('saved')); print('ready'); time.sleep(600)"
    )
    run = hpc.running(saving)
    hpc.site.post(f"runs/{run}/cancel/")
    assert hpc.site.wait_for(run, "cancelled")["warnings"] == []
    assert hpc.site.lines(run) == ["ready", "saved"]


def test_killing_the_relay_again_and_again_loses_no_record(hpc):
    run = hpc.running(UNTIL_GO)
    wait_until(lambda: "n" in hpc.site.run(run)["summary"])
    for _ in range(3):
        hpc.site.kill(hpc.relay)
        count = len(hpc.site.values(run, "n"))
        hpc.start_relay()
        wait_until(lambda count=count: len(hpc.site.values(run, "n")) > count + 10)
    hpc.go()
    hpc.site.wait_for(run, "completed")
    hpc.check_steps(run)


def test_a_job_that_ends_while_the_agent_is_away_frees_its_node_and_is_delivered_later(hpc):
    tail = "open('model.txt', 'w').write('weights'); run.log_file('model.txt'); pooldeck.init('trial').log({'a': 1})"
    run = hpc.running(UNTIL_GO + tail)
    hpc.site.kill(hpc.relay)
    hpc.go()
    assert hpc.runner.wait(120) == 0
    assert list(hpc.scratch.iterdir()) == []
    hpc.start_relay()
    hpc.site.wait_for(run, "completed")
    hpc.check_steps(run)
    assert hpc.files(run) == {"model.txt": b"weights"}
    child = hpc.site.newest_run()
    assert (child["state"], hpc.site.values(child["id"], "a")) == ("completed", [(0, 1)])


def test_a_job_that_the_engine_stops_while_the_server_is_away_keeps_its_last_words(hpc):
    saving = "import signal, sys; signal.signal(15, lambda *_: (print('steps', step + 1), sys.exit(0)))"
    waiting = "print('waiting'); time.sleep(600)"
    hpc.go()
    run = hpc.running(saving + UNTIL_GO.replace('print("steps", step + 1)', waiting), mode="dedicated")
    hpc.site.wait_for_line(run, "waiting")
    hpc.site.kill(hpc.site.server)
    hpc.nodes[0].signal_programs(signal.SIGTERM)
    hpc.runner.wait(120)
    assert not hpc.jobs.deliver_rest(hpc.key)
    hpc.start_server()
    assert hpc.jobs.deliver_rest(hpc.key)
    (hpc.queue / f"{hpc.key}.stopped").touch()
    assert hpc.site.wait_for(run, "failed")["cause"] == "The engine took the node."
    hpc.check_steps(run)


def test_a_node_that_dies_while_the_agent_is_away_has_saved_what_it_logged_meanwhile(hpc):
    run = hpc.running(UNTIL_GO + "time.sleep(600)")
    hpc.site.kill(hpc.relay)
    hpc.go()
    wait_until(lambda: any(b"steps" in path.read_bytes() for path in hpc.jobs.path(hpc.key).glob("rank-0/*.visit")))
    hpc.nodes[0].signal_programs()
    assert hpc.jobs.deliver_rest(hpc.key)
    assert len(hpc.site.values(run, "n")) >= int(hpc.site.wait_for_line(run, "steps")) - 1


def test_a_gang_starts_on_two_nodes_and_a_failure_stops_it(hpc):
    script = "import os, time; time.sleep(600 * (os.environ['RANK'] == '0')); raise OSError(os.environ['MASTER_ADDR'])"
    run = hpc.site.submit(script, pool="far", nodes=2)
    hpc.take()
    for rank in range(2):
        hpc.start(rank)
    cause = hpc.site.wait_for(run, "failed", 120)["cause"]
    assert cause.startswith("rank-1 on node-1") and cause.endswith("OSError: node-0")


def test_an_environment_is_built_once_on_the_login_node(hpc, packages, tmp_path, monkeypatch):
    site, folder, log = hpc.site, tmp_path / "project", []
    for name, value in packages.env.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    packages.wheel("tiny", "1.5")
    folder.mkdir()
    (folder / "requirements.txt").write_text("tiny\n")
    # A lock for an image would bring its own Python, which the test's channel only lists.
    declared = Declaration(REQUIREMENTS, "tiny", pypi=["tiny"])
    lock = dataclasses.asdict(building.lock_for(declared, targets.this_machine(), Store()))
    (folder / "train.py").write_text("import tiny; print('has', tiny.__version__)")
    for _ in range(2):
        done = site.cli("submit", "--pool", "far", "--env", "requirements.txt", "--", "python", "train.py", cwd=folder)
        assert done.returncode == 0, done.stderr
        run = site.newest_run()
        hpc.take()
        hpc.jobs.build(Order(hpc.key, 1, lock=lock), log.append)
        hpc.start()
        site.wait_for(run["id"], "completed")
        assert site.lines(run["id"]) == ["has 1.5"]
    assert sum(line.startswith("Built environment") for line in log) == 1
    with pytest.raises(PooldeckError, match="no longer waits"):
        hpc.jobs.build(Order(hpc.key, 1, lock=lock), print, lambda: False)


def test_a_metaflow_step_reads_and_writes_its_artifacts(hpc):
    steps = """
        @step
        def start(self):
            self.data = os.urandom(3_000_000)
            self.next(self.train)

        @kubernetes(compute_pool="far")
        @step
        def train(self):
            self.twice, self.host = self.data * 2, os.uname().nodename
            self.next(self.check)

        @step
        def check(self):
            print("got", len(self.twice), self.host)
            self.next(self.end)
    """
    flow = UserFlow(hpc.site, steps).start()
    hpc.take()
    hpc.start()
    assert "got 6000000 node-0" in flow.finish()
