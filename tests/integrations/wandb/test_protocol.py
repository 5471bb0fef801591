import json
import random
import time
from datetime import timedelta

import pytest
from django.core import signing
from django.test import Client

from pooldeck_server.integrations.trackers import endings
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.wandb.views import OPERATIONS
from tests.support.sample_data import picture
from tests.support.trackers import Wandb


@pytest.fixture
def wandb(cluster):
    return Wandb(cluster.api)


def count_of(cluster, name="loss"):
    return cluster.get("runs/1/")["summary"][name]["count"]


def test_a_repeat_adds_nothing_and_a_bad_line_costs_only_itself(cluster, wandb):
    rows = [
        {"_step": 0, "_timestamp": (now := time.time()), "loss": 1},
        "{broken",
        {"_step": 1, "_timestamp": now, "loss": 2},
    ]
    wandb.stream(history=rows), wandb.stream(history=rows, exitcode=0), wandb.stream(history=rows, exitcode=0)
    assert count_of(cluster) == 2 and len(cluster.get("runs/1/")["tasks"][0]["attempts"]) == 1
    wandb.stream(history=[{"_step": 0, "_timestamp": now + 1, "other": 3}])
    assert count_of(cluster, "other") == 1 and cluster.get("runs/1/")["state"] == "running"


def test_a_progress_bar_leaves_one_line(cluster, wandb):
    wandb.stream(log=["2027-01-01T00:00:00.1 a\n", "ERROR 2027-01-01T00:00:00.2 10%"])
    wandb.stream(1, log=["ERROR 2027-01-01T00:00:00.2 100%", "2027-01-01T00:00:01 b"], exitcode=0)
    assert [line["text"] for line in cluster.get("runs/1/logs/")["results"]] == ["a", "100%", "b"]


def test_an_offline_run_keeps_its_times_and_its_summary(cluster, wandb):
    summary = {"loss": 0.25, "acc": {"max": 0.9}, "_wandb": {"runtime": 60}}
    wandb.stream(
        history=[{"_step": 0, "_timestamp": 1.7e9 + 10, "_runtime": 10, "loss": 1}], summary=[summary], exitcode=0
    )
    run = cluster.get("runs/1/")
    assert (run["started_at"][:19], run["duration_seconds"]) == ("2023-11-14T22:13:20", 60)
    assert {name: one["last"] for name, one in run["summary"].items()} == {
        "loss": 1,
        "summary/loss": 0.25,
        "acc.max": 0.9,
    }


def test_a_silent_client_is_lost_only_after_minutes_and_can_return(cluster, wandb):
    endings.find_lost.queue(), cluster.tick(90), cluster.work()
    assert cluster.get("runs/1/")["state"] == "running"
    ClientRun.objects.update(heard_at=cluster.now - timedelta(minutes=3))
    for _ in range(2):
        endings.find_lost.queue(), cluster.tick(1), cluster.work()
    assert cluster.get("runs/1/")["state"] == "lost"
    wandb.stream()
    assert cluster.get("runs/1/")["state"] == "running"


@pytest.mark.parametrize("file_first", [True, False])
def test_an_image_shows_whichever_part_comes_first(cluster, wandb, file_first):
    row = {"_step": 4, "sample": {"_type": "image-file", "path": "media/images/a.png"}}
    parts = [
        lambda: Client().put(wandb.upload_address("media/images/a.png"), picture()),
        lambda: wandb.stream(history=[row]),
    ]
    for part in parts[:: 1 if file_first else -1]:
        part()
    assert [(one["name"], one["step"]) for one in cluster.get("runs/1/media/")["results"]] == [("sample", 4)]


def test_an_upload_address_expires_and_cannot_be_changed(wandb, monkeypatch):
    address = wandb.upload_address("a")
    assert Client().put(address.replace("/uploads/", "/uploads/x"), b"1").status_code == 403
    assert Client().get(address.replace("uploads", "downloads")).status_code == 403
    assert Client().put(wandb.upload_address("../a"), b"1").status_code == 400
    monkeypatch.setattr(signing.time, "time", lambda now=time.time(): now + 3601)  # noqa: B008
    assert Client().put(address, b"1").status_code == 403


def test_two_projects_keep_their_artifacts_of_one_name_apart(cluster, wandb):
    keys = {one: one.log_empty_artifact("data") for one in (wandb, Wandb(cluster.api, "other"))}
    for one, key in keys.items():
        assert one.ask("ArtifactByName", name="data:latest")["project"]["artifact"]["id"] == key == one.draft("data")


def test_no_odd_value_makes_a_server_error(wandb):
    dice, key = random.Random(0), wandb.log_empty_artifact("data")
    good = {"name": "one", "run": "one", "runName": "one", "id": key, "artifactID": key, "title": "t", "digest": "d"}
    names = [
        *good,
        "config",
        "tags",
        "filters",
        "order",
        "files",
        "cursor",
        "samples",
        "spec",
        "aliases",
        "summaryMetrics",
    ]
    odd = [None, -(10**18), "\0", "é" * 9000, [], [None], {}, True, '{"_wandb": {"value": {"m": [1]}}}', '{"$or": 1}']
    for operation in OPERATIONS:
        for _ in range(8):
            assert wandb.send(operation, **good | {dice.choice(names): dice.choice(odd)}).status_code < 500
    kinds = ["histogram", "image-file", "images/separated", "table-file", "audio", "video-file"]
    values = [
        {"_type": kind, **dict.fromkeys(("path", "values", "bins", "filenames", "audio"), one)}
        for kind in kinds
        for one in odd
    ]
    wandb.stream(
        history=[
            json.dumps({"_step": step, "_timestamp": one, "x": one})
            for step, one in enumerate([*odd, *values, 10**400])
        ],
        exitcode=1,
    )
