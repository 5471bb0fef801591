"""The part of the public `Client` that reads runs back for analysis."""

from __future__ import annotations

import csv
import io
import os
import tempfile
from pathlib import Path
from typing import Any, Dict, Iterable, List

from pooldeck.client import versions
from pooldeck.client.api import Api, run_path, with_query
from pooldeck.client.config import current_sign_in
from pooldeck.client.hashing import sha256_of
from pooldeck.errors import PooldeckError
from pooldeck.protocol import media, registry, tables
from pooldeck.protocol.names import check_file_name
from pooldeck.protocol.params import flattened

STATISTICS = ("last", "min", "max", "mean", "count")
_TIMES = ("created_at", "started_at", "ended_at", "logged_at", "artifacts_expired_at")


class Rows(List[Dict[str, Any]]):
    """A list of dicts that can be turned into a DataFrame."""

    def to_pandas(self, statistics: str | Iterable[str] = "last") -> Any:
        """Return a DataFrame. For runs, each parameter and metric gets a `params.` or `metrics.` column.

        `statistics` are any of last, min, max, mean and count. The others' columns are like `min(metrics.loss)`.
        """
        wanted = [statistics] if isinstance(statistics, str) else list(statistics)
        if unknown := [name for name in wanted if name not in STATISTICS]:
            raise PooldeckError(f"There is no statistic {unknown[0]!r}. Choose from {', '.join(STATISTICS)}.")
        try:
            import pandas as pd
        except ImportError:
            raise PooldeckError("`to_pandas` needs pandas. Run `pip install pandas`.") from None
        frame = pd.DataFrame(_flat(row, wanted) for row in self)
        for column in frame.columns:
            if column in _TIMES:
                frame[column] = pd.to_datetime(frame[column].map(pd.Timestamp), utc=True)
        return frame


def _flat(row: dict[str, Any], statistics: list[str]) -> dict[str, Any]:
    if not isinstance(row.get("summary"), dict):
        return row
    return {
        **{key: value for key, value in row.items() if key not in ("params", "summary")},
        **dict(flattened(row["params"], "params.")),
        **{
            f"metrics.{name}" if statistic == "last" else f"{statistic}(metrics.{name})": summary[statistic]
            for name, summary in row["summary"].items()
            for statistic in statistics
        },
    }


def _with_floats(run: dict[str, Any]) -> dict[str, Any]:
    """Convert the last values to floats, because the API sends NaN and the infinities as text."""
    for summary in run["summary"].values():
        summary["last"] = float(summary["last"])
    return run


def reference_of(run: object) -> str:
    return str(run["id"] if isinstance(run, dict) else getattr(run, "id", run))


def _path_of(run: object) -> str:
    return run_path(reference_of(run))


class Reader:
    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._api = Api(current_sign_in(url, token))

    def runs(
        self,
        filter: str | None = None,
        *,
        sort: str | None = None,
        project: str | None = None,
        flow: str | None = None,
        limit: int | None = None,
    ) -> Rows:
        """Return the matching runs, newest first. `filter` and `sort` work as on the Runs page."""
        query = {"filter": filter, "sort": sort, "project": project, "flow": flow, "limit": limit}
        return Rows(map(_with_floats, self._api.get("runs/export/", format="json", **query)["results"]))

    def run(self, run: object) -> dict[str, Any]:
        """Return one run, with its tasks and their attempts."""
        return _with_floats(self._api.get(_path_of(run)))

    def series(self, run: object, names: str | Iterable[str] | None = None) -> Rows:
        """Return every point of the named metrics, or of all metrics.

        Each row has `name`, `step`, `time`, `value`, `task` and `attempt`.
        """
        wanted = [names] if isinstance(names, str) else names and list(names)
        table = io.BytesIO()
        self._api.download(with_query(f"{_path_of(run)}points/", name=wanted, exact="true"), table)
        rows = csv.reader(io.StringIO(table.getvalue().decode(), newline=""))
        next(rows)
        return Rows(
            {"name": n, "step": int(s), "time": float(t), "value": float(v), "task": task, "attempt": int(attempt)}
            for n, s, t, v, task, attempt in rows
        )

    def media(self, run: object, name: str | None = None, step: int | None = None, kind: str | None = None) -> Rows:
        """List a run's media by name and step. Each row has `name`, `kind`, `step`, and the keys of its content."""
        found = self._api.collect(f"{_path_of(run)}media/", name=name, step=step, kind=kind)["results"]
        return Rows({**{key: one[key] for key in one if key != "content"}, **one["content"]} for one in found)

    def table(self, run: object, name: str, step: int | None = None) -> Rows:
        """Return a table's rows as dicts. Without `step`, the last table of that name is read.

        A cell with media has the text "KIND:FILE". `download(run, FILE)` saves it.
        """
        if not (found := self.media(run, name, step, media.TABLE)):
            raise PooldeckError(f"The run has no table named {name!r} at that step. `media(run)` lists them.")
        with tempfile.TemporaryDirectory() as scratch, self.download(run, found[-1]["file"], scratch).open(
            "rb"
        ) as file:
            return Rows(dict(zip(found[-1]["columns"], row)) for row in tables.read(file, found[-1]["types"]))

    def use_model(self, reference: str, project: str | None = None) -> Path:
        """Return the local path of a model's version, such as `name@alias`, without a run."""
        return versions.fetch(self._api, versions.resolve(self._api, registry.MODEL, reference, project))

    def use_dataset(self, reference: str, project: str | None = None) -> Path:
        return versions.fetch(self._api, versions.resolve(self._api, registry.DATASET, reference, project))

    def artifacts(self, run: object) -> Rows:
        """List the run's files and images."""
        return Rows(self._api.collect(f"{_path_of(run)}artifacts/")["results"])

    def download(self, run: object, name: str, folder: str | os.PathLike[str] = ".", step: int | None = None) -> Path:
        """Save a file under its name in `folder`, and return its path. Without `step`, the newest version is saved."""
        found = self._api.get(f"{_path_of(run)}artifacts/", name=name, step=step, page_size=1)["results"]
        if not found:
            at = "" if step is None else f" at step {step}"
            raise PooldeckError(f"The run has no file named {name!r}{at}. `pooldeck artifacts RUN` lists them.")
        target = Path(folder, check_file_name(name)).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch, Path(scratch, "draft").open("wb") as draft:
            self._api.download(f"artifacts/{found[0]['id']}/content/", draft)
            draft.close()
            if sha256_of(Path(draft.name)) != found[0]["sha256"]:
                raise PooldeckError(f"{name!r} does not match its hash. Try again, or tell the server's admin.")
            Path(draft.name).replace(target)
        return target
