"""Gets a job ready on the login node: its runner, its environment and its image."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pooldeck.client import config
from pooldeck.errors import PooldeckError
from pooldeck.node.shared_jobs import SharedJobs
from pooldeck.node.slurm import images
from pooldeck.node.slurm.submission import Launch
from pooldeck.protocol.login_agents import Order

log = logging.getLogger(__name__)

# Other people work on the login node too.
MAX_BUILDS = 2
# A set-up line may put another Python on the PATH, such as one with torch, or one that is too old for the runner.
FIND_PYTHON = """own=$1; shift
for python in python python3 "$own"; do
    "$python" -c 'import sys; sys.exit(sys.hexversion < 0x03080000)' 2>/dev/null && exec "$python" "$@"
done
echo "It found no Python 3.8 or later there." >&2; exit 127"""


def is_slow(job: Order) -> bool:
    return bool(job.lock or job.needs_torch or job.image or job.helpers)


def saved_sign_in() -> Path | None:
    """Return a file that holds a user's token, and that every job could read."""
    paths = (config.sign_in_path(), config.own_server_sign_in_path())
    usual = [Path.home() / ".pooldeck" / path.relative_to(config.home()) for path in paths]
    return next((path for path in (*paths, *usual) if path.exists()), None)


class Preparer:
    def __init__(self, shared: SharedJobs, folder: Path, python: str) -> None:
        self._shared, self._folder, self._python = shared, folder, python
        self._images = images.Images(folder / "images")
        self._turns = threading.Semaphore(MAX_BUILDS)
        self.runtimes = images.runtimes()

    def prepare(self, job: Order, folder: Path, settings: dict[str, Any], is_wanted: Callable[[], bool]) -> Launch:
        arguments = self._shared.prepare(job.key, job.variables)
        command = ["/bin/sh", "-c", FIND_PYTHON, "sh", self._python, *arguments]
        # An image or a set-up line may bring a torch. If not, the runner builds one, which needs a network there.
        if job.lock or ((job.needs_torch or job.helpers) and not (job.image or settings["setup"])):
            with self._turns:
                self._shared.build(job, log.info, is_wanted)
        if not job.image:
            return Launch(command, path=str(Path(self._python).parent))
        own = dict.fromkeys(map(str, [*self._shared.binds, self._folder, *filter(None, [settings["output_folder"]])]))
        if settings["output_folder"]:
            Path(settings["output_folder"]).mkdir(parents=True, exist_ok=True)
        return self._in_image(job, folder, command, [*own, *settings["binds"]], settings["container_runtime"])

    def _in_image(self, job: Order, folder: Path, command: list[str], binds: list[str], runtime: str) -> Launch:
        runtime = runtime or next(iter(self.runtimes), "")
        if runtime not in self.runtimes:
            raise PooldeckError(
                f"It names an image, and the login node has no {runtime or 'Apptainer or Pyxis'}. If that is a module, "
                "load it and start the agent again. Otherwise declare the job's packages with `submit --env FILE`."
            )
        if runtime == images.PYXIS:
            return Launch(command, images.pyxis_options(job.image, binds))
        file = job.image if job.image.startswith("/") else str(folder / "image.sif")
        if file != job.image:
            with self._turns:
                self._images.pull(job.image, Path(file))
        return Launch([*images.apptainer_prefix(file, binds, bool(job.gpus)), *command])
