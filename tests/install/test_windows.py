"""Runs the SDK and the client on Windows' own Python, under Wine. `tests/install/fetch_windows` prepares it."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests import ROOT

FOLDER = Path(os.environ.get("WINDOWS_PYTHON", "/nonexistent"))
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="WINDOWS_PYTHON names no folder")
WINE = {"WINEPREFIX": str(FOLDER / "wine"), "WINEDEBUG": "-all"}


@pytest.fixture(scope="module", autouse=True)
def prefix():
    # Wine prints lines of its own when it first starts.
    subprocess.run(["wine", FOLDER / "python.exe", "-V"], env=os.environ | WINE, input="", check=True, timeout=120)


@pytest.fixture
def windows(lab, tmp_path):
    def run(*arguments, script="", code=0, url=lab.url):
        (tmp_path / "work").mkdir(exist_ok=True)
        (tmp_path / "work/train.py").write_text(f"import os, sys, time, pooldeck\n{textwrap.dedent(script)}")
        env = lab.env(POOLDECK_HOME=f"Z:{tmp_path}/home", POOLDECK_URL=url, POOLDECK_TOKEN=lab.token)
        env |= WINE | {"PYTHONPATH": f"Z:{ROOT}/agents"}
        command = ["wine", FOLDER / "python.exe", *map(str, arguments or ["train.py"])]
        done = subprocess.run(
            command, env=env, cwd=tmp_path / "work", input="", capture_output=True, encoding="cp1252", timeout=120
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_a_script_tracks(lab, windows, tmp_path):
    output = windows(
        script="""
        assert sys.platform == "win32"
        with pooldeck.init(params={"lr": 0.1}) as run:
            for step in range(300):
                run.log({"loss": step})
            print("hello"), run.log_file("train.py"), run.log_table("t", {"x": [1]}), run.log_model("train.py", "net")
            assert "import os" in run.use_model("net").read_text()
        """
    )
    run = lab.newest_run()
    assert run["state"] == "completed" and lab.values(run["id"], "loss") == [(step, step) for step in range(300)], (
        output
    )
    assert (
        "hello" in lab.lines(run["id"]) and not list(tmp_path.glob("home/outbox/*")) and len(output.splitlines()) == 2
    ), output


@pytest.mark.parametrize(
    ("ending", "code"), [("1 / 0", 1), ("sys.exit(3)", 3), ("run.finish(); 1 / 0", 1), ("os._exit(9)", 9)]
)
def test_a_failure_arrives_even_after_an_outage(lab, windows, ending, code):
    is_killed = "_exit" in ending
    windows(script=f"run = pooldeck.init(); run.log({{'x': 1}}); {ending}", code=code, url="" if is_killed else lab.url)
    if is_killed:
        windows("-m", "pooldeck", "sync")
    assert (run := lab.newest_run())["state"] == "failed" and lab.values(run["id"], "x") == [(0, 1)]


def test_a_folder_is_submitted_and_its_run_is_read(lab, windows, tmp_path):
    (tmp_path / "work/inner").mkdir(parents=True), (tmp_path / "work/inner/data.txt").write_text("found")
    script = "print(open('inner/data.txt').read()); pooldeck.init().log_file('inner')"
    assert "found" in windows("-m", "pooldeck", "submit", "--wait", "--", "python", "train.py", script=script)
    number = json.loads(windows("-m", "pooldeck", "runs", "--json"))["results"][0]["number"]
    for command in ("show", "logs", "download"):
        windows("-m", "pooldeck", command, number)
    assert "WSL" in windows("-m", "pooldeck", "up", code=1)
