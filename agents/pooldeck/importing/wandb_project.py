"""Imports a project from W&B's service through its own client, which must be signed in there."""

import contextlib
import json
import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pooldeck.errors import PooldeckError
from pooldeck.importing.target import Target, client_library, files_in
from pooldeck.importing.wandb_sender import CONSOLE, EVENTS, HISTORY, RunSender

_EXIT_CODES = {"finished": 0, "killed": 255}
# These are W&B's own bookkeeping.
_INTERNAL_TYPES = ("wandb-history", "wandb-events", "job")


def import_all(target: Target, path: str, flow: str | None) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ["WANDB_SILENT"] = "true"
    wandb = client_library("wandb")
    try:
        runs = wandb.Api().runs(path, order="+created_at")
        len(runs)
    except Exception as error:
        raise PooldeckError(
            f"W&B's client cannot read {path[:200]}: {str(error).partition(chr(10))[0][:300]}"
        ) from None
    for run in runs:
        with target.isolated("runs", f"Run {run.id}"), tempfile.TemporaryDirectory() as scratch:
            _import(target, run, flow or path.rpartition("/")[2], scratch)


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def _import(target: Target, run: Any, flow: str, scratch: str) -> None:
    started_at = _seconds(run.created_at)
    described = {"displayName": run.name, "notes": run.notes, "groupName": run.group, "jobType": run.job_type}
    sender = RunSender(target, flow, run.id, config=dict(run.config), tags=[*run.tags, "imported"], **described)
    sender.add_row(EVENTS, {"_timestamp": started_at, "_runtime": 0})
    for row in run.scan_history():
        # The client fills each row with all keys, and a table's artifact is not fetched by its id.
        sender.add_row(HISTORY, {name: _without_artifact(value) for name, value in row.items() if value is not None})
    with target.isolated("sets of system metrics", f"Run {run.id}"):
        for row in run.history(samples=10_000, stream="system", pandas=False):
            sender.add_row(EVENTS, row)
    sender.flush()
    for file in run.files():
        with target.isolated("files", f"Run {run.id}, {file.name}"):
            _copy(target, sender, file, scratch, started_at)
    with target.isolated("artifacts", f"Run {run.id}"):
        for artifact in run.logged_artifacts():
            if artifact.type not in (*_INTERNAL_TYPES, "run_table"):
                with target.isolated("artifacts", artifact.name), tempfile.TemporaryDirectory() as folder:
                    _copy_artifact(target, sender, artifact, folder)
    sender.finish(json.loads(json.dumps(run.summary_metrics, default=dict)), _EXIT_CODES.get(run.state, 1))


def _without_artifact(value: Any) -> Any:
    return {key: one for key, one in value.items() if key != "artifact_path"} if isinstance(value, dict) else value


def _copy(target: Target, sender: RunSender, file: Any, scratch: str, started_at: float) -> None:
    if file.name.startswith("artifact/"):
        return
    if target.api is None:
        target.count("files")
        return
    with contextlib.closing(file.download(scratch, replace=True)) as copy:
        path = Path(copy.name)
    if file.name == CONSOLE:
        with path.open(errors="replace") as lines:
            for line in lines:
                sender.add_output(False, started_at, line)
    else:
        sender.add_file(file.name, path)
    path.unlink()


def _copy_artifact(target: Target, sender: RunSender, artifact: Any, folder: str) -> None:
    entries = artifact.manifest.entries
    references = {
        name: {"digest": one.digest, "ref": one.ref, "size": one.size} for name, one in entries.items() if one.ref
    }
    if target.api and references:
        for name in entries.keys() - references.keys():
            artifact.get_entry(name).download(folder)
    elif target.api:
        artifact.download(folder, skip_cache=True)
    described = {
        "artifactCollectionName": artifact.name.partition(":")[0],
        "artifactTypeName": artifact.type,
        "digest": artifact.digest,
    }
    described |= {
        "clientID": artifact.id,
        "description": artifact.description,
        "metadata": json.dumps(artifact.metadata),
    }
    sender.add_artifact(
        {**described, "aliases": [{"alias": alias} for alias in artifact.aliases]}, files_in(Path(folder)), references
    )
