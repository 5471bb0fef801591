"""The public `Client`, which reads runs back for analysis and submits jobs."""

from __future__ import annotations

import os
import sys
import time
import uuid
from typing import Any, Iterable, Mapping, Sequence

from pooldeck.client import bulk
from pooldeck.client.api import retry_while_unreachable
from pooldeck.client.reading import Reader, Rows, reference_of
from pooldeck.errors import PooldeckError
from pooldeck.protocol.jobs import FINAL_STATES


def _notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Client(Reader):
    """Reads and submits runs on the server that you are signed in to. Unlike logging, it raises PooldeckError.

    A `run` argument may be an id, a number, a `Run`, or a row from `runs`.
    """

    def submit(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        after: object = (),
        array: str | Iterable[int] | None = None,
        max_running: int | None = None,
        id: uuid.UUID | str | None = None,
        **options: Any,
    ) -> Any:
        """Do what `pooldeck submit` does in the current folder. Return the run, or for an array a list of them.

        The options are the command's, such as `gpus=1`, `time="2h"`, `tags=["a"]` or `variables={"SEED": 1}`.
        """
        try:
            from pooldeck.cli import job_request
        except ImportError:
            raise PooldeckError("`submit` needs all of Pooldeck here, not the SDK alone. Use `submit_many`.") from None
        if isinstance(command, str) or not command:
            raise PooldeckError('A command is a list of words, such as ["python", "train.py"].')
        if unknown := sorted(options.keys() - job_request.JobOptions.__dataclass_fields__.keys()):
            known = ", ".join(job_request.JobOptions.__dataclass_fields__)
            raise PooldeckError(f"`submit` has no option {unknown[0]}. It has after, array, max_running, id, {known}.")
        if isinstance(options.get("tags"), str):
            options["tags"] = [options["tags"]]
        options.setdefault("project", os.environ.get("POOLDECK_PROJECT") or "default")
        indexes, cap = job_request.parse_array(array) if isinstance(array, str) else (array, None)
        words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command]
        _, request, _ = job_request.prepare(
            lambda: self._api, [words], job_request.JobOptions(**options), _notify, False
        )
        parents = after if isinstance(after, (list, tuple, set)) else [after]
        request.update(id=str(id or uuid.uuid4()), after=list(map(reference_of, parents)) or None)
        if indexes is None:
            return self._api.post("jobs/", command=words, **request)
        jobs = [{"command": words, "array_index": index} for index in indexes]
        return Rows(bulk.submit(self._api, jobs, {**request, "max_running": max_running or cap})["results"])

    def submit_many(self, jobs: Iterable[Sequence[str] | Mapping[str, Any]], **shared: Any) -> Rows:
        """Queue a run for each job, and return their `id`, `number`, `pool` and `warnings`.

        A job is a command as a list of words, or a dict with `command` and its own options. `shared` has the options of
        all jobs, such as `pool`, `gpus` or `image`. With the same `id`, a repeat queues only the jobs that are missing.
        """
        return Rows(bulk.submit(self._api, jobs, shared)["results"])

    def wait(self, run: object, timeout: float = float("inf")) -> dict[str, Any]:
        """Return a run once it has ended, in whichever state. Raise PooldeckError after `timeout` seconds."""
        deadline, pause_seconds = time.monotonic() + timeout, 0.1
        while True:
            found = retry_while_unreachable(lambda: self.run(run), patience_seconds=deadline - time.monotonic())
            if found["state"] in FINAL_STATES:
                return found
            if time.monotonic() >= deadline:
                raise PooldeckError(f"Run {found['number']} is still {found['state']} after {timeout:g} s.")
            time.sleep(pause_seconds := min(1.3 * pause_seconds, 3))
