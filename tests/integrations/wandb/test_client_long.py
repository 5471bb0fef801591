"""W&B's real client, the newest and an old one, against a real server."""

import json
import re
import uuid

import pytest

from tests.support import peers
from tests.support.site import wait_until

SECRET = "sesame-4711-open"
EVERYTHING = f"""
    import json, pathlib, sys, numpy as np, wandb
    config = {{"lr": 1e-5, "net": {{"depth": 2}}, "api_key": "{SECRET}"}}
    run = wandb.init(project=sys.argv[1], id="one", name="first", config=config, tags=["a"], group="g", notes="Hello")
    wandb.define_metric("val/*", step_metric="epoch"), wandb.define_metric("loss", summary="min")
    for step in range(30):
        wandb.log({{"loss": abs(step - 20.5), "epoch": step // 10, "val/acc": step / 30, "odd": float("nan")}})
        print("line", step, "{SECRET}")
    image = wandb.Image(np.zeros((4, 4, 3), np.uint8), caption="dark")
    pathlib.Path("a.wav").write_bytes(b"RIFF0000WAVEfmt "), pathlib.Path("v.mp4").write_bytes(b"0000ftypisom")
    wandb.log({{
        "image": image, "images": [wandb.Image(np.eye(4) * one) for one in (1, 2)], "text": "fine",
        "histogram": wandb.Histogram([1, 2, 2, 3]), "html": wandb.Html("<p>Hi"), "video": wandb.Video("v.mp4"),
        "audio": wandb.Audio("a.wav", sample_rate=8000), "table": wandb.Table(["x", "picture"], [[1, image]]),
    }})
    run.summary["best"] = 0.75
    pathlib.Path("weights.bin").write_bytes(b"123"), pathlib.Path("empty").touch(), wandb.save("weights.bin")
    model = wandb.Artifact(f"net-{{sys.argv[1]}}", "model", metadata={{"size": 3}})
    model.add_file("weights.bin"), model.add_file("empty")
    run.log_artifact(model, aliases=["best"])
    run.finish()
"""


@pytest.fixture(params=["new", "old"])
def run_script(request, tracker):
    def run(source, **options):
        variables = peers.variables(tracker, peers.NEW if request.param == "new" else peers.OLD)
        return tracker.run_script(source, run.flow, cwd=run.folder, **variables | options)

    run.flow = f"flow-{uuid.uuid4().hex[:8]}"
    run.folder = tracker.folder / run.flow
    run.folder.mkdir()
    return run


def check_everything(site, run):
    assert (run["state"], run["name"], run["notes"]) == ("completed", "first", "Hello")
    assert run["params"] == {"lr": 1e-5, "net": {"depth": 2}, "api_key": "[secret]"} and {"a", "group:g"} <= {
        *run["tags"]
    }
    assert site.values(run["id"], "loss") == [(step, abs(step - 20.5)) for step in range(30)]
    assert site.values(run["id"], "best")[0][1] == 0.75
    assert [line for line in site.lines(run["id"]) if "line" in line] == [f"line {step} [secret]" for step in range(30)]
    media = {(one["name"], one["kind"]) for one in site.get(f"runs/{run['id']}/media/")["results"]}
    assert media >= {(name, name) for name in ("image", "text", "histogram", "html", "video", "audio", "table")}
    assert any(name.startswith("images") for name, _ in media)
    assert site.get("tables/", name="table", runs=run["number"])["rows"][0][1]["file"]["type"] == "image/png"
    files = site.get(f"runs/{run['id']}/artifacts/", kind="file")["results"]
    assert "weights.bin" in {one["name"] for one in files}
    assert not any(SECRET in site.api.get(f"artifacts/{one['id']}/content/").text for one in files)


def test_all_that_a_script_logs_arrives_and_reads_back(tracker, run_script):
    output = run_script(EVERYTHING)
    check_everything(tracker, run := tracker.newest_run())
    browser = tracker.browser()
    page = browser.get(re.search(r"http://\S+/runs/one", output)[0])
    assert page.url.path == f"/runs/{run['number']}/" and "By epoch" in page.text
    run_script("""
        import math, pathlib, sys, wandb
        flow = sys.argv[1]
        with wandb.init(project=flow, id="one", resume="must") as run:
            assert run.config["lr"] == 1e-5 and "api_key" not in run.config
            run.log({"loss": 7})
        with wandb.init(project=flow) as run:
            model = run.use_artifact(f"net-{flow}:best")
            assert (model.version, model.metadata) == ("v0", {"size": 3})
            assert pathlib.Path(model.get_entry("weights.bin").download("single")).read_bytes() == b"123"
            assert pathlib.Path(model.download(), "empty").read_bytes() == b""
            for content in (b"123", b"4"):
                pathlib.Path("weights.bin").write_bytes(content)
                again = wandb.Artifact(f"net-{flow}", "model")
                again.add_file("weights.bin"), again.add_file("empty")
                print("version", version := run.log_artifact(again).wait().version)
            assert version == "v1"
            run.alert("Look", "here")
        wanted = {"config.net.depth": {"$gt": 1}, "display_name": {"$regex": "^fi"}}
        (found,) = wandb.Api().runs(f"default/{flow}", wanted)
        assert (found.state, found.config["lr"], found.summary["best"], found.tags) == ("finished", 1e-5, 0.75, ["a"])
        rows = found.history(pandas=False)
        assert len(rows) == 32 and rows[3]["val/acc"] == 0.1 and math.isnan(rows[0]["odd"]), rows
        assert [row["loss"] for row in found.history(keys=["loss"], pandas=False)][-2:] == [8.5, 7]
        assert [row["_step"] for row in found.scan_history(page_size=7)] == list(range(32))
        assert len(list(found.scan_history(keys=["epoch", "loss"]))) == 30
        assert found.file("weights.bin").download("copy").read() == "123"
        try:
            wandb.sweep({"method": "grid", "parameters": {"x": {"value": 1}}}, project=flow)
        except Exception as error:
            assert "pooldeck sweep" in str(error), error
    """)
    assert tracker.values(run["id"], "loss")[-1] == (31, 7)
    (entry,) = tracker.get("registry/entries/", name=f"net-{run_script.flow}")["results"]
    assert entry["last_number"] == 2


def test_an_offline_run_keeps_its_times_and_comes_once_by_sync_or_by_import(tracker, run_script):
    run_script(EVERYTHING, WANDB_MODE="offline")
    tracker.post("projects/", name=run_script.flow)
    for _ in range(2):
        done = tracker.cli("import", run_script.folder / "wandb", "--project", run_script.flow, "--json")
        assert json.loads(done.stdout)["left_out"] == {}, done
    (imported,) = tracker.get("runs/", project=run_script.flow)["results"]
    check_everything(tracker, imported := tracker.run(imported["id"]))
    run_script("""
        import glob, subprocess, sys
        subprocess.run([sys.executable, "-m", "wandb", "sync", *glob.glob("wandb/offline-*")], check=True)
    """)
    (synced,) = tracker.get("runs/", project="default", flow=run_script.flow)["results"]
    check_everything(tracker, synced := tracker.run(synced["id"]))
    assert len(synced["tasks"][0]["attempts"]) == len(imported["tasks"][0]["attempts"]) == 1


def test_a_crash_fails_the_run_and_a_wrong_key_is_named(tracker, run_script):
    run_script("import sys, wandb; wandb.init(project=sys.argv[1]); sys.exit(3)", code=3)
    assert tracker.attempt(tracker.newest_run()["id"])["exit_code"] == 3
    assert re.search(
        "401|Pooldeck does not know|not valid|invalid",
        run_script("import wandb; wandb.init()", code=1, WANDB_API_KEY="f" * 40),
    )
    key = f"{tracker.token[:-40]}-{tracker.token[-40:]}"
    run_script(
        f"import sys, wandb; wandb.login(key={key!r}, verify=True); wandb.init(project=sys.argv[1])", WANDB_API_KEY=None
    )


def test_cancel_interrupts_the_script(tracker):
    script = tracker.start_script(
        """
        import time, wandb
        try:
            wandb.init(project="cancelled"), print("started", flush=True), time.sleep(120)
        except KeyboardInterrupt:
            pass
        """,
        **peers.variables(tracker),
    )
    tracker.wait_for_output(script, "started")
    tracker.post(f"runs/{(run := tracker.newest_run()['id'])}/cancel/")
    wait_until(lambda: script.poll() is not None, 90)
    tracker.wait_for(run, "cancelled")


def test_a_project_is_imported_through_the_client(tracker):
    """Another project of this server stands in for W&B's service."""
    (folder := tracker.folder / "source").mkdir(), tracker.post("projects/", name="copy")
    tracker.run_script(EVERYTHING, "source", cwd=folder, **(variables := peers.variables(tracker)))
    for _ in range(2):
        done = tracker.cli("import", "wandb://default/source", "--project", "copy", "--json", **variables)
        assert json.loads(done.stdout)["left_out"] == {}, done
    (run,) = tracker.get("runs/", project="copy")["results"]
    assert tracker.values(run["id"], "loss") == [(step, abs(step - 20.5)) for step in range(30)]
    assert [one["last_number"] for one in tracker.get("registry/entries/", project="copy")["results"]] == [1]
