from datetime import timedelta
from typing import Any

import orjson
from django.db.models import Count, Sum

from pooldeck.protocol import limits, media
from pooldeck_server.core import live
from pooldeck_server.core.database import filter_in
from pooldeck_server.tracking.media.models import Item, MediaSeries
from pooldeck_server.tracking.runs.models import Attempt
from pooldeck_server.tracking.series.models import Stream


def append(stream: Stream, attempt: Attempt, given: list[dict[str, Any]]) -> None:
    """Store a batch's records, with the run's lock held. The caller must save the stream."""
    records, of_run = list(map(media.read, given)), MediaSeries.objects.filter(run=attempt.run_id)
    known = {(one.name, one.kind): one for one in filter_in(of_run, "name", {record.name for record in records})}
    totals = of_run.aggregate(names=Count("pk"), items=Sum("count", default=0))
    new: list[MediaSeries] = []
    items = []
    for record in records[: max(0, media.RECORDS_PER_RUN - totals["items"])]:
        if (series := known.get((record.name, record.kind))) is None:
            if totals["names"] + len(new) >= limits.METRIC_NAMES:
                continue
            series = MediaSeries(run_id=attempt.run_id, name=record.name, kind=record.kind, last_step=record.step)
            new.append(known.setdefault((record.name, record.kind), series))
        series.count, series.last_step = series.count + 1, max(series.last_step, record.step)
        logged_at = attempt.origin + timedelta(milliseconds=record.time_ms)
        items.append(Item(series=series, step=record.step, logged_at=logged_at, content=orjson.dumps(record.content)))
    MediaSeries.objects.bulk_update([one for one in known.values() if one.pk], ["count", "last_step"])
    MediaSeries.objects.bulk_create(new)
    Item.objects.bulk_create(items)
    stream.stored_bytes += sum(len(item.content) for item in items)
    stream.dropped_records += len(records) - len(items)
    is_news = new or len(items) < len(records)
    live.changed((live.run_topic if is_news else live.metrics_topic)(attempt.run.uuid))
