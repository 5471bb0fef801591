"""Sends media for a `FakeRun`, as the SDK would."""

import io
import uuid

from pooldeck.protocol import tables
from pooldeck.protocol.batch import Batch


def log(run, name, kind, step=0, **content):
    return run.send(Batch(media=[{"name": name, "kind": kind, "step": step, "time_ms": 0, "content": content}]))


def log_table(run, name, columns, rows, step=0):
    file = io.BytesIO()
    table = tables.Writer(columns, lambda cell: cell, lambda text: text).write(rows, file, f"{uuid.uuid4().hex}.jsonl")
    assert run.upload(table.file, file.getvalue(), kind="media").status_code == 200
    log(run, name, "table", step, **vars(table))
