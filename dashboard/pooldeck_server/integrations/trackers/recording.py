"""Turns what a client sends into an ordinary run. Its records go through `ingest`, as everyone's do."""

import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

from django.db.models import Max
from django.utils import timezone

from pooldeck.protocol import limits
from pooldeck.protocol.assembly import Assembly
from pooldeck.protocol.batch import Batch, Ended, encode
from pooldeck.protocol.names import one_line
from pooldeck.protocol.tracking import Opening
from pooldeck_server.core import locks, raw_sql, writer
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.integrations.trackers.models import LARGE_RUN_FIELDS, ClientRun
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.tracking.ingest import ingest, scripts, storing
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import Attempt, AttemptState, Flow, Run

T = TypeVar("T")


def ensure_flow(caller: Caller, project: Project, name: str) -> Flow:
    caller.require_role(project, Role.MEMBER)
    if not 0 < len(name) <= limits.TITLE_CHARS or name != one_line(name):
        raise Refused(f"Name it with 1 to {limits.TITLE_CHARS} characters on one line.")
    locks.keep_shared_rows()
    return Flow.objects.get_or_create(project=project, name=name)[0]


def run_id_for(tracker: str, flow: Flow, key: str) -> uuid.UUID:
    return uuid.uuid5(flow.project.uuid, ascii([tracker, flow.name, key]))


def begin(
    caller: Caller, tracker: str, flow: Flow, key: str, run_id: uuid.UUID, start: float, parent: Run | None = None
) -> ClientRun:
    """Make the run, or join the caller's task's. Call this on the writer."""
    own = _free_run_of_task(caller) if parent is None else None
    client_run = ClientRun(
        tracker=tracker, flow=flow, key=key, has_joined=own is not None, is_in_task=bool(caller.task)
    )
    _open(caller, client_run, own.uuid if own else run_id, start, str(parent.uuid) if parent else "")
    return client_run


def _free_run_of_task(caller: Caller) -> Run | None:
    """Return the task's run, unless a client or the SDK has logged to it since its current attempt began."""
    if caller.task is None:
        return None
    locks.hold(Run, [caller.task.run_id])
    run = Run.objects.get(pk=caller.task.run_id)
    current = runs.open_attempts().filter(run=run, task__job__isnull=False)
    if run.kind not in (Run.Kind.COMMAND, Run.Kind.EXPERIMENT) or not current:
        return None
    has_guest = run.client_runs.filter(created_at__gte=min(one.assigned_at for one in current)).exists()
    return (
        None
        if has_guest
        or run.provenances.filter(recorded_at__in=[one.origin for one in current]).exclude(python="").exists()
        else run
    )


def resume(caller: Caller, client_run: ClientRun, start: float) -> None:
    """Give it a new attempt, unless it has an open one."""
    if not is_open(client_run):
        _open(caller, client_run, client_run.run.uuid, start)


def is_open(client_run: ClientRun) -> bool:
    return client_run.attempt is not None and client_run.attempt.state != AttemptState.ENDED


def _open(caller: Caller, client_run: ClientRun, run_id: uuid.UUID, start: float, parent: str = "") -> None:
    now, flow = timezone.now(), client_run.flow
    place = (str(uuid.uuid4()), str(run_id), str(flow.project.uuid), flow.name, "", start)
    opening = Opening(*place, joins=client_run.has_joined, parent_run=parent)
    scripts.open_attempt(caller, opening, now.timestamp(), now, client_run.tracker)
    attempt = Attempt.objects.select_related("run", "task").get(uuid=opening.attempt)
    # The usual watch would take a quiet client for a lost one.
    attempt.last_seen_at = None
    attempt.save(update_fields=["last_seen_at"])
    client_run.attempt, client_run.run = attempt, attempt.run
    client_run.save()


def move_start(client_run: ClientRun, start: float) -> None:
    """Date a run back that has no records yet. An offline run says only in its records when it began."""
    assert client_run.attempt is not None
    attempt, moment = client_run.attempt, datetime.fromtimestamp(start, UTC)
    attempt.assigned_at = attempt.started_at = moment
    attempt.save(update_fields=["assigned_at", "started_at"])
    if attempt.number == 1 and not client_run.has_joined:
        attempt.run.tasks.update(started_at=moment)
        Run.objects.filter(pk=attempt.run_id).update(created_at=moment, started_at=moment)
        attempt.run.provenances.update(recorded_at=moment)
        attempt.run.changes.update(at=moment)


def write(client_run: ClientRun, work: Callable[[ClientRun], T]) -> T:
    """Call `work` on the writer, with the run's lock and a fresh copy."""

    def locked() -> T:
        locks.hold(Run, [client_run.run_id])
        fresh = next(iter(raw_sql.load_with(ClientRun, {"run": LARGE_RUN_FIELDS}, id=client_run.pk)), None)
        if fresh is None or fresh.run.deleted_at:
            raise NotFound("That run has been deleted.", "run_deleted")
        for attempt in raw_sql.load_with(Attempt, {"task": ()}, id=fresh.attempt_id) if fresh.attempt_id else ():
            fresh.attempt, attempt.run = attempt, fresh.run
        return work(fresh)

    return writer.run(locked, client_run.run_id)


def assembly_for(client_run: ClientRun) -> Assembly:
    assert client_run.attempt is not None
    return Assembly(client_run.attempt.origin.timestamp())


def store(client_run: ClientRun, *batches: Batch) -> None:
    if not batches:
        return
    assert client_run.attempt is not None
    last = storing.stream_of("attempt", client_run.attempt).stored_seq
    numbered = [ingest.IncomingBatch(last + n + 1, last + n, encode(batch)) for n, batch in enumerate(batches)]
    if no_room := ingest.ingest(client_run.attempt, numbered, timezone.now()).no_room:
        raise scripts.NoRoom(no_room)


def end(client_run: ClientRun, at: float, exit_code: int, reason: str = "exited", message: str = "") -> None:
    assert client_run.attempt is not None
    seconds = max(1, assembly_for(client_run).time_ms(at)) / 1000
    store(client_run, Batch(ended=Ended(reason, seconds, exit_code, message=message)))
    client_run.heard_at = None
    client_run.save(update_fields=["heard_at"])


def last_step(client_run: ClientRun) -> int:
    return max(0, (client_run.run.attempts.aggregate(step=Max("stream__next_step"))["step"] or 0) - 1)
