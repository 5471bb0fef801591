"""`pooldeck.init`, and the module-level `log` and `finish` that act on the current run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
import uuid
import weakref
from typing import Any, Iterable, Mapping

from pooldeck.client import config, systems
from pooldeck.delivery import local_run
from pooldeck.errors import PooldeckError
from pooldeck.protocol.tracking import Opening
from pooldeck.sdk import console as output
from pooldeck.sdk import in_task, open_runs, provenance, ranks, secrets, sources, values
from pooldeck.sdk.notices import never_raises, notify, report, warn_once
from pooldeck.sdk.owners import ScriptSession
from pooldeck.sdk.run import Guest, Run
from pooldeck.sdk.session import Session

_newest: Run | None = None
# Trials that run in parallel threads each have their own current run.
_of_thread = threading.local()
_by_id: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
# This process's claim to its task's run, with the session that made it.
_claim: tuple[str, Session] | None = None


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
    tensorboard: str | os.PathLike[str] | bool = False,
) -> Run:
    """Start a run. It never raises, and needs no server.

    In a pool's task, the first call joins that task's run, and later calls start child runs.
    `id` is a run's `id` or any text of your own. It resumes the run with that id, or starts a new one.
    `console=False` turns off the recording of output, and `git=False` that of the code.
    `tensorboard` is a folder whose new event files are recorded, or True for the working folder.
    """
    options = {"project": project, "name": name, "tags": tags, "notes": notes, "console": console, "git": git}
    return begin(None, flow=flow, params=params, id=id, tensorboard=tensorboard, **options)


def begin(new_id: str | None, *, flow: str | None = None, id: str | None = None, **options: Any) -> Run:
    """Do `init` for a library. Calls with the same `new_id` get the same run: the task's if it is free, or
    a new one."""
    global _newest
    run = Run(str(uuid.uuid4()), None, None)
    try:
        secrets.learn_environment()
        provenance.command()  # This learns the secrets in the command.
        project = str(options.get("project") or os.environ.get("POOLDECK_PROJECT") or "default").strip().lower()
        run_id = _id_of(id, project)
        never_raises(open_runs.before_start)(run_id or new_id)
        host = _by_id.get(run_id or "")
        if host and host._session and host._session.is_own and not host._session.is_over:
            guest = Guest(host)
            guest.update(**{key: options.get(key) for key in ("params", "tags", "notes", "name")})
            return guest
        title = values.title_of(flow or "") or values.title_of(provenance.default_flow())
        joined = _join_task(run_id, new_id)
        run = joined or _start(run_id or new_id, project, title, options.get("console", True))
        _by_id[run.id], run._project = run, project
        run.update(**{key: options.get(key) for key in ("params", "tags", "notes", "name")})
        if run._session and options.get("tensorboard"):
            from pooldeck.sdk import event_files

            never_raises(event_files.follow)(run._session, options["tensorboard"])
        # A step records no provenance, since its flow has done that once for all steps.
        if run._session and not run._session.defers and not (joined and in_task.is_step()):
            record_provenance(run._session, options.get("git", True))
    except Exception as error:
        report("`init`", error)
    _newest = _of_thread.run = run
    return run


def _current() -> Run | None:
    return getattr(_of_thread, "run", None) or _newest


def log(metrics: Mapping[str, Any], step: int | None = None) -> None:
    """Call `Run.log` on this thread's newest run, or else on the script's."""
    if run := _current():
        run.log(metrics, step)
    else:
        warn_once("Nothing is logged before `pooldeck.init()`. A spawned worker needs the run as an argument.")


def finish(exit_code: int = 0) -> None:
    """Call `Run.finish` on this thread's newest run, or else on the script's."""
    if run := _current():
        run.finish(exit_code)


def active_run() -> Run | None:
    run = _current()
    return run if run and run._session and not run._session.is_over else None


@never_raises
def record_provenance(session: Session, with_git: bool) -> None:
    # `dataclasses.asdict` would copy each of the hundreds of packages, slowly.
    found = provenance.gather(with_git)
    session.describe(provenance={**vars(found), "git": found.git and vars(found.git)})
    if with_git:
        sources.begin(session)


def _id_of(given: object, project: str) -> str | None:
    if given is None or not str(given).strip():
        return None
    try:
        return str(uuid.UUID(str(given).strip()))
    except ValueError:
        return str(uuid.uuid5(ranks.NAMESPACE, ascii([project, str(given).strip()])))


def _server_url() -> str:
    with contextlib.suppress(PooldeckError, RuntimeError):  # The sender reports a bad sign-in.
        return config.current_sign_in().url
    return ""


def _join_task(run_id: str | None, new_id: str | None) -> Run | None:
    """Join the enclosing task's run. Return None if this `init` should start a run of its own."""
    global _claim
    task_run_id = in_task.run_id()
    if not task_run_id or run_id not in (None, task_run_id):
        return None
    earlier = _claim if _claim and _claim[1].is_own else None
    claimant = earlier[0] if earlier and run_id else new_id or str(uuid.uuid4())
    has_claim = in_task.claim(claimant)
    if not (has_claim or run_id):
        return None
    session = in_task.join(has_claim)
    if earlier:
        session.continue_from(earlier[1])
    if has_claim:
        _claim = (claimant, session)
    # Metaflow handles a step's signals and exit itself.
    open_run = None if in_task.is_step() else open_runs.add(task_run_id, session)
    return Run(task_run_id, f"{_server_url()}/runs/{task_run_id}/", session, open_run)


def _start(run_id: str | None, project: str, flow: str, records_console: bool) -> Run:
    (rank, rank_count), url, is_new = ranks.position(), _server_url(), run_id is None
    run_id = run_id or (str(uuid.uuid4()) if rank_count == 1 else ranks.shared_run_id(str(uuid.uuid4())))
    place = (run_id, project, flow or "script", systems.host_name())
    opening = Opening(str(uuid.uuid4()), *place, time.time(), rank, rank_count, parent_run=in_task.run_id())
    if not is_new and local_run.is_kept_alive(opening):
        opening = dataclasses.replace(opening, joins=True)
    # The ranks of a requeued job get the id that they had before.
    session = ScriptSession(opening, url, may_resume=not is_new or bool(os.environ.get("SLURM_RESTART_COUNT")))
    run = Run(run_id, f"{url}/runs/{run_id}/" if url else None, session, open_runs.add(run_id, session))
    if url and not rank:
        notify(f"Tracking this run at {run.url}")
    if records_console:
        output.send_to(session.writer)
    return run


def open_session(opening: Opening, url: str) -> Session:
    """Open a session with its own sender process. It ends when this process exits at the latest."""
    return open_runs.add(opening.run, ScriptSession(opening, url)).session
