"""What becomes of Slurm jobs when the cluster ends them, or when the agent, sbatch or the controller fails."""

import contextlib
import os
import shutil
import textwrap

import pytest

from tests.compute.engines.contract import COUNT, SLEEP
from tests.services.conftest import install  # noqa: F401
from tests.services.test_roles import start
from tests.support.site import wait_until
from tests.support.slurm_rig import SlurmRig

pytestmark = pytest.mark.timeout(400)

# The first attempt waits for SIGTERM, and saves while its worker is still alive. The second ends at once.
RESUMING = """
    import os, pathlib, signal, subprocess, sys, time
    saved = pathlib.Path(os.environ["OUTPUT_PATH"], "saved")
    if saved.exists():
        sys.exit(print("resumed", saved.read_text()))
    worker = subprocess.Popen(["sleep", "600"])
    signal.signal(15, lambda *_: (time.sleep(1), saved.write_text(str(worker.poll())), sys.exit()))
    print("ready")
    time.sleep(600)
"""


@pytest.fixture
def rig(slurm_rig):
    return slurm_rig


def end_reasons(run):
    return [attempt["end_reason"] for attempt in run["tasks"][0]["attempts"]]


def wrap(rig, **scripts):
    """Restart the agent with shell scripts in front of Slurm's commands. Each finds the real one in $real."""
    folder = rig.site.folder / "wrappers"
    folder.mkdir()
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\nreal={shutil.which(name)}\ncd {folder}\n{textwrap.dedent(script)}\n")
        (folder / name).chmod(0o755)
    path = f"{folder}:{os.environ['PATH']}"
    rig.restart_agent(PATH=path)
    return folder, path


def test_a_job_is_warned_of_its_time_limit_and_an_interruptible_one_resumes(rig):
    resuming = rig.running(RESUMING, time_seconds=60, mode="interruptible")
    first_id = rig.job_id(resuming)
    failing = rig.running(RESUMING, time_seconds=60, retries=1)
    shown = rig.site.wait_for(resuming, "completed", 150)
    assert (end_reasons(shown), shown["warnings"]) == (["timed_out", "exited"], [])
    assert rig.site.lines(resuming) == ["ready", "resumed None"]
    assert shown["jobs"][0]["engine_id"] != first_id
    shown = rig.site.wait_for(failing, "failed", 150)
    assert shown["cause"].startswith("It reached its time limit of 60 s in Slurm. Submit it with a longer --time")
    assert end_reasons(shown) == ["timed_out"]


def test_a_preempted_job_fails_with_that_cause_or_resumes_if_interruptible(rig):
    resuming, failing = rig.running(RESUMING, gpus=2, mode="interruptible"), rig.running(gpus=2)
    rig.cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--gres=gpu:2", "--output=/dev/null", "--wrap=true")
    shown = rig.site.wait_for(failing, "failed")
    assert (shown["cause"], shown["warnings"]) == ("Slurm preempted it for a job of higher priority.", [])
    assert end_reasons(rig.site.wait_for(resuming, "completed", 120)) == ["evicted", "exited"]


def test_a_gang_whose_node_fails_says_so_and_uses_a_retry(rig):
    second = "import os, sys; os.environ['POOLDECK_ATTEMPT_NUMBER'] == '2' and sys.exit()\n"
    run = rig.running(second + SLEEP, nodes=2, retries=1)
    wait_until(lambda: rig.site.lines(run).count("ready") == 2)
    rig.cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    try:
        rig.wait_for_reason(run, "is pending")
    finally:
        rig.cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    first = rig.site.wait_for(run, "completed", 180)["tasks"][0]["attempts"][0]
    assert (first["end_reason"], first["message"]) == ("node_failed", "One of its nodes failed, so Slurm ended it.")


def test_a_job_over_its_memory_is_reported_as_that(rig):
    task = rig.submit("data = [b'x' * 10**7 for _ in range(200)]", memory_bytes=200 * 2**20)
    whole = rig.submit("pass", memory_bytes=8 * 2**20)
    assert rig.site.wait_for(task, "failed")["cause"].startswith("Out of memory")
    assert rig.site.wait_for(whole, "failed")["cause"].startswith("Out of memory: Slurm killed the job.")


def test_a_restart_of_the_agent_loses_no_record_of_an_offline_node_and_submits_nothing_twice(rig):
    rig.take_nodes_offline()
    before = set(rig.cluster.jobs("all"))
    running = rig.running(
        "print('ready')\n" + textwrap.dedent(COUNT.format(count=200)), nodes=1, gpus=2, constraint="fast"
    )
    waiting = rig.submit("print('once')", gpus=2, constraint="fast")
    rig.job_id(waiting)
    for _ in range(2):
        seen = len(rig.site.lines(running))
        rig.restart_agent()
        wait_until(lambda seen=seen: len(rig.site.lines(running)) > min(seen, 200))
    assert rig.site.wait_for(running, "completed")["warnings"] == []
    assert rig.site.values(running, "n") == [(step, step) for step in range(200)]
    rig.site.wait_for(waiting, "completed")
    assert (rig.site.lines(waiting), len(set(rig.cluster.jobs("all")) - before)) == (["once"], 2)


@pytest.mark.parametrize(
    "fault",
    ['echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1', "kill -KILL $PPID"],
    ids=["lost reply", "killed agent"],
)
def test_a_job_whose_sbatch_gave_no_answer_is_not_submitted_again(rig, fault):
    script = f'case "$*" in *--test-only*) exec $real "$@";; esac; $real "$@" >>calls; {fault}'
    folder, path = wrap(rig, sbatch=script)
    run = rig.submit("print('once')")
    wait_until(lambda: (folder / "calls").exists() and (folder / "calls").read_text())
    if "kill" in fault:
        rig.agent.wait()
        rig.start_agent(PATH=path)
    rig.site.wait_for(run, "completed")
    wait_until(lambda: not rig.jobs())
    assert (rig.site.lines(run), len((folder / "calls").read_text().split())) == (["once"], 1)


def test_of_two_copies_of_a_job_only_one_runs(rig):
    wrap(rig, sbatch='$real "$@" >/dev/null; $real --begin=now+3 "$@"')
    run = rig.running("import time; print('ready'); time.sleep(6)")
    assert (rig.site.wait_for(run, "completed")["warnings"], rig.site.lines(run)) == ([], ["ready"])
    wait_until(lambda: not rig.jobs())


def test_jobs_over_the_limit_on_submissions_wait_and_all_are_polled_with_one_query(rig):
    refusing = 'echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1'
    folder, _ = wrap(
        rig, sbatch=f'[ -e open ] && exec $real "$@"; {refusing}', squeue='date +%s%N >>queries; exec $real "$@"'
    )
    runs = [rig.submit(SLEEP, gpus=2) for _ in range(8)]
    for run in runs:
        rig.wait_for_reason(run, "Slurm takes no more jobs for now. QOSMaxSubmitJobPerUserLimit.")
    (folder / "open").touch()
    wait_until(lambda: len(rig.cluster.jobs()) == 8, 90)
    (folder / "queries").write_text("")
    moments = wait_until(lambda: len(found := (folder / "queries").read_text().split()) >= 4 and found)
    assert int(moments[3]) - int(moments[0]) >= 3 * 10**9


def test_a_job_that_ends_while_the_agent_is_away_keeps_its_cause_after_slurm_has_forgotten_it(rig):
    run = rig.running(gpus=2, nodes=2)
    rig.job_id(run)
    rig.agent.terminate()
    assert rig.agent.wait() == 0
    assert "was stopped. Run `pooldeck agent --pool far --slurm`." in wait_until(lambda: rig.pool["trouble"])
    rig.cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--gres=gpu:2", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: not rig.cluster.jobs(), 60)
    # The controller forgets a job five minutes after its end, and this cluster has no accounting.
    wrap(rig, squeue='exec $real "$@" --states=pending,running,completing')
    assert rig.site.wait_for(run, "failed")["cause"].endswith("Slurm preempted it for a job of higher priority.")


def test_a_new_agent_takes_over_and_one_with_another_folder_is_refused(rig):
    run, first = rig.running(), rig.agent
    rig.start_agent(POOLDECK_TOKEN=None)
    assert first.wait(30) == 1
    assert "Another agent has taken over the pool" in rig.site.output(first)
    elsewhere = rig.site.cli("agent", "--pool", "far", "--slurm")
    assert elsewhere.returncode == 1
    assert f"has jobs from the agent of root@test:{rig.home}" in " ".join(elsewhere.stderr.split())
    assert rig.site.run(run)["state"] == "running"


def test_a_folder_that_the_nodes_cannot_write_to_is_named(rig):
    wrap(rig, sbatch='$real $(echo "$@" | sed s,--chdir=,--chdir=/absent,)')
    cause = rig.site.wait_for(rig.submit("pass"), "failed")["cause"]
    assert "Start the agent with POOLDECK_HOME on a shared file system" in cause


def test_the_agent_reports_to_one_server_while_the_scheduler_moves_between_others(slurm, install):  # noqa: F811
    (first,) = start(install, "worker")
    web, _ = start(install, "web", "worker")
    rig = SlurmRig(web, slurm)
    with contextlib.closing(rig.proxy):
        before, running = set(slurm.jobs("all")), rig.running(nodes=2, gpus=4)
        waiting = rig.submit("print('once')", gpus=1)
        rig.wait_for_reason(waiting, "is pending")
        first.kill(first.server)
        later = rig.submit("print('once')", gpus=1)
        rig.wait_for_reason(later, "is pending")
        web.post(f"runs/{running}/cancel/")
        for run in (waiting, later):
            web.wait_for(run, "completed")
            assert web.lines(run) == ["once"]
        wait_until(lambda: not rig.jobs())
        assert len(set(slurm.jobs("all")) - before) == 3
