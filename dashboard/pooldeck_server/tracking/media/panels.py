"""Gathers what a panel of media shows, as JSON. Pages and reports draw it, and a frozen report keeps it."""

import bisect
from collections.abc import Sequence
from typing import Any

from pooldeck.protocol import media
from pooldeck_server.core.errors import Refused
from pooldeck_server.tracking.media import heat_maps, selectors, tables
from pooldeck_server.tracking.media.selectors import Named
from pooldeck_server.tracking.search.legends import Entry

PREVIEW_ROWS = 8
SHOWN_IMAGES = 1000

# A place on the slider is a step, and which of that step's records is meant.
Position = tuple[int, int]


def gather(entries: Sequence[Entry], named: Named, step: int | None = None, index: int | None = None) -> dict[str, Any]:
    """Return each run's latest record by a step or by an index on the slider. The default is the last."""
    own = [_positions(selectors.steps(entry.runs[0], named)) for entry in entries]
    positions = own[0] if len(own) == 1 else sorted(set().union(*own))
    panel: dict[str, Any] = {"type": "media", **named._asdict(), "count": len(positions), "frames": []}
    if not positions:
        return panel
    if index is None:
        index = len(positions) - 1 if step is None else max(0, bisect.bisect_left(positions, (step + 1, 0)) - 1)
    position = positions[index := min(index, len(positions) - 1)]
    panel |= {"index": index, "step": position[0], "repeat": position[1]}
    sources = []
    for entry, of_run in zip(entries, own, strict=True):
        frame: dict[str, Any] = {"entry": vars(entry)}
        panel["frames"].append(frame)
        if not (place := bisect.bisect_right(of_run, position)):
            continue
        frame["step"], repeat = of_run[place - 1]
        if named.kind == media.IMAGE:
            images = selectors.images_at(entry.runs[0], named.name, frame["step"])[:SHOWN_IMAGES]
            frame["images"] = [{"file": selectors.file_of(one), "caption": one.caption} for one in images]
            continue
        item = selectors.items(entry.runs[0], *named).filter(step=frame["step"])[repeat]
        frame["content"] = selectors.content_of(item)
        if file := frame["content"].get("file"):
            frame["file"] = selectors.file_of(selectors.attachments(entry.runs[0], [file]).get(file))
        if named.kind == media.TABLE and frame.pop("file"):
            sources.append((entry, tables.Source.of(entry.runs[0], item)))
    if named.kind == media.HISTOGRAM:
        read = [heat_maps.read(one.runs[0], named.name, heat_maps.READ_AT_MOST // len(entries)) for one in entries]
        for frame, heat_map in zip(panel["frames"], heat_maps.draw(read), strict=True):
            frame["heat_map"] = heat_map
    if sources:
        try:
            panel["table"] = _preview(sources)
        except Refused as refusal:
            panel["problem"] = str(refusal)
    return panel


def _positions(steps: list[int]) -> list[Position]:
    positions: list[Position] = []
    for step in steps:
        positions.append((step, positions[-1][1] + 1 if positions and positions[-1][0] == step else 0))
    return positions


def _preview(sources: list[tuple[Entry, tables.Source]]) -> dict[str, Any]:
    entries, shown = zip(*sources[: tables.JOINED_TABLES], strict=True)
    joined = tables.Joined(shown, tables.Query(tables.likely_key(shown)))
    return page_of_table(joined, entries, 0, joined.page_size(PREVIEW_ROWS)) | {"left_out": len(sources) - len(shown)}


def page_of_table(joined: tables.Joined, entries: Sequence[Entry], offset: int, limit: int) -> dict[str, Any]:
    """Lay out rows. A column gets one part for each table only where they differ on this page."""
    rows, columns = joined.rows(offset, limit), []
    for place, name in enumerate(joined.columns):
        if name == joined.query.key:
            for row in rows:
                row[place] = [next((value for value in row[place] if value is not None), None)]
        is_split = any(tables.differs(row[place][0], value) for row in rows for value in row[place][1:])
        kind = next(filter(None, (source.type_of(name) for source in joined.sources)))
        columns.append({"name": name, "type": kind, "is_split": is_split})
    return {
        "sources": [
            {"entry": vars(entry), "step": source.step} for entry, source in zip(entries, joined.sources, strict=True)
        ],
        "runs": ",".join(f"{source.run_id}:{source.step}" for source in joined.sources),
        "key": joined.query.key,
        "columns": columns,
        "count": joined.count,
        "rows": [
            [
                {"value": value, "type": column["type"], "differs": tables.differs(values[0], value)}
                for column, values in zip(columns, row, strict=True)
                for value in (values if column["is_split"] else values[:1])
            ]
            for row in rows
        ],
    }
