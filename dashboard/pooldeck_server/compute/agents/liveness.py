"""Detects nodes and scripts that go silent, return or are removed, and updates their tasks."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Left
from django.utils import timezone

from pooldeck.protocol.batch import Ended
from pooldeck_server.compute.health import cordons
from pooldeck_server.core import live, locks
from pooldeck_server.core.database import batched
from pooldeck_server.core.faults import recording
from pooldeck_server.core.replicas import membership
from pooldeck_server.fleet.pools import inventory
from pooldeck_server.fleet.pools.actions import record_change, record_event
from pooldeck_server.fleet.pools.models import Node, Pool
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.alerts import raising
from pooldeck_server.tracking.ingest import storing
from pooldeck_server.tracking.runs import gangs, locking, reports, states
from pooldeck_server.tracking.runs.models import Attempt, Job, Run, Task
from pooldeck_server.tracking.runs.selectors import open_attempts

# This is the time allowed for SIGKILL to take effect.
KILL_SECONDS = 2
_REMOVED_NODE = "It starts when its lease on a removed node has run out, so that it never runs twice at once."


def new_connection() -> str:
    return membership.SERVER_ID + secrets.token_hex(10)


def clear_dead_connections() -> None:
    """Clear the connections that belonged to servers which are no longer alive."""
    cut = Node.objects.exclude(connection="").exclude(connection__startswith=membership.SERVER_ID)
    cut = cut.alias(server=Left("connection", len(membership.SERVER_ID))).exclude(server__in=membership.alive())
    if cut.exists():
        with transaction.atomic():
            locks.hold(Node, node_ids := list(cut.values_list("pk", flat=True)))
            live.changed(live.POOLS, *map(live.agent_topic, node_ids))
            for some in batched(node_ids):
                cut.filter(pk__in=some).update(connection="")


def mark_silent_nodes(now: datetime, listening_since: datetime) -> None:
    """Mark nodes as silent once their heartbeats are overdue. Time when the server was not listening does not count."""
    cutoff = now - timedelta(seconds=settings.LOST_AFTER_SECONDS)
    overdue = Node.objects.filter(silent=False, removed_at=None, last_seen_at__lt=cutoff)
    for node in overdue if listening_since < cutoff else ():
        with _alone(f"Node {node.name} could not be marked as silent"):
            hold_node_and_runs(node)
            if overdue.filter(pk=node.pk).exists():
                _mark_silent(node, now)


@contextmanager
def _alone(failure: str) -> Iterator[None]:
    """Give one node or attempt its own transaction, so that it neither holds up the others nor fails them."""
    with recording.isolated(failure), transaction.atomic():
        yield


def hold_node_and_runs(node: Node) -> None:
    locks.hold(Pool, [node.pool_id])
    locks.hold(Node, [node.pk])
    locking.hold_runs_on([node.pk])


def _mark_silent(node: Node, now: datetime) -> None:
    message = f"{node.name} has been silent for {settings.LOST_AFTER_SECONDS:g} s."
    record_event(node.pool_id, message, node=node, warning=True)
    raising.about_node(node, "silent", f"{message} Check the machine, its network and its agent.", now)
    # Jobs that were already failing end once the node is silent, so record their loss first.
    for attempt in open_attempts().filter(node=node, task__job__stop=Job.Stop.FAILED):
        gangs.handle_loss(Job.objects.get(tasks=attempt.task_id), attempt, now)
    _set_silent(node, True, now)


def give_up_on_silent_nodes(now: datetime, listening_since: datetime) -> None:
    """Stop the gangs that have lost a node, and end the attempts whose lease has certainly expired."""
    stranded = open_attempts().filter(node__in=Node.objects.filter(silent=True, removed_at=None))
    affected = Q(task__job__lease_seconds__gt=0) | Q(task__job__nodes__gt=1)
    for attempt in list(stranded.filter(affected).select_related("node", "task__job")):
        assert attempt.node and attempt.task.job
        job, silent_since = attempt.task.job, max(attempt.node.last_seen_at, listening_since)
        if job.lease_seconds and now > silent_since + max_task_survival(job):
            _expire(attempt, now)
        elif gangs.accepts_new_cause(job) and _is_rest_of_gang_alive(attempt, now, listening_since):
            with _alone(f"The gang of run {attempt.run_id} could not be stopped"):
                locks.hold(Run, [attempt.run_id])
                if still := stranded.filter(pk=attempt.pk).first():
                    gangs.handle_loss(Job.objects.get(tasks=still.task_id), still, now)


def give_up_on_silent_runners(now: datetime, listening_since: datetime) -> None:
    """End the attempts of silent runners once their lease expires, since an engine may never report a lost node."""
    silent = open_attempts().filter(node=None, silent=True, task__job__lease_seconds__gt=0)
    for attempt in list(silent.select_related("task__job")):
        assert attempt.task.job and attempt.last_seen_at
        if now > max(attempt.last_seen_at, listening_since) + max_task_survival(attempt.task.job):
            _expire(attempt, now)


def max_task_survival(job: Job) -> timedelta:
    """Return the longest time from a node's last heartbeat until its supervisor has killed the task."""
    return timedelta(seconds=(job.lease_seconds or 0) + job.grace_seconds + KILL_SECONDS)


def _expire(attempt: Attempt, now: datetime) -> None:
    unheard = Q(node__last_seen_at=attempt.node.last_seen_at) if attempt.node else Q(last_seen_at=attempt.last_seen_at)
    with _alone(f"An attempt of run {attempt.run_id} could not be ended"):
        # Without the node's lock, a heartbeat could renew the lease while its attempt is being ended.
        locks.hold(Node, [attempt.node_id])
        locks.hold(Run, [attempt.run_id])
        if still := open_attempts().filter(unheard, pk=attempt.pk).first():
            reports.ended(still, Ended("node_lost", message=gangs.loss_message(attempt)), now)
            storing.seal_silent(still, now)


def _is_rest_of_gang_alive(attempt: Attempt, now: datetime, listening_since: datetime) -> bool:
    """Return whether another rank is still heard from. If all are silent, the server is more likely to be cut off."""
    assert attempt.node
    timeout = timedelta(seconds=settings.LOST_AFTER_SECONDS)
    ranks = Attempt.objects.filter(task__job=attempt.task.job_id, number=attempt.number).exclude(
        end_reason="exited", exit_code=0
    )
    heard = Q(node__silent=False, node__heard_since__lt=now - timeout)
    heard &= Q(node__last_seen_at__gt=attempt.node.last_seen_at + timeout)
    return listening_since < now - timeout and ranks.filter(heard).exists()


def mark_silent_attempts(now: datetime, listening_since: datetime) -> None:
    """Mark scripts and engines' runners as lost when they stop sending heartbeats."""
    cutoff = now - timedelta(seconds=settings.LOST_AFTER_SECONDS)
    overdue = open_attempts().filter(node=None, silent=False, last_seen_at__lt=cutoff)
    for attempt in overdue if listening_since < cutoff else ():
        with _alone(f"Run {attempt.run_id} could not be marked as lost"):
            locks.hold(Run, [attempt.run_id])
            if overdue.filter(pk=attempt.pk).update(silent=True):
                attempt.refresh_from_db()
                states.settle(Task.objects.filter(pk=attempt.task_id), now)
                storing.seal_silent(attempt, now)


def mark_returned(node: Node, now: datetime) -> None:
    """Call this with the locks of the node and of the runs on it."""
    record_event(node.pool_id, f"{node.name} is back.", node=node)
    _set_silent(node, False, now)


def _set_silent(node: Node, silent: bool, now: datetime) -> None:
    Node.objects.filter(pk=node.pk).update(silent=silent, heard_since=now)
    states.settle(Task.objects.filter(latest_attempt__in=open_attempts().filter(node=node)), now)


@transaction.atomic
def remove_node(caller: Caller, node: Node) -> None:
    """Revoke the node's credential and fail its tasks. If its agent is connected, it stops them."""
    caller.require_admin()
    cause = f"An admin removed node {node.name} while the task was on it. Submit the run again."
    if retire(node, cause, timezone.now()):
        record_change(caller, node.pool, f"removed {node.name}.", node)


def retire(node: Node, cause: str, now: datetime) -> bool:
    """Remove the node, and return False if it was already removed. Call this inside a transaction."""
    hold_node_and_runs(node)
    if not Node.objects.filter(pk=node.pk, removed_at=None).update(removed_at=now, connection=""):
        return False
    for attempt in open_attempts().filter(node=node):
        # The node may not learn of its removal, and then runs the task until the lease expires.
        for job in Job.objects.filter(tasks=attempt.task_id, lease_seconds__gt=0):
            Job.objects.filter(pk=job.pk).update(not_before=now + max_task_survival(job), delay_reason=_REMOVED_NODE)
        reports.ended(attempt, Ended("node_removed", message=cause), now)
    inventory.update_account_sharing(node.pool)
    cordons.reconcile(node.pool)
    live.changed(live.agent_topic(node.pk))
    return True
