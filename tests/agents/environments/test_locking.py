"""Locking and building environments with the real uv and rattler, from indexes on loopback."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from pooldeck.environments import building, locking, reading, settings, tools, torch_detection
from pooldeck.environments.store import Store
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import Target
from tests.support.packages import LOGIN

POOL = Target("linux-x86_64", "2.28", "12.1", "{}.{}.0".format(*sys.version_info))
CU121 = "https://download.pytorch.org/whl/cu121"
TRIO = ("torch", "torchvision", "torchaudio")


@pytest.fixture
def store(tmp_path, packages, monkeypatch):
    for name, value in packages.env.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return Store(tmp_path / "store")


@pytest.fixture
def solve(tmp_path, store):
    def solve(name, text, target=POOL):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return locking.solve(reading.read(name), target, settings.current(), store.cache)

    return solve


def versions(lock, kind="pypi"):
    return {one.name: one.version for one in lock.packages if one.kind == kind}


def conda_file(*lines):
    return "dependencies:\n" + "".join(f"  - {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", f"scipy\nscikit-learn\npandas\n\n--extra-index-url {CU121}\n" + "\n".join(TRIO)),
        ("only.txt", f"--index-url {CU121}\n" + "\n".join(TRIO)),
        ("indirect.txt", f"--extra-index-url {CU121}\naccelerate\ntorchvision\ntorchaudio"),
        (
            "conda.yaml",
            "channels: [defaults, conda-forge, huggingface]\n"
            + conda_file(
                "python=3.9", f"pip: ['--extra-index-url {CU121}', {', '.join(TRIO)}]", "accelerate", "pandas"
            ),
        ),
        (
            "pyproject.toml",
            "[tool.poetry.dependencies]\n"
            + "".join(f'{name} = {{ version = "*", source = "pytorch" }}\n' for name in TRIO)
            + f'[[tool.poetry.source]]\nname = "pytorch"\nurl = "{CU121}"\npriority = "explicit"',
        ),
    ],
    ids=lambda value: value[:16],
)
def test_a_pytorch_index_wins_for_its_own_packages_and_no_others(solve, packages, name, text):
    lock = solve(name, text)
    named = {one.name: one for one in lock.packages if one.kind == "pypi"}
    assert {(named[one].version, named[one].source) for one in TRIO} == {("2.5.1+cu121", f"{packages.url}/whl/cu121")}
    assert (named["numpy"].version, named["numpy"].source) == ("2.0", f"{packages.url}/simple")
    assert all(len(one.sha256) == 64 for one in lock.packages) and torch_detection.in_lock(lock).cuda == "12.1"
    if name == "conda.yaml":
        assert versions(lock, "conda").keys() == {"python", "pip", "accelerate", "pandas"}
        assert "`defaults` is read as conda-forge" in lock.notices[0] and "huggingface does not" in lock.notices[1]


def test_another_build_is_never_taken_silently(solve, monkeypatch):
    assert "has torch 2.13.0 (CUDA 13.0) from elsewhere" in solve("r.txt", f"-i {CU121}\ntorch>2.6").notices[0]
    assert versions(solve("r.txt", "torch==2.13.0+cu126"))["torch"] == "2.13.0+cu126"
    monkeypatch.setenv("POOLDECK_TORCH_INDEX", "http://127.0.0.1:1/whl")
    with pytest.raises(PooldeckError, match=r"does not answer .* no other build"):
        solve("r.txt", f"--extra-index-url {CU121}\ntorch")


def test_conda_is_solved_with_the_pools_glibc_and_cuda(solve):
    text = conda_file("python=3.12", "pytorch")
    assert torch_detection.in_lock(solve("e.yml", text)).cuda == "12.0"
    assert torch_detection.in_lock(solve("e.yml", text, replace(POOL, cuda=""))).variant == "cpu"
    with pytest.raises(PooldeckError, match=r"__glibc >=2\.17"):
        solve("e.yml", text, replace(POOL, glibc="2.12"))


def test_wheels_and_markers_are_the_pools(solve, packages):
    for version, platform in (
        ("1", "manylinux_2_17_aarch64"),
        ("2", "manylinux_2_34_aarch64"),
        ("3", "manylinux_2_17_x86_64"),
    ):
        packages.wheel("native", version, "scipy; platform_machine == 'aarch64'", tag=f"py3-none-{platform}")
    assert versions(solve("r.txt", "native", replace(POOL, platform="linux-aarch64"))) == {
        "native": "1",
        "scipy": "2.0",
    }
    assert versions(solve("r.txt", "native")) == {"native": "3"}


def test_a_wheelhouse_in_pips_settings_is_used_but_does_not_hide_the_pools_wheels(solve, packages, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{packages.url}/house")
    packages.wheel("housed", "1", index="house", tag="py3-none-manylinux_2_17_x86_64")
    packages.wheel("housed", "1", tag="py3-none-manylinux_2_17_aarch64")
    assert solve("r.txt", "housed").packages[0].source.endswith("/house")
    assert solve("r.txt", "housed", replace(POOL, platform="linux-aarch64")).packages[0].source.endswith("/simple")


@pytest.mark.parametrize(
    "table",
    [
        'find-links = ["wheels"]',
        'index = [{ name = "own", url = "wheels", format = "flat" }]\nsources.beside = { index = "own" }',
        'index = [{ name = "own", url = "wheels", format = "flat", explicit = true }]\nsources.beside.index = "own"',
    ],
    ids=["links", "source", "explicit"],
)
def test_a_pyproject_may_name_a_folder_of_wheels_beside_it(solve, packages, tmp_path, table):
    packages.wheel("beside", "1", index="elsewhere")
    shutil.copytree(packages.folder / "elsewhere/beside", tmp_path / "wheels")
    lock = solve("pyproject.toml", f'[project]\ndependencies = ["beside"]\n[tool.uv]\n{table}')
    assert lock.packages[0].url == (tmp_path / "wheels/beside-1-py3-none-any.whl").as_uri()


def test_pip_leaves_alone_what_conda_provides(solve, packages):
    packages.wheel("lightning", "1.0", "torch", "pandas", "scipy")
    packages.wheel("pandas", "3.0")
    lock = solve("e.yml", conda_file("python=3.12", "pytorch", "pandas", "pip: [lightning]"))
    assert versions(lock) == {"lightning": "1.0", "scipy": "2.0"}


def test_only_a_pin_of_pytorch_that_the_channel_lacks_comes_from_pypi_by_default(solve, monkeypatch, packages):
    flow = '@anaconda_base(python="3.12.0", packages={"pytorch": "2.13.*"})\nclass F: ...'
    lock = solve("f.py", flow)
    assert (lock.python, lock.from_pypi, versions(lock)["torch"]) == ("3.12.0", ["torch==2.13.*"], "2.13.0")
    assert lock.notices == ["The channels have no build of pytorch=2.13.*, so PyPI's torch==2.13.* is taken."]
    packages.wheel("transformers", "4.0")
    other = flow.replace('"pytorch": "2.13.*"', '"transformers": "4.0"')
    with pytest.raises(PooldeckError) as refusal:
        solve("f.py", other)
    assert str(refusal.value).splitlines()[-2:] == [
        "  transformers=2.0 in place of transformers==4.0",
        "Or keep the file as it is, and set POOLDECK_PYPI_FALLBACK=1 to take transformers==4.0 from PyPI.",
    ]
    monkeypatch.setenv("POOLDECK_PYPI_FALLBACK", "1")
    assert solve("f.py", other).from_pypi == ["transformers==4.0"]


def test_a_conflict_names_its_packages(solve, packages):
    packages.wheel("elder", "1.0", "numpy<2")
    with pytest.raises(PooldeckError, match=r"(?s)cannot be installed together.*elder.* depend.* on numpy<2"):
        solve("r.txt", "elder\nnumpy>=2")


def test_declared_hashes_are_held_to(solve, packages):
    sha256 = packages.wheel("hashed", "1.0")
    assert solve("r.txt", f"hashed==1.0 --hash=sha256:{sha256}").packages[0].sha256 == sha256
    with pytest.raises(PooldeckError, match=r"No file of hashed 1.0"):
        solve("r.txt", f"hashed==1.0 --hash=sha256:{'0' * 64}")


def output_of(built, code):
    return subprocess.run([built.python, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_credentials_serve_the_lock_and_the_build_and_are_kept_nowhere(solve, store, packages, capfd):
    packages.wheel("inside", "1.0", index="private")
    lock = solve("r.txt", f"--extra-index-url {packages.url.replace('//', f'//{LOGIN}@')}/private\ninside")
    with pytest.raises(PooldeckError, match="401"):
        building.build(lock, store)
    assert output_of(building.build(lock, store, declared=reading.read("r.txt")), "import inside; print(1)") == "1"
    kept = b"".join(path.read_bytes() for path in store.root.rglob("*") if path.is_file() and not path.is_symlink())
    assert "s3cr" not in tools.as_json(lock) + "".join(capfd.readouterr()) and b"s3cr" not in kept


def test_a_secret_variable_in_a_path_stays_a_variable(solve, store, packages, monkeypatch):
    packages.wheel("entitled", "1.0", index="k3y-of-the-team")
    monkeypatch.setenv("INDEX_TOKEN", "k3y-of-the-team")
    lock = solve("r.txt", f"--extra-index-url {packages.url}/${{INDEX_TOKEN}}\nentitled")
    assert lock.packages[0].source == f"{packages.url}/${{INDEX_TOKEN}}" and "k3y" not in tools.as_json(lock)
    assert output_of(building.build(lock, store), "import entitled; print(1)") == "1"


BACKEND = """
import zipfile
def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/mine-1-py3-none-any.whl", "w") as wheel:
        wheel.write("mine.py")
        wheel.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\n")
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("mine-1.dist-info/RECORD", "")
    return "mine-1-py3-none-any.whl"
"""


def test_a_git_url_is_locked_to_its_commit_and_a_folder_by_its_needs(solve, store, tmp_path):
    (source := tmp_path / "mine").mkdir()
    system = 'build-system = { requires = [], build-backend = "backend", backend-path = ["."] }'
    project = f'project = {{ name = "mine", version = "1", dependencies = ["scipy"] }}\n{system}'
    for name, text in {"pyproject.toml": project, "backend.py": BACKEND, "mine.py": "print('first')"}.items():
        (source / name).write_text(text)
    commit = "git add . && git -c user.name=a -c user.email=a@example.com commit -qm ."
    subprocess.run(f"git init -q && {commit}", shell=True, cwd=source, check=True)
    lock = solve("r.txt", f"git+{source.as_uri()}")
    subprocess.run(f"echo 'print(2)' > mine.py && {commit}", shell=True, cwd=source, check=True)
    assert len(lock.packages[0].commit) == 40 and output_of(building.build(lock, store), "import mine") == "first"
    lock = solve("r.txt", "-e ./mine")
    assert (versions(lock), lock.projects) == ({"scipy": "2.0"}, ["mine"])


def test_a_file_that_has_changed_since_the_lock_is_refused_and_leaves_nothing(solve, store, packages):
    packages.wheel("swapped", "1.0")
    lock = solve("r.txt", "swapped")
    packages.wheel("swapped", "1.0", source="print('other')")
    with pytest.raises(PooldeckError, match=r"(?i)hash mismatch"):
        building.build(lock, store)
    assert store.find(lock.key) is None and not (store.root / lock.key).exists()


def test_a_solver_that_is_killed_says_why(solve, monkeypatch):
    monkeypatch.setattr(tools, "WORKER", [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"])
    with pytest.raises(PooldeckError, match=r"The conda solver was killed .* memory runs out"):
        solve("e.yml", conda_file("python"))


def filler(calls):
    def fill(prefix, _locks):
        calls.append(prefix.name)
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin/python").write_bytes(bytes(400_000))
        return {}

    return fill


def test_many_at_once_build_once(store):
    calls = []
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: store.ensure("a", filler(calls), print), range(8)))
    assert calls == ["a"]


def test_without_locks_an_environment_is_built_and_a_pin_keeps_it_until_its_job_is_over(store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    built = store.ensure("a", filler([]), print)
    os.utime(store.root / "a.json", (0, time.time() - 100))
    monkeypatch.setenv("POOLDECK_ENVIRONMENTS_SIZE", "1KB")
    store.pin("a", "job")
    store.evict(print)
    assert built.prefix.exists()
    store.unpin("job")
    store.evict(print)
    assert not built.prefix.exists()


def test_eviction_takes_the_oldest_that_no_task_holds_and_any_debris(store, monkeypatch):
    for age, key in enumerate(["newer", "older", "held"], 1):
        store.ensure(key, filler([]), print)
        os.utime(store.root / f"{key}.json", (0, time.time() - 100 * age))
    (store.root / "debris").mkdir()
    monkeypatch.setenv("POOLDECK_ENVIRONMENTS_SIZE", "1.3MB")
    with (store.root / "held.use").open() as use:
        fcntl.flock(use, fcntl.LOCK_SH)
        store.ensure("newest", filler([]), print)
    assert {path.name for path in store.root.iterdir() if path.is_dir()} == {"newest", "newer", "held"}


def test_old_locks_are_pruned_unless_their_environment_is_there(store):
    for key in ("gone", "kept"):
        store.ensure(key, filler([]), print)
    shutil.rmtree(store.root / "gone")
    for name in ("lock-old.json", "lock-used.json"):
        (store.root / name).touch()
    for name in ("gone.lock", "kept.lock", "lock-old.json"):
        os.utime(store.root / name, (0, 0))
    os.utime(store.root / "lock-used.json", (time.time(), 0))
    store.evict(print)
    left = {path.name for pattern in ("*.lock", "*.use", "lock-*") for path in store.root.glob(pattern)}
    assert left - {"cache.use"} == {"kept.lock", "kept.use", "lock-used.json"}
