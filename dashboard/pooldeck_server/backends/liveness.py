"""Nodes and scripts that fall silent, return or are removed, and what that means for their tasks."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from pooldeck.protocol.batch import Ended
from pooldeck_server import live
from pooldeck_server.accounts.caller import Caller
from pooldeck_server.pools import inventory
from pooldeck_server.pools.actions import record_event
from pooldeck_server.pools.models import Node
from pooldeck_server.runs import reports, states
from pooldeck_server.runs.models import Attempt, Task
from pooldeck_server.runs.selectors import open_attempts
from pooldeck_server.telemetry import ingest


def forget_connections() -> None:
    """At the server's start: the sockets of the last one are gone."""
    Node.objects.exclude(connection="").update(connection="")


def mark_silent_nodes(now: datetime, listening_since: datetime) -> None:
    """Time during which the server was not listening is no node's silence."""
    cutoff = now - timedelta(seconds=settings.LOST_AFTER_SECONDS)
    overdue = Node.objects.filter(silent=False, removed_at=None, last_seen_at__lt=cutoff)
    if listening_since >= cutoff or not overdue.exists():
        return
    with transaction.atomic():
        for node in overdue:
            message = f"{node.name} has been silent for {settings.LOST_AFTER_SECONDS:g} s."
            record_event(node.pool_id, message, node=node, warning=True)
            _set_silent(node, True, now)


def mark_silent_scripts(now: datetime, listening_since: datetime) -> None:
    cutoff = now - timedelta(seconds=settings.LOST_AFTER_SECONDS)
    overdue = open_attempts().filter(node=None, silent=False, last_seen_at__lt=cutoff)
    if listening_since >= cutoff or not overdue.exists():
        return
    with transaction.atomic():
        for attempt in overdue:
            Attempt.objects.filter(pk=attempt.pk).update(silent=True)
            states.settle(Task.objects.filter(pk=attempt.task_id), now)
            ingest.seal_silent(attempt)


def mark_returned(node: Node, now: datetime) -> None:
    record_event(node.pool_id, f"{node.name} is back.", node=node)
    _set_silent(node, False, now)


def _set_silent(node: Node, silent: bool, now: datetime) -> None:
    Node.objects.filter(pk=node.pk).update(silent=silent)
    states.settle(Task.objects.filter(latest_attempt__in=open_attempts().filter(node=node)), now)


@transaction.atomic
def remove_node(caller: Caller, node: Node) -> None:
    """Revoke its credential. Its tasks fail, and its agent, if it is connected, stops them."""
    caller.require_admin()
    now = timezone.now()
    if not Node.objects.filter(pk=node.pk, removed_at=None).update(removed_at=now, connection=""):
        return
    for attempt in open_attempts().filter(node=node):
        message = f"An admin removed node {node.name} while the task was on it. Submit the run again."
        reports.ended(attempt, Ended("node_removed", message=message), now)
    inventory.update_account_sharing(node.pool)
    record_event(node.pool_id, f"{caller.user} removed {node.name}.", node=node)
    live.changed(live.agent_topic(node.pk))
