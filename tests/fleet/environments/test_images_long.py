"""Containers and images with real podman, buildah and registries. No test here has a GPU or reaches AWS."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from pooldeck.node.agent.isolation import FIRST_UID
from pooldeck_server.fleet.pools import wheel
from tests import ROOT
from tests.conftest import closed_cleanly, prepared_site
from tests.support import images
from tests.support.accounts import with_own_etc
from tests.support.flows import UserFlow
from tests.support.site import wait_until

pytestmark = [
    pytest.mark.skipif(
        os.geteuid() or not all(map(shutil.which, images.TOOLS)), reason=f"needs root and {images.TOOLS}"
    ),
    pytest.mark.timeout(900),
]
HUNTER2 = "$2b$04$oo0KWjJP9cCxPQE4fATtKuMFybLTNwv6N0JYTK.UpZpUKFmWL3o5e"
DECLARED = '@anaconda_base(python="3.12", packages={"six": "1.17.0"})'
STEPS = """
@card(type="blank")
@step
def start(self):
    import six
    current.card.append(Markdown("Made in " + sys.prefix))
    self.seen = [six.__version__, sys.version[:4], os.path.basename(sys.prefix), os.environ.get("MADE")]
    self.next(self.end)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, migrated_database):
    folder = tmp_path_factory.mktemp("site")
    site = prepared_site(
        folder, migrated_database, POOLDECK_CONTAINER_ENGINE="podman", **images.engine_settings(folder / "engine")
    )
    try:
        site.start_server().start_agent()
        site.registry = images.start_registry(site, "open")
        site.base = f"{site.registry}/base:1"
        images.push_base(site, site.base)
        yield site
    finally:
        closed_cleanly(site)
        shutil.rmtree(folder / "engine", ignore_errors=True)


def run_in(site, image, script, **request):
    return site.post("jobs/", command=["sh", "-c", script], image=image, **{"pool": "lab", **request})["id"]


def containers(site):
    """Return the tasks' containers. The probe of a new image runs beside the task, and may end after it."""
    listed = subprocess.check_output(["podman", "ps", "--all", "--format={{.Names}}"], env=site.env(), text=True)
    return [name for name in listed.split() if not name.endswith("-probe")]


def test_a_task_runs_in_an_image_that_has_nothing_of_ours(site, tmp_path):
    (tmp_path / "mine.txt").write_text("my file\n")
    script = 'cat mine.txt; echo $MADE $NNODES; touch "$OUTPUT_PATH/made"; exit 3'
    done = site.cli("submit", "--wait", "--image", site.base, "--", "sh", "-c", script, cwd=tmp_path)
    run = site.newest_run()
    assert done.stdout.splitlines()[1:] == ["my file", "by-the-image 1"] and run["cause"] == "Exited with code 3."
    assert Path(run["jobs"][0]["output_path"], "made").exists() and not containers(site)
    assert site.get(f"builds/{site.attempt(run['id'])['build']}/")["kind"] == "pull"


def test_it_is_measured_gets_sigterm_and_is_killed_after_the_grace_period(site):
    site.api.patch("pools/lab/", json={"grace_seconds": 2}).raise_for_status()
    run = run_in(site, site.base, "trap 'echo asked to stop' TERM; echo ready; while true; do :; done")
    site.wait_for_line(run, "ready")
    readings = {"name": "cpu_percent", "kind": "reading"}
    wait_until(lambda: max(site.api.get(f"runs/{run}/series/", params=readings).json().get("max") or [0]) > 20)
    site.post(f"runs/{run}/cancel/")
    site.wait_for(run, "cancelled")
    assert site.lines(run).count("asked to stop") == 1 and not containers(site)


def test_secrets_reach_the_container_and_not_the_engines_own_variables(site):
    secrets = {"CONTAINERS_CONF": "/no/such/file", "KEY": "first $(line)\nsecond 'line'"}
    for name, value in secrets.items():
        site.cli("secret", "set", name, stdin=value)
    run = run_in(
        site, site.base, 'echo "$CONTAINERS_CONF" ${#KEY}; env | busybox grep -c ^POOLDECK_SECRET_; echo "$KEY"'
    )
    site.wait_for(run, "completed")
    for name in secrets:
        site.cli("secret", "delete", name)
    assert site.lines(run) == ["[secret] 28", "0", "[secret]", "[secret]", ""]


def test_its_memory_is_limited(site):
    run = run_in(site, site.base, "x=x; while true; do x=$x$x; done", memory_bytes=64 * 2**20)
    assert site.wait_for(run, "failed")["cause"].startswith("Out of memory")


def test_a_private_registry_needs_the_nodes_login_and_says_so(site):
    private = images.start_registry(site, "private", HUNTER2)
    run = run_in(site, f"{private}/base:1", "true")
    assert f"run `podman login {private}` on the node" in site.wait_for(run, "failed")["cause"]
    login = ["podman", "login", "--tls-verify=false", "-u", "ada", "--password-stdin", private]
    subprocess.run(login, env=site.env(), input=b"hunter2", check=True)
    site.wait_for(run_in(site, f"{private}/base:1", "true"), "completed")
    assert "Check the name" in site.wait_for(run_in(site, f"{site.registry}/none:1", "true"), "failed")["cause"]


def test_a_build_that_fills_the_disk_says_so_and_leaves_nothing(site, tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "e.yml").write_text("dependencies: [python=3.12]")
    build = f"{sys.executable} -m pooldeck env build e.yml"
    script = f"mount -t tmpfs -o size=60m none small && ! {build} && ls -d small/environments/*/ 2>/dev/null"
    home = site.env(POOLDECK_HOME=tmp_path / "small")
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script], cwd=tmp_path, env=home, capture_output=True, text=True
    )
    assert "is full, so the environment was not built" in done.stderr and not done.stdout, done.stderr


def install_for_all(site, folder):
    """Install the agent where every account can run it, since the tests' own Python may be readable only by root."""
    (folder / wheel.FILE_NAME).write_bytes(site.api.get(f"install/{wheel.FILE_NAME}").content)
    pip = [f"./{wheel.FILE_NAME}", f"-c {ROOT / 'constraints.txt'}"]
    (folder / "agent.yml").write_text(json.dumps({"dependencies": ["python=3.12", {"pip": pip}]}))
    done = site.cli("env", "build", folder / "agent.yml", "--json", POOLDECK_HOME=folder / "own")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["python"]


def test_an_isolated_node_builds_and_runs_containers_as_the_tasks_account(site, packages, tmp_path, tmp_path_factory):
    with tempfile.TemporaryDirectory(prefix="pooldeck-node-", dir="/tmp") as home:
        Path(home).chmod(0o755)
        joining = {"POOLDECK_HOME": home, "POOLDECK_URL": site.url, "POOLDECK_TOKEN": site.token}
        command = [install_for_all(site, Path(home)), "-m", "pooldeck", "agent", "--isolate", "--pool", "shared"]
        agent = site.spawn([*with_own_etc(tmp_path_factory.mktemp("node")), *command], **joining, **packages.env)
        site.wait_for_output(agent, "is online")
        run = run_in(
            site, site.base, 'id -u; touch own "$OUTPUT_PATH/own"; touch /bin/x || echo refused', pool="shared"
        )
        site.wait_for(run, "completed")
        assert {str(FIRST_UID + 1), "refused"} <= set(site.lines(run))
        (tmp_path / "r.txt").write_text("scipy")
        command = ["submit", "--wait", "--pool", "shared", "--env", "r.txt", "--", "python", "-c", "import scipy"]
        done = site.cli(*command, cwd=tmp_path, **packages.env)
        assert done.returncode == 0, done.stderr
        assert {path.stat().st_uid for path in Path(home, "environments-of").glob("*/*")} == {FIRST_UID + 1}
        site.kill(agent)


def test_an_environment_is_mounted_into_an_image_and_logs_from_there(site, tmp_path):
    (tmp_path / "e.yml").write_text("dependencies: [python=3.12, six=1.17.0]\nvariables: {GREETING: hello}")
    code = (
        "import os, six, pooldeck; pooldeck.init().log({'loss': 2}); print(os.environ['MADE'], os.environ['GREETING'])"
    )
    done = site.cli(
        "submit",
        "--wait",
        "--pool",
        "lab",
        "--env",
        "e.yml",
        "--image",
        site.base,
        "--",
        "python",
        "-c",
        code,
        cwd=tmp_path,
    )
    assert "by-the-image hello" in done.stdout and site.newest_run()["summary"]["loss"]["last"] == 2, done.stderr


def test_one_lock_serves_a_flow_here_on_a_pool_and_baked(site):
    flow, seen = UserFlow(site, STEPS, decorators=DECLARED), "run.data.seen"
    assert "needs --environment=anaconda" in flow.run(code=1)
    flow.run("--environment=anaconda", "run")
    here = flow.ask(seen)
    assert here[:2] == ["1.17.0", "3.12"] and "TestFlow" in site.browser().get(f"/runs/{flow.number}/").text
    on_pool = ["--environment=fast-bakery", "run", "--with", "kubernetes:compute_pool=lab"]
    assert "has no registry in its settings, so no image is baked" in flow.run(*on_pool) and flow.ask(seen) == here

    site.api.patch("pools/lab/", json={"registry": f"{site.registry}/team", "base_image": site.base}).raise_for_status()
    assert "Baking " in flow.run(*on_pool) and flow.ask(seen) == [*here[:3], "by-the-image"]
    assert flow.ask("len(get_cards(run['start'].task))") == 1
    (tag,) = httpx.get(f"http://{site.registry}/v2/team/project-1/tags/list", trust_env=False).json()["tags"]
    assert tag.startswith(here[2]) and site.get("locks/", environment="TestFlow")["count"] == 1
    subprocess.run(["podman", "rmi", f"{site.registry}/team/project-1:{tag}"], env=site.env(), check=True)
    output = flow.run(*on_pool)
    assert "Baking " not in output and "Locking" not in output

    plain = UserFlow(site, STEPS, name="Plain")
    plain.run("run", "--with", f"kubernetes:compute_pool=lab,image={site.registry}/team/project-1:{tag}")
    assert plain.ask(seen) == [*here[:3], "by-the-image"]


def test_metaflows_own_decorators_work_on_pools_and_ours_without_a_server(site, packages, tmp_path):
    steps = """
        @pypi(packages={"scipy": "2.0"})
        @pool(name="lab")
        @step
        def start(self):
            import scipy
            self.next(self.end)

        @conda(disabled=True)
        @step
        def end(self):
            import django
    """
    index = {name: value for name, value in packages.env.items() if name != "CONDA_CHANNEL_ALIAS"}
    UserFlow(site, steps, "Stock", '@conda_base(python="3.12", packages={"six": "1.17.0"})').run(
        "--environment=conda", "run", **index
    )
    alone = UserFlow(site, STEPS, "Alone", DECLARED)
    alone.run("--environment=anaconda", "run", POOLDECK_METAFLOW="off")
    assert alone.ask("run.data.seen[:2]", POOLDECK_METAFLOW="off") == ["1.17.0", "3.12"]


def test_a_command_enters_the_container_with_the_tasks_secrets(site):
    run = run_in(site, site.base, "echo ready; sleep 600", variables={"API_KEY": "k3y-value-123456", "PLAIN": "a b"})
    site.wait_for_line(run, "ready")
    done = site.cli("exec", run, "--", "sh", "-c", 'echo "$MADE $API_KEY $PLAIN $PWD"')
    assert done.stdout == f"by-the-image k3y-value-123456 a b {site.attempt(run)['work_dir']}\n", done.stderr
    site.post(f"runs/{run}/cancel/")
    site.wait_for(run, "cancelled")
