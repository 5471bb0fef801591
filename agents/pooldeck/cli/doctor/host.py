"""Checks the container engine and the disk."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pooldeck.cli.doctor import FAILED, OK, WARNING, Result
from pooldeck.client import config
from pooldeck.node.agent import containers
from pooldeck.protocol import limits
from pooldeck.protocol.units import format_bytes

TIMEOUT_SECONDS = 30
# An environment with a CUDA build of torch takes about half of this.
ADVISED_BYTES = 15 * limits.GIB
MIN_BYTES = limits.GIB
INFINIBAND = Path("/sys/class/infiniband")


def container_engine(has_gpus: bool) -> Result:
    name = "Containers"
    engine = containers.find_tools("auto")[0] or next(filter(shutil.which, containers.ENGINES), "")
    if not engine:
        return Result(name, WARNING, "There is no engine, so tasks that name an image cannot run.", "Install podman.")
    if not _succeeds(engine, "info"):
        fix = f"See what `{engine} info` says. For Docker, start its daemon, and add this account to the docker group."
        return Result(name, FAILED, f"{engine} does not work for this account.", fix)
    if has_gpus and not any(map(shutil.which, containers.TOOLKIT)):
        return Result(name, WARNING, f"{engine} cannot give a task a GPU.", "Install NVIDIA's Container Toolkit.")
    if has_gpus and engine == "podman" and not _succeeds("nvidia-ctk", "cdi", "list", saying="nvidia.com/gpu="):
        fix = "As root, run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
        return Result(name, WARNING, "podman has no description of the GPUs.", fix)
    return Result(name, OK, f"{engine} works.")


def _succeeds(*command: str, saying: str = "") -> bool:
    try:
        return (
            saying.encode() in subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS, check=True).stdout
        )
    except (OSError, subprocess.SubprocessError):
        return False


def locked_memory() -> Iterator[Result]:
    """Yield a result on a node with InfiniBand or RoCE, for which NCCL must lock memory."""
    if any(INFINIBAND.glob("*")):
        import resource  # Windows has none.

        most_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        if most_bytes == resource.RLIM_INFINITY or os.geteuid() == 0:
            yield Result("InfiniBand", OK, "Tasks may lock the memory that NCCL needs.")
        else:
            fix = "Make memlock unlimited in /etc/security/limits.conf, or set LimitMEMLOCK=infinity for a service."
            yield Result("InfiniBand", WARNING, f"Tasks may lock only {format_bytes(most_bytes)} of memory.", fix)


def disk() -> Result:
    home = config.home()
    folder = next(path for path in (home, *home.parents) if os.path.exists(path))  # noqa: PTH110
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        fix = "Run this as the agent's account, or set POOLDECK_HOME to a folder of your own."
        return Result("Disk", FAILED, f"This account cannot write to {home}.", fix)
    free = shutil.disk_usage(folder).free
    outcome = OK if free >= ADVISED_BYTES else WARNING if free >= MIN_BYTES else FAILED
    fix = f"Environments, spools and task files need {format_bytes(ADVISED_BYTES)}. Make room, or move POOLDECK_HOME."
    return Result("Disk", outcome, f"{format_bytes(free)} free for {home}.", "" if outcome == OK else fix)
