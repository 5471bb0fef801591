"""Task-side code runs in users' training environments, as far back as Python 3.8."""

import os
import shutil
import subprocess
from pathlib import Path

import pynvml
import pytest

import pooldeck
from pooldeck.delivery import spool
from pooldeck.node.supervisor.folder import AttemptFolder
from pooldeck.node.supervisor.launch import Launch
from pooldeck.protocol.batch import decode
from pooldeck_server.fleet.pools.wheel import SDK_FILE_NAME
from tests.support.driver import FakeDriver, card

TASK_SIDE = ("protocol", "client", "sdk", "delivery", "delivery/outbox", "benchmark")
TASK_SIDE += (
    "node/supervisor",
    "node/runner",
    "monitoring",
    "monitoring/gpus",
    "sdk/sender_process",
    "client/file_relay",
)
NOT_IMPORTABLE_ALONE = (
    "node.runner.bootstrap",
    "node.supervisor.__main__",
    "monitoring.gpus.__main__",
    "benchmark.workload",
    "benchmark.collective",
)
PACKAGE = Path(pooldeck.__file__).parent


@pytest.fixture
def old_python():
    python = shutil.which(os.environ.get("OLDEST_PYTHON", "python3.8"))
    if not python or subprocess.run([python, "-V"], capture_output=True).stdout[:11] != b"Python 3.8.":
        pytest.skip("needs python3.8 on PATH, or its path in OLDEST_PYTHON")
    return python


def test_a_supervisor_and_its_task_need_only_python_3_8_and_pynvml(old_python, tmp_path):
    shutil.copy(pynvml.__file__, tmp_path)
    driver = FakeDriver(tmp_path, [card(0)])
    paths = os.pathsep.join([str(PACKAGE.parent), str(tmp_path), driver.env["PYTHONPATH"]])
    env = {"PYTHONPATH": paths, "FAKE_NVML_STATE": str(driver.path), "PATH": os.environ["PATH"]}
    env |= {"POOLDECK_RUN_ID": "run", "POOLDECK_HOME": str(tmp_path / "home")}
    modules = {f"{part}.{file.stem}".replace("/", ".") for part in TASK_SIDE for file in (PACKAGE / part).glob("*.py")}
    imports = "".join(f"import pooldeck.{module}\n" for module in modules.difference(NOT_IMPORTABLE_ALONE))
    task = f"""{imports}
import pathlib, time
pooldeck.init().log({{"loss": 0.5}}, 1)
while not any(b"power_watts" in file.read_bytes() for file in pathlib.Path("../attempt").glob("*.spool")):
    time.sleep(0.05)
print("done")
"""
    folder = AttemptFolder(tmp_path / "attempt")
    folder.create()
    (tmp_path / "work").mkdir()
    launch = Launch([old_python, "-s", "-c", task], str(tmp_path / "work"), env, [card(0)["uuid"]]).to_json()
    subprocess.run(
        [old_python, "-s", "-m", "pooldeck.node.supervisor", folder.path], input=launch, env=env, check=True, timeout=60
    )

    batches = [decode(batch.body) for batch in spool.Spool(folder.path).batches()]
    assert [text for batch in batches for text in batch.lines.texts] == ["done"]
    assert any("loss" in batch.metrics for batch in batches)
    assert batches[-1].ended.exit_code == 0


def test_the_small_wheel_tracks_signs_in_and_syncs_on_python_3_8(old_python, site, tmp_path):
    wheel = tmp_path / SDK_FILE_NAME
    wheel.write_bytes(site.api.get(f"install/{SDK_FILE_NAME}").content)
    assert wheel.stat().st_size < 600_000
    subprocess.run([old_python, "-m", "venv", tmp_path / "training"], check=True)
    tools, laptop = tmp_path / "training" / "bin", site.env(POOLDECK_HOME=tmp_path / "laptop", PYTHONPATH=None)

    def run(tool, *arguments):
        done = subprocess.run([tools / tool, *arguments], env=laptop, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("pip", "install", "--no-index", "--no-deps", wheel)
    run("python", "-c", "import pooldeck; pooldeck.init('old', {'lr': 0.1}).log({'loss': 0.5})")
    run("pooldeck", "login", site.url, "--token", site.token)
    assert "Delivered: old" in run("pooldeck", "sync")
    reading = "import pooldeck; c = pooldeck.Client(); print(c.series(c.runs('lr = 0.1')[0])[0]['value'])"
    assert run("python", "-c", reading) == "0.5\n"
