from __future__ import annotations

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

from pooldeck.client import parts
from pooldeck.client.api import Api, retry_while_unreachable, run_path
from pooldeck.client.config import current_sign_in
from pooldeck.client.hashing import sha256_of
from pooldeck.errors import PooldeckError
from pooldeck.orca import call, user_modules
from pooldeck.orca.context import Context
from pooldeck.orca.progress import ProgressBar
from pooldeck.orca.run_files import RunFiles
from pooldeck.orca.start import Start
from pooldeck.protocol.jobs import FINAL_STATES
from pooldeck.protocol.messages import TASK_PYTHON
from pooldeck.sdk.notices import notify

POLL_SECONDS = 0.4


def run(start: Start, context: Context, folder: Path, bar: ProgressBar, flow: str, wanted: str) -> None:
    """Run the call. Afterwards the folder contains the file `wanted` or the workers' errors."""
    api, files = Api(current_sign_in()), RunFiles(start.run)
    request = _request(api, start, context, folder)
    try:
        record = api.post("jobs/", flow=flow, **request)
        bar.say(f"Run {record['number']} on pool {record['pool']}: {record['url']}")
        files.send(call.INPUT, folder)
        record = _Follower(api, bar).follow(record)
        errors = [one["name"] for one in files.list_files() if one["name"].startswith(call.ERRORS)]
        if record["state"] != "completed" and not errors:
            outcome = f"failed. {record['cause']}" if record["state"] == "failed" else "was cancelled."
            raise PooldeckError(f"Run {record['number']} {outcome} See {record['url']}")
        for name in [wanted] if record["state"] == "completed" else errors:
            if not files.fetch(name, folder):
                raise PooldeckError(f"The workers' result did not reach the server. See {record['url']}")
    except BaseException:
        with contextlib.suppress(PooldeckError):
            if api.post(f"{run_path(start.run)}cancel/")["state"] != "failed":
                bar.say("The job is cancelled.")
        raise
    finally:
        # These files may contain the whole data set. A task's token may not delete them, so then retention does.
        with contextlib.suppress(PooldeckError):
            for name in (call.INPUT, call.RESULT):
                files.delete(name)


def _request(api: Api, start: Start, context: Context, folder: Path) -> dict[str, Any]:
    size: dict[str, Any] = {"pool": context.pool, "gpus": (context.gpus or 0) * context.nodes, "cpus": context.cores}
    software: dict[str, Any] = {"image": context.image}
    if context.env:
        try:
            from pooldeck.environments.submitting import job_fields
        except ImportError:
            raise PooldeckError("env= needs all of Pooldeck here, not the SDK alone. Use container_image=.") from None
        software, _ = job_fields(api, context.project, context.env, context.image, notify, **size)
    return {
        "id": start.run,
        "command": [TASK_PYTHON, *start.arguments()],
        "project": context.project,
        "code_sha256": _send_modules(api, context.project, folder / "modules.zip"),
        "nodes": context.nodes,
        "memory_bytes": context.memory_bytes,
        **size,
        **software,
        "mode": context.mode,
        "retries": context.retries,
    }


def _send_modules(api: Api, project: str, path: Path) -> str:
    user_modules.write_archive(path)
    sha256 = sha256_of(path)
    with path.open("rb") as file:
        parts.send_code(api, project, sha256, file)
    return sha256


class _Follower:
    def __init__(self, api: Api, bar: ProgressBar) -> None:
        self._api, self._bar = api, bar
        self._cursor, self._notice, self._warned = 0, "", 0

    def follow(self, record: dict[str, Any]) -> dict[str, Any]:
        path = run_path(record["id"])
        while record["state"] not in FINAL_STATES:
            time.sleep(POLL_SECONDS)
            record = self._get(path)
            self._print_output(path)
            why = " ".join(filter(None, [record["cause"], record["waiting_reason"]]))
            self._print_notice("" if record["state"] in FINAL_STATES else why)
            # An Estimator stores its checkpoints with the run, so warnings about the output path do not apply.
            for warning in record["warnings"][self._warned :]:
                if "output path" not in warning:
                    self._bar.say(f"Warning: {warning}")
            self._warned = len(record["warnings"])
            self._bar.show({name: figure["last"] for name, figure in record["summary"].items()})
        return record

    def _get(self, path: str, **query: Any) -> dict[str, Any]:
        notice = f"No connection to {self._api.url}. The job carries on; trying again."
        return retry_while_unreachable(lambda: self._api.get(path, **query), lambda: self._print_notice(notice))

    def _print_notice(self, notice: str) -> None:
        if notice and notice != self._notice:
            self._bar.say(notice)
        self._notice = notice

    def _print_output(self, path: str) -> None:
        """Print the workers' new stdout. Their stderr is mostly from torchrun, and stays in the run's log."""
        page: dict[str, Any] = {"more": True}
        while page["more"]:
            page = self._get(f"{path}logs/", after=self._cursor, stream="stdout")
            self._cursor = page["cursor"]
            for line in page["results"]:
                self._bar.say(line["text"], sys.stdout)
