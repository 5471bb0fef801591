"""Environments and images on a real Slurm, whose nodes reach neither the server, the package index nor the registry."""

import contextlib

import pexpect
import pytest

from tests.compute.engines.contract import SLEEP
from tests.support import images, projects
from tests.support.packages import Packages
from tests.support.services import program
from tests.support.site import POOLDECK, Site, wait_until

pytestmark = pytest.mark.timeout(600)
# The registry has no TLS. The tests run as root, and their containers need none of its privileges.
APPTAINER = {"APPTAINER_NOHTTPS": "true", "APPTAINER_NO_PRIVS": "true"}


@pytest.fixture
def rig(slurm_rig):
    slurm_rig.url = slurm_rig.site.url
    return slurm_rig


@pytest.fixture(scope="module")
def registry(sandbox, tmp_path_factory):
    for name in ("apptainer", "buildah", "docker-registry", "busybox"):
        program(name)
    with contextlib.closing(Site(tmp_path_factory.mktemp("registry"))) as site:
        site.settings |= images.engine_settings(site.folder / "engine")
        address = images.start_registry(site, "registry")
        images.push_base(site, f"{address}/base")
        images.push_oldest_python(site, f"{address}/python:3.8", f"{address}/base")
        yield address


def test_an_environment_is_built_once_on_the_login_node(rig, tmp_path):
    with contextlib.closing(Packages(tmp_path / "index")) as packages:
        packages.wheel("slow-kernels", "1.5")
        rig.restart_agent(**packages.env)
        (folder := tmp_path / "project").mkdir()
        (folder / "requirements.txt").write_text("slow-kernels\n")
        (folder / "train.py").write_text("import slow_kernels; print('version', slow_kernels.__version__)")
        runs = []
        for _ in range(2):
            submit = ("submit", "--pool", "far", "--env", "requirements.txt", "--", "python", "train.py")
            done = rig.site.cli(*submit, cwd=folder, **packages.env)
            assert done.returncode == 0, done.stderr
            runs.append(rig.site.newest_run()["id"])
            rig.wait_for_reason(runs[-1], "Its environment is being prepared on the login node.")
        assert rig.cluster.jobs() == []
        packages.allow_slow_downloads.set()
        for run in runs:
            rig.site.wait_for(run, "completed", 120)
            assert rig.site.lines(run) == ["version 1.5"]
        assert sum(path.endswith(".whl") for path in packages.requests) == 1


def test_a_gang_runs_in_its_image_and_is_stopped_there(rig, registry):
    rig.restart_agent(**APPTAINER)
    rig.change({"binds": [f"{rig.site.folder}:/data:ro"]})
    script = "import os, signal, sys; signal.signal(15, lambda *_: sys.exit('saved'))\n"
    script += "print(sys.version[:3], os.environ['MADE'], os.path.isdir('/data/login'))\n"
    run = rig.submit(script + SLEEP, image=f"{registry}/python:3.8", nodes=2)
    wait_until(lambda: rig.site.lines(run).count("ready") == 2 or rig.site.run(run)["cause"], 300, 0.5)
    assert rig.site.lines(run).count("3.8 by-the-image True") == 2, rig.site.run(run)["cause"]
    rig.remove_all()
    assert (rig.site.wait_for(run, "failed")["warnings"], rig.site.lines(run).count("saved")) == ([], 2)
    wait_until(lambda: not rig.jobs())


def test_images_that_will_not_do_say_why(rig, registry):
    rig.restart_agent(**APPTAINER)
    absent, bare = (rig.submit("pass", image=f"{registry}/{name}") for name in ("absent", "base"))
    assert rig.site.wait_for(absent, "failed")["cause"].startswith(f"Its image {registry}/absent cannot be pulled. ")
    assert rig.site.wait_for(bare, "failed", 120)["cause"].endswith("It found no Python 3.8 or later there.")


def test_a_project_is_installed_and_its_job_can_be_entered(rig, tmp_path):
    with contextlib.closing(Packages(tmp_path / "index")) as packages:
        packages.borrow(*projects.BUILD_TOOLS)
        rig.restart_agent(**packages.env)
        more = f'[project.scripts]\ntrain = "app:main"\n{projects.uv_index(packages)}'
        source = "import time\ndef main():\n    print('ready'); time.sleep(600)"
        app = projects.write(
            tmp_path / "app", {"pyproject.toml": projects.project("app", more=more), "src/app/__init__.py": source}
        )
        projects.uv(app, "lock")
        done = rig.site.cli("submit", "--pool", "far", "--nodes", "2", "--", "train", cwd=app, **packages.env)
        assert done.returncode == 0, done.stderr
        run = rig.site.newest_run()["id"]
        wait_until(lambda: rig.site.lines(run).count("ready") == 2 or rig.site.run(run)["cause"], 300, 0.5)
    code = "import app, os, sys; print(os.environ['NODE_RANK'], len(sys.stdin.read()))"
    done = rig.site.cli("exec", run, "--rank", "1", "--", "python", "-c", code, stdin="x" * 1_000_000)
    assert done.stdout == "1 1000000\n", done.stderr + rig.site.run(run)["cause"]
    assert rig.site.cli("stack", run).stdout.startswith("2 ranks wait in main (__init__.py:3).")
    shell = pexpect.spawn(POOLDECK[0], [*POOLDECK[1:], "shell", run], env=rig.site.env(), timeout=60)
    shell.expect(r"\[task\]")
    shell.sendline("exit $((SLURM_PROCID + 7))")
    assert shell.wait() == 7
    rig.site.post(f"runs/{run}/cancel/")
    rig.site.wait_for(run, "cancelled", 120)
