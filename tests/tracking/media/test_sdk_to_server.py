"""Media from a real script, read back with the Client."""

import io
import json
import math
import wave

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import pooldeck

SCRIPT = """
    import os, numpy as np, pandas as pd, torch
    run = pooldeck.init("media")
    values = np.random.default_rng(0).normal(size=5000)
    run.log({"loss": 1.0, "sample": "<b>one</b> " + os.environ["HF_TOKEN"], "w": pooldeck.Histogram(values)}, step=3)
    run.log({"sample": "two"})
    run.log_histogram("tensor", torch.tensor([*values, float("nan")]))
    run.log_histogram("list", [list(values[:2500]), list(values[2500:])])
    run.log_histogram("counted", np.histogram(values, [-9, 0, 1, 9]))
    run.log_histogram("constant", np.full(7, 2.5))
    run.log_text("notes", "# Hi", markdown=True), run.log_text("long", "x" * 300_000)
    frame = pd.DataFrame({"n": [1, 2**60], "x": [0.5, float("nan")], "s": [os.environ["HF_TOKEN"], None]})
    run.log({"frame": frame})
    run.log_table("dicts", [{"a": 1}, {"b": [1, np.int64(2)], "a": np.float32(0.5)}])
    run.log_table("cells", [[pooldeck.Image(np.zeros((2, 2))), pooldeck.Audio([0.1] * 9, 8000)]], columns=["i", "i"])
    run.log_audio("tone", np.sin(np.arange(1600)).reshape(2, -1), sample_rate=8000, caption="a tone")
    run.log_video("frames", np.random.rand(3, 3, 8, 8)), run.log_html("page", "<p>é</p>")
    run.log_image("batch", torch.rand(3, 3, 5, 5), step=1, caption=["a", "b", "c"])
    labels, scores = values > 0, (values + np.cos(np.arange(5000))).round(1)
    run.log_roc_curve("roc", labels, scores), run.log_pr_curve("pr", torch.tensor(labels), scores)
    run.log_confusion_matrix("matrix", [0, 1, 1], [[0.9, 0.1], [0.8, 0.2], [0.1, 0.9]], classes=["cat", "dog"])
    run.log({"kept": 1, "bad": pooldeck.Audio("missing.wav"), "worse": pooldeck.Table(5), "array": values})
    run.log_video("text", b"no video"), run.log_histogram("words", ["a"]), run.log_audio("rateless", [0.0])
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, every=2)
    for step in range(10, 14):
        model(torch.ones(3)).backward()
        run.log({"loss": 0.5}, step)
        optimizer.step(), optimizer.zero_grad()
    torch.save(model, "model.pt")
"""
TOKEN = "hf_" + "a1" * 17
VALUES = np.random.default_rng(0).normal(size=5000)


@pytest.fixture(scope="module")
def logged(tracker):
    output = tracker.run_script(SCRIPT, HF_TOKEN=TOKEN)
    return pooldeck.Client(tracker.url, tracker.token), tracker.newest_run(), output


def only(logged, name):
    (found,) = logged[0].media(logged[1], name)
    return found


def test_text_takes_the_step_of_its_call_and_hides_secrets(logged):
    client, run, output = logged
    assert [(one["step"], one["text"]) for one in client.media(run, "sample")] == [
        (3, "<b>one</b> [secret]"),
        (4, "two"),
    ]
    assert only(logged, "notes")["is_markdown"]
    assert len(only(logged, "long")["text"]) == 250_000 and "cut to 250,000" in output


@pytest.mark.parametrize("name", ["w", "tensor", "list"])
def test_a_histogram_agrees_with_numpy(logged, name):
    found, (counts, edges) = only(logged, name), np.histogram(VALUES, 64)
    assert found["counts"] == counts.tolist() and found["edges"] == pytest.approx(edges)
    assert found["nonfinite"] == (name == "tensor")


def test_given_bins_and_constant_values_are_kept(logged):
    assert only(logged, "counted")["edges"] == [-9, 0, 1, 9]
    assert (only(logged, "constant")["counts"], only(logged, "constant")["edges"]) == ([7], [2.5, 2.5])


def test_tables_come_back_as_they_were_given(logged, tmp_path):
    client, run, _ = logged
    first, second = client.table(run, "frame")
    assert first == {"n": 1, "x": 0.5, "s": "[secret]"}
    assert second["n"] == 2**60 and math.isnan(second["x"]) and second["s"] is None
    assert client.table(run, "dicts") == [{"a": 1, "b": None}, {"a": 0.5, "b": "[1, 2]"}]
    (cells,) = client.table(run, "cells")
    assert Image.open(client.download(run, cells["i"].removeprefix("image:"), tmp_path)).size == (2, 2)
    assert cells["i (2)"].startswith("audio:")


def test_clips_are_files_that_players_read(logged, tracker):
    audio, video, page = (tracker.api.get(only(logged, name)["url"]).content for name in ("tone", "frames", "page"))
    with wave.open(io.BytesIO(audio)) as sound:
        assert sound.getparams()[:4] == (2, 2, 8000, 800)
    assert Image.open(io.BytesIO(video)).n_frames == 3
    assert page.decode() == "<p>é</p>"


def test_a_batch_of_images_is_one_name_and_attachments_are_no_files(logged):
    client, run, _ = logged
    assert [(one["name"], one["caption"]) for one in client.media(run, "batch")] == [
        (f"batch/{index}", caption) for index, caption in enumerate("abc")
    ]
    assert {one["kind"] for one in client.artifacts(run)} == {"image"}


def test_curves_agree_with_scikit_learn(logged):
    labels, scores = VALUES > 0, (VALUES + np.cos(np.arange(5000))).round(1)
    assert only(logged, "roc")["curves"][0]["area"] == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert only(logged, "pr")["curves"][0]["area"] == pytest.approx(metrics.average_precision_score(labels, scores))
    assert only(logged, "matrix")["counts"] == [[1, 0], [1, 1]]


def test_a_bad_value_gets_a_warning_and_costs_no_other(logged):
    _, run, output = logged
    assert run["state"] == "completed" and run["summary"]["kept"]["last"] == 1
    for words in ("missing.wav", "'worse'", "pooldeck.Histogram", "no format", "'words'", "sample_rate"):
        assert words in output


def test_watch_logs_at_its_interval(logged, tracker):
    client, run, _ = logged
    assert [one["step"] for one in client.media(run, "gradients/weight")] == [11, 13]
    assert tracker.values(run["id"], "gradient_norm/total") == [(11, pytest.approx(2)), (13, pytest.approx(2))]


def test_a_frame_of_runs_has_the_chosen_statistics(logged):
    frame = logged[0].runs().to_pandas(["last", "max"])
    assert frame[["metrics.loss", "max(metrics.loss)"]].values.tolist() == [[0.5, 1.0]]


def test_every_kind_is_drawn(logged, tracker):
    client, run, _ = logged
    browser = tracker.browser()
    for name, kind in {(one["name"].removesuffix("/0"), one["kind"]) for one in client.media(run)}:
        page = browser.get("/media/", params={"runs": run["number"], "name": name, "kind": kind})
        assert page.status_code == 200 and 'data-count="0"' not in page.text and "<b>one" not in page.text, name
    assert "loss" in json.dumps(tracker.get(f"runs/{run['id']}/charts/"))
