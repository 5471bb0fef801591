"""What viewers get of a stream: a snapshot, then a delta per batch. Each carries the stream's cursor.

A topic is "<view>/<stream key>". The views are `card` (a few series and the last line), `points`
(every new point, for charts) and `log`.
"""

from collections.abc import Mapping
from typing import Any

from django.utils import timezone

from pooldeck.protocol.batch import Batch
from pooldeck_server import live
from pooldeck_server.telemetry import logs, points, series
from pooldeck_server.telemetry.models import Kind, LogBlock, Stream
from pooldeck_server.telemetry.samples import Samples, json_numbers

VIEWS = ("card", "points", "log")
CARD_METRICS = 4
CARD_POINTS = 300
CARD_LINE_CHARS = 400
# A larger delta is cut or left out; the page then reads what it lacks.
DELTA_POINTS = 5000
DELTA_LINES = 300

Content = dict[str, Any]


def snapshot(view: str, stream: Stream | None) -> Content:
    """Call inside `consistent_read`. There is no stream until the first batch."""
    if stream is None or view == "points":
        return {"cursor": stream.stored_seq if stream else 0}
    if view == "log":
        return _log_content(stream, logs.tail(stream, stream.line_count + 1, DELTA_LINES))
    wanted = [*stream.series.filter(kind=Kind.METRIC)[:CARD_METRICS], *stream.series.filter(kind=Kind.READING)]
    return _card_content(stream, series.recent(stream, wanted, CARD_POINTS))


def publish(stream: Stream, batch: Batch, block: LogBlock | None = None) -> None:
    live.publish(f"card/{stream.key}", lambda: _card_delta(stream, batch))
    if batch.metrics or batch.readings:
        live.publish(f"points/{stream.key}", lambda: _points_delta(stream, batch))
    if block or batch.open_lines:
        live.publish(f"log/{stream.key}", lambda: _log_delta(stream, batch, block))


def _series_content(stream: Stream, found: Mapping[points.SeriesKey, Samples]) -> Content:
    origin = series.origin_ms(stream)
    return {
        f"{kind}:{name}": {
            "step": samples.step.tolist(),
            "time": ((samples.time_ms + origin) / 1000).tolist(),
            "value": json_numbers(samples.last),
        }
        for (kind, name), samples in found.items()
    }


def _card_content(stream: Stream, found: Mapping[points.SeriesKey, Samples]) -> Content:
    line = next(filter(str.strip, reversed(stream.open_lines.values())), stream.last_line)
    return {
        "cursor": stream.stored_seq,
        "now": timezone.now().timestamp(),
        "series": _series_content(stream, found),
        "line": line[:CARD_LINE_CHARS],
    }


def _card_delta(stream: Stream, batch: Batch) -> Content:
    metrics = stream.series.filter(kind=Kind.METRIC).values_list("name", flat=True)
    shown = set(metrics[:CARD_METRICS]) if batch.metrics else set()
    found = {
        (kind, name): Samples.of_columns([column])[-CARD_POINTS:]
        for (kind, name), column in points.columns_of(batch).items()
        if kind == Kind.READING or name in shown
    }
    return _card_content(stream, found)


def _points_delta(stream: Stream, batch: Batch) -> Content:
    columns = points.columns_of(batch)
    if sum(len(column.values) for column in columns.values()) > DELTA_POINTS:
        return {"cursor": stream.stored_seq, "reload": True}
    found = {key: Samples.of_columns([column]) for key, column in columns.items()}
    return {"cursor": stream.stored_seq, "series": _series_content(stream, found)}


def _log_content(stream: Stream, lines: list[logs.Line]) -> Content:
    return {"cursor": stream.stored_seq, "lines": lines, "open_lines": logs.open_lines(stream)}


def _log_delta(stream: Stream, batch: Batch, block: LogBlock | None) -> Content:
    skip = max(0, len(batch.lines.texts) - DELTA_LINES)
    return _log_content(stream, logs.shaped(stream, block.first_line, batch.lines, skip) if block else [])
