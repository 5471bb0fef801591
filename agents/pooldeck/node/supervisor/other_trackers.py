"""Points a task's W&B and MLflow clients at Pooldeck, unless its user has set them up in any way."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import socket
import subprocess
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pooldeck.node.supervisor.accounts import acting_as
from pooldeck.node.supervisor.launch import Launch

# This repeats a name in `protocol.sweeps`, which is slow to import.
_SWEEP_PARAMS = "POOLDECK_SWEEP_PARAMS"
_OF_WANDB = re.compile(
    r"WANDB_(API_KEY|BASE_URL|IDENTITY_TOKEN_FILE|CONFIG_DIR) *=|^base_url\b|machine \S*wandb", re.MULTILINE
)
_OF_MLFLOW = re.compile(r"MLFLOW_(TRACKING_|REGISTRY_URI|RUN_ID|EXPERIMENT_ID)\w* *=")
_READ_BYTES = 65536


def with_variables(launch: Launch, outbox: Path) -> Launch:
    if not (launch.env.get("POOLDECK_URL") and launch.env.get("POOLDECK_TOKEN")):
        return launch
    with acting_as(launch.account):
        own, variables = _own_settings(launch), _sweep_variables(launch, outbox)
    url, token = launch.env["POOLDECK_URL"], launch.env["POOLDECK_TOKEN"]
    # A Slurm node may have only a shared folder to reach the server, which these clients cannot use.
    if not launch.handover_folder or _is_reachable(url):
        own += _settings_of_image(launch)
        if not _OF_WANDB.search(own):
            variables.update(WANDB_BASE_URL=f"{url}/wandb", WANDB_API_KEY=token)
        if not _OF_MLFLOW.search(own):
            # In a variable of its own, the token would also go to a server that the script chooses itself.
            signed_in = url.replace("://", f"://task:{token}@", 1)
            variables["MLFLOW_TRACKING_URI"] = f"{signed_in}/mlflow/{launch.env.get('POOLDECK_PROJECT', 'default')}"
    if launch.env.get("POOLDECK_CERTIFICATE") and variables.keys() & {"WANDB_BASE_URL", "MLFLOW_TRACKING_URI"}:
        variables.update(_trust_variables(launch, outbox))
    command = launch.command
    if launch.container:
        command = [*command[:2], *(f"--env={name}" for name in variables), *command[2:]]
    return dataclasses.replace(launch, command=command, env={**launch.env, **variables})


def _trust_variables(launch: Launch, outbox: Path) -> dict[str, str]:
    """W&B's client reads the first of these, and MLflow's the second. Each keeps the authorities that it had."""
    from pooldeck.client import trust

    variables = {}
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        is_of_container = any(word.startswith(f"--env={name}=") for word in launch.command)
        with contextlib.suppress(OSError), acting_as(launch.account):
            bundle = trust.bundle_with(launch.env[trust.VARIABLE], launch.env.get(name))
            # With the server's certificate alone, the task could reach no other site.
            if bundle.count("BEGIN CERTIFICATE") > 1 and not is_of_container:
                (path := outbox / f"{name.lower()}.pem").write_text(bundle, "latin-1")
                variables[name] = str(path)
    return variables


def _own_settings(launch: Launch) -> str:
    """Return all the text in which a user's settings could be. A container's variables are in its command."""
    home, texts = Path(launch.env.get("HOME", "/")), [*(f"{name}=" for name in launch.env), *launch.command]
    paths = [
        home / ".netrc",
        home / ".config/wandb/settings",
        Path(launch.work_dir, "wandb/settings"),
        Path(launch.work_dir, ".env"),
    ]
    for path in (*paths, Path(launch.env.get("NETRC", "/"))):
        with contextlib.suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            texts.append((file.read(_READ_BYTES) or b"").decode(errors="replace"))
    return "\n".join(texts)


def _settings_of_image(launch: Launch) -> str:
    if launch.container:
        image = next(
            after for word, after in zip(launch.command, launch.command[1:]) if word.startswith("--entrypoint=")
        )
        command = [launch.container.engine, "image", "inspect", "--format", "{{.Config.Env}}", image]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                command, env=launch.env, capture_output=True, text=True, timeout=60, check=False
            ).stdout
    return ""


def _is_reachable(url: str) -> bool:
    parts = urlsplit(url)
    with contextlib.suppress(OSError), socket.create_connection(
        (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), 1
    ):
        return True
    return False


def _sweep_variables(launch: Launch, outbox: Path) -> dict[str, str]:
    """Write a trial's parameters where W&B's client looks for those of its own sweeps."""
    option = f"--env={_SWEEP_PARAMS}="
    given = launch.env.get(_SWEEP_PARAMS) or next(
        (word[len(option) :] for word in launch.command if word.startswith(option)), ""
    )
    with contextlib.suppress(OSError, ValueError, AttributeError):
        config = {name: {"value": value} for name, value in json.loads(given).items()}
        (path := outbox / "sweep.yaml").write_text(_as_yaml(config), "utf-8")
        return {"WANDB_SWEEP_PARAM_PATH": str(path)}
    return {}


def _as_yaml(value: Any) -> str:
    """JSON is YAML, except that YAML takes 1e-05 for text."""
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{json.dumps(name, ensure_ascii=False)}: {_as_yaml(one)}" for name, one in value.items())
            + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    return f"{value:.17e}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
