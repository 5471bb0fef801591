"""Event files from the real writers, through `pooldeck import` and `init(tensorboard=…)`."""

import json

import pytest

from tests.support import peers

WRITE = """
    import importlib, sys, time, numpy as np
    make = importlib.import_module(sys.argv[1]).SummaryWriter
    with make("logs/run") as writer:
        for step in range(10):
            writer.add_scalar("loss", step, step), writer.add_scalars("both", {"a": 1, "b": 2}, step)
        writer.add_image("picture", np.zeros((3, 4, 4)), 1), writer.add_histogram("weights", np.arange(9), 2)
        writer.add_text("note", "**Hi**", 3)
        writer.add_hparams({"lr": 0.1, "size": 32, "hf_token": "abc123def456"}, {"score": 1})
        if sys.argv[1] != "tensorboardX":
            writer.add_audio("tone", np.zeros(80), 4, 8000)
            writer.add_scalar("wide", 0.1, -1, new_style=True, double_precision=True)
    if len(sys.argv) > 2:
        time.sleep(1.1)
        with make("logs/run", purge_step=5) as writer:
            writer.add_scalar("loss", 50, 5), writer.add_scalar("loss", 60, 6)
"""


def check(site, run):
    assert run["params"] == {"lr": 0.1, "size": 32, "hf_token": "[secret]"} and run["state"] == "completed"
    assert {name: run["summary"][name]["last"] for name in ("both/a", "both/b", "score")} == {
        "both/a": 1,
        "both/b": 2,
        "score": 1,
    }
    media = {(one["name"], one["step"]) for one in site.get(f"runs/{run['id']}/media/")["results"]}
    assert media >= {("picture", 1), ("weights", 2), ("note", 3)}
    return media


@pytest.mark.parametrize("writer", ["torch.utils.tensorboard", "tensorboardX"])
def test_a_folder_is_one_run_whose_restart_replaces_what_it_repeats(tracker, tmp_path, writer):
    tracker.run_script(WRITE, writer, "restart", cwd=tmp_path, **peers.bare_variables(tracker))
    for _ in range(2):
        assert json.loads(tracker.cli("import", tmp_path / "logs", "--flow", writer, "--json").stdout)["left_out"] == {}
    (run,) = tracker.get("runs/", flow=writer)["results"]
    check(tracker, tracker.run(run["id"]))
    assert tracker.values(run["id"], "loss") == [*((step, step) for step in range(5)), (5, 50), (6, 60)]


def test_a_script_follows_its_own_files(tracker, tmp_path):
    source = WRITE.replace("    make =", "    pooldeck.init(tensorboard='logs')\n    make =")
    tracker.run_script(source, "torch.utils.tensorboard", cwd=tmp_path, **peers.bare_variables(tracker))
    assert ("tone", 4) in check(tracker, run := tracker.newest_run())
    assert tracker.values(run["id"], "wide") == [(-1, 0.1)]
