"""Describes the machine that a lock is for, in the terms of each tool."""

import platform
import sys
from typing import Any

from packaging import tags

from pooldeck.environments import torch_builds
from pooldeck.environments.torch_builds import version_numbers
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import Target

# This is assumed for a pool that has had no node yet, and for an image, whose glibc is unknown.
DEFAULT = Target("linux-x86_64", "2.28")
_SUBDIRS = {
    "linux-x86_64": "linux-64",
    "linux-aarch64": "linux-aarch64",
    "darwin-arm64": "osx-arm64",
    "darwin-x86_64": "osx-64",
}
_MANYLINUX_MINORS = (17, 28, *range(31, 41))
_MACOS = "13.0"


def this_machine() -> Target:
    from pooldeck.monitoring.gpus import nvml

    libc, version = platform.libc_ver()
    cuda = torch_builds.cuda_of_driver(nvml.survey().driver)
    return Target(
        f"{sys.platform}-{platform.machine()}", version if libc == "glibc" else "", cuda, platform.python_version()
    )


def can_reuse(made_for: Target, wanted: Target) -> bool:
    """Return whether a lock can be reused. CUDA must match, or the lock may have missed the best build."""
    is_alike = (made_for.platform, made_for.cuda) == (wanted.platform, wanted.cuda)
    return is_alike and version_numbers(made_for.glibc) <= version_numbers(wanted.glibc)


def conda_subdir(target: Target) -> str:
    if target.platform not in _SUBDIRS:
        raise PooldeckError(f"There are no environments for {target.platform}, only for {', '.join(_SUBDIRS)}.")
    return _SUBDIRS[target.platform]


def virtual_packages(target: Target) -> dict[str, str]:
    if target.platform.startswith("darwin"):
        return {"__unix": "0", "__osx": _MACOS}
    given = {"__unix": "0", "__linux": "4.18", "__glibc": target.glibc, "__cuda": target.cuda}
    return {name: version for name, version in given.items() if version}


def uv_platform(target: Target) -> str:
    conda_subdir(target)
    system, _, machine = target.platform.replace("arm64", "aarch64").partition("-")
    if system == "darwin":
        return f"{machine}-apple-darwin"
    if not target.glibc:
        return f"{machine}-unknown-linux-musl"
    minor = max((one for one in _MANYLINUX_MINORS if (2, one) <= version_numbers(target.glibc)), default=17)
    return f"{machine}-manylinux_2_{minor}"


def marker_values(target: Target, python: str) -> dict[str, Any]:
    system, _, machine = target.platform.partition("-")
    return {
        "sys_platform": system,
        "platform_system": system.capitalize(),
        "platform_machine": machine,
        "python_version": ".".join(python.split(".")[:2]),
        "python_full_version": python,
        "os_name": "posix",
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "implementation_version": python,
        "platform_release": "22.1.0" if system == "darwin" else "4.18.0",
    }


def wheel_tags(target: Target, python: str) -> list[tags.Tag]:
    """List the tags of the wheels that run on the target, the best first."""
    system, _, machine = target.platform.partition("-")
    if system == "darwin":
        # This is only ever this machine, so its own release counts.
        platforms = list(tags.mac_platforms(None if sys.platform == "darwin" else (13, 0), machine))
    elif target.glibc:
        platforms = []
        for minor in range(version_numbers(target.glibc)[1], 4, -1):
            older_name = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}.get(minor)
            platforms += [f"{name}_{machine}" for name in (f"manylinux_2_{minor}", older_name) if name]
    else:
        platforms = [f"musllinux_1_{minor}_{machine}" for minor in (2, 1)]
    platforms += [f"linux_{machine}"] * (system == "linux")
    version = version_numbers(python)[:2]
    interpreter = "cp{}{}".format(*version)
    abi = interpreter + "m" * (version < (3, 8))
    return [*tags.cpython_tags(version, [abi], platforms), *tags.compatible_tags(version, interpreter, platforms)]


def describe(target: Target) -> str:
    parts = [target.platform, target.glibc and f"glibc {target.glibc}", target.cuda and f"CUDA {target.cuda}"]
    return ", ".join(filter(None, parts))
