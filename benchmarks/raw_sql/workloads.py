"""Defines a server's most frequent work. Each function prepares its data and returns the operation to repeat.

A request passes through Django's middleware, the view and the writer. An agent's message starts at the writer, which
is the one thread that all agents wait for. Every write is committed.
"""

import itertools
import random
import uuid
from array import array
from collections.abc import Callable
from typing import Any

from django.db import transaction
from django.utils import timezone

from pooldeck.protocol import engines
from pooldeck.protocol.batch import Batch, Envelope, Rows, encode
from pooldeck.protocol.messages import Ack, GpuReading, Heard, Status
from pooldeck.protocol.ranked import with_rank
from pooldeck_server.compute.agents import batches, handlers
from pooldeck_server.tracking.runs import task_tokens
from pooldeck_server.tracking.runs.models import Param, Run
from pooldeck_server.tracking.series.models import MetricSummary
from tests.support.cluster import GIB, Cluster, api_with, columns
from tests.support.fake_flow import FakeFlow, content
from tests.support.trackers import Mlflow

Operation = Callable[[], Any]

GPUS = 8
METRICS = [f"metric_{number}" for number in range(10)]


def _batch(steps: range, names: list[str] = METRICS) -> Batch:
    """Return some steps of a training loop, and one line of its output."""
    batch = Batch(columns({name: {step: random.random() for step in steps} for name in names}))
    batch.lines.texts.append(f"step {steps[-1]}: loss {random.random():.4f}")
    batch.lines.times_ms.append(1000 * steps[-1])
    batch.lines.streams.append(0)
    return batch


@transaction.atomic
def _new_pool(cluster: Cluster, nodes: int) -> tuple[str, list[Any]]:
    pool, cluster.now = f"pool-{uuid.uuid4().hex[:8]}", timezone.now()
    return pool, [cluster.add_node(f"{pool}-{number}", pool, gpus=GPUS) for number in range(nodes)]


@transaction.atomic
def _gang(cluster: Cluster, nodes: int) -> Any:
    return cluster.gang(pool=_new_pool(cluster, nodes)[0], gpus=nodes * GPUS, nodes=nodes)


def _beat(cluster: Cluster, agent: Any, checking: str = "") -> handlers.Heartbeat:
    gpus = {f"GPU-{agent.node.name}-{index}": GpuReading(90, GIB, 600, 70, 1980, 0) for index in range(GPUS)}
    return handlers.Heartbeat(
        agent.link, Status(cluster.now.timestamp(), 40.0, GIB, gpus, checking=checking), cluster.now
    )


@transaction.atomic
def _hear(beats: list[handlers.Heartbeat]) -> None:
    assert all(isinstance(answer, Heard) for answer in handlers.handle_statuses(beats))


def usual_heartbeats(cluster: Cluster) -> Operation:
    """The writer gathers heartbeats for 50 ms, in which a fleet of 200 nodes sends ten."""
    beats = [_beat(cluster, agent) for agent in _new_pool(cluster, 10)[1]]
    return lambda: _hear(beats)


def unusual_heartbeat(cluster: Cluster) -> Operation:
    (agent,) = _new_pool(cluster, 1)[1]
    beats = itertools.cycle([_beat(cluster, agent), _beat(cluster, agent, checking=f"GPU-{agent.node.name}-0")])
    return lambda: _hear([next(beats)])


def _batches_from(gang: Any, names: list[str] = METRICS) -> Operation:
    attempts, numbers, now = [rank.attempt for rank in gang.ranks], itertools.count(2), timezone.now()

    @transaction.atomic
    def store() -> None:
        seq = next(numbers)
        body = encode(_batch(range(seq, seq + 1), names))
        envelopes = [(one.node_id, Envelope(str(one.uuid), seq, seq - 1)) for one in attempts]
        sent = [batches.Sent.read(node_id, envelope.wrap(body), now) for node_id, envelope in envelopes]
        assert batches.handle_batches(sent) == [Ack(envelope.attempt, seq) for _, envelope in envelopes]

    return store


def agent_batch(cluster: Cluster) -> Operation:
    return _batches_from(_gang(cluster, 1))


def gang_batches(cluster: Cluster) -> Operation:
    return _batches_from(_gang(cluster, 4))


def torchrun_batch(cluster: Cluster) -> Operation:
    return _batches_from(_gang(cluster, 1), [with_rank(name, rank) for name in METRICS[:5] for rank in range(GPUS)])


def script_batch(cluster: Cluster) -> Operation:
    script = cluster.script()

    def send() -> None:
        assert script.send(_batch(range(script.seq, script.seq + 1)))["seq"] == script.seq

    return send


def runner_batch(cluster: Cluster) -> Operation:
    """The job is placed on a node and then given an engine's key, so that no engine is needed."""
    run, key, numbers = _gang(cluster, 1), uuid.uuid4(), itertools.count(2)
    run.row.jobs.update(engine_job=key)
    api, attempt = api_with(task_tokens.issue_for_engine(key.hex)), str(run.attempt.uuid)
    visit = engines.Visit(uuid.uuid4().hex, 0, "container", "127.0.0.1")

    def send() -> None:
        seq = next(numbers)
        body = engines.pack(visit, [Envelope(attempt, seq, seq - 1).wrap(encode(_batch(range(seq, seq + 1))))])
        assert api.put(f"/api/v1/{engines.ROUTE}", body, content_type="application/octet-stream").json()["seq"] == seq

    return send


def _finished_run(cluster: Cluster, steps: int, names: list[str]) -> Any:
    script = cluster.script()
    for start in range(0, steps, 10_000):
        script.send(_batch(range(start, min(steps, start + 10_000)), names))
    script.exit()
    return script


def wide_run(cluster: Cluster) -> Operation:
    return lambda: (_finished_run(cluster, 5, [f"layer_{number}" for number in range(400)]), cluster.work())


def packed_batch(cluster: Cluster) -> Operation:
    script, names = cluster.script(), [f"layer_{number}" for number in range(15_000)]
    rows = Rows(joined_names="\0".join(names).encode())
    rows.append(0, 0, array("d", (random.random() for _ in names)))
    return lambda: script.send(Batch(rows=rows))


def long_chart(cluster: Cluster) -> Operation:
    run = _finished_run(cluster, 1_000_000, ["loss"])
    return lambda: run.series("loss", buckets=1000)


def decoded_chart(cluster: Cluster) -> Operation:
    """A bucket is narrower than a chunk here, so every chunk is read."""
    run = _finished_run(cluster, 100_000, ["loss"])
    return lambda: run.series("loss", buckets=1000)


def live_chart(cluster: Cluster) -> Operation:
    store = _batches_from(gang := _gang(cluster, 16))
    for _ in range(20):
        store()
    return lambda: gang.series(METRICS[0])


def log_search(cluster: Cluster) -> Operation:
    script = cluster.script()
    for _ in range(200):
        script.print(*(f"step {step}: loss {random.random()}" for step in range(500)))
    return lambda: cluster.get(f"runs/{script.number}/logs/", q="no such text")


def flow_task(cluster: Cluster) -> Operation:
    flow = FakeFlow(cluster)

    def run_flow() -> None:
        task = flow.task("start")
        flow.send_metadata(task, attempt="0")
        folder = f"Flow/{flow.id}/start/{task.rpartition('/')[2]}"
        path, value = content("Flow", random.randbytes(100))
        flow.write(path, value)
        flow.write(f"{folder}/0.data.json", b"{}")
        flow.exchange(task_folder=folder)
        assert flow.read(path) == value
        flow.send_metadata(task, attempt_ok="True")

    return run_flow


def _mlflow_step(step: int) -> dict[str, Any]:
    return {name: [(step, random.random())] for name in METRICS}


def mlflow_batch(cluster: Cluster) -> Operation:
    run, steps = (mlflow := Mlflow(cluster.api)).start(), itertools.count()
    return lambda: mlflow.log(run, **_mlflow_step(next(steps)))


def mlflow_search(cluster: Cluster) -> Operation:
    mlflow = Mlflow(cluster.api)
    for _ in range(100):
        mlflow.log(mlflow.start(), **_mlflow_step(0))
    return lambda: mlflow.post("runs/search", experiment_ids=["0"], max_results=100)


def run_list(cluster: Cluster) -> Operation:
    first = cluster.finished({"lr": 0.5}, {"accuracy": 0.5}).row
    shared = {name: getattr(first, name) for name in ("project_id", "flow_id", "owner_id", "kind", "state")}
    runs = Run.objects.bulk_create(Run(**shared) for _ in range(9_999))
    Param.objects.bulk_create(Param(run=run, name="lr", number=random.random()) for run in runs)
    MetricSummary.objects.bulk_create(
        MetricSummary(run=run, name="accuracy", last=random.random(), finite_count=1, count=1) for run in runs
    )
    return lambda: cluster.get("runs/", filter="lr < 0.5 and accuracy > 0.5", sort="-accuracy")
