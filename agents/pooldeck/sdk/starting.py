"""`init`, and the run that the module's own `log` and `finish` mean."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
import uuid
import weakref
from pathlib import Path
from typing import Any, Iterable, Mapping

from pooldeck.client import config
from pooldeck.courier.parcel import Address
from pooldeck.errors import PooldeckError
from pooldeck.outbox import OUTBOX_VARIABLE, layout
from pooldeck.protocol.batch import Ended
from pooldeck.protocol.tracking import Opening
from pooldeck.sdk import console as output
from pooldeck.sdk import exits, provenance, ranks, secrets, values
from pooldeck.sdk.courier_link import CourierLink
from pooldeck.sdk.notices import never_raises, report, say, warn_once
from pooldeck.sdk.run import Run
from pooldeck.sdk.session import Session

UNDELIVERED_RUNS = 16

_current: Run | None = None
_sessions: list[Session] = []


def init(
    flow: str | None = None,
    params: Any = None,
    *,
    project: str | None = None,
    name: str | None = None,
    tags: Iterable[str] | str | None = None,
    notes: str | None = None,
    id: str | None = None,
    console: bool = True,
    git: bool = True,
) -> Run:
    """Start a run, or inside a pool's task join that task's. It never raises, and needs no server.

    `id` resumes the run that has it, or starts one with it: a run's `id`, or any text of your own.
    `console` and `git` turn off the recording of output, and of the commit and its diff.
    """
    global _current
    run = Run(str(uuid.uuid4()), None, None)
    try:
        secrets.learn_environment()
        provenance.command()  # Learns the secrets in it.
        project = str(project or os.environ.get("POOLDECK_PROJECT") or "default").strip().lower()
        run_id, task_run_id = _id_of(id, project), os.environ.get("POOLDECK_RUN_ID")
        is_joining = bool(os.environ.get(OUTBOX_VARIABLE) and task_run_id and run_id in (None, task_run_id))
        if is_joining:
            run = _join_task(str(task_run_id))
        else:
            run = _start(
                run_id, project, values.title_of(flow or "") or values.title_of(provenance.default_flow()), console
            )
        run.update(params, tags=tags, notes=notes, name=name)
        # A flow has said once what all its steps were started from.
        if run._session and not run._session.defers and not (is_joining and "POOLDECK_METAFLOW_TASK" in os.environ):
            record_provenance(run._session, git)
    except Exception as error:
        report("`init`", error)
    _current = run
    return run


def log(metrics: Mapping[str, Any], step: int | None = None) -> None:
    """`Run.log` on the newest run."""
    if _current is None:
        warn_once("Nothing is logged before `pooldeck.init()`. A spawned worker needs the run as an argument.")
    else:
        _current.log(metrics, step)


def finish(exit_code: int = 0) -> None:
    """`Run.finish` on the newest run."""
    if _current:
        _current.finish(exit_code)


def active_run() -> Run | None:
    return _current if _current and _current._session and not _current._session.is_over else None


@never_raises
def record_provenance(session: Session, with_git: bool) -> None:
    session.describe(provenance=dataclasses.asdict(provenance.gather(with_git)))


def _id_of(given: object, project: str) -> str | None:
    if given is None or not str(given).strip():
        return None
    try:
        return str(uuid.UUID(str(given).strip()))
    except ValueError:
        return str(uuid.uuid5(ranks.NAMESPACE, ascii([project, str(given).strip()])))


def _server_url() -> str:
    with contextlib.suppress(PooldeckError, RuntimeError):  # The courier says what is wrong with the sign-in.
        return config.current_sign_in().url
    return ""


def _join_task(run_id: str) -> Run:
    is_first = ranks.position()[0] == 0 and os.environ.get("NODE_RANK", "0") == "0"
    session = Session(Path(os.environ[OUTBOX_VARIABLE]), defers=not is_first)
    if _current and _current.id == run_id and (earlier := _current._session):
        session.last_step = earlier.last_step
    return Run(run_id, f"{_server_url()}/runs/{run_id}/", session)


def _start(run_id: str | None, project: str, flow: str, records_console: bool) -> Run:
    (rank, rank_count), url = ranks.position(), _server_url()
    run_id = run_id or (str(uuid.uuid4()) if rank_count == 1 else ranks.shared_run_id(str(uuid.uuid4())))
    opening = Opening(
        str(uuid.uuid4()), run_id, project, flow or "script", os.uname().nodename, time.time(), rank, rank_count
    )
    session = open_session(opening, url)
    run = Run(run_id, f"{url}/runs/{run_id}/" if url else None, session)
    # A loop that starts run after run without `finish` leaves none of them running.
    weakref.finalize(run, never_raises(session.end), exits.of_code(0)).atexit = False
    if url and not rank:
        say(f"Tracking this run at {run.url}")
    if records_console:
        output.send_to(session.writer)
    return run


def open_session(opening: Opening, url: str) -> Session:
    """With a courier of its own. It ends with this process, if not before."""
    origin_us = layout.now_us()
    courier = CourierLink(Address(opening, url, origin_us))
    session = Session(courier.parcel.folder, bool(opening.rank), courier, origin_us)
    for earlier in _sessions:
        earlier.look()
    # Each has a process, and a loop can start runs faster than those deliver them.
    for earlier in [one for one in _sessions if one.is_over and not one.is_delivered][:-UNDELIVERED_RUNS]:
        earlier.wait()
    _sessions[:] = [*(one for one in _sessions if one.is_own and not one.is_delivered), session]
    exits.watch(_finish_all)
    return session


def _finish_all(ended: Ended) -> None:
    for session in _sessions:
        never_raises(session.end)(ended)
    with contextlib.suppress(KeyboardInterrupt):
        for session in _sessions:
            never_raises(session.wait)()
