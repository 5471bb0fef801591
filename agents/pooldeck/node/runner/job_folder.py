"""A job's folder on a shared file system, where a login node's agent instructs runners and finds what they leave."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict

from pooldeck.client import shared_files
from pooldeck.errors import PooldeckError
from pooldeck.protocol.records import Malformed, load, parse_object

# This folder beside the jobs' has an empty file `KEY.RANK` for each runner that has exited with something undelivered.
LEFT = "left"
VISIT_SUFFIX = ".visit"


@dataclass(frozen=True)
class Instructions:
    # These include the runner's token.
    variables: Dict[str, str] = field(repr=False)  # noqa: UP006 (read at run time, on Python 3.8)
    # The host on which the agent runs.
    host: str = ""
    # The environment that the agent has built, if any.
    python: str = ""
    python_variables: Dict[str, str] = field(default_factory=dict)  # noqa: UP006
    # The folders of the built projects, and of the packages that Pooldeck has added.
    projects: str = ""
    helpers: str = ""


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._instructions = path / "job.json"

    def write(self, instructions: Instructions) -> None:
        with shared_files.writing(self._instructions) as file:
            file.write(json.dumps(dataclasses.asdict(instructions)).encode())

    def read(self) -> Instructions:
        try:
            return load(Instructions, parse_object(self._instructions.read_bytes()))
        except (OSError, Malformed) as error:
            raise PooldeckError(
                f"{os.uname().nodename} cannot read the job's folder ({error}). "
                "Give the agent a POOLDECK_HOME that the compute nodes share."
            ) from None

    def rank(self, rank: int) -> Path:
        """Return the folder for what a rank could not deliver. It exists only if there is any."""
        return self.path / f"rank-{rank}"

    def ranks(self) -> list[int]:
        numbers = (name[len("rank-") :] for name in shared_files.list_names(self.path) if name.startswith("rank-"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def announce_exit(self, rank: int) -> None:
        with contextlib.suppress(OSError):
            (self.path.parent / LEFT / f"{self.path.name}.{rank}").touch()
