"""Writes the audit log. Call this in the transaction of the change, and never with a secret's value."""

from typing import Any

from pooldeck.protocol.names import one_line
from pooldeck.protocol.records import storable
from pooldeck_server.team.audit.models import Event

Kind = Event.Kind
TEXT_CHARS = 10_000


def record(by: Any, kind: Kind, text: str, project: object = "") -> None:
    """`by` is a Caller, a User or None."""
    user, task = getattr(by, "user", by), getattr(by, "task", None)
    text = one_line(storable(text))[:TEXT_CHARS] + (f" (from a task of run {task.run_id})" if task else "")
    Event.objects.create(actor=user.username if user else "", kind=kind, project=str(project), text=text)
