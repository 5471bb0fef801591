"""Queues notebooks, and says how a browser reaches them. Each has a host name of its own, since it runs any script."""

import re
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from django.conf import settings
from django.core import signing
from django.db import transaction

from pooldeck.client.config import is_loopback
from pooldeck.protocol.entries import DEFAULT_IDLE_SECONDS
from pooldeck.protocol.messages import TASK_PYTHON
from pooldeck.protocol.units import format_rough
from pooldeck_server.compute.entry import actions, selectors
from pooldeck_server.compute.jobs.admission import CommandRequest, submit_command
from pooldeck_server.core import live, locks
from pooldeck_server.core.errors import Forbidden, NotFound, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import User
from pooldeck_server.team.alerts import raising
from pooldeck_server.team.alerts.models import Kind as AlertKind
from pooldeck_server.tracking.runs import task_tokens
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.runs.selectors import may_enter

LINK_TIME, COOKIE_TIME = timedelta(minutes=5), timedelta(hours=24)
ENTER_PATH = "/pooldeck-enter"
_HOST = re.compile(r"nb-([0-9a-f]{32})\.(.+?)(?::\d+)?")
_IDLE = "The notebook is idle"


class Access(NamedTuple):
    # This is empty if the server has no host name for notebooks.
    url: str
    token: str


def submit(caller: Caller, idle_seconds: int = DEFAULT_IDLE_SECONDS, flow: str = "notebook", **job: Any) -> Run:
    command = [TASK_PYTHON, "-m", "pooldeck.node.entry.notebook", str(idle_seconds)]
    if job.pop("nodes", 1) > 1:
        raise Refused("A notebook runs on one node.")
    return submit_command(caller, CommandRequest(command, flow=flow, nodes=1, is_notebook=True, **job))


def origin_of(run: Run, server_origin: str) -> str:
    """Browsers take every name under `localhost` for this machine, so a local server needs no domain."""
    server = urlsplit(server_origin)
    is_local = is_loopback(server.hostname or "") and server.scheme == "http"
    domain = settings.NOTEBOOK_DOMAIN or ("localhost" if is_local else "")
    return domain and f"{server.scheme}://nb-{run.uuid.hex}.{domain}{f':{server.port}' if server.port else ''}"


def run_id_of(host: str) -> str:
    """Return the id of the notebook that a Host header names, or "" if it names the dashboard."""
    found = _HOST.fullmatch(host.lower())
    return found[1] if found and found[2] in (settings.NOTEBOOK_DOMAIN, "localhost") else ""


def access(caller: Caller, run: Run, server_origin: str) -> Access:
    selectors.require_entry(caller, run)
    if run.kind != Run.Kind.NOTEBOOK:
        raise NotFound(f"Run {run.pk} is no notebook. For another port, use `pooldeck forward`.")
    actions.running_attempts(run)
    origin = origin_of(run, server_origin)
    return Access(
        origin and f"{origin}{ENTER_PATH}?{sign(caller.user, run.uuid.hex, 'link')}", task_tokens.for_notebook(run)
    )


def sign(user: User, run_id: str, purpose: str) -> str:
    # A new password ends what was signed before, as it ends sessions.
    return signing.dumps([user.pk, user.get_session_auth_hash()[:16]], salt=f"pooldeck.notebook-{purpose}.{run_id}")


def admitted(signed: str, run_id: str, purpose: str) -> tuple[Caller, Run] | None:
    """Return whom a link or cookie was signed for, if they may still enter that notebook."""
    max_age = LINK_TIME if purpose == "link" else COOKIE_TIME
    try:
        user_id, digest = signing.loads(signed, salt=f"pooldeck.notebook-{purpose}.{run_id}", max_age=max_age)
    except signing.BadSignature:
        return None
    user, run = User.objects.filter(pk=user_id, is_active=True).first(), Run.objects.filter(uuid=run_id).first()
    if user and run and user.get_session_auth_hash()[:16] == digest and may_enter(Caller(user), run):
        return Caller(user), run
    return None


@transaction.atomic
def report_idleness(caller: Caller, run: Run, stops_in_seconds: int | None, now: datetime) -> None:
    """Warn that a notebook will stop, or say that it has. None takes the warning back."""
    if not (caller.task and caller.task.run_id == run.pk and run.kind == Run.Kind.NOTEBOOK):
        raise Forbidden("Only a notebook's own task reports that.")
    locks.hold(Run, [run.pk])
    run.refresh_from_db(fields=["warnings"])
    run.warnings = [one for one in run.warnings if not one.startswith((_IDLE, "It stopped because"))]
    if stops_in_seconds:
        run.warnings.append(f"{_IDLE}, and stops within {format_rough(stops_in_seconds)}. Run a cell to keep it.")
        raising.about_run(AlertKind.IDLE_GPUS, run, run.warnings[-1], now)
    elif stops_in_seconds == 0:
        run.warnings.append("It stopped because it was idle. What you saved in it is under Files.")
    run.save(update_fields=["warnings"])
    live.changed(live.run_topic(run.uuid))
