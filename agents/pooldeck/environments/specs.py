"""Parses PyPI requirements and conda specs."""

import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from pooldeck.environments.torch_builds import version_numbers
from pooldeck.errors import PooldeckError

_PYTHON_MINORS = range(6, 15)
PYTHON_PATCHES = range(30)
_CONDA_SPEC = re.compile(r"(?:(\S+)::)?([\w.-]+)\s*(?:(?:==?|\s)\s*(\d[\w.+]*?)(?:\.?\*)?(?:[=\s]\s*(\S+))?$)?")


def requirement(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def pypi_name(text: str) -> str:
    """Return a requirement's normalised package name, or "" for a bare URL."""
    return canonicalize_name(found.name) if (found := requirement(text)) else ""


def conda_name(spec: str) -> str:
    return found[2].lower() if (found := _CONDA_SPEC.match(spec)) else ""


def conda_pin(spec: str) -> tuple[str, str]:
    """Return the version and the build that a conda spec pins. Each is "" if it is not pinned."""
    found = _CONDA_SPEC.match(spec)
    return (found[3] or "", found[4] or "") if found else ("", "")


def python_specifier(python: str) -> SpecifierSet:
    return SpecifierSet(f"=={python}.*" if python[:1].isdigit() else python)


def allowed_pythons(allowed: SpecifierSet, preferred: str) -> list[str]:
    """Return one version for each minor release that is allowed, the nearest to `preferred` first."""
    near = (*version_numbers(preferred or "3.12"), 0)[1]
    found = []
    for minor in sorted(_PYTHON_MINORS, key=lambda minor: abs(minor - near)):
        own = [preferred] if minor == near and preferred else []
        found += list(allowed.filter([*own, *(f"3.{minor}.{patch}" for patch in reversed(PYTHON_PATCHES))]))[:1]
    if not found:
        raise PooldeckError(
            f"No Python from 3.{_PYTHON_MINORS[0]} to 3.{_PYTHON_MINORS[-1]} is {allowed}. Change that line."
        )
    return found
