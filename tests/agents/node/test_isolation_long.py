"""Running tasks under accounts other than the agent's."""

import configparser
from pathlib import Path

import pytest

import pooldeck.node.agent
from pooldeck.node.agent.isolation import FIRST_UID
from tests.support.accounts import needs_root, with_own_etc

UNIT = Path(pooldeck.node.agent.__file__).with_name("pooldeck-agent.service")


def join_variables(site, home):
    site.post("pools/", name="lab")
    token = site.post("pools/lab/join-tokens/")["token"]
    return {"POOLDECK_HOME": home, "POOLDECK_URL": site.url, "POOLDECK_TOKEN": token, "ROOTS_SECRET": "hidden"}


def start_isolated(site, home, *flags):
    return site.start_agent("--isolate", *flags, launcher=with_own_etc(site.folder), **join_variables(site, home))


def token_of_colleague(site, **fields):
    site.post("users/", username="colleague", is_admin=True, **fields)
    colleague = site.client(None)
    colleague.get(site.post("sign-in-links/", username="colleague")["url"])
    token = colleague.post("tokens/", json={"name": "t"}, headers={"X-CSRFToken": colleague.cookies["pooldeck_csrf"]})
    return token.json()["token"]


def run_shell(site, script, token=None):
    run = site.client(token or site.token).post("jobs/", json={"command": ["/bin/sh", "-c", script]}).json()["id"]
    site.wait_for(run, "completed")
    return site.lines(run)


@needs_root
def test_an_isolated_task_cannot_read_the_agents_credential_or_spools(node_home, site):
    agent = start_isolated(site, node_home)
    private = node_home / "agents/lab/node-1/private"
    assert "pdn_" in (private / "credential.json").read_text()

    lines = run_shell(
        site,
        f"""id -un; touch own-file && echo writes its own folder; env | grep -c -e pdj_ -e ROOTS_SECRET
        for secret in {private}/credential.json {private}/attempts/*/* /proc/{agent.pid}/environ /proc/$PPID/environ; do
            cat "$secret" >/dev/null 2>&1 && echo "read $secret"
        done
        ls {private} >/dev/null 2>&1 || echo locked out; test -w "$POOLDECK_OUTBOX" && echo can report""",
    )
    assert lines == ["pooldeck-1", "writes its own folder", "0", "locked out", "can report"]
    pool = site.get("pools/lab/")
    assert (pool["shares_account"], pool["access"]) == (False, "members")


@needs_root
@pytest.mark.parametrize(
    ("mapped", "flags", "used"),
    [
        ("daemon", [], "daemon"),
        ("root", [], "pooldeck-2"),
        ("no-such-account", ["--task-account", "nobody"], "nobody"),
    ],
)
def test_a_task_runs_as_its_submitters_mapped_account_but_never_as_root(node_home, site, mapped, flags, used):
    start_isolated(site, node_home, *flags)
    token = token_of_colleague(site, unix_account=mapped)
    assert run_shell(site, "id -un; id -G | grep -cw 0; true", token) == [used, "0"]
    assert ("accounts" in site.node()["enforced"]) == (not flags)


@needs_root
def test_users_without_a_mapped_account_cannot_reach_each_others_files_or_processes(node_home, site):
    start_isolated(site, node_home)
    first = site.post("jobs/", command=["sh", "-c", "echo here $$ $PWD $HOME; sleep 600"], cpus=0.1)["id"]
    pid, *folders = site.wait_for_line(first, "here").split()
    attempts = [f"kill -0 {pid}", f"cat /proc/{pid}/environ", *(f"ls {folder}" for folder in folders)]
    script = "id -u; " + "; ".join(f"{one} >/dev/null 2>&1 || echo refused" for one in attempts)
    assert run_shell(site, script, token_of_colleague(site)) == [str(FIRST_UID + 2), *["refused"] * 4]
    site.post(f"runs/{first}/cancel/")
    site.wait_for(first, "cancelled")


@needs_root
def test_an_entry_has_the_tasks_account_and_no_task_reaches_anothers_entrance(node_home, site):
    start_isolated(site, node_home)
    run = site.post("jobs/", command=["sh", "-c", "echo $(id -u; cat /proc/self/cgroup | cksum); sleep 600"], cpus=0.1)[
        "id"
    ]
    inside = site.cli(
        "exec", site.wait_for(run, "running")["id"], "--", "sh", "-c", "echo $(id -u; cat /proc/self/cgroup | cksum)"
    )
    assert inside.stdout.strip() == site.wait_for_line(run, "")
    address = f"\\0pooldeck-{site.attempt(run)['id']}"
    knock = f"import socket; s = socket.socket(socket.AF_UNIX); s.connect('{address}'); print(s.recv(1))"
    assert run_shell(site, f'/usr/bin/python3 -c "{knock}"', token_of_colleague(site)) == ["b''"]
    site.post(f"runs/{run}/cancel/")
    site.wait_for(run, "cancelled")


@needs_root
def test_a_job_that_began_under_nobody_finds_its_checkpoint_after_the_node_stops_sharing(node_home, site):
    agent = start_isolated(site, node_home, "--task-account", "nobody")
    script = f"""cat "$OUTPUT_PATH/saved" && exit; id -un | tee "$OUTPUT_PATH/saved"
        until [ -e {node_home}/go ]; do sleep 0.1; done; exit 1"""
    run = site.post("jobs/", command=["sh", "-c", script], retries=1)["id"]
    site.wait_for_line(run, "nobody")
    site.kill(agent)
    site.start_agent("--isolate", launcher=with_own_etc(site.folder), POOLDECK_HOME=node_home)
    (node_home / "go").touch()
    site.wait_for(run, "completed")
    assert site.attempt(run)["unix_account"] == "nobody"


@needs_root
def test_an_isolated_tasks_output_is_written_with_its_own_rights_only(node_home, site):
    start_isolated(site, node_home)
    (output,) = run_shell(site, "echo $OUTPUT_PATH")
    assert Path(output).parents[2] == node_home / "homes/pooldeck-1"
    log = Path(output, "rank_0.txt")
    assert (log.read_text(), log.stat().st_uid) == (f"{output}\n", FIRST_UID + 1)

    roots_own = node_home / "closed"
    (roots_own / "open").mkdir(parents=True)
    roots_own.chmod(0o700)
    refused = site.post("jobs/", command=["true"], output_path=str(roots_own))["id"]
    assert "Permission denied" in site.wait_for(refused, "failed")["cause"]
    elsewhere = site.post("experiments/", name="where", command="pwd", nodes=1, start_in=str(roots_own / "open"))["id"]
    site.wait_for(elsewhere, "completed")
    assert site.lines(elsewhere) == [str(node_home / "homes/pooldeck-1")]


def test_without_isolation_the_pool_is_marked_and_closed_and_the_join_token_stays_private(site):
    site.start_agent(**join_variables(site, site.folder / "node"))
    pool = site.get("pools/lab/")
    assert (pool["shares_account"], pool["access"]) == (True, "admins")
    assert run_shell(site, "env | grep -c pdj_; true") == ["0"]


def test_the_systemd_unit_isolates_and_leaves_tasks_running():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNIT)
    assert unit["Service"]["KillMode"] == "process"
    assert unit["Service"]["LimitMEMLOCK"] == "infinity"
    assert unit["Service"]["ExecStart"].endswith("pooldeck agent --isolate")
