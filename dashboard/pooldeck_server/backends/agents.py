"""Agent pools: what the server makes of an agent's messages, and what it wants of the agent."""

from dataclasses import dataclass
from datetime import datetime

from django.db.models import F

from pooldeck.protocol import limits
from pooldeck.protocol.batch import Ended, unwrap
from pooldeck.protocol.messages import Ack, Assignment, Gang, Heard, Hello, Missing, Status, Wanted
from pooldeck.protocol.records import Malformed
from pooldeck_server import live
from pooldeck_server.backends import liveness, preparation
from pooldeck_server.database import quick_filter, quick_save
from pooldeck_server.errors import Refused
from pooldeck_server.pools import inventory
from pooldeck_server.pools.actions import record_event
from pooldeck_server.pools.models import Gpu, Node
from pooldeck_server.runs import reports, task_tokens
from pooldeck_server.runs.models import Attempt, AttemptState, Job
from pooldeck_server.runs.selectors import by_number_or_id, open_attempts
from pooldeck_server.telemetry import ingest

NODE_REMOVED = "node_removed"
GIVEN_UP = "given_up"


@dataclass(frozen=True)
class Greeted:
    """The socket is now the node's own."""

    heard: Heard


@dataclass(frozen=True)
class Link:
    """One socket of one node."""

    node_id: int
    credential_digest: str
    connection: str


def _node(link: Link) -> Node:
    (node,) = quick_filter(Node, id=link.node_id)
    if node.removed_at or node.credential_digest != link.credential_digest:
        raise Refused(
            'This node was removed from its pool. Join again with a new token from "Add a node".', NODE_REMOVED
        )
    return node


def greet(link: Link, hello: Hello, status: Status, now: datetime) -> Greeted:
    """With the status that follows the hello, so that no task is placed before outside use is known."""
    node = _node(link)
    inventory.record(node, hello)
    heard = take_status(link, status, now)
    if node.connection != link.connection:
        Node.objects.filter(pk=node.pk).update(connection=link.connection)
        record_event(node.pool_id, f"{node.name} connected.", node=node)
    live.changed(live.agent_topic(node.pk))
    return Greeted(heard)


def take_status(link: Link, status: Status, now: datetime) -> Heard:
    node = _node(link)
    node.last_seen_at = now
    node.clock_skew_seconds = max(-limits.INTEGER, min(status.wall_time - now.timestamp(), limits.INTEGER))
    quick_save(node, "last_seen_at", "clock_skew_seconds")
    if node.silent:
        liveness.mark_returned(node, now)
    host = {"cpu_percent": status.cpu_percent, "memory_used_bytes": status.memory_used_bytes}
    readings = {name: value for name, value in host.items() if value is not None}
    for gpu in quick_filter(Gpu, node=node.pk, present=True, simulated=False):
        if gpu.uuid in status.gpus:
            readings |= status.gpus[gpu.uuid].series(gpu.index)
        _note_occupation(gpu, status.occupied.get(gpu.uuid, "")[:100])
    ingest.store_node_readings(node, readings, now)
    return Heard(status.sent_at)


def _note_occupation(gpu: Gpu, occupied_by: str) -> None:
    if occupied_by != gpu.occupied_by:
        Gpu.objects.filter(pk=gpu.pk).update(occupied_by=occupied_by)
        if not (occupied_by and gpu.occupied_by):
            live.changed(live.POOLS)


def take_batch(link: Link, message: bytes, now: datetime) -> Ack | None:
    """None for a message so broken that there is no batch to answer for."""
    try:
        envelope, body = unwrap(message)
    except Malformed:
        count_unreadable(link)
        return None
    # A removed node needs no check here: its removal has closed its socket and ended its attempts.
    for attempt in quick_filter(Attempt, uuid=envelope.attempt, node=link.node_id):
        return ingest.store_batch(attempt, envelope, body, now)
    count_unreadable(link)
    return Ack(envelope.attempt, envelope.seq, rejected="this node has no such attempt")


def count_unreadable(link: Link) -> None:
    Node.objects.filter(pk=link.node_id).update(unreadable_messages=F("unreadable_messages") + 1)


def take_missing(link: Link, missing: Missing, now: datetime) -> None:
    for attempt in open_attempts().filter(by_number_or_id(missing.attempt), node_id=link.node_id):
        if missing.start_failure:
            report = Ended("start_failed", message=missing.start_failure[:1000])
        elif _should_stop(attempt):
            report = Ended("cancelled")
        else:
            message = "The node no longer has this task; its agent's folder may have been deleted. Submit it again."
            report = Ended("vanished", message=message)
        reports.ended(attempt, report, now)


def part(link: Link) -> None:
    node = Node.objects.get(pk=link.node_id)
    if Node.objects.filter(pk=node.pk, connection=link.connection).update(connection=""):
        record_event(node.pool_id, f"{node.name} disconnected.", node=node)


def wanted(link: Link) -> Wanted:
    node = _node(link)
    if not node.connection:
        raise Refused("The other servers took this one for dead, with its sockets.", GIVEN_UP)
    if node.connection != link.connection:
        raise Refused("Another agent has connected as this node. Give each machine its own POOLDECK_HOME and --name.")
    attempts = (
        open_attempts()
        .filter(node=node)
        .select_related("task__job__lock__environment", "run__project", "run__owner", "run__code")
    )
    return Wanted([_assignment(attempt) for attempt in attempts.prefetch_related("gpus")])


def _job_of(attempt: Attempt) -> Job:
    assert attempt.task.job is not None
    return attempt.task.job


def _should_stop(attempt: Attempt) -> bool:
    return _job_of(attempt).stage == Job.Stage.STOPPING


def _assignment(attempt: Attempt) -> Assignment:
    run, task, job = attempt.run, attempt.task, _job_of(attempt)
    env = {
        "POOLDECK_TOKEN": task_tokens.issue(attempt),
        "POOLDECK_PROJECT": run.project.name,
        "POOLDECK_RUN_ID": str(run.uuid),
        "POOLDECK_TASK_ID": str(task.uuid),
        "POOLDECK_ATTEMPT_NUMBER": str(attempt.number),
        # Or torchrun kills its workers 30 s after SIGTERM, whatever they are saving.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(job.grace_seconds),
    }
    gang, needs = None, preparation.needs_of(job, run)
    if job.output_path or job.nodes > 1:
        place = (task.rank, job.nodes, attempt.number, job.master_address, job.master_port)
        waits = bool(needs and job.nodes > 1 and not task.rank and not preparation.are_others_prepared(attempt))
        gang = Gang(*place, job.output_path, job.needs_output, job.has_output, others_prepare=waits)
        # RANK is the node's, until torchrun gives each of its workers their own.
        numbers = {"RANK": task.rank, "NODE_RANK": task.rank, "NNODES": job.nodes, "N_PROC": job.gpus or 1}
        env |= {name: str(number) for name, number in numbers.items()}
    return Assignment(
        attempt=str(attempt.uuid),
        command=task.command,
        env=env,
        gpus=[gpu.uuid for gpu in attempt.gpus.all()],
        code_sha256=run.code.sha256 if run.code else "",
        unix_account=run.owner.unix_account,
        grace_seconds=job.grace_seconds,
        started=attempt.state != AttemptState.ASSIGNED,
        stop=_should_stop(attempt),
        gang=gang,
        start_in=job.start_in,
        time_limit_seconds=job.time_limit_seconds,
        lease_seconds=job.lease_seconds,
        needs=needs,
        millicpus=job.millicpus,
        memory_bytes=job.memory_bytes,
    )
