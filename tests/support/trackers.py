"""Sends what MLflow's and W&B's clients send, without those clients. The long tests use the real ones."""

import json
import time
from urllib.parse import urlsplit

_FILES = {
    "history": "wandb-history.jsonl",
    "log": "output.log",
    "summary": "wandb-summary.json",
    "events": "wandb-events.jsonl",
}


def _answer(response):
    assert response.status_code == 200, response.content
    return response.json()


class Mlflow:
    BASE = "/mlflow/default/api/2.0/mlflow/"

    def __init__(self, api):
        self.api = api

    def send(self, route, **content):
        return self.api.generic("POST", self.BASE + route, json.dumps(content), "application/json")

    def post(self, route, **content):
        return _answer(self.send(route, **content))

    def get(self, route, **query):
        return _answer(self.api.get(self.BASE + route, query))

    def start(self, **fields):
        return self.post("runs/create", **fields)["run"]["info"]["run_id"]

    def log(self, run, at=None, **metrics):
        at = at or round(time.time() * 1000)
        points = [
            {"key": name, "step": step, "value": value, "timestamp": at}
            for name, own in metrics.items()
            for step, value in own
        ]
        self.post("runs/log-batch", run_id=run, metrics=points)


class Wandb:
    def __init__(self, api, flow="flow", key="one", **described):
        self.api, self.flow, self.key = api, flow, key
        self.ask("UpsertBucket", name=key, **described)

    def send(self, operation, /, **variables):
        body = {"query": f"query {operation}", "variables": {"entity": "default", "project": self.flow, **variables}}
        return self.api.generic("POST", "/wandb/graphql", json.dumps(body), "application/json")

    def ask(self, operation, /, **variables):
        return _answer(self.send(operation, **variables))["data"]

    def stream(self, offset=0, exitcode=None, **files):
        lines = {name: [one if isinstance(one, str) else json.dumps(one) for one in own] for name, own in files.items()}
        body = {"files": {_FILES[name]: {"offset": offset, "content": own} for name, own in lines.items()}}
        body |= {} if exitcode is None else {"complete": True, "exitcode": exitcode}
        path = f"/wandb/files/default/{self.flow}/{self.key}/file_stream"
        return _answer(self.api.generic("POST", path, json.dumps(body), "application/json"))

    def upload_address(self, name):
        return urlsplit(
            self.ask("CreateRunFiles", run=self.key, files=[name])["createRunFiles"]["files"][0]["uploadUrl"]
        ).path

    def download_address(self, name):
        _answer(self.api.generic("PUT", self.upload_address(name), b"x"))
        (edge,) = self.ask("RunFiles", name=self.key, fileNames=[name])["project"]["run"]["files"]["edges"]
        return urlsplit(edge["node"]["url"]).path

    def draft(self, name, digest="d"):
        described = {"artifactCollectionName": name, "artifactTypeName": "dataset", "digest": digest}
        return self.ask("CreateArtifact", runName=self.key, **described)["createArtifact"]["artifact"]["id"]

    def log_empty_artifact(self, name):
        key = self.draft(name)
        file = self.ask("CreateArtifactManifest", artifactID=key)["createArtifactManifest"]["artifactManifest"]["file"]
        _answer(self.api.generic("PUT", urlsplit(file["uploadUrl"]).path, b'{"contents": {}}'))
        self.ask("CommitArtifact", artifactID=key)
        return key
