"""The SDK under the real torchrun, Lightning and Transformers."""

import importlib.util

import pytest

from tests.support.services import free_port

TORCHRUN = ["-m", "torch.distributed.run"]
RANKED = """
    import os
    rank = int(os.environ["RANK"])
    run = pooldeck.init("ranked", {"rank": rank})
    run.log({"loss": rank}, step=0)
    print("hello from", rank)
"""


def needs(*names):
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}: scripts/setup trainers")


def saved(site, run):
    return {one["name"] for one in site.get(f"runs/{run['id']}/artifacts/")["results"] if one["kind"] == "file"}


def test_the_ranks_of_two_nodes_make_one_run_and_the_next_launch_another(site):
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        site.start_script(RANKED, launcher=[*TORCHRUN, *rendezvous, "--nnodes=2", f"--node-rank={rank}"])
        for rank in (0, 1)
    ]
    assert [node.wait(120) for node in nodes] == [0, 0]
    # torchrun's own exit barrier prints a traceback if the first node exits first.
    assert all("pooldeck/" not in site.outputs.pop(node).read_text() for node in nodes)
    run = site.newest_run()
    assert (run["state"], run["params"], sorted(task["name"] for task in run["tasks"])) == (
        "completed",
        {"rank": 0},
        ["rank-0", "rank-1"],
    )
    assert site.values(run["id"], "loss", task="rank-1") == [(0, 1)]
    assert site.cli("logs", run["number"], "--rank", 1).stdout == "hello from 1\n"

    site.run_script(RANKED, launcher=[*TORCHRUN, *rendezvous, "--nproc-per-node=2"])
    assert (site.get("runs/")["count"], len(site.newest_run()["tasks"])) == (2, 2)


@needs("lightning")
def test_lightning(tracker):
    output = tracker.run_script("""
        import lightning, torch
        from pooldeck.integrations.lightning import PooldeckLogger

        class Model(lightning.LightningModule):
            def __init__(self, lr=0.1, breaks=False):
                super().__init__()
                self.save_hyperparameters()
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                assert not self.hparams.breaks, "a bad batch"
                self.log("train/loss", loss := self.layer(batch).square().mean())
                return loss

            def test_step(self, batch):
                self.log("test/score", 0.75)
                self.logger.log_image("inputs", [batch])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), self.hparams.lr)

        def trainer(flow):
            logger = PooldeckLogger(flow, tags=["lit"], checkpoints=True)
            return lightning.Trainer(logger=logger, max_epochs=2, log_every_n_steps=1, accelerator="cpu")

        data = torch.utils.data.DataLoader(torch.ones(8, 2), batch_size=4)
        good = trainer("good")
        good.fit(model := Model(), data)
        good.test(model, data)
        try:
            trainer("bad").fit(Model(breaks=True), data)
        except AssertionError:
            pass
    """)
    bad, good = tracker.get("runs/", tag="lit")["results"]
    assert (good["state"], good["params"], good["artifact_count"]) == ("completed", {"lr": 0.1, "breaks": False}, 4)
    assert saved(tracker, good) == {"checkpoints/epoch=0-step=2.ckpt", "checkpoints/epoch=1-step=4.ckpt"}
    losses = tracker.values(good["id"], "train/loss")
    assert ([step for step, _ in losses], losses[-1][1] < losses[0][1]) == ([0, 1, 2, 3], True)
    assert good["summary"]["test/score"]["last"] == 0.75
    assert (bad["state"], bad["cause"]) == ("failed", "AssertionError: a bad batch")
    assert "failed, and the script goes on" not in output


@needs("transformers", "accelerate")
def test_transformers(tracker):
    script = """
        import torch, transformers
        from pooldeck.integrations.transformers import PooldeckCallback

        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        data = [{"input_ids": torch.tensor([1, 2 + row % 2]), "labels": row % 2} for row in range(16)]

        def train(callback):
            model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
            options = {"max_steps": 4, "logging_steps": 2, "use_cpu": True, "report_to": "none", "save_steps": 2}
            arguments = transformers.TrainingArguments("out", run_name="tiny", hub_token="SECRET-value", **options)
            trainer = transformers.Trainer(model, arguments, None, data, data, callbacks=[callback])
            trainer.train()
            trainer.evaluate()

        train(PooldeckCallback("own", checkpoints=True))
        with pooldeck.init("joined") as run:
            train(PooldeckCallback())
            run.log({"afterwards": 1})
    """
    tracker.run_script(script, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    joined, own = tracker.get("runs/", filter="name = tiny")["results"]
    assert [(run["flow"], run["state"]) for run in (own, joined)] == [("own", "completed"), ("joined", "completed")]
    assert (own["params"]["max_steps"], own["params"]["model"]["hidden_size"], "SECRET" in repr(own)) == (4, 8, False)
    assert [step for step, _ in tracker.values(own["id"], "train/loss")] == [2, 4]
    assert [step for step, _ in tracker.values(own["id"], "train/epoch")] == [2, 4]
    weights = {name for name in saved(tracker, own) if name.endswith("model.safetensors")}
    assert (len(weights), saved(tracker, joined)) == (2, set())
    assert {"eval/loss", "train/mean_loss", "train/learning_rate"} <= own["summary"].keys()
    assert joined["summary"].keys() == own["summary"].keys() | {"afterwards"}
