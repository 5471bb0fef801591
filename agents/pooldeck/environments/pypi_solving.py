"""Locks PyPI packages with uv."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import parse_wheel_filename

from pooldeck.environments import credentials, pytorch_indexes, source_builds, specs, targets, tools, torch_builds
from pooldeck.environments.settings import Settings
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import PYPI, Declaration, Index, Package, Target


class Solution(NamedTuple):
    packages: list[Package]
    # These are the local projects, including those that others depend on.
    folders: list[Path]


def solve(
    declared: Declaration, target: Target, python: str, provided: Mapping[str, str], settings: Settings, cache: Path
) -> Solution:
    """Solve the PyPI requirements. `provided` has the versions that conda installs, which are kept if they fit."""
    try:
        return _solve(declared, target, python, provided, settings, cache)
    except tools.Unsolvable:
        # Try again without this machine's extra indexes. uv takes all files of a version from one index, and a local
        # index may have only the wheels for this machine.
        if (fewer := [index for index in settings.indexes if index.role == "default"]) != settings.indexes:
            with contextlib.suppress(tools.Unsolvable):
                return _solve(declared, target, python, provided, replace(settings, indexes=fewer), cache)
        raise


def _solve(
    declared: Declaration, target: Target, python: str, provided: Mapping[str, str], settings: Settings, cache: Path
) -> Solution:
    indexes = [replace(one, url=_mirrored(one.url)) for one in _indexes(declared, settings)]
    of_pytorch = list(
        dict.fromkeys(one.url for one in indexes if one.role != "links" and pytorch_indexes.is_pytorch_index(one.url))
    )
    texts = [*declared.pypi, *(one.url for one in indexes)]
    with tools.scratch_space(cache, texts) as (folder, env), pytorch_indexes.filtered_indexes(of_pytorch) as narrow:
        sources = {name: _mirrored(url) for name, url in declared.sources.items()}
        others = [replace(one, role="explicit") if one.url in of_pytorch else one for one in indexes]
        pinned = [(text, name, sources[name]) for text in declared.pypi if (name := specs.pypi_name(text)) in sources]
        arguments = _write_inputs(folder, declared, provided)
        arguments += ["--python", sys.executable, "--python-version", python]
        arguments += ["--python-platform", targets.uv_platform(target), "--index-strategy", "unsafe-first-match"]
        try:
            project = functools.partial(tools.write_uv_project, folder, [*map(Index, narrow), *others], pinned)
            solved = _compile(declared, arguments, project, folder, env, texts)
        except tools.Unsolvable as error:
            text = str(error)
            for stand_in, real in zip(narrow, of_pytorch, strict=True):
                text = text.replace(stand_in, credentials.scrub(real))
            raise tools.Unsolvable(_explained(text, target, python)) from None
    wanted = (one for one in solved if "directory" not in one and provided.get(one["name"]) != one.get("version", ""))
    packages = [package_of(one, declared, python, indexes, folder) for one in wanted]
    folders = [path_in(folder, one["directory"]) for one in solved if "directory" in one]
    return Solution(sorted(packages, key=lambda package: package.name), folders)


def _compile(
    declared: Declaration,
    arguments: list[str],
    write_project: Callable[[dict[str, Any]], None],
    folder: Path,
    env: dict[str, str],
    secrets: list[str],
) -> list[dict[str, Any]]:
    """Run the solver. It builds a package to learn its requirements, which fails if its setup.py imports torch."""
    own = {key: one for key, one in declared.build_settings.items() if not key.startswith("no-build-isolation")}
    listed = own.pop("extra-build-dependencies", {}).items()
    extra = {name: [one["requirement"] if isinstance(one, dict) else one for one in needs] for name, needs in listed}
    known = own.pop("dependency-metadata", [])
    # The solver first takes these to need nothing, and so finds their sdists, in which the real requirements are.
    unread: list[dict[str, Any]] = []
    preferred = (folder / "pylock.toml").read_text()
    while True:
        write_project(own | {"extra-build-dependencies": extra, "dependency-metadata": [*known, *unread]})
        (folder / "pylock.toml").write_text(preferred)
        try:
            tools.uv("The PyPI solver", ["pip", "compile", "--quiet", *arguments], folder, env)
        except tools.BuildFailed as error:
            needed = source_builds.package_for(error.missing_module, map(specs.pypi_name, declared.pypi))
            stand_in = {"name": error.package, "version": error.subject.partition("==")[2]}
            if stand_in["version"] and stand_in not in unread:
                unread.append(stand_in)
            elif needed and error.package and needed not in extra.setdefault(error.package, []):
                extra[error.package].append(needed)
            elif (
                needed
                and not error.package
                and (unnamed := re.search(r"/([\w.-]+?)(?:\.git)?/?(?:[@#].*)?$", error.subject))
            ):
                raise PooldeckError(
                    f"{credentials.scrub(error.subject)} imports {error.missing_module} to build, so it needs its "
                    f"package's name. Write that line as `{unnamed[1]} @ {credentials.scrub(error.subject)}`."
                ) from None
            else:
                raise
            continue
        solved = tomllib.loads((folder / "pylock.toml").read_text()).get("packages", [])
        entries = [one for one in solved if {"name": one["name"], "version": one.get("version")} in unread]
        if not entries:
            return solved
        for entry in entries:
            unread.remove(stand_in := {"name": entry["name"], "version": entry["version"]})
            url = entry["sdist"].get("url") or path_in(folder, entry["sdist"]).as_uri()
            needs = source_builds.declared_needs(url, folder, secrets)
            extras = sorted({name for one in needs for name in re.findall(r"extra == ['\"]([^'\"]+)", one)})
            known = [*known, stand_in | {"requires-dist": needs, "provides-extras": extras}]


def path_in(folder: Path, entry: dict[str, Any]) -> Path:
    return Path(os.path.normpath(folder / entry["path"]))


def _mirrored(url: str) -> str:
    mirror = os.environ.get(torch_builds.INDEX_VARIABLE, "").rstrip("/")
    return url.replace(torch_builds.PYTORCH_INDEX, mirror, 1) if mirror else url


def _indexes(declared: Declaration, settings: Settings) -> list[Index]:
    indexes = list(declared.indexes)
    # A pin such as 2.4.0+cu121 exists only on PyTorch's index for that variant, so add that index.
    pins = (text for text in declared.pypi if text.lower().startswith("torch") and "://" not in text)
    variant = next(filter(None, map(torch_builds.variant_of_version, pins)), "")
    is_served = any(
        one.role != "explicit" or torch_builds.variant_of_index(one.url) == variant
        for one in indexes
        if torch_builds.variant_of_index(one.url) in ("", variant)
    )
    if variant and not is_served and "--no-index" not in declared.options:
        indexes.append(Index(f"{torch_builds.PYTORCH_INDEX}/{variant}"))
    return indexes + settings.indexes


def _write_inputs(folder: Path, declared: Declaration, provided: Mapping[str, str]) -> list[str]:
    free = [text for text in declared.pypi if specs.pypi_name(text) not in declared.sources]
    projects = (one.partition("[") for one in declared.folders)
    inputs = {
        "requirements.in": free + [Path(name).as_uri() + bracket + extras for name, bracket, extras in projects],
        "constraints": declared.constraints,
        "overrides": declared.overrides,
        # PyPI's torch would bring gigabytes of CUDA libraries that conda's torch does not use.
        "excludes": [name for name in torch_builds.FAMILY if name in provided],
    }
    arguments = ["pyproject.toml"]
    for name, lines in inputs.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
        arguments += ([name] if name.endswith(".in") else [f"--{name}", name]) if lines else []
    # uv prefers the versions that are already in its output file.
    tools.write_pylock(folder, [{"name": name, "version": version} for name, version in provided.items()])
    options = [option.replace("--trusted-host", "--allow-insecure-host") for option in declared.options]
    options = ["--prerelease=allow" if one == "--pre" else one for one in options]
    return [*arguments, "--output-file", "pylock.toml", "--preview-features", "extra-build-dependencies", *options]


def _explained(text: str, target: Target, python: str) -> str:
    """Reformat uv's explanation of a conflict, with one sentence on each line."""
    body = re.sub(r"^.*No solution found.*\n\s*(?:cause:|╰─▶)?|(?<=\w)\{[^{}\n]*\}", "", text)
    body = re.sub(r"(?<=\.)\s+(?=And because|Because|hint:)", "\n", body.replace("declared depends", "you depend"))
    lines = "\n".join(f"  {line.strip()}" for line in tools.shortened(body).splitlines())
    return f"These packages cannot be installed together for Python {python} on {targets.describe(target)}:\n{lines}"


def package_of(
    entry: dict[str, Any], declared: Declaration, python: str, indexes: Sequence[Index], folder: Path
) -> Package:
    name, version = entry["name"], entry.get("version", "")
    if vcs := entry.get("vcs"):
        details = {"form": "vcs", "subdirectory": vcs.get("subdirectory", "")}
        return Package(name, version, PYPI, vcs["url"], vcs["url"], commit=vcs["commit-id"], details=details)
    files = [("wheel", one) for one in sorted(entry.get("wheels", []), key=lambda one: _rank(one, python))]
    files += [(form, entry[form]) for form in ("sdist", "archive") if form in entry]
    if hashes := declared.hashes.get(name):
        files = [(form, one) for form, one in files if one.get("hashes", {}).get("sha256") in hashes]
    if not files:
        raise PooldeckError(
            f"No file of {name} {version} for this platform has one of the hashes that are given for it. The index "
            "may have been tampered with; if you trust it, make the hashes again."
        )
    form, file = files[0]
    url, sha256 = _mirrored(file.get("url") or path_in(folder, file).as_uri()), file.get("hashes", {}).get("sha256", "")
    source = url if form == "archive" else (declared.lock_file and entry.get("index")) or _source(url, indexes)
    details = {"form": form} | ({"subdirectory": file["subdirectory"]} if "subdirectory" in file else {})
    if url.startswith("file:") and (path := Path(unquote(urlsplit(url).path))).is_relative_to(Path.cwd()):
        # Such a file travels with the code, so a node needs no access to this machine's disk.
        details["path"], sha256 = (
            str(path.relative_to(Path.cwd())),
            sha256 or hashlib.sha256(path.read_bytes()).hexdigest(),
        )
    return Package(name, version, PYPI, source, url, sha256, file.get("size"), details=details)


def _rank(wheel: dict[str, Any], python: str) -> tuple[Any, ...]:
    """Return a sort key that puts the most specific wheel first, as pip does. uv lists only wheels that fit."""
    name = wheel.get("name") or unquote((wheel.get("url") or wheel["path"]).rpartition("/")[2].partition("?")[0])
    interpreter = "cp" + "".join(python.split(".")[:2])

    def rank(tag: tags.Tag) -> tuple[Any, ...]:
        glibc = [-int(part) for part in re.findall(r"(?<=_)\d+(?=_)", tag.platform)]
        return tag.abi != interpreter, tag.platform == "any", glibc or [0]

    return min(map(rank, parse_wheel_filename(name)[3]))


def _source(url: str, indexes: Sequence[Index]) -> str:
    """Guess which index a file came from, by the longest common path. An index may keep its files anywhere."""
    place = urlsplit(credentials.scrub(url))
    urls = [credentials.scrub(one.url) for one in indexes]
    near = [one for one in urls if urlsplit(one).netloc == place.netloc]
    host = f"{place.scheme}://{place.netloc}"
    return max(near, key=lambda one: len(os.path.commonpath([urlsplit(one).path or "/", place.path])), default=host)
