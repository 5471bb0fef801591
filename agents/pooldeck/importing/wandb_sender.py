"""Sends one run in W&B's protocol. The server knows each line by its number, so a repeat adds nothing."""

import base64
import hashlib
import json
import tempfile
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pooldeck.importing.target import Target
from pooldeck.protocol import limits

HISTORY, EVENTS, CONSOLE = "wandb-history.jsonl", "wandb-events.jsonl", "output.log"
_REQUEST_CHARS = limits.MIB


class RunSender:
    def __init__(self, target: Target, flow: str, key: str, **described: Any) -> None:
        self._target, self._key = target, key
        self._place = {"entity": target.project, "project": flow}
        self._path = f"/wandb/files/{target.project}/{quote(flow, safe='')}/{quote(key, safe='')}/file_stream"
        self._lines: dict[str, list[str]] = defaultdict(list)
        self._offsets: dict[str, int] = defaultdict(int)
        self._chars = 0
        self.describe(**described)

    def _graphql(self, name: str, /, **variables: Any) -> Any:
        body = {"query": f"mutation {name}", "variables": {**self._place, **variables}}
        return self._target.send("POST", "/wandb/graphql", body).get("data")

    def describe(self, config: dict[str, Any] | None = None, **described: Any) -> None:
        wrapped = config and json.dumps({name: {"value": value} for name, value in config.items()}, default=str)
        self._graphql("UpsertBucket", name=self._key, config=wrapped or None, **described)

    def add_row(self, file: str, row: dict[str, Any]) -> None:
        self._add(file, json.dumps(row, default=str))
        if file == HISTORY:
            self._target.count("rows of history")

    def add_output(self, is_error: bool, time: float, text: str) -> None:
        self._add(
            CONSOLE,
            f"{'ERROR ' * is_error}{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%S.%f} {text[: limits.MIB]}",
        )

    def _add(self, file: str, line: str) -> None:
        self._lines[file].append(line)
        self._chars += len(line)
        if self._chars > _REQUEST_CHARS:
            self.flush()

    def flush(self, summary: dict[str, Any] | None = None, **more: Any) -> None:
        files = {name: {"offset": self._offsets[name], "content": lines} for name, lines in self._lines.items()}
        if summary:
            files["wandb-summary.json"] = {"offset": 0, "content": [json.dumps(summary, default=str)]}
        self._target.send("POST", self._path, {"files": files, **more})
        for name, lines in self._lines.items():
            self._offsets[name] += len(lines)
        self._lines, self._chars = defaultdict(list), 0

    def _upload(self, url: str, path: Path) -> None:
        self._target.put_file(url[url.index("/wandb/-/") :], path)

    def add_file(self, name: str, path: Path) -> None:
        with self._target.isolated("files", f"Run {self._key}, {name}"):
            if answer := self._graphql("CreateRunFiles", run=self._key, files=[name]):
                self._upload(answer["createRunFiles"]["files"][0]["uploadUrl"], path)
            self._target.count("files")

    def add_artifact(self, described: dict[str, Any], files: dict[str, Path], references: dict[str, Any]) -> None:
        """`described` has the fields of W&B's CreateArtifact. Its `clientID` makes it safe to repeat."""
        answer = self._graphql("CreateArtifact", runName=self._key, **described)
        if answer and (artifact := answer["createArtifact"]["artifact"])["state"] == "PENDING":
            contents, key = dict(references), artifact["id"]
            for name, path in files.items():
                with path.open("rb") as file:
                    md5 = base64.b64encode(hashlib.file_digest(file, "md5").digest()).decode()
                contents[name] = {"digest": md5, "size": path.stat().st_size}
                places = self._graphql(
                    "CreateArtifactFiles", artifactFiles=[{"artifactID": key, "name": name, "md5": md5}]
                )
                self._upload(places["createArtifactFiles"]["files"]["edges"][0]["node"]["uploadUrl"], path)
            manifest = {
                "version": 1,
                "storagePolicy": "wandb-storage-policy-v1",
                "storagePolicyConfig": {},
                "contents": contents,
            }
            place = self._graphql("CreateArtifactManifest", artifactID=key)["createArtifactManifest"][
                "artifactManifest"
            ]
            with tempfile.TemporaryDirectory() as scratch:
                (path := Path(scratch, "manifest")).write_text(json.dumps(manifest))
                self._upload(place["file"]["uploadUrl"], path)
            self._graphql("CommitArtifact", artifactID=key)
        self._target.count("artifacts")

    def finish(self, summary: dict[str, Any], exit_code: int) -> None:
        self.flush(summary, complete=True, exitcode=exit_code)
        self._target.count("runs")
