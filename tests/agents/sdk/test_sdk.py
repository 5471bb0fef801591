"""Real scripts against a real server."""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import pooldeck
from tests.support.driver import FakeDriver, card
from tests.support.site import wait_until


def attempt_of(run):
    return run["tasks"][0]["attempts"][-1]


def test_a_script_is_tracked_and_read_back(tracker, tmp_path):
    output = tracker.run_script("""
        import argparse, logging, pathlib, sys
        import numpy as np
        logging.basicConfig(format="%(message)s")
        with pooldeck.init("lenet", argparse.Namespace(lr=1e-3), tags="base", notes="first try") as run:
            for step in range(3):
                run.log({"val": {"acc": np.float32(step / 4)}, "text": "words", "odd": float("inf")}, step=step * 10)
            pooldeck.log({"odd": float("nan")})
            run.log_image("sample", np.zeros((4, 4)), caption="dark")
            pathlib.Path("model.bin").write_bytes(b"first")
            run.log_file("model.bin", name="best/model.bin")
            pathlib.Path("model.bin").write_bytes(b"overwritten")
            run.log_file("missing.bin")
            run.update({"best": {"step": 20}}, name="quick")
            print("to stdout"); logging.warning("to an earlier handler"); sys.stderr.write("\\r10%\\r100%")
        run.log({"late": 1})
        print(run.id, run.url)
    """)
    run, client = tracker.newest_run(), pooldeck.Client(tracker.url, tracker.token)
    assert f"{run['id']} {tracker.url}/runs/{run['id']}/" in output
    assert [output.count(words) for words in ("no file or folder", "has finished")] == [1, 1]
    assert [run[key] for key in ("state", "flow", "name", "tags", "notes", "params")] == [
        *("completed", "lenet", "quick", ["base"], "first try"),
        {"lr": 0.001, "best": {"step": 20}},
    ]
    assert tracker.lines(run["id"])[-3:] == ["to stdout", "to an earlier handler", "100%"]
    assert tracker.outboxes() == []

    frame = client.runs("name = quick").to_pandas()
    assert (frame["params.best.step"][0], frame["metrics.val/acc"][0], frame["metrics.odd"].isna()[0]) == (
        20,
        0.5,
        True,
    )
    assert frame["created_at"].dt.year[0] > 2000
    points = client.series(run["number"], "odd").to_pandas()
    assert (list(points["step"]), str(list(points["value"]))) == ([0, 10, 20, 21], "[inf, inf, inf, nan]")
    assert [(one["name"], one["step"]) for one in client.artifacts(run)] == [("best/model.bin", None), ("sample", 21)]
    assert client.download(run, "best/model.bin", tmp_path).read_bytes() == b"first"
    with pytest.raises(pooldeck.PooldeckError, match="character 5"):
        client.runs("lr <")


def test_code_and_packages_are_recorded_and_secrets_are_not(tracker, tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    git("init", "--initial-branch", "trunk")
    git("remote", "add", "origin", "https://ada:SECRET-remote@example.org/repo.git")
    for name in ("model.py", ".env"):
        (tmp_path / name).write_text("depth = 1\n")
    git("add", ".")
    git("commit", "-m", "first")
    (tmp_path / "model.py").write_text('depth = 2\napi_key = "SECRET-diff"\n')
    (tmp_path / ".env").write_text("ANYTHING=SECRET-file\n")
    script = """
        import os, sys
        pooldeck.init(params={"auth": {"password": "SECRET-param"}, "url": os.environ["MY_TOKEN"]})
        print(sys.argv, dict(os.environ)["MY_TOKEN"], os.environ["POOLDECK_TOKEN"])
        raise RuntimeError(os.environ["MY_TOKEN"])
    """
    secrets = {"MY_TOKEN": "SECRET-env", "POOLDECK_TOKEN": tracker.token}
    tracker.run_script(script, "--hf-token", "SECRET-flag", cwd=tmp_path, code=1, **secrets)
    run = tracker.newest_run()
    (provenance,) = tracker.get(f"runs/{run['id']}/provenance/")["results"]
    assert (provenance["commit"], provenance["branch"]) == (git("rev-parse", "HEAD"), "trunk")
    assert (provenance["remote"], provenance["packages"]["pytest"]) == (
        "https://example.org/repo.git",
        pytest.__version__,
    )
    assert "-depth = 1\n+depth = 2\n" in provenance["diff"]
    assert run["command"][-2:] == ["--hf-token", "[secret]"]
    stored = repr([run, provenance, tracker.lines(run["id"])])
    assert ("SECRET" in stored, tracker.token in stored) == (False, False)


@pytest.mark.parametrize(
    ("ending", "code", "state", "cause"),
    [
        ("pass", 0, "completed", ""),
        ("def train(): 1 / 0\ntrain()", 1, "failed", "ZeroDivisionError: division by zero"),
        ("sys.exit(3)", 3, "failed", "Exited with code 3."),
        ("try: sys.exit(3)\nexcept SystemExit: pass", 0, "completed", ""),
        ("with run: raise SystemExit('no data')", 1, "failed", "no data"),
        ("run.finish(exit_code=2)", 0, "failed", "Exited with code 2."),
        ("raise KeyboardInterrupt", -signal.SIGINT, "cancelled", ""),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "failed", "The script ended without finishing"),
        ("def train(): ctypes.string_at(0)\ntrain()", -signal.SIGSEGV, "failed", "Fatal Python error: Segmentation"),
    ],
    ids=[
        "returns",
        "raises",
        "exit_code",
        "exit_caught",
        "exit_message",
        "finish_with_code",
        "ctrl_c",
        "sigkill",
        "segfault",
    ],
)
def test_how_a_script_ends_is_how_its_run_ends(tracker, ending, code, state, cause):
    no_core = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    start = f"import ctypes, os, resource, sys\n{no_core}\nrun = pooldeck.init()\nrun.log({{'loss': 1}})\n"
    tracker.run_script(start + ending, code=code)
    wait_until(lambda: not tracker.outboxes())
    run = tracker.newest_run()
    assert (run["state"], run["cause"][: len(cause) or None], run["summary"]["loss"]["count"]) == (state, cause, 1)
    assert ("in train" in attempt_of(run)["stderr_tail"]) == ("train" in ending)


def test_forked_and_spawned_workers_and_threads_log_to_one_run(tracker):
    tracker.run_script("""
        import multiprocessing, threading

        def work(run, name):
            for step in range(500):
                (run or pooldeck).log({name: step}, step=step)
            print("done", name)
            if name != "thread":
                (run or pooldeck).finish()

        if __name__ == "__main__":
            run = pooldeck.init()
            for kind, name, given in (("fork", "a", None), ("fork", "b", run), ("spawn", "c", run)):
                multiprocessing.get_context(kind).Process(target=work, args=(given, name)).start()
            threading.Thread(target=work, args=(run, "thread")).start()
    """)
    run = tracker.newest_run()
    for name in ("a", "b", "c", "thread"):
        assert tracker.values(run["id"], name) == [(step, step) for step in range(500)]
    assert (run["state"], {"done a", "done b"} <= set(tracker.lines(run["id"]))) == ("completed", True)


def test_a_sweep_without_finish_leaves_no_run_running(tracker):
    tracker.run_script("""
        import multiprocessing

        def trial(number):
            pooldeck.init("sweep", {"number": number}).log({"score": number})
            assert number != 3, "a bad trial"

        trial(0), trial(1)
        for number in (2, 3):
            worker = multiprocessing.get_context("fork").Process(target=trial, args=[number])
            worker.start(), worker.join()
        raise SystemExit(worker.exitcode)
    """, code=1)  # fmt: skip
    runs = tracker.get("runs/", flow="sweep", sort="params.number")["results"]
    assert [(run["summary"]["score"]["last"], run["state"]) for run in runs] == [
        *((number, "completed") for number in range(3)),
        (3, "failed"),
    ]


def test_cancelling_interrupts_the_script_which_has_readings(tracker):
    script = tracker.start_script("""
        import time
        with pooldeck.init("patient"):
            try:
                print("ready", flush=True)
                time.sleep(600)
            except KeyboardInterrupt:
                print("saving")
                raise SystemExit(130)
    """)
    (run,) = wait_until(lambda: tracker.get("runs/", flow="patient")["results"])
    query = {"name": "memory_used_bytes", "kind": "reading"}
    wait_until(lambda: tracker.api.get(f"runs/{run['id']}/series/", params=query).is_success)
    tracker.wait_for_line(run["id"], "ready")
    tracker.post(f"runs/{run['id']}/cancel/")
    assert (script.wait(60), tracker.run(run["id"])["state"], tracker.lines(run["id"])) == (
        130,
        "cancelled",
        ["ready", "saving"],
    )


@pytest.mark.parametrize(("variable", "own"), [("2,0", [0, 2]), (None, [1])])
def test_only_the_scripts_own_gpus_are_read(tracker, tmp_path, variable, own):
    driver = FakeDriver(tmp_path, [card(0), card(1), card(2, computing=[os.getpid()])])
    environment = {**driver.env, "CUDA_VISIBLE_DEVICES": variable}
    script = tracker.start_script(f"import time; pooldeck.init('gpus {own}'); time.sleep(600)", **environment)
    driver.change_card(1, computing=[script.pid] if variable is None else [])
    (run,) = wait_until(lambda: tracker.get("runs/", flow=f"gpus {own}")["results"])

    def has_readings(index):
        query = {"name": f"gpu/{index}/power_watts", "kind": "reading"}
        return tracker.api.get(f"runs/{run['id']}/series/", params=query).is_success

    wait_until(lambda: all(map(has_readings, own)))
    assert [index for index in range(3) if has_readings(index)] == own
    assert [gpu["index"] for gpu in attempt_of(tracker.run(run["id"]))["gpus"]] == own
    tracker.kill(script)
    wait_until(lambda: not tracker.outboxes())


def test_a_run_draws_its_charts_under_its_cell(tracker, monkeypatch, tmp_path):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, kernel = start_new_kernel(env=tracker.env(), cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        kernel.execute("import pooldeck\nrun = pooldeck.init()\nrun.log({'a <b>': 1})\nrun")
        while (message := kernel.get_iopub_msg(timeout=60))["msg_type"] != "update_display_data":
            pass
        assert '<img alt="a &lt;b&gt;" src="data:image/svg+xml' in message["content"]["data"]["text/html"]
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()


def test_a_notebook_starts_run_after_run_and_survives_an_error_in_a_cell(tracker, monkeypatch, tmp_path):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    environment = tracker.env(JPY_SESSION_NAME="/notebooks/explore.ipynb")
    manager, kernel = start_new_kernel(env=environment, cwd=tmp_path, stderr=subprocess.DEVNULL)
    cell = "import pooldeck\nrun = pooldeck.init()\nrun.log({'loss': 1})\nprint('in a cell')"
    try:
        for code in (cell, cell, "1 / 0", "run.log({'loss': 2}); print('later')"):
            kernel.execute_interactive(code, timeout=60, output_hook=lambda _: None)

        def states():
            runs = tracker.get("runs/", flow="explore")["results"]
            return sorted((run["state"], run["summary"].get("loss", {}).get("count", 0)) for run in runs)

        wait_until(lambda: states() == [("completed", 1), ("running", 2)])
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()
    wait_until(lambda: states() == [("completed", 1), ("completed", 2)])
    assert tracker.lines(tracker.get("runs/", flow="explore", sort="-created")["results"][0]["id"]) == [
        "in a cell",
        "later",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_file_goes_up_and_down_without_filling_memory(tracker, tmp_path):
    def peak_kb():
        return int(Path(f"/proc/{tracker.server.pid}/status").read_text().split("VmHWM:")[1].split()[0])

    (tmp_path / "big.bin").write_bytes(os.urandom(2**20) * 300)
    before_kb = peak_kb()
    tracker.run_script("pooldeck.init().log_file('big.bin')", cwd=tmp_path)
    number = tracker.newest_run()["number"]
    assert tracker.cli("download", number, "--to", tmp_path / "back").returncode == 0
    digests = [hashlib.sha256((tmp_path / name).read_bytes()).digest() for name in ("big.bin", "back/big.bin")]
    assert (digests[0], peak_kb() - before_kb < 100_000) == (digests[1], True)


def test_importing_pooldeck_loads_nothing_else():
    script = "import importlib, sys; before = set(sys.modules); import pooldeck; print(*set(sys.modules) - before)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "pooldeck\n"
