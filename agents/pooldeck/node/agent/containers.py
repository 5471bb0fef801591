"""Builds the command that runs a task under podman or Docker.

A container here is packaging, not a sandbox. It shares the host's network, to reach its gang and the server, and the
host's shared memory, for data loaders. It also shares the PID namespace, or the task would be process 1, which ignores
SIGTERM.
"""

import dataclasses
import os
import resource
import shutil
import subprocess
from pathlib import Path

from pooldeck.delivery.outbox import OUTBOX_VARIABLE
from pooldeck.errors import PooldeckError
from pooldeck.node.supervisor.launch import Container, Launch
from pooldeck.node.supervisor.output_folder import ARTIFACT_FOLDERS
from pooldeck.protocol.messages import ATTEMPT_VARIABLE, IMAGE_VARIABLE, Assignment

ENGINES = ("podman", "docker")
_PASSED = (
    *("POOLDECK_URL", ATTEMPT_VARIABLE, "PYTHONUNBUFFERED", "MASTER_ADDR", "MASTER_PORT", "OUTPUT_PATH"),
    *(*ARTIFACT_FOLDERS, "TZ", "POOLDECK_CERTIFICATE"),
)
TOOLKIT = ("nvidia-ctk", "nvidia-container-cli")


def find_tools(wanted: str) -> tuple[str, str]:
    """Return the names of the engine that runs images and of the tool that bakes them."""
    if wanted not in ("auto", "none", *ENGINES):
        raise PooldeckError(f"--container-engine is auto, podman, docker or none, not {wanted[:40]!r}.")
    engine = next((name for name in ENGINES if wanted in ("auto", name) and _works(name)), "")
    if wanted in ENGINES and not engine:
        raise PooldeckError(f"{wanted} does not work for this account. See what `{wanted} info` says.")
    return engine, "docker" if engine == "docker" else "buildah" if engine and shutil.which("buildah") else ""


def _works(engine: str) -> bool:
    """Return whether an engine is usable. Docker's client also needs its daemon."""
    if not shutil.which(engine) or engine == "podman":
        return bool(shutil.which(engine))
    try:
        return not subprocess.run([engine, "version"], capture_output=True, timeout=10, check=False).returncode
    except subprocess.TimeoutExpired:
        return False


def in_container(
    launch: Launch, assignment: Assignment, engine: str, image: str, variables: dict[str, str], shared: list[str]
) -> Launch:
    """Return a launch that runs the same command in a container.

    `variables` come from a user, so they are passed as options and stay out of the engine's own environment. Pooldeck's
    variables are passed by name, which keeps the task's token out of `ps`.
    """
    container, outbox = Container(engine, f"pooldeck-{assignment.attempt}"), f"{launch.work_dir}.outbox"
    output = [launch.gang.output_path] if launch.gang and launch.gang.output_path else []
    # A probe of torch runs in / and mounts no folders.
    folders = (
        [launch.work_dir, outbox, *(_safe_output_folder(one, launch) for one in output)]
        if launch.work_dir != "/"
        else []
    )
    variables = {**variables, IMAGE_VARIABLE: image, OUTBOX_VARIABLE: outbox, "PWD": launch.work_dir}
    gpu_options, gpu_variables = _gpus(engine, launch.gpus)
    user_options, user_variables = _user(engine, launch)
    names = [name for name in launch.env if name in (*assignment.env, *_PASSED) or name.startswith(("NCCL_", "GLOO_"))]
    # Secrets get a prefix, since a name such as LD_PRELOAD would otherwise affect the engine itself.
    secrets = {f"POOLDECK_SECRET_{name}": value for name, value in assignment.secrets.items()}
    options = [
        *("--rm", f"--name={container.name}", "--network=host", "--ipc=host", "--pid=host", "--log-driver=none"),
        *("--security-opt=label=disable", f"--workdir={launch.work_dir}", *gpu_options, *user_options),
        *_limits(engine, assignment),
        *(f"--volume={path}:{path}" for path in map(_mountable, folders) if path),
        *(f"--volume={path}:{path}:ro" for path in map(_mountable, shared)),
        *(
            f"--env={name}={value}"
            for name, value in (variables | gpu_variables | user_variables).items()
            if name not in names and name.isidentifier()
        ),
        *(f"--env={name}" for name in (*names, *secrets)),
    ]
    program, *arguments = launch.command
    if program.startswith("["):
        raise PooldeckError(f"{program[:80]!r} is no program. Start the command with one.")
    if secrets:
        exports = (
            f'export {name}="${passed}"; unset {passed}; '
            for name, passed in zip(assignment.secrets, secrets, strict=True)
        )
        container = dataclasses.replace(container, wrapper=["sh", "-c", f'{"".join(exports)}exec "$@"', "sh"])
        program, *arguments = container.wrapper + launch.command
    command = [engine, "run", *options, f"--entrypoint={program}", image, *arguments]
    return dataclasses.replace(
        launch, command=command, container=container, env=launch.env | secrets | _engine_variables()
    )


def _engine_variables() -> dict[str, str]:
    """Return the agent's variables that locate the engine's settings. An isolated task has another home."""
    prefixes = ("HOME", "XDG_", "DOCKER_", "CONTAINER", "REGISTRY_AUTH_FILE", "DBUS_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def _mountable(path: str) -> str:
    if ":" in path:
        raise PooldeckError(f"{path} cannot be mounted in a container, since it holds a colon. Use another folder.")
    return path


def _safe_output_folder(output: str, launch: Launch) -> str:
    """Create the output folder and return it, or "" if it is a link or the task's account does not own it.

    The engine runs as root, and would follow a link that a user had put there.
    """
    if launch.account is None:
        Path(output).mkdir(parents=True, exist_ok=True)
        return output
    account = launch.account
    script = 'mkdir -p "$0" && test -O "$0" && test ! -L "$0"'
    made = subprocess.run(
        ["sh", "-c", script, output],
        user=account.uid,
        group=account.gid,
        extra_groups=account.groups,
        capture_output=True,
        check=False,
    )
    return "" if made.returncode else output


def _gpus(engine: str, uuids: list[str]) -> tuple[list[str], dict[str, str]]:
    if not uuids:
        # NVIDIA's images ask for all GPUs by default.
        return [], {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}
    if not any(map(shutil.which, TOOLKIT)):
        raise PooldeckError("This node cannot give a GPU to a container. Install NVIDIA's Container Toolkit there.")
    # The container sees only its own GPUs, so their indices start at 0.
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(uuids)))), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if engine == "docker":
        return [f'--gpus="device={",".join(uuids)}"'], variables
    return [f"--device=nvidia.com/gpu={uuid}" for uuid in uuids], variables | {"NVIDIA_VISIBLE_DEVICES": "void"}


def _user(engine: str, launch: Launch) -> tuple[list[str], dict[str, str]]:
    """Return the options and variables to run as the work folder's owner. In rootless podman, that is root."""
    account = launch.account
    if account is None and (engine == "podman" or os.geteuid() == 0):
        return ["--user=0:0"], {}
    uid, gid, groups = (account.uid, account.gid, account.groups) if account else (os.getuid(), os.getgid(), [])
    options = [f"--user={uid}:{gid}", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
    variables = {"HOME": launch.work_dir, "USER": account.name if account else "pooldeck"}
    return options + [f"--group-add={group}" for group in groups], variables


def _limits(engine: str, assignment: Assignment) -> list[str]:
    """Return the options for resource limits. CPUs are a share, as in Kubernetes; rootless podman rarely has one."""
    memory = [f"--{name}={assignment.memory_bytes}" for name in ("memory", "memory-swap") if assignment.memory_bytes]
    may_share = assignment.millicpus and (engine == "docker" or os.geteuid() == 0)
    return (
        memory
        + _host_limits(engine)
        + ([f"--cpu-shares={min(max(2, assignment.millicpus), 262_144)}"] if may_share else [])
    )


def _host_limits(engine: str) -> list[str]:
    """Give the container the host's ulimits. podman's defaults allow too few threads, and may ask for too
    many files."""
    kinds = {"memlock": resource.RLIMIT_MEMLOCK, "nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    hard = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items() if engine == "podman" or name != "nproc"}
    if "nproc" in hard and (most_pids := Path("/proc/sys/kernel/pid_max")).exists():
        # podman lowers its own limit to pid_max.
        hard["nproc"] = min(one for one in (hard["nproc"], int(most_pids.read_text())) if one > 0)
    return ["--pids-limit=-1", *(f"--ulimit={name}={limit}" for name, limit in hard.items())]
