"""Fills a small install with data of every kind, through the real actions and fake agents.

Everything that belongs to project "default" contains the word in PRIVATE, so that a test can detect a leak. The GPU
readings are synthetic.
"""

import dataclasses
import hashlib
import io
import math
import uuid
import zipfile

from PIL import Image

from pooldeck.protocol.batch import Batch
from pooldeck.protocol.environments import Declaration, Lock, Package, Target
from pooldeck_server.fleet.pools.joining import create_join_token
from pooldeck_server.tracking.reports import actions as reports
from pooldeck_server.tracking.reports import content as report_content
from pooldeck_server.tracking.workspace import saved_views
from tests.support import media, trackers
from tests.support.cluster import GIB, api_of, api_with, columns
from tests.support.fake_flow import FakeFlow, content
from tests.support.traces import paused, training

PRIVATE = "heron"
PASSWORD = "correct horse battery"
SECRET = "open-sesame"
LINUX = Target("linux-x86_64", "2.28")


def lock_body(version="2.13.0+cu130", name=f"{PRIVATE}/requirements.txt", target=LINUX, **changes):
    torch = Package("torch", version, "pypi", "https://index.example", f"https://index.example/{version}.whl")
    declared = Declaration("requirements", name, files={"requirements.txt": f"torch=={version}\n"})
    lock = Lock("a" * 20, target, "3.11.7", [torch], **changes)
    return {"declaration": dataclasses.asdict(declared), "lock": dataclasses.asdict(lock)}


def code_archive():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo("train.py"), f"print('{PRIVATE}')\n")
    return packed.getvalue()


def picture():
    drawn = io.BytesIO()
    Image.radial_gradient("L").resize((64, 64)).save(drawn, "PNG")
    return drawn.getvalue()


def accepted(response):
    assert response.status_code < 300, response.content
    return response.json() if response.content else None


class SampleData:
    def __init__(self, cluster, hook_url="https://hooks.example/never-called"):
        self.cluster = cluster
        roles = {"owner": "member", "member": "member", "viewer": "viewer", "lead": "admin"}
        self.users = {name: cluster.add_user(name, default=role) for name, role in roles.items()}
        self.users |= {"outsider": cluster.add_user("outsider", other="admin"), "admin": cluster.admin}
        self.owner, self.api = self.users["owner"], api_of(self.users["owner"])
        self.owner.user.set_password(PASSWORD)
        self.owner.user.save()
        self._add_settings()
        self._add_pools()
        self._add_script()
        self._add_flow()
        self._add_jobs()
        self._add_automation()
        self._add_other_trackers()
        # The recipient is added last, and for an alert that will not recur, so that nothing is sent to it.
        hook = {"address": hook_url, "kinds": ["nan_loss"]}
        self.recipient = accepted(cluster.api.post("/api/v1/alert-recipients/", hook))["id"]

    def _add_settings(self):
        admin = self.cluster.api
        accepted(admin.put(f"/api/v1/projects/default/secrets/{PRIVATE.upper()}_KEY/", {"value": SECRET}))
        self.token = accepted(self.api.post("/api/v1/tokens/", {"name": f"{PRIVATE} laptop"}))

    def _add_pools(self):
        cluster, machine = self.cluster, {"gpus": 4, "driver": "580.65", "glibc": "2.31"}
        self.agent, self.spare = (cluster.add_node(name, **machine) for name in ("node-1", "node-2"))
        accepted(cluster.api.patch("/api/v1/pools/lab/", {"price": 2.5}))
        for agent in (self.agent, self.spare):
            for index in range(4):
                agent.check(index, 60 - index)
        self.spare.report(3, uncorrected_errors=0)
        self.spare.report(3, uncorrected_errors=2)
        self.join_token = create_join_token(cluster.admin, self.agent.node.pool)
        accepted(cluster.api.post("/api/v1/pools/", {"name": "empty"}))
        accepted(cluster.api.post("/api/v1/pools/empty/shapes/", {"cpus": 4, "memory_bytes": 8 * GIB}))

    def _add_script(self):
        script = self.script = self.cluster.script(self.owner, flow=f"{PRIVATE}-net", age_seconds=1500)
        git = {"commit": "c0ffee" * 6 + "abcd", "branch": "main", "diff": f"-lr = 0.1\n+lr = 0.01  # {PRIVATE}\n"}
        params = {"lr": 0.01, "huge": 1e22, "model": {"name": f"{PRIVATE} 日本語", "layers": [64, 64], "bias": None}}
        provenance = {"command": ["train.py"], "git": git}
        script.describe(
            name=f"{PRIVATE} baseline", notes="First try.", tags=["α"], params=params, provenance=provenance
        )
        losses = {step: 2 / (1 + step / 90) + math.sin(step) / 20 for step in range(1200)}
        script.send(Batch(metrics=columns({"loss": losses, "odd": {0: math.nan, 1: math.inf, 2: 5e-324}})))
        script.print(f"{PRIVATE} begins", "\x1b[32mgreen\x1b[0m\tand a tab")
        script.print("a warning", stream=1)
        self.file = accepted(script.upload(f"{PRIVATE}/weights.bin", bytes(range(256)), self.api))
        accepted(script.upload("samples", picture(), self.api, kind="image", step=3))
        media.log_table(script, "eval", ["id", "answer"], [[1, PRIVATE], [2, None]])
        media.log(script, "notes", "text", text=f"**{PRIVATE}**", is_markdown=True)
        media.log(script, "weights", "histogram", counts=[1, 5, 2], edges=[-1, 1])
        script.exit(seconds=1200)
        panels = [{"metrics": ["loss"]}, {"type": "media", "name": "samples"}, {"type": "table", "name": "eval"}]
        text = "".join(report_content.block_of({**panel, "runs": [script.number]}) for panel in panels)
        self.report = reports.create(self.owner, script.row.project, f"{PRIVATE} report", f"# Results\n\n{text}")
        report_content.set_frozen(self.owner, self.report, True, self.cluster.now)
        self.view = saved_views.save(self.owner, f"{PRIVATE} view", script.row.project, "baseline=1")

    def _add_flow(self):
        flow = self.flow = FakeFlow(self.cluster, api=self.api, flow="Flow")
        graph = [{"name": "start", "type": "start", "next": ["end"]}, {"name": "end", "type": "end", "next": []}]
        accepted(flow.exchange(graph=graph))
        self.step_task = flow.run_task("start", note=PRIVATE)
        self.stored_path, data = content("Flow", PRIVATE.encode() * 20_000)
        accepted(flow.upload(self.stored_path, data))
        flow.post(f"{flow.path}/{self.step_task}/artifact", [{"name": "answer", "sha": self.stored_path[-40:]}])
        card = f"mf.cards/{flow.flow}/runs/{flow.id}/{self.step_task}/cards/blank-{'0' * 32}.html"
        accepted(flow.write(card, f"<!doctype html><html lang=en><title>Card</title><p>{PRIVATE}".encode()))
        flow.run_task("end")
        self.open_flow = FakeFlow(self.cluster, api=self.api, flow="Flow")
        self.open_task = self.open_flow.task("start")

    def _add_jobs(self):
        cluster, code = self.cluster, code_archive()
        self.code_sha256 = hashlib.sha256(code).hexdigest()
        accepted(self.api.generic("PUT", f"/api/v1/projects/default/code/{self.code_sha256}/", code))
        self.lock = accepted(self.api.post("/api/v1/locks/", lock_body()))["id"]
        request = {"by": self.owner, "pool": "lab", "code_sha256": self.code_sha256, "flow": f"{PRIVATE}-job"}
        self.failed = cluster.running(gpus=1, **request)
        self.failed.log(loss={1: 0.9, 2: math.nan})
        self.failed.read(training(180) + paused(720))
        self.failed.exit(1, 900, message=f"ValueError: {PRIVATE}")
        for agent in (self.agent, self.spare):
            agent.beat()
        run = self.running = cluster.submit(gpus=4, lock=self.lock, **request)
        cluster.tick()
        build = {"id": str(uuid.uuid4()), "kind": "build", "state": "completed", "text": f"Built {PRIVATE}.\n"}
        accepted(api_with(self.agent.credential).post(f"/api/v1/attempts/{run.attempt.uuid}/builds/", build))
        run.start()
        run.log(loss={step: 1 / step for step in range(1, 21)})
        run.read(*[training(20)] * 4)
        run.print(f"{PRIVATE} step 20")
        self.task_token = run.assignment.env["POOLDECK_TOKEN"]
        experiment = {"name": f"{PRIVATE} experiment", "command": "python train.py", "gpus": 4, "pool": "lab"}
        self.waiting = accepted(self.api.post("/api/v1/experiments/", experiment))["number"]
        cluster.tick()

    def _add_automation(self):
        model = {"run": self.script.number, "path": PRIVATE, "name": "net"}
        self.version = accepted(self.api.post("/api/v1/registry/versions/", model))
        accepted(self.api.post("/api/v1/registry/versions/", model | {"aliases": ["champion"]}))
        config = {"program": f"{PRIVATE}.py", "method": "grid", "parameters": {"lr": {"values": [0.1, 0.2]}}}
        sweep = {"config": config | {"metric": {"name": "loss"}}, "job": {"pool": "lab", "gpus": 4}}
        self.sweep = accepted(self.api.post("/api/v1/sweeps/", sweep))["number"]
        schedule = {"name": f"{PRIVATE}-yearly", "cron": "0 0 29 2 *", "job": {"command": [PRIVATE], "pool": "lab"}}
        self.schedule = accepted(self.api.post("/api/v1/schedules/", schedule))["id"]

    def _add_other_trackers(self):
        mlflow, tags = trackers.Mlflow(self.api), [{"key": "k", "value": PRIVATE}]
        self.experiment = mlflow.post("experiments/create", name="logged")["experiment_id"]
        self.client_run = mlflow.start(experiment_id=self.experiment, tags=tags)
        mlflow.log(self.client_run, loss=[(0, 1.0), (1, 0.5)])
        model = {"experiment_id": self.experiment, "source_run_id": self.client_run, "tags": tags}
        self.logged_model = mlflow.post("logged-models", **model)["model"]["info"]["model_id"]
        self.wandb = trackers.Wandb(self.api, "logged", "one", displayName=PRIVATE)
        self.wandb.stream(history=[{"_step": 0, "loss": 1}])
        self.draft = self.wandb.draft(f"{PRIVATE}-data")
