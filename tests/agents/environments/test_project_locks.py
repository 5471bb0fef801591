"""Projects' own locks and source builds, with the real uv and Poetry and an index on loopback."""

import subprocess
import sys
from dataclasses import replace

import pytest

from pooldeck.environments import building, locking, reading, settings, torch_detection
from pooldeck.environments.store import Store
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import Target
from tests.support.projects import poetry, project, uv, uv_index, write

POOL = Target("linux-x86_64", "2.28", "12.1", "{}.{}.0".format(*sys.version_info))


@pytest.fixture
def app(tmp_path, packages, monkeypatch):
    for name, value in packages.env.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    (folder := tmp_path / "app").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def solve(app, store):
    return lambda name="pyproject.toml", target=POOL: locking.solve(
        reading.read(name), target, settings.current(), store.cache
    )


def versions(lock):
    return {one.name: one.version for one in lock.packages if one.kind == "pypi"}


def test_a_uv_lock_gives_its_own_versions_until_it_is_out_of_date(app, solve, packages):
    packages.wheel("moving", "1.0")
    more = '[project.optional-dependencies]\ngpu = ["torch"]\n'
    more += f'[dependency-groups]\ndev = ["pandas"]\ndocs = ["scipy"]\n{uv_index(packages)}'
    write(app, {"pyproject.toml": project("app", "moving", "numpy; sys_platform == 'darwin'", more=more)})
    uv(app, "lock")
    uv(app, "export", "--no-dev", "-o", "pylock.toml")
    packages.wheel("moving", "2.0")
    lock = solve()
    assert (versions(lock), lock.projects) == ({"moving": "1.0", "pandas": "2.0"}, ["."])
    assert solve("uv.lock") == lock and reading.read("uv.lock").name == "app/pyproject.toml"
    assert versions(solve("pylock.toml")) == {"moving": "1.0"}
    with_gpu = solve("pyproject.toml[GPU, docs]")
    assert "scipy" in versions(with_gpu) and torch_detection.in_lock(with_gpu).cuda == "13.0"

    write(app, {"pyproject.toml": project("app", "moving>=2", more=more)})
    assert locking.fingerprint(reading.read("uv.lock"), settings.current()) != lock.fingerprint
    with pytest.raises(PooldeckError, match=r"uv\.lock is out of date.* Run `uv lock` in "):
        solve()
    with pytest.raises(PooldeckError, match=r"pylock\.toml is out of date: nothing in it satisfies moving>=2"):
        solve("pylock.toml")


def test_a_lock_that_does_not_cover_the_pool_is_refused_with_a_fix_that_works(app, solve, packages):
    packages.wheel("native", "1.0", tag="py3-none-manylinux_2_17_x86_64")
    packages.wheel("native", "2.0", tag="py3-none-macosx_11_0_arm64")
    write(app, {"pyproject.toml": project("app", "native", more=uv_index(packages))})
    uv(app, "lock")
    with pytest.raises(PooldeckError, match=r"does not cover .* linux-x86_64.*no such file of native 2\.0") as refusal:
        solve()
    marker = str(refusal.value).split('"')[1]
    more = f'[tool.uv]\nrequired-environments = ["{marker}"]\n{uv_index(packages)}'
    write(app, {"pyproject.toml": project("app", "native", more=more)})
    uv(app, "lock")
    assert versions(solve()) == {"native": "1.0"}

    more = f"[tool.uv]\nenvironments = [\"sys_platform == 'darwin'\"]\n{uv_index(packages)}"
    write(app, {"pyproject.toml": project("app", "native", more=more)})
    uv(app, "lock")
    with pytest.raises(PooldeckError, match=r"only for other platforms.* `environments`"):
        solve()


def test_the_python_is_one_that_the_lock_has_wheels_for_or_the_pinned_one(app, solve, packages):
    packages.wheel("elderly", "1.0", tag="cp39-cp39-manylinux_2_17_x86_64")
    write(app, {"pyproject.toml": project("app", "elderly", more=uv_index(packages))})
    # An option that only its author had does not make a lock out of date.
    uv(app, "lock", "--resolution=lowest")
    assert (solve().python, solve().has_own_python) == ("3.9.19", True)
    write(app, {"pyproject.toml": project("app", "numpy", more=uv_index(packages)), ".python-version": "3.13\n"})
    uv(app, "lock")
    assert solve(target=replace(POOL, python="3.12.3")).python == "3.13.1"


@pytest.mark.parametrize("is_locked", [True, False])
def test_workspace_members_and_path_sources_are_projects_from_any_folder(app, solve, packages, monkeypatch, is_locked):
    sources = '[tool.uv.sources]\ncore = { workspace = true }\nshared = { path = "../shared" }\n'
    more = f'[tool.uv.workspace]\nmembers = ["packages/*"]\n{sources}{uv_index(packages)}'
    files = {"pyproject.toml": project("app", "core", more=more, build="")}
    files |= {"packages/core/pyproject.toml": project("core", "numpy", "shared")}
    files |= {"packages/tool/pyproject.toml": project("tool", "core", "scipy")}
    write(app, files | {"../shared/pyproject.toml": project("shared", "pandas")})
    if is_locked:
        uv(app, "lock")
    lock = solve()
    assert (sorted(lock.projects), list(versions(lock))) == (["../shared", "packages/core"], ["numpy", "pandas"])
    monkeypatch.chdir(app / "packages/tool")
    assert sorted(solve().projects) == [".", "../../../shared", "../core"]


def test_a_poetry_lock_gives_its_own_versions_and_sources(app, solve, packages):
    packages.wheel("drifting", "1.0")
    text = f"""
        [tool.poetry]
        name = "app"
        version = "1.0"
        [tool.poetry.dependencies]
        python = "^3.9"
        drifting = "*"
        torch = {{ version = "2.5.1+cu121", source = "pytorch" }}
        lib = {{ path = "lib", develop = true }}
        [tool.poetry.group.dev.dependencies]
        pandas = "*"
        [tool.poetry.group.docs]
        optional = true
        dependencies = {{ scipy = "*" }}
        [[tool.poetry.source]]
        name = "own"
        url = "{packages.url}/simple"
        [[tool.poetry.source]]
        name = "pytorch"
        url = "{packages.url}/whl/cu121"
        priority = "explicit"
    """
    write(app, {"pyproject.toml": text, "lib/pyproject.toml": project("lib")})
    poetry(app, "lock")
    packages.wheel("drifting", "2.0")
    lock = solve("poetry.lock")
    assert versions(lock) == {"drifting": "1.0", "filelock": "2.0", "pandas": "2.0", "torch": "2.5.1+cu121"}
    assert sorted(lock.projects) == [".", "lib"] and all(one.sha256 for one in lock.packages)
    write(app, {"pyproject.toml": text.replace('drifting = "*"', 'drifting = "^2"')})
    with pytest.raises(PooldeckError, match=r"poetry\.lock is out of date.* Run `poetry lock`"):
        solve()
    (app / "uv.lock").touch()
    with pytest.raises(PooldeckError, match=r"both uv\.lock and poetry\.lock\. Name one"):
        solve()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("uv.lock", "<<<<<<< HEAD\nversion = 1", "line 1: it has a merge conflict"),
        ("uv.lock", "package = 3", "wrong form"),
        ("pylock.toml", "[[packages]]\nname = 'a'\nmarker = 'what'", "wrong form"),
        ("pylock.toml", "[[packages]]\nversion = '1'", "wrong form"),
        ("pylock.toml", "[[packages]]\nname = 'two words'\nsdist = {url = 'https://example.com/a.zip'}", "wrong form"),
        ("pylock.toml", "", "it is empty"),
    ],
)
def test_a_damaged_lock_is_refused_with_its_name(app, solve, name, text, message):
    write(app, {"pyproject.toml": project("app"), name: text})
    with pytest.raises(PooldeckError, match=message):
        solve(name)


def output_of(built, code):
    return subprocess.run([built.python, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize(
    ("name", "settings_text"),
    [
        ("requirements.txt", ""),
        ("pyproject.toml", 'no-build-isolation-package = ["flash"]'),
        ("pyproject.toml", 'extra-build-dependencies = { flash = [{ requirement = "torch", match-runtime = true }] }'),
    ],
)
def test_a_package_that_imports_torch_is_built_against_the_locked_one(app, solve, store, packages, name, settings_text):
    packages.wheel("psutil", "1.0")
    packages.sdist("flash", "1.0", "scipy", imports="import psutil, torch")
    wanted = ("torch==2.5.1+cu121", "flash")
    text = project("app", *wanted, more=f"[tool.uv]\n{settings_text}", build="") if settings_text else "\n".join(wanted)
    write(app, {name: text})
    lock = solve(name)
    assert list(versions(lock)) == ["filelock", "flash", "scipy", "torch"]
    code = "import flash, importlib.util as u; print(flash.BUILT_WITH, u.find_spec('psutil'))"
    assert output_of(building.build(lock, store), code) == "2.5.1+cu121 None"


def test_a_failed_build_begins_with_its_own_error(app, solve, store, packages):
    packages.sdist("broken", "1.0", imports="raise OSError('CUDA_HOME environment variable is not set')")
    packages.sdist("stranger", "1.0", imports="import scipy")
    for name, cause in (("broken", "OSError: CUDA_HOME environment"), ("stranger", "ModuleNotFoundError: .*'scipy'")):
        write(app, {"requirements.txt": name})
        with pytest.raises(PooldeckError, match=rf"^{name}==1\.0 could not be built: {cause}"):
            building.build(solve("requirements.txt"), store)


def test_frozen_lists_are_read_with_a_notice_or_refused_with_the_fix(app):
    write(app, {"ubuntu.txt": "pkg-resources==0.0.0\npython-apt==2.4.0+ubuntu4\nidna==3.10\nchardet==4.0.0ubuntu1"})
    declared = reading.read("ubuntu.txt")
    assert declared.pypi == ["idna==3.10", "chardet==4.0.0"] and len(declared.notices) == 3

    write(app, {"conda.txt": "idna==3.10\nsix @ file:///croot/six_1700000000000/work"})
    with pytest.raises(PooldeckError, match=r"line 2: six was installed by conda.* `conda env export"):
        reading.read("conda.txt")

    lines = ["# platform: linux-64", "_libgcc_mutex=0.1=main", "idna=3.10=pypi_0", "python=3.12.0=h1_0"]
    write(app, {"list.txt": "\r\n".join([*lines, "pytorch=2.5.1=py3.12_cuda12.1_0"])})
    declared = reading.read("list.txt")
    assert (declared.conda, declared.pypi) == (["python=3.12.0", "pytorch=2.5.1=*cuda*"], ["idna==3.10"])
    write(app, {"list.txt": "@EXPLICIT\nhttps://example.com/linux-64/a-1-0.conda"})
    with pytest.raises(PooldeckError, match="lists files for one platform"):
        reading.read("list.txt")
