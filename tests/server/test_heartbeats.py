"""The short way that usual heartbeats take must store what the long way does."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from pooldeck.protocol.messages import GpuReading
from pooldeck_server.backends import liveness
from pooldeck_server.errors import Refused
from pooldeck_server.telemetry import sealing


@pytest.fixture
def beat(cluster, django_capture_on_commit_callbacks):
    agent = cluster.agent = cluster.add_node(gpus=2)

    def committed(busy, watts=None, **status):
        """Return whether it read anything."""
        gpus = {"GPU-node-1-1": GpuReading(busy, power_watts=watts), "GPU-node-1-0": GpuReading(100 - busy)}
        with CaptureQueriesContext(connection) as queries, django_capture_on_commit_callbacks(execute=True):
            agent.beat(gpus=gpus, **status)
        return any(query["sql"].startswith("SELECT") for query in queries)

    return committed


def stored(cluster, name):
    return cluster.get("nodes/1/series/", name=name, axis="step")["last"]


def test_only_a_change_in_what_is_read_or_held_takes_the_long_way(cluster, beat):
    outside = {"occupied": {"GPU-node-1-0": "python"}}
    ways = [beat(1), beat(2), beat(3, 200), beat(4, 210), beat(5, 220, **outside), beat(6, 230, **outside)]
    assert ways == [True, False, True, False, True, False]
    assert stored(cluster, "gpu/1/utilization_percent") == [1, 2, 3, 4, 5, 6]
    assert stored(cluster, "gpu/0/utilization_percent") == [99, 98, 97, 96, 95, 94]
    assert stored(cluster, "gpu/1/power_watts") == [200, 210, 220, 230]


def test_readings_are_sealed_on_the_way(cluster, beat, monkeypatch):
    monkeypatch.setattr(sealing, "SEAL_AT_BATCHES", 4)
    for busy in range(12):
        beat(busy)
    assert stored(cluster, "gpu/1/utilization_percent") == list(range(12))
    assert cluster.agent.node.stream.journal.count() <= 4


def test_a_silent_node_returns_and_a_removed_one_is_refused(cluster, beat):
    beat(1), beat(2)
    cluster.tick(60)
    assert cluster.get("nodes/1/")["state"] == "offline"
    beat(3)
    assert cluster.get("nodes/1/")["state"] == "online"
    liveness.remove_node(cluster.admin, cluster.agent.node)
    with pytest.raises(Refused, match="was removed"):
        beat(4)
