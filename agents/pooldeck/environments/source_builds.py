"""Builds packages from source, including those whose setup.py imports torch or a tool that it does not declare."""

import importlib.metadata
import re
import shutil
import sys
import tarfile
import urllib.request
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from pooldeck.environments import credentials, settings, specs, tools
from pooldeck.environments.tools import BuildFailed
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import SITE_VARIABLE, Lock

# A module is only ever mapped to a package by this list, since anyone can publish a package under a guessed name.
TOOLS = {
    **{name: name for name in ("setuptools", "wheel", "packaging", "ninja", "psutil", "numpy", "pybind11", "cmake")},
    **{name: name for name in ("hatchling", "editables", "flit_core", "setuptools_scm", "scikit_build_core")},
    "Cython": "cython",
    "pkg_resources": "setuptools<81",
    "poetry": "poetry-core",
    "distutils": "setuptools",
}
_HOOK = (
    "import os, site; "
    f'list(map(site.addsitedir, filter(None, os.environ.get("{SITE_VARIABLE}", "").split(os.pathsep))))\n'
)


def add_site_hook(prefix: Path) -> None:
    """Make an environment's Python also load the folders that a variable names, after its own packages."""
    for folder in prefix.glob("lib/python*/site-packages"):
        if not (hook := folder / "_pooldeck.pth").exists():
            hook.write_text(_HOOK)


def install(
    what: str,
    arguments: Sequence[Any],
    lock: Lock,
    prefix: Path,
    folder: Path,
    env: dict[str, str],
    locks: Sequence[int],
) -> None:
    """Run `uv pip install`. A build that misses a module is repeated inside the environment, as pip's users do."""
    own, names = dict(lock.build_settings), {package.name for package in lock.packages}
    listed = own.pop("extra-build-dependencies", {})
    extra = {str(canonicalize_name(name)): list(needs) for name, needs in listed.items()}
    matched = [name for name, needs in extra.items() if any(isinstance(one, dict) for one in needs)]
    unisolated: set[str] = {*map(canonicalize_name, own.pop("no-build-isolation-package", [])), *matched}
    helpers = {one for name in unisolated for one in extra.pop(name, []) if isinstance(one, str)}
    # An extension works only with the torch that it was compiled against.
    pins = [f"torch=={one.version.partition('+')[0]}" for one in lock.packages if one.name in ("torch", "pytorch")]
    own["build-constraint-dependencies"] = [*own.get("build-constraint-dependencies", []), *pins]
    installing = ["pip", "install", "--preview-features", "pylock,extra-build-dependencies", "--python", prefix]
    helper_folder = folder / "build-tools"
    env = env | {SITE_VARIABLE: str(helper_folder), "PATH": f"{prefix}/bin:{helper_folder}/bin:{env.get('PATH', '')}"}
    while True:
        chosen = {**own, "extra-build-dependencies": extra, "no-build-isolation-package": sorted(unisolated)}
        tools.write_uv_project(folder, settings.current().indexes, settings=chosen)
        if wanted := sorted(one for one in helpers if specs.pypi_name(one) not in names):
            tools.uv("Fetching build tools", [*installing, "--quiet", "--target", helper_folder, *wanted], folder, env)
        try:
            return tools.uv(what, [*installing, *arguments], folder, env, locks, echo=True)
        except BuildFailed as error:
            helper = TOOLS.get(error.missing_module)
            is_isolated = error.package not in unisolated and not own.get("no-build-isolation")
            if not error.missing_module or not (is_isolated or (helper and helper not in helpers)):
                raise
            print(f"{error.package} needs {error.missing_module} to build, so it is built again.", file=sys.stderr)
            helpers |= {*filter(None, [helper]), *(one for one in extra.pop(error.package, []) if isinstance(one, str))}
            unisolated.add(error.package)
            # A project whose metadata could not be read has no name yet.
            own |= {} if error.package else {"no-build-isolation": True}


def declared_needs(url: str, folder: Path, secrets: Iterable[str]) -> list[str]:
    """Read an sdist's requirements from the metadata inside it, which needs no build."""
    request = urllib.request.Request(credentials.without_login(url))
    credentials.authorize(request, [url, *secrets])
    archive, unpacked = folder / ("sdist.zip" if url.endswith(".zip") else "sdist.tar"), folder / "sdist"
    shutil.rmtree(unpacked, ignore_errors=True)
    try:
        with urllib.request.urlopen(request, timeout=60) as answer, archive.open("wb") as file:
            shutil.copyfileobj(answer, file)
        shutil.unpack_archive(archive, unpacked, filter="data" if archive.suffix == ".tar" else None)
    except (OSError, shutil.ReadError, tarfile.TarError) as error:
        raise PooldeckError(f"{credentials.scrub(url)} cannot be read ({error}). Try again.") from None
    # Older tools write the requirements only into the egg-info folder.
    places = [file.parent for pattern in ("*/PKG-INFO", "*/**/*.egg-info/PKG-INFO") for file in unpacked.glob(pattern)]
    found = [importlib.metadata.PathDistribution(place).requires or [] for place in places]
    return max(found, key=len, default=[])


def package_for(module: str, declared_names: Iterable[str]) -> str:
    """Return the package that provides a module, if that is a known tool or the user has declared it."""
    name = canonicalize_name(re.sub(r"\W", "", module) or "-")
    return TOOLS.get(module) or (name if name in (*declared_names, "torch") else "")
