"""Points that are not sealed yet: a database row for each batch, holding a fixed-size record for each point."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pooldeck.protocol.batch import Column
from pooldeck_server.database import batched, rows, write_many
from pooldeck_server.telemetry.samples import Samples

ROW = np.dtype([("series", "<i8"), ("step", "<i8"), ("time_ms", "<i8"), ("value", "<f8")])
Points = NDArray[Any]


def of_columns(series_ids: Sequence[int], columns: Sequence[Column]) -> Points:
    counts = [len(column.values) for column in columns]
    points = np.empty(sum(counts), ROW)
    points["series"] = np.repeat(series_ids, counts)
    for field, attribute in (("step", "steps"), ("time_ms", "times_ms"), ("value", "values")):
        points[field] = np.frombuffer(b"".join(getattr(column, attribute) for column in columns), ROW[field])
    return points


def as_samples(points: Points) -> Samples:
    return Samples.of_points(points["step"], points["time_ms"], points["value"])


def append(*entries: tuple[int, Points]) -> None:
    """Each is a stream's id and its points."""
    for some in batched(entries):
        sql = f"INSERT INTO telemetry_journalentry (stream_id, body) VALUES {', '.join(['(%s, %s)'] * len(some))}"
        write_many(sql, [[value for stream_id, points in some for value in (stream_id, points.tobytes())]])


def read(stream_id: int, series_ids: Sequence[int] | None = None) -> Points:
    """By series, and within each in the order of arrival."""
    bodies = rows("SELECT body FROM telemetry_journalentry WHERE stream_id = %s ORDER BY id", stream_id)
    points = np.frombuffer(b"".join(body for (body,) in bodies), ROW)
    if series_ids is not None:
        points = points[np.isin(points["series"], series_ids)]
    return points[np.argsort(points["series"], kind="stable")]


def by_series(points: Points) -> dict[int, Points]:
    """For what `read` gave."""
    ids, starts = np.unique(points["series"], return_index=True)
    return dict(zip(ids.tolist(), np.split(points, starts[1:]), strict=False))
