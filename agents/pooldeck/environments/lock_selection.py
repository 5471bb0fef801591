"""Chooses a Python, and one file for each package, from a lock that covers many platforms."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from packaging import tags
from packaging.markers import Marker
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from pooldeck.environments import project_locks, specs, targets
from pooldeck.environments.reading.project_files import POETRY_LOCK, UV_LOCK, Table
from pooldeck.environments.torch_builds import version_numbers
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import Declaration, Target


@dataclass
class Selection:
    python: str
    # Each entry keeps at most one wheel.
    entries: list[Table] = field(default_factory=list)
    uncovered: list[str] = field(default_factory=list)
    # This counts the packages that have wheels, but only for other machines.
    source_builds: int = 0
    is_for_others: bool = False


def best(exported: Table, declared: Declaration, target: Target) -> Selection:
    """Prefer the Python for which the least must be compiled, and then the one nearest to the nodes' own."""
    allowed = specs.python_specifier(declared.python) & specs.python_specifier(exported.get("requires-python", ""))
    pythons = specs.allowed_pythons(allowed, target.python)
    found = (select(exported, declared, target, python) for python in pythons)
    return min(found, key=lambda one: (one.is_for_others, len(one.uncovered), one.source_builds))


def select(exported: Table, declared: Declaration, target: Target, python: str) -> Selection:
    values = targets.marker_values(target, python)
    groups = {*exported.get("default-groups", []), *declared.extras}
    values |= {"extras": set(declared.extras), "dependency_groups": groups}
    holds = functools.cache(lambda marker: not marker or Marker(marker).evaluate(values, context="lock_file"))
    ranks = {tag: rank for rank, tag in enumerate(targets.wheel_tags(target, python))}
    chosen = Selection(python, is_for_others=not any(map(holds, exported.get("environments") or [""])))
    for entry in exported.get("packages", []):
        if not holds(entry.get("marker", "")):
            continue
        fitting = sorted(
            (rank, number)
            for number, wheel in enumerate(entry.get("wheels", []))
            if (rank := _rank(wheel, ranks)) is not None
        )
        if not (fitting or entry.keys() & {"sdist", "archive", "vcs", "directory"}):
            chosen.uncovered.append(f"{entry['name']} {entry.get('version', '')}".strip())
        chosen.source_builds += bool(entry.get("wheels") and not fitting)
        chosen.entries.append(entry | {"wheels": [entry["wheels"][number] for _, number in fitting[:1]]})
    return chosen


def _rank(wheel: Table, ranks: dict[tags.Tag, int]) -> int | None:
    name = wheel.get("name") or unquote((wheel.get("url") or wheel["path"]).partition("?")[0].rpartition("/")[2])
    try:
        return min((ranks[tag] for tag in parse_wheel_filename(name)[3] if tag in ranks), default=None)
    except InvalidWheelFilename:
        return None


def require_coverage(chosen: Selection, declared: Declaration, target: Target) -> None:
    lock, machine = Path(declared.lock_file), target.platform.partition("-")[2]
    if not (chosen.is_for_others or chosen.uncovered):
        return
    first = chosen.uncovered[0].split()[0] if chosen.uncovered else ""
    system = targets.marker_values(target, chosen.python)["sys_platform"]
    marker = f"\"sys_platform == '{system}' and platform_machine == '{machine}'\""
    if lock.name == UV_LOCK:
        key = "environments" if chosen.is_for_others else "required-environments"
        fix = f"Add {marker} to the list `{key}` under [tool.uv] in pyproject.toml, and run `uv lock`."
    elif lock.name == POETRY_LOCK:
        fix = f"Allow a version that has such a file, and run `poetry update --lock {first}`."
    else:
        fix = f"Make one for every platform: `uv pip compile --universal pyproject.toml -o {lock.name}`."
    lack = (
        "it is only for other platforms"
        if chosen.is_for_others
        else f"it has no such file of {', '.join(chosen.uncovered[:5])}"
    )
    minor = ".".join(map(str, version_numbers(chosen.python)[:2]))
    raise PooldeckError(f"{lock.name} does not cover Python {minor} on {targets.describe(target)}: {lack}. {fix}")


def require_current(chosen: Selection, declared: Declaration, target: Target) -> None:
    """Compare a pylock.toml with its project's requirements. Unlike the other locks, it has no tool that does so."""
    locked = {canonicalize_name(entry["name"], validate=True): entry.get("version") for entry in chosen.entries}
    values = targets.marker_values(target, chosen.python)
    for found in filter(None, map(specs.requirement, declared.pypi)):
        name = canonicalize_name(found.name)
        if found.marker and not found.marker.evaluate(values):
            continue
        if name not in locked or ((version := locked[name]) and not found.specifier.contains(version, True)):
            raise project_locks.out_of_date(Path(declared.lock_file), f"nothing in it satisfies {found}")
