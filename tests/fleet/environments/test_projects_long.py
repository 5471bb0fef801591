"""Users' repositories run as they are on a real agent, with real build tools from an index on loopback."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.conftest import closed_cleanly, prepared_site
from tests.support.projects import BUILD_TOOLS, project, uv, uv_index, write

C_SOURCE = """
    #include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "from C", -1};
    PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
MAIN = """
    import importlib.metadata, pathlib
    def main():
        import core, moved, shared
        from core import fast
        settings = (pathlib.Path(__file__).parents[2] / "settings.txt").read_text()
        print(importlib.metadata.version("app"), moved.__version__, fast.__doc__, shared.WORD, settings)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, migrated_database, packages):
    packages.borrow(*BUILD_TOOLS)
    site = prepared_site(tmp_path_factory.mktemp("site"), migrated_database, **packages.env)
    try:
        site.start_server().start_agent()
        yield site
    finally:
        closed_cleanly(site)


def submit(site, folder, *arguments, state="completed"):
    done = site.cli("submit", "--json", *arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    run = site.wait_for(json.loads(done.stdout)["id"], state, 120)
    build = site.attempt(run["id"])["build"]
    return run | {
        "said": done.stderr,
        "lines": site.lines(run["id"]),
        "log": build and site.get(f"builds/{build}/")["log"],
    }


def test_a_workspace_runs_with_its_lock_commands_and_compiled_parts(site, packages, tmp_path):
    packages.wheel("moved", "1.0")
    sources = '[tool.uv.sources]\ncore = { workspace = true }\nshared = { path = "../shared" }\n'
    more = (
        f'[project.scripts]\ntrain = "app:main"\n[tool.uv.workspace]\nmembers = ["core"]\n{sources}{uv_index(packages)}'
    )
    setuptools = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
    setup = "import setuptools as s; s.setup(packages=['core'], ext_modules=[s.Extension('core.fast', ['fast.c'])])"
    files = {"pyproject.toml": project("app", "moved", "core", "shared", more=more), "src/app/__init__.py": MAIN}
    files |= {"core/pyproject.toml": project("core", build=setuptools), "core/setup.py": setup, "core/fast.c": C_SOURCE}
    files |= {"../shared/pyproject.toml": project("shared"), "../shared/src/shared/__init__.py": "WORD = 'outside'"}
    app = write(tmp_path / "app", files | {"core/core/__init__.py": "", "settings.txt": "first"})
    uv(app, "lock")
    packages.wheel("moved", "2.0")
    listed = json.loads(site.cli("submit", "--dry-run", "--json", cwd=app).stdout)["files"]
    assert ".pooldeck-projects/_/shared/pyproject.toml" in listed

    first = submit(site, app, "--", "train")
    assert first["lines"] == ["1.0 1.0 from C outside first"], first["log"]
    assert "Using this project's environment, from uv.lock" in first["said"] and "a copy of it is sent" in first["said"]
    assert submit(site, app, "--", "train")["log"] is None

    changed = submit(site, write(app, {"settings.txt": "second"}), "--", "train")
    assert changed["lines"] == ["1.0 1.0 from C outside second"]
    assert (
        "Installing the project." in changed["log"] and "core" not in changed["log"] and "moved" not in changed["log"]
    )
    assert submit(site, app / "core", "--", "python", "-c", "import core.fast")["state"] == "completed"
    assert (
        "No module named 'moved'"
        in submit(site, app, "--env", "none", "--", "python", "-c", "import moved", state="failed")["cause"]
    )

    write(app, {"core/fast.c": "#include <missing.h>"})
    cause = submit(site, app, "--", "train", state="failed")["cause"]
    assert cause.startswith("core could not be built: fast.c:1:10: fatal error: missing.h")


def test_a_requirements_file_installs_its_project_and_a_wheel_that_travels_with_the_code(site, packages, tmp_path):
    packages.wheel("vendored", "1.0", index="elsewhere")
    files = {"pyproject.toml": project("app"), "app/__init__.py": "from importlib.metadata import version"}
    app = write(tmp_path / "app", files | {"requirements.txt": "-e .\nvendored-1.0-py3-none-any.whl"})
    shutil.copy(next((packages.folder / "elsewhere/vendored").glob("*.whl")), app)
    code = "import app, vendored; print(app.version('app'))"
    first = site.post("jobs/", command=["sleep", "600"], cpus=site.node()["cpus"])["id"]
    done = site.cli("submit", "--json", "--env", "requirements.txt", "--", "python", "-c", code, cwd=app)
    shutil.rmtree(app)
    site.post(f"runs/{first}/cancel/")
    assert site.lines(site.wait_for(json.loads(done.stdout)["id"], "completed")["id"]) == ["1.0"]


def test_a_project_without_a_package_still_runs_and_an_unused_environment_can_be_deleted(site, tmp_path):
    app = write(tmp_path / "bare", {"pyproject.toml": project("bare", "numpy"), "train.py": "import numpy"})
    assert "no package to install" in submit(site, app, "--env", "pyproject.toml", "--", "python", "train.py")["log"]
    write(app, {"spare.txt": "scipy"})
    assert site.cli("env", "lock", "spare.txt", cwd=app).returncode == 0
    assert "Runs have used bare/pyproject.toml" in site.cli("env", "delete", "bare/pyproject.toml").stderr
    assert site.cli("env", "delete", "--unused").stdout == "Deleted 1 environment.\n"
    subprocess.run(["touch", "-d", "10 days ago", *site.home.glob("environments/*.json")], check=True)
    assert json.loads(site.cli("env", "prune", "--json").stdout)["freed_bytes"] > 0
    assert not list(site.home.glob("environments/*/bin"))
    assert submit(site, app, "--env", "pyproject.toml", "--", "python", "train.py")["log"]


def test_a_flow_runs_its_steps_on_a_pool_in_the_uv_project(site, packages, tmp_path):
    packages.borrow("requests", "idna", "urllib3", "certifi", "charset-normalizer")
    flow = """
        from metaflow import FlowSpec, pool, step

        class Locked(FlowSpec):
            @pool
            @step
            def start(self):
                import app, pandas
                self.found = (app.WORD, pandas.__version__)
                self.next(self.end)

            @step
            def end(self):
                print("found", *self.found)

        Locked()
    """
    files = {"pyproject.toml": project("app", "pandas", more=uv_index(packages)), "src/app/__init__.py": "WORD = 'own'"}
    app = write(tmp_path / "app", files | {"flows/locked.py": flow})
    uv(app, "lock")
    process = site.spawn([sys.executable, "locked.py", "--environment=uv", "run"], cwd=app / "flows")
    assert process.wait(120) == 0 and "found own 2.0" in site.output(process), site.output(process)
