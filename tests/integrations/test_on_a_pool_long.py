"""Scripts that log to other trackers run unchanged on a pool, and with real trainers."""

import json

import pytest

from tests.support import peers
from tests.support.site import wait_until

WITH_WANDB = """
import wandb
run = wandb.init(project="p", entity="their-team", config={"lr": 1})
run.log({"loss": run.config.lr * 2})
"""
TRAINERS = """
    import sys, lightning, torch, transformers
    from lightning.pytorch import loggers
    class Net(lightning.LightningModule):
        def __init__(self, width=2):
            super().__init__(), self.save_hyperparameters()
            self.layer = torch.nn.Linear(width, 1)
        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    makers = {"wandb": loggers.WandbLogger, "mlflow": loggers.MLFlowLogger}
    makers["tensorboard"] = lambda: loggers.TensorBoardLogger("logs")
    for name, make in makers.items():
        for trainer in ("lightning", "transformers"):
            own = pooldeck.init(tensorboard=True) if name == "tensorboard" else None
            if trainer == "lightning":
                options = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}
                lightning.Trainer(logger=make(), max_steps=4, **options).fit(Net(), torch.ones(4, 1, 2))
            else:
                options = {"max_steps": 4, "logging_steps": 1, "save_strategy": "no"}
                arguments = transformers.TrainingArguments("out", report_to=name, **options)
                rows = [dict.fromkeys(("input_ids", "labels"), [1, 2])] * 8
                transformers.Trainer(model, arguments, train_dataset=rows).train()
            (own or sys.modules["wandb"]).finish()
"""


@pytest.fixture(scope="module")
def variables(lab):
    return {name: value for name, value in peers.bare_variables(lab).items() if name != "HOME"}


def test_what_the_clients_log_joins_the_tasks_run(lab, variables):
    run = lab.submit(WITH_WANDB, variables=variables)
    assert lab.wait_for(run, "completed")["params"] == {"lr": 1} and lab.values(run, "loss") == [(0, 2)]
    script = """
        import mlflow, os
        mlflow.log_metric("loss", 3), mlflow.start_run(nested=True)
        print(os.environ["MLFLOW_TRACKING_URI"], flush=True), os._exit(1)
    """
    failed = lab.wait_for(run := lab.submit(script, variables=variables), "failed")
    assert lab.values(run, "loss") == [(0, 3)] and "pdt_" not in "".join(lab.lines(run))
    (child,) = lab.get("runs/", filter=f"parent = {failed['number']}")["results"]
    lab.wait_for(child["id"], "failed")


def test_a_script_that_reads_wandb_config_is_a_trial(lab, variables):
    config = {
        "method": "grid",
        "metric": {"name": "loss"},
        "parameters": {"lr": {"values": [1e-5]}},
        "command": ["python", "-c", WITH_WANDB],
    }
    lab.wait_for(sweep := lab.post("sweeps/", config=config, job={"variables": variables})["id"], "completed")
    assert lab.get(f"sweeps/{sweep}/")["best"]["value"] == 2e-5


def test_a_users_own_settings_stay(lab):
    script = (
        "import json, os; print(json.dumps({k: v for k, v in os.environ.items() if k.startswith(('WANDB', 'MLFLOW'))}))"
    )
    own = {"MLFLOW_TRACKING_URI": "file:///own"}
    (netrc := lab.user_home / ".netrc").write_text("machine api.wandb.ai\n  login user\n  password x\n")
    lab.wait_for(run := lab.submit(script, variables=own), "completed"), netrc.unlink()
    assert {name: value for name, value in json.loads(lab.lines(run)[0]).items() if name not in peers.QUIET} == own


def test_event_files_show_while_the_task_runs(lab, variables):
    script = """
        import os, time, tensorboardX
        writer = tensorboardX.SummaryWriter(os.environ["OUTPUT_PATH"] + "/logs", flush_secs=1)
        writer.add_scalar("loss", 0.5, 7), writer.add_text("note", "Hi", 7)
        writer.flush(), print("written"), time.sleep(120)
    """
    lab.wait_for_line(run := lab.submit(script, variables=variables), "written")
    wait_until(lambda: lab.get(f"runs/{run}/media/")["results"])
    assert lab.values(run, "loss") == [(7, 0.5)]
    lab.post(f"runs/{run}/cancel/"), lab.wait_for(run, "cancelled")


def test_transformers_and_lightning_log_through_all_three(site):
    site.run_script(TRAINERS, **peers.variables(site))
    runs = [site.run(one["id"]) for one in site.get("runs/")["results"]]
    assert [run["state"] for run in runs] == ["completed"] * 6
    for run in runs:
        assert len(site.values(run["id"], "loss" if "loss" in run["summary"] else "train/loss")) == 4
    assert sum(run["params"].get("width") in (2, "2") for run in runs) == 3
