"""Imports an `mlruns` folder, a database or a server through MLflow's own client, and sends it in MLflow's protocol."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

from pooldeck.client.api import ApiError, with_query
from pooldeck.errors import PooldeckError
from pooldeck.importing.target import Target, client_library, files_in

POINTS_AT_ONCE = 10_000
_ALL = 3


def import_all(target: Target, source: str | Path) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false")
    mlflow = client_library("mlflow")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            uri = (
                source
                if isinstance(source, str)
                else source.as_uri()
                if source.is_dir()
                else _upgraded_copy(source, scratch)
            )
            mlflow.set_tracking_uri(uri)
            importer = _Importer(target, mlflow, source if isinstance(source, Path) else None)
            experiments = list(_paged(importer.client.search_experiments))
        except Exception as error:
            raise PooldeckError(f"MLflow's client cannot read that: {str(error).partition(chr(10))[0][:300]}") from None
        for experiment in experiments:
            with target.isolated("experiments", experiment.name):
                importer.experiment(experiment)
        with target.isolated("registered models", "The registry"):
            importer.registry()


def _upgraded_copy(database: Path, scratch: str) -> str:
    """MLflow opens only a database of its own version, and the user's must stay as it is."""
    copy = Path(scratch, "mlflow.db")
    with (
        contextlib.closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as own,
        contextlib.closing(sqlite3.connect(copy)) as other,
    ):
        own.backup(other)
    utilities = client_library("mlflow.store.db.utils")
    utilities._upgrade_db(utilities.create_sqlalchemy_engine(uri := f"sqlite:///{copy}"))
    return uri


def _paged(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    token = None
    while True:
        yield from (page := search(*arguments, page_token=token, **options))
        if not (token := page.token):
            return


def _pairs(values: dict[str, Any]) -> list[dict[str, str]]:
    return [{"key": key, "value": str(value)[:8000]} for key, value in values.items()]


class _Importer:
    def __init__(self, target: Target, mlflow: Any, path: Path | None) -> None:
        self._target, self._mlflow, self._path = target, mlflow, path
        self.client, self._base = mlflow.MlflowClient(), f"/mlflow/{target.project}/api/2.0"

    def _post(self, route: str, **content: Any) -> Any:
        return self._target.send("POST", f"{self._base}/mlflow/{route}", content)

    def _get(self, route: str, **query: Any) -> Any:
        return self._target.call(lambda api: api.get(f"{self._base}/{route}", **query))

    def _create(self, route: str, **content: Any) -> None:
        try:
            self._post(route, **content)
        except ApiError as error:
            if error.code != "RESOURCE_ALREADY_EXISTS":
                raise

    def experiment(self, source: Any) -> None:
        name = source.name[-200:]
        self._create("experiments/create", name=name, tags=_pairs(source.tags))
        own = (
            self._get("mlflow/experiments/get-by-name", experiment_name=name).get("experiment", {}).get("experiment_id")
        )
        # A parent starts before its children.
        for run in _paged(
            self.client.search_runs, [source.experiment_id], order_by=["attributes.start_time ASC"], run_view_type=_ALL
        ):
            if run.info.lifecycle_stage == "deleted":
                self._target.came["deleted runs, which were skipped"] += 1
                continue
            with self._target.isolated("runs", f"Run {run.info.run_id}"):
                self._run(own, run)
        # MLflow 2 has no logged models.
        with contextlib.suppress(AttributeError, self._mlflow.MlflowException):
            for model in list(_paged(self.client.search_logged_models, [source.experiment_id])):
                with self._target.isolated("logged models", f"Model {model.model_id}"):
                    self._logged_model(own, model)

    def _run(self, experiment: str, run: Any) -> None:
        info, key = run.info, run.info.run_id
        tags = _pairs({**run.data.tags, "mlflow.runName": info.run_name or "", "imported": ""})
        made = self._post(
            "runs/create",
            experiment_id=experiment,
            run_id=key,
            start_time=info.start_time,
            user_id=info.user_id,
            tags=tags,
        )
        with self._target.isolated("sets of parameters", f"Run {key}"):
            self._post("runs/log-batch", run_id=key, params=_pairs(run.data.params))
        own = made.get("run", {})
        has_ended = own.get("info", {}).get("status") in ("FINISHED", "FAILED", "KILLED")
        latest = (
            {one["key"]: (one.get("step"), one.get("timestamp")) for one in own.get("data", {}).get("metrics", ())}
            if has_ended
            else {}
        )
        for name in run.data.metrics:
            with self._target.isolated("metrics", f"Run {key}, {name}"):
                self._metric(key, name, latest.get(name))
        if datasets := [one.to_dictionary() for one in getattr(run.inputs, "dataset_inputs", ())]:
            listed = [
                {"dataset": {k: v for k, v in one["dataset"].items() if v is not None}, "tags": _pairs(one["tags"])}
                for one in datasets
            ]
            self._post("runs/log-inputs", run_id=key, datasets=listed)
        self._files(info.artifact_uri, f"{experiment}/{key}/artifacts", info.experiment_id)
        # A run that never ended has no script to end it here.
        status = info.status if info.status in ("FINISHED", "FAILED") else "KILLED"
        self._post("runs/update", run_id=key, status=status, end_time=info.end_time or info.start_time or 1)
        self._target.count("runs")

    def _metric(self, key: str, name: str, stored_latest: tuple[int, int] | None) -> None:
        points = sorted(self.client.get_metric_history(key, name), key=lambda point: (point.timestamp, point.step))
        if stored_latest != max(((point.step, point.timestamp) for point in points), default=None):
            for start in range(0, len(points), POINTS_AT_ONCE):
                some = points[start : start + POINTS_AT_ONCE]
                listed = [
                    {"key": name, "value": one.value, "timestamp": one.timestamp, "step": one.step} for one in some
                ]
                self._post("runs/log-batch", run_id=key, metrics=listed)
        self._target.count("points", len(points))

    def _local_folder(self, uri: str, experiment: str) -> Path | None:
        """A store names its files by absolute paths, which are wrong once it has been copied elsewhere."""
        parts = urlsplit(uri)
        if parts.scheme not in ("", "file") and not (self._path and parts.scheme == "mlflow-artifacts"):
            return None
        inner = f"{experiment}/{parts.path.rpartition(f'/{experiment}/')[2]}"
        beside = (
            [self._path / inner, *(self._path.parent / name / inner for name in ("mlruns", "mlartifacts"))]
            if self._path
            else []
        )
        return next((one for one in beside if one.is_dir()), Path(url2pathname(parts.path)))

    def _files(self, uri: str, address: str, experiment: str) -> None:
        with self._target.isolated("folders of files", uri), tempfile.TemporaryDirectory() as scratch:
            if folder := self._local_folder(uri, experiment):
                if not (folder.is_dir() or self._path):
                    raise PooldeckError("the server keeps these files on its own disk. Import on that machine.")
                sizes = {name: path.stat().st_size for name, path in files_in(folder).items()}
            else:
                store = client_library("mlflow.store.artifact.artifact_repository_registry").get_artifact_repository(
                    uri
                )
                sizes = dict(_remote_files(store, None))
            stored = dict(self._stored(address, "")) if sizes else {}
            for name, size_bytes in sizes.items():
                with self._target.isolated("files", f"{uri}/{name}"):
                    if self._target.api and stored.get(name) != (size_bytes or 0):
                        path = folder / name if folder else Path(store.download_artifacts(name, scratch))
                        self._target.put_file(f"{self._base}/mlflow-artifacts/artifacts/{address}/{quote(name)}", path)
                        if not folder:
                            path.unlink()
                    self._target.count("files")

    def _stored(self, address: str, inner: str) -> Iterator[tuple[str, int]]:
        for one in self._target.call(
            lambda api: api.request(
                "GET", with_query(f"{self._base}/mlflow-artifacts/artifacts", path=f"{address}/{inner}")
            )
        ).get("files", ()):
            yield from (
                self._stored(address, f"{inner}{one['path']}/")
                if one["is_dir"]
                else [(inner + one["path"], one["file_size"])]
            )

    def _logged_model(self, experiment: str, model: Any) -> None:
        key = model.model_id
        described = {
            "name": model.name,
            "model_type": model.model_type,
            "params": _pairs(model.params),
            "tags": _pairs(model.tags),
        }
        self._post(
            "logged-models", experiment_id=experiment, model_id=key, source_run_id=model.source_run_id, **described
        )
        self._files(model.artifact_location, f"{experiment}/models/{key}/artifacts", model.experiment_id)
        self._target.send("PATCH", f"{self._base}/mlflow/logged-models/{key}", {"status": "LOGGED_MODEL_READY"})
        self._target.count("logged models")

    def registry(self) -> None:
        for model in _paged(self.client.search_registered_models):
            with self._target.isolated("registered models", model.name):
                self._create(
                    "registered-models/create", name=model.name, description=model.description, tags=_pairs(model.tags)
                )
                quote_mark = '"' if "'" in model.name else "'"
                versions = _paged(self.client.search_model_versions, f"name = {quote_mark}{model.name}{quote_mark}")
                for version in sorted(versions, key=lambda one: int(one.version)):
                    with self._target.isolated("model versions", f"{model.name}, version {version.version}"):
                        self._version(version)
                for alias, number in self.client.get_registered_model(model.name).aliases.items():
                    with self._target.isolated("aliases", f"{model.name}@{alias}"):
                        self._post("registered-models/alias", name=model.name, alias=alias, version=number)

    def _version(self, version: Any) -> None:
        source, model_id = version.source, getattr(version, "model_id", None)
        if model_id:
            source = f"models:/{model_id}"
        elif version.run_id and f"{version.run_id}/artifacts" in source:
            source = f"runs:/{version.run_id}{source.partition(f'{version.run_id}/artifacts')[2]}"
        named = {"name": version.name, "version": version.version}
        described = {
            "description": version.description,
            "tags": _pairs(version.tags),
            "creation_timestamp": version.creation_timestamp,
        }
        self._post(
            "model-versions/create", **named, source=source, run_id=version.run_id, model_id=model_id, **described
        )
        if version.current_stage not in (None, "None"):
            self._post("model-versions/transition-stage", **named, stage=version.current_stage)
        self._target.count("model versions")


def _remote_files(store: Any, folder: str | None) -> Iterator[tuple[str, int]]:
    for one in store.list_artifacts(folder):
        yield from _remote_files(store, one.path) if one.is_dir else [(one.path, one.file_size)]
