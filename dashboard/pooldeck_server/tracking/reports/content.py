"""Splits a report's Markdown into prose and panels, and gathers what the panels show."""

import json
import zlib
from datetime import datetime
from typing import Any, NamedTuple

from pooldeck.protocol.names import one_line
from pooldeck.protocol.records import storable
from pooldeck_server.core.database import consistent_read
from pooldeck_server.core.errors import Refused
from pooldeck_server.core.pages.markdown import PARSER, render_markdown
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.reports import actions
from pooldeck_server.tracking.reports.models import Report
from pooldeck_server.tracking.workspace import panels, serializers, visible

TEXT_CHARS = 200_000


class Block(NamedTuple):
    prose: str
    panel: panels.Panel | None


def blocks(text: str) -> list[Block]:
    """Raise Refused, with its line, for a panel that is wrong."""
    if len(text) > TEXT_CHARS:
        raise Refused(f"A report has up to {TEXT_CHARS:,} characters.")
    lines, found, start = text.split("\n"), [], 0
    for token in PARSER.parse(text):
        if token.type == "fence" and token.info.strip().lower() == "panel" and token.map and not token.level:
            try:
                found.append(Block("\n".join(lines[start : token.map[0]]), serializers.read_panel(token.content)))
            except Refused as refusal:
                raise Refused(f"Line {token.map[0] + 1}: {refusal}") from None
            start = token.map[1]
    if len(found) > serializers.PANELS:
        raise Refused(f"A report has up to {serializers.PANELS} panels.")
    return [*found, Block("\n".join(lines[start:]), None)]


def block_of(panel: panels.Panel) -> str:
    return f"```panel\n{json.dumps(panel, ensure_ascii=False)}\n```\n"


def _key(panel: panels.Panel) -> str:
    return json.dumps(panel, sort_keys=True)


def snapshot_of(report: Report) -> dict[str, panels.Data]:
    return json.loads(zlib.decompress(report.snapshot)) if report.frozen_at else {}


@consistent_read()
def gather(caller: Caller, report: Report, known: dict[str, panels.Data]) -> dict[str, panels.Data]:
    """Return each panel's data, from `known` or else as it is now. Only runs of the report's project are read."""
    found = {}
    for panel in filter(None, (block.panel for block in blocks(report.text))):
        try:
            data = known.get(_key(panel)) or panels.gather(panel, visible.of_panel(caller, panel, report.project))
        except Refused as refusal:
            data = {"title": panels.title_of(panel), "problem": str(refusal)}
        found[_key(panel)] = data
    return found


def parts(caller: Caller, report: Report) -> list[dict[str, Any]]:
    """Return the context for tracking/reports/content.html."""
    data = gather(caller, report, snapshot_of(report))
    return [
        {"html": render_markdown(prose), "data": panel and data[_key(panel)], "is_wide": panel and _is_wide(panel)}
        for prose, panel in blocks(report.text)
    ]


def _is_wide(panel: panels.Panel) -> bool:
    return panel.get("wide", panel["type"] in ("table", "media", "parallel"))


def edit(caller: Caller, report: Report, now: datetime, title: str | None = None, text: str | None = None) -> None:
    """Change a report. If it is frozen, its panels keep their data, and new ones are frozen as they are now."""
    report.title = one_line(title or report.title)
    if text is not None:
        report.text = storable(text).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    blocks(report.text)
    actions.save(caller, report, gather(caller, report, snapshot_of(report)) if report.frozen_at else {}, now)


def set_frozen(caller: Caller, report: Report, is_frozen: bool, now: datetime) -> None:
    if is_frozen != bool(report.frozen_at):
        report.frozen_at = now if is_frozen else None
        actions.save(caller, report, gather(caller, report, {}) if is_frozen else {}, now)
