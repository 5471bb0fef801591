"""Reaches a task on a compute node through srun, so that node needs no network and opens no port."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pooldeck.errors import PooldeckError
from pooldeck.node.entry import bridge
from pooldeck.node.slurm import commands
from pooldeck.node.slurm.preparing import FIND_PYTHON
from pooldeck.protocol.entries import Enter


class StepPassage:
    def __init__(self, request: Enter, job_id: str, library: Path) -> None:
        if not job_id:
            raise PooldeckError("Its Slurm job has ended.")
        # The step shares the job's resources. It ends only when the entry does, whatever the cluster's defaults are.
        options = [f"--jobid={job_id}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={request.host}"]
        options += ["--job-name=pooldeck-entry", "--quiet", "--cpu-bind=none", "--export=ALL", "--chdir=/"]
        python = ["/bin/sh", "-c", FIND_PYTHON, "sh", sys.executable, "-m", bridge.__name__, request.attempt]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._has_answered = False
        self._process = subprocess.Popen(
            ["srun", *options, *python],
            env=commands.environment() | {"PYTHONPATH": str(library)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )

    def send(self, data: bytes) -> None:
        assert self._process.stdin
        # If srun has failed, `receive` says why.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(bridge.as_line(data))
            self._process.stdin.flush()

    def receive(self) -> bytes:
        assert self._process.stdout
        for line in self._process.stdout:
            if data := bridge.from_line(line):
                self._has_answered = True
                return data
        if self._process.wait() and not self._has_answered:
            words = os.pread(self._errors.fileno(), 2000, 0).decode(errors="replace")
            raise PooldeckError(f"srun could not enter the job. {commands.plain(words)}".strip())
        return b""

    def close(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.terminate()
