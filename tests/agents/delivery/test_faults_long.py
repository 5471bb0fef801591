"""No record is lost or stored twice when servers, agents and supervisors are killed or frozen."""

import os
import shutil
import signal
import sys

import psutil
import pytest

from pooldeck.delivery import spool
from pooldeck.node.supervisor.folder import AttemptFolder
from pooldeck.protocol import limits
from pooldeck.protocol.batch import Batch, encode
from tests.support.cluster import columns
from tests.support.counter import Counter
from tests.support.site import is_alive, wait_until

pytestmark = pytest.mark.services


def test_killing_the_server_loses_and_doubles_nothing(site):
    site.start_agent()
    counter = Counter(site)
    for _ in range(2):
        site.kill(site.server)
        counter.count_on()
        site.start_server()
        reached = counter.count
        wait_until(lambda: len(site.lines(counter.id)) > reached)  # noqa: B023
    counter.stop()
    counter.assert_stored_exactly_once()


def test_killing_the_agent_loses_and_doubles_nothing(site):
    agent = site.start_agent()
    counter = Counter(site)
    for _ in range(2):
        site.kill(agent)
        counter.count_on()
        agent = site.start_agent()
    counter.stop()
    counter.assert_stored_exactly_once()


def test_a_task_that_ends_while_both_are_down_is_delivered_afterwards(new_site):
    site = new_site.start_server()
    agent = site.start_agent()
    counter = Counter(site)
    (supervisor,) = site.supervisor_pids()
    site.kill(site.server)
    site.kill(agent)
    counter.count_on()
    counter.stop()
    wait_until(lambda: not is_alive(supervisor))
    site.start_server().start_agent()
    counter.assert_stored_exactly_once()


def test_killing_up_takes_its_agent_along_and_the_next_up_adopts_the_task(new_site):
    site = new_site.start_server(agent=True)
    run = site.submit("import time; print('started'); time.sleep(600)")
    site.wait_for_line(run, "started")
    site.kill(site.server)
    site.start_server(agent=True)
    site.post(f"runs/{run}/cancel/")
    assert site.wait_for(run, "cancelled")["tasks"][0]["attempts"][0]["signal"] == "SIGTERM"


def test_a_node_that_vanishes_makes_its_run_lost_until_it_returns(new_site):
    new_site.settings["POOLDECK_LOST_AFTER_SECONDS"] = 3
    site = new_site.start_server()
    agent = site.start_agent()
    counter = Counter(site)
    # A frozen agent leaves its socket open, as a machine that loses power does.
    agent.send_signal(signal.SIGSTOP)
    assert "node-1 has gone silent" in site.wait_for(counter.id, "lost")["cause"]
    agent.send_signal(signal.SIGCONT)
    site.wait_for(counter.id, "running")
    counter.stop()
    counter.assert_stored_exactly_once()


def test_killing_the_supervisor_fails_the_task_and_leaves_no_process(site):
    site.start_agent()
    run = site.submit("import os, time; print('pid', os.getpid()); time.sleep(600)")
    task_pid = int(site.wait_for_line(run, "pid"))
    os.kill(site.supervisor_pids()[0], signal.SIGKILL)
    assert "supervisor died" in site.wait_for(run, "failed")["cause"]
    assert not is_alive(task_pid)


@pytest.fixture
def abandoned(site):
    """Return a run whose agent and supervisor are gone, and the folder of its spool."""
    agent = site.start_agent()
    run = site.submit("import os, time; print('pid', os.getpid()); time.sleep(600)")
    pids = [int(site.wait_for_line(run, "pid")), *site.supervisor_pids()]
    site.kill(agent)
    for pid in reversed(pids):
        os.kill(pid, signal.SIGKILL)
    folder = AttemptFolder(site.home / "agents/lab/node-1/private/attempts" / site.attempt(run)["id"])
    wait_until(lambda: not folder.is_supervised())
    return run, folder.path


def test_bad_batches_are_kept_and_counted_and_block_nothing(site, abandoned):
    run, folder = abandoned
    writer = spool.SpoolWriter(folder, spool.Spool(folder).last_batch().seq)
    for body in (b"junk", bytes(3 * limits.BATCH_BYTES), encode(Batch(metrics=columns({"after": {1: 7.0}})))):
        writer.append(body)
    site.start_agent()

    assert site.wait_for(run, "failed")["summary"]["after"]["last"] == 7
    delivery = site.attempt(run)["delivery"]
    assert (delivery["kept_batches"], delivery["missing_batches"]) == (2, 0)
    # The batch that was too large to send is complete only on its node.
    (whole,) = site.home.glob("agents/lab/node-1/private/rejected/*")
    assert whole.stat().st_size == 3 * limits.BATCH_BYTES


def test_a_task_whose_folder_was_wiped_fails_instead_of_running_twice(site, abandoned):
    run, folder = abandoned
    shutil.rmtree(folder)
    site.start_agent()
    assert "no longer has this task" in site.wait_for(run, "failed")["cause"]
    assert len(site.lines(run)) == 1


def test_a_removed_node_stops_its_tasks_and_stays_out(site):
    agent = site.start_agent()
    task_pid = int(
        site.wait_for_line(site.submit("import os, time; print('pid', os.getpid()); time.sleep(600)"), "pid")
    )
    site.api.delete(f"nodes/{site.node()['id']}/").raise_for_status()
    assert agent.wait() == 1
    assert "was removed" in site.output(agent)
    wait_until(lambda: not is_alive(task_pid))

    again = site.cli("agent", "--pool", "lab", "--name", "node-1", POOLDECK_URL=site.url, POOLDECK_TOKEN="pdj_old")
    assert (again.returncode, "unknown, expired or revoked" in again.stderr) == (1, True)


def test_a_task_that_saves_and_exits_at_shutdown_is_not_called_completed(site):
    site.start_agent()
    run = site.submit("import signal, time; signal.signal(15, lambda *_: exit(0)); print('ready'); time.sleep(600)")
    site.wait_for_line(run, "ready")
    os.kill(site.supervisor_pids()[0], signal.SIGTERM)
    assert "The node stopped the task" in site.wait_for(run, "failed")["cause"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, to limit another process's files")
# This test stops writes to SQLite's file. For PostgreSQL, tests/services kills the database instead.
@pytest.mark.sqlite_only
def test_a_server_that_cannot_write_acknowledges_nothing_and_catches_up(site):
    agent = site.start_agent()
    counter = Counter(site)
    server = psutil.Process(site.server.pid)
    limit = server.rlimit(psutil.RLIMIT_FSIZE)
    # The server's log is smaller than this limit, so the server can still write to it.
    server.rlimit(psutil.RLIMIT_FSIZE, (20_000, limit[1]))
    site.wait_for_output(agent, "No connection")
    counter.count_on()
    assert "cannot use its storage" in site.cli("submit", "--no-upload", "true").stderr
    server.rlimit(psutil.RLIMIT_FSIZE, limit)
    counter.stop()
    counter.assert_stored_exactly_once()
    assert "Check the disk" in site.output(site.server)
