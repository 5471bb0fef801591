"""exec, shell and forward, through a real server and agent."""

import hashlib
import os
import socket
import subprocess
import sys

import pexpect
import pytest

import pooldeck
from tests.support.site import POOLDECK, is_alive, wait_until

ECHO_SERVER = """
    import socket, threading
    server = socket.create_server(("127.0.0.1", 0))
    print("port", server.getsockname()[1])
    def serve(peer):
        with peer:
            while data := peer.recv(65536):
                peer.sendall(data)
    while True:
        threading.Thread(target=serve, args=(server.accept()[0],)).start()
"""


@pytest.fixture(scope="module")
def job(lab):
    run = lab.submit(ECHO_SERVER, cpus=0, variables={"GREETING": "hello", "API_KEY": "k3y-value-123456"})
    yield lab.wait_for(run, "running")["number"]
    lab.post(f"runs/{run}/cancel/")


@pytest.mark.services
def test_a_command_runs_as_the_task_does_and_is_recorded(lab, job):
    script = 'echo "$GREETING $PWD $POOLDECK_RUN_ID"; cat; echo oops >&2; exit 3'
    done = lab.cli("exec", job, "--", "sh", "-c", script, "--password=hunter2hunter2", stdin="typed")
    run = lab.run(job)
    assert done.stdout == f"hello {lab.attempt(job)['work_dir']} {run['id']}\ntyped"
    assert (done.returncode, done.stderr) == (3, "oops\n")
    entry = lab.get(f"runs/{job}/entries/")["results"][0]
    assert (entry["user"], entry["kind"], entry["command"][-1]) == ("admin", "exec", "--password=[secret]")
    missing = lab.cli("exec", job, "--", "no-such-program")
    assert (missing.returncode, missing.stderr) == (
        127,
        "Could not start 'no-such-program': No such file or directory.\n",
    )


def test_large_binary_data_passes_both_ways(lab, job):
    data = os.urandom(5_000_000)
    done = subprocess.run([*POOLDECK, "exec", str(job), "--", "cat"], env=lab.env(), input=data, capture_output=True)
    assert hashlib.sha256(done.stdout).digest() == hashlib.sha256(data).digest()


def test_a_shell_has_a_terminal_and_ends_when_its_user_leaves(lab, job):
    shell = pexpect.spawn(
        POOLDECK[0], [*POOLDECK[1:], "shell", str(job)], env=lab.env(), dimensions=(30, 100), timeout=40
    )
    shell.expect(r"\[task\]")
    shell.sendline("stty size")
    shell.expect("30 100")
    shell.setwinsize(40, 120)
    shell.sendline("until [ \"$(stty size)\" = '40 120' ]; do :; done; echo answer=$((6 * 7)) | cat - /dev/tty")
    # The prompt shows a folder with a random name, which may hold any bare number.
    shell.expect("answer=42")
    shell.sendintr()
    # A shell may drop what is typed while it handles Ctrl-C.
    shell.expect(r"\[task\]")
    shell.sendline("echo pid=$$.")
    shell.expect(r"pid=(\d+)\.")
    pid = int(shell.match[1])
    shell.kill(9)
    wait_until(lambda: not is_alive(pid))
    wait_until(lambda: lab.get(f"runs/{job}/entries/")["results"][0]["ended_at"])
    assert lab.run(job)["state"] == "running"


def test_a_port_is_reached_and_a_connection_that_nobody_reads_stalls_no_other(lab, job):
    forwarding = lab.spawn([*POOLDECK, "forward", job, lab.wait_for_line(job, "port")])
    lab.wait_for_output(forwarding, "leads to")
    address = ("127.0.0.1", int(lab.output(forwarding).split()[0].partition(":")[2]))
    with socket.create_connection(address) as flooded, socket.create_connection(address, 40) as quick:
        flooded.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(10_000):
                flooded.sendall(bytes(65536))
        quick.sendall(b"ping")
        quick.shutdown(socket.SHUT_WR)
        assert quick.makefile("rb").read() == b"ping"
    lab.kill(forwarding)


def test_losing_the_right_or_the_task_ends_an_entry(lab):
    run = lab.wait_for(lab.submit("import time; time.sleep(600)", cpus=0), "running")["number"]
    token = lab.post("tokens/", name="short-lived")
    command = [*POOLDECK, "exec", run, "--", "sh", "-c", "echo inside; sleep 600"]
    revoked, other = lab.spawn(command, POOLDECK_URL=lab.url, POOLDECK_TOKEN=token["token"]), lab.spawn(command)
    for process in (revoked, other):
        lab.wait_for_output(process, "inside")
    lab.api.delete(f"tokens/{token['id']}/").raise_for_status()
    assert revoked.wait(40) == 255 and "may no longer enter" in lab.output(revoked)
    lab.post(f"runs/{run}/cancel/")
    assert other.wait(40) in (143, 255)
    lab.wait_for(run, "cancelled")
    assert "is cancelled, so it has no process" in lab.cli("shell", run).stderr


def test_the_client_submits_a_folder_with_the_options_of_the_command(lab, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("import os; print(os.environ['A'], os.environ.get('POOLDECK_ARRAY_INDEX'))")
    monkeypatch.chdir(tmp_path)
    client = pooldeck.Client(lab.url, lab.token)
    first = client.submit(["python", "train.py"], variables={"A": 1}, time="1m", tags="x", cpus=0)
    rest = client.submit(
        [sys.executable, tmp_path / "train.py"], variables={"A": 2}, array=range(2), after=first, cpus=0
    )
    assert [client.wait(run)["state"] for run in rest] == ["completed"] * 2
    assert [lab.lines(run["id"]) for run in (first, *rest)] == [["1 None"], ["2 0"], ["2 1"]]
    with pytest.raises(pooldeck.PooldeckError, match="no option gpu"):
        client.submit(["a"], gpu=1)
    done = lab.cli(
        "submit", "--array", "3,5%1", "--var", "A", "--wait", "--", "python", "train.py", cwd=tmp_path, A="own"
    )
    assert done.returncode == 0 and lab.lines(lab.newest_run()["id"]) == ["own 5"]
