"""Installs other trackers' real clients, each set in a folder of its own beside the tests' environment."""

import fcntl
import functools
import hashlib
import subprocess
import sys
from pathlib import Path

import uv

NEW = ("wandb==0.32.0", "mlflow==3.19.0", "tensorboard==2.22.0", "tensorboardX==2.6.5")
OLD = ("wandb==0.19.1", "mlflow-skinny==2.22.2", "setuptools<80")
QUIET = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    # Without this, `log_model` starts a process to find the model's packages.
    "MLFLOW_REQUIREMENTS_INFERENCE_TIMEOUT": "1",
}


@functools.cache
def installed(requirements):
    folder = Path(sys.prefix, "peers", hashlib.sha256(ascii(requirements).encode()).hexdigest()[:12])
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".ready").open("a+") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        if not mark.seek(0, 2):
            command = [uv.find_uv_bin(), "pip", "install", "--quiet", "--compile-bytecode", "--python", sys.executable]
            subprocess.run([*command, "--target", folder, *requirements], check=True)
            mark.write("yes")
    return folder


def bare_variables(site, requirements=NEW):
    return {**QUIET, "PYTHONPATH": str(installed(requirements)), "HOME": str(site.user_home)}


def variables(site, requirements=NEW, project="default"):
    """Return the variables that point both clients at the site, and nowhere else."""
    of_wandb = {"WANDB_BASE_URL": f"{site.url}/wandb", "WANDB_API_KEY": site.token, "WANDB_ENTITY": project}
    of_mlflow = {"MLFLOW_TRACKING_URI": f"{site.url}/mlflow/{project}", "MLFLOW_TRACKING_TOKEN": site.token}
    return bare_variables(site, requirements) | of_wandb | of_mlflow
