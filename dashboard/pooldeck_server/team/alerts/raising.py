"""Stores an alert in the same transaction as its cause. `sending.py` delivers it later."""

import hashlib
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from django.db.models import Q

from pooldeck.protocol.names import one_line
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.alerts import sending
from pooldeck_server.team.alerts.models import Alert, Delivery, Kind, Recipient

if TYPE_CHECKING:
    from pooldeck_server.fleet.pools.models import Node
    from pooldeck_server.tracking.registry.models import AliasMove
    from pooldeck_server.tracking.runs.models import Run

DEDUPLICATE_FOR = timedelta(days=1)
TEXT_CHARS = 600
_RUN_TITLES = {
    Kind.RUN_FAILED: "failed",
    Kind.RUN_LOST: "is lost",
    Kind.NAN_LOSS: "has a loss that is not a number",
    Kind.IDLE_GPUS: "leaves GPUs idle",
}


def about_run(kind: Kind, run: "Run", text: str, now: datetime) -> None:
    if recipients := _of_project(kind, run.project_id, Q(user=run.owner_id)):
        # A resumed run can fail again, and each failure gets its own alert.
        occasion = run.ended_at if kind == Kind.RUN_FAILED else ""
        title = f"Run {run.pk} ({run.title}, by {run.owner}) {_RUN_TITLES[kind]}"
        _store(Alert(kind=kind, title=title, text=text, path=f"/runs/{run.pk}/", at=now), recipients, occasion)


def _of_project(kind: Kind, project_id: int, people: Q) -> list[Recipient]:
    shared = Q(user=None) & (Q(project=None) | Q(project=project_id))
    return [
        one for one in _subscribers(kind, shared | people) if one.user is None or Caller(one.user).role_in(project_id)
    ]


def about_own_work(alert: Alert, project_id: int, owner_id: int, occasion: object) -> None:
    """Store an alert for the owner of a schedule, a sweep or a run, and for the project's shared recipients."""
    if recipients := _of_project(Kind(alert.kind), project_id, Q(user=owner_id)):
        _store(alert, recipients, occasion)


def about_alias(project_id: int, title: str, path: str, event: dict[str, Any], move: "AliasMove") -> None:
    if recipients := _of_project(Kind.ALIAS_MOVED, project_id, Q(user__isnull=False)):
        event = {"type": Kind.ALIAS_MOVED.value, **event, "user": move.user.username}
        alert = Alert(
            kind=Kind.ALIAS_MOVED, title=title, text=f"{move.user} did it.", path=path, at=move.at, event=event
        )
        _store(alert, recipients, move.pk)


def about_node(node: "Node", cause: str, text: str, now: datetime) -> None:
    """Store an alert about an unhealthy node. Alerts with the same `cause` count as duplicates."""
    if recipients := _subscribers(Kind.NODE_UNHEALTHY, Q(user=None) | Q(user__is_superuser=True)):
        title, path = f"Node {node} of pool {node.pool} is unhealthy", f"/compute/pools/{node.pool}/nodes/{node}/"
        _store(Alert(kind=Kind.NODE_UNHEALTHY, title=title, text=text, path=path, at=now), recipients, cause)


def _subscribers(kind: Kind, entitled: Q) -> list[Recipient]:
    found = Recipient.objects.filter(entitled).exclude(user__is_active=False).select_related("user")
    return [recipient for recipient in found if kind in recipient.kinds]


def _store(alert: Alert, recipients: list[Recipient], occasion: object) -> None:
    alert.key = hashlib.sha256(f"{alert.kind} {alert.path} {occasion}".encode()).hexdigest()
    if not Alert.objects.filter(key=alert.key, at__gt=alert.at - DEDUPLICATE_FOR).exists():
        alert.title, alert.text = one_line(alert.title), one_line(alert.text)[:TEXT_CHARS]
        alert.save()
        Delivery.objects.bulk_create(Delivery(alert=alert, recipient=recipient) for recipient in recipients)
        for recipient in recipients:
            sending.send_soon(recipient, alert.at)
