"""Writing and reading log lines."""

import zlib
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet

from pooldeck.protocol.batch import STREAMS, Batch, Lines, decode_stored, encode
from pooldeck_server.database import consistent_read
from pooldeck_server.runs.models import Run
from pooldeck_server.telemetry.models import LogBlock, Stream

PAGE_LINES = 5000
PAGE_CHARS = 1_000_000
Line = dict[str, Any]


@dataclass(frozen=True)
class LogPage:
    results: list[Line]
    # Pass it as `after` to read on.
    cursor: int
    more: bool
    open_lines: list[Line]


def append(stream: Stream, batch: Batch) -> LogBlock | None:
    """The caller saves the stream."""
    assert stream.attempt is not None
    stream.open_lines = {name: text for name, text in (stream.open_lines | batch.open_lines).items() if text}
    texts = batch.lines.texts
    if not texts:
        return None
    data = zlib.compress(encode(Batch(lines=batch.lines)), 1)
    block = LogBlock.objects.create(
        run_id=stream.attempt.run_id, stream=stream, first_line=stream.line_count + 1, data=data
    )
    stream.line_count += len(texts)
    stream.last_line = next(filter(str.strip, reversed(texts)), stream.last_line)
    return block


def _source(stream: Stream) -> Line:
    assert stream.attempt is not None
    return {"task": stream.attempt.task.name, "attempt": stream.attempt.number}


def shaped(stream: Stream, first_line: int, lines: Lines, skip: int = 0) -> list[Line]:
    source, origin = _source(stream), stream.origin.timestamp()
    return [
        {
            **source,
            "line": first_line + index,
            "time": round(origin + lines.times_ms[index] / 1000, 3),
            "stream": STREAMS[lines.streams[index]],
            "text": lines.texts[index],
        }
        for index in range(skip, len(lines.texts))
    ]


def open_lines(stream: Stream) -> list[Line]:
    return [{**_source(stream), "stream": name, "text": text} for name, text in stream.open_lines.items()]


def _lines_of(block: LogBlock) -> Lines:
    return decode_stored(zlib.decompress(block.data)).lines


@consistent_read()
def read(run: Run, streams: QuerySet[Stream], after: int = 0) -> LogPage:
    """A page of whole blocks, in the order in which they were stored."""
    by_id = {stream.pk: stream for stream in streams.select_related("attempt__task")}
    blocks = LogBlock.objects.filter(stream__in=streams) if len(by_id) == 1 else LogBlock.objects.filter(run=run)
    results: list[Line] = []
    chars, more = 0, False
    for block in blocks.filter(pk__gt=after).order_by("pk").iterator(50):
        if more := len(results) >= PAGE_LINES or chars >= PAGE_CHARS:
            break
        after = block.pk
        if block.stream_id in by_id:
            lines = _lines_of(block)
            results += shaped(by_id[block.stream_id], block.first_line, lines)
            chars += sum(map(len, lines.texts))
    return LogPage(results, after, more, [line for stream in by_id.values() for line in open_lines(stream)])


def tail(stream: Stream, before_line: int, count: int) -> list[Line]:
    """Up to `count` lines that end just before the given one; fewer if they are very long."""
    results: list[Line] = []
    chars = 0
    for block in stream.log_blocks.filter(first_line__lt=before_line).order_by("-first_line").iterator(50):
        lines = _lines_of(block)
        del lines.texts[before_line - block.first_line :]
        skip = max(0, len(lines.texts) - (count - len(results)))
        results[:0] = shaped(stream, block.first_line, lines, skip)
        chars += sum(map(len, lines.texts[skip:]))
        if len(results) >= count or chars >= PAGE_CHARS:
            break
    return results
