"""Takes the lines that W&B's client streams: history, summary, console output and system metrics.

Each file's lines are numbered, so a repeated request adds nothing. A bad line is counted and skipped, since one refusal
would end the client's streaming for good.
"""

import contextlib
import json
import math
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from pooldeck.protocol import limits
from pooldeck.protocol.assembly import Assembly
from pooldeck.protocol.batch import STREAMS
from pooldeck.protocol.masking import Masker
from pooldeck_server.integrations.trackers import describing, endings, recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import field
from pooldeck_server.integrations.wandb import media
from pooldeck_server.integrations.wandb.calls import Json
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs.models import Run, Task
from pooldeck_server.tracking.series import selectors as series

SUMMARY_BYTES = limits.MIB
# The client redraws this many of the last lines of its console at most, as for nested progress bars.
HELD_LINES = 8
# A run whose records are older than its start here was offline, or its clock is behind.
_CLOCK_MARGIN_SECONDS = 5
_FILES = {
    "history": "wandb-history.jsonl",
    "events": "wandb-events.jsonl",
    "log": "output.log",
    "summary": "wandb-summary.json",
}
_CONSOLE = re.compile(r"(ERROR )?(\d{4}-\d\d-\d\dT[\d:.]{8,20})Z? (.*)", re.DOTALL)
_GPU = re.compile(r"system\.gpu\.(\d{1,3})\.(\w+)")
_GPU_READINGS = {
    "gpu": "utilization_percent",
    "memoryAllocatedBytes": "memory_used_bytes",
    "powerWatts": "power_watts",
    "temp": "temperature_celsius",
    "smClock": "clock_mhz",
}


def is_cancelled(client_run: ClientRun) -> bool:
    """On a pool, the task's own signal stops the script."""
    stopping = Task.objects.filter(latest_attempt=client_run.attempt_id or 0, cancel_requested=True)
    return not client_run.has_joined and recording.is_open(client_run) and stopping.exists()


def resume(caller: Caller, client_run: ClientRun, start: float) -> None:
    if client_run.attempt and client_run.attempt.silent and recording.is_open(client_run):
        at = client_run.attempt.known_until.timestamp()
        recording.end(client_run, at, 1, message="The script went silent, and was started again.")
    if not recording.is_open(client_run):
        recording.resume(caller, client_run, start)
        for name in ("is_dated", "is_offline"):
            client_run.state.pop(name, None)
    endings.note_heartbeat(client_run)


def _number(value: Any, default: float) -> float:
    return value if type(value) in (int, float) and 0 <= value < 1e11 else default


def _lines(body: Json, name: str) -> tuple[int, list[str]]:
    part = field(field(body, "files", dict, {}), _FILES[name], dict, {})
    return field(part, "offset", int, 0), [
        line if isinstance(line, str) else "" for line in field(part, "content", list, [])
    ]


def _object(line: str) -> Json | None:
    with contextlib.suppress(ValueError, RecursionError):
        return row if isinstance(row := json.loads(line), dict) else None
    return None


class Lines:
    """One request's lines, parsed before the transaction."""

    def __init__(self, body: Json) -> None:
        self.rows: dict[str, list[tuple[int, Json | None]]] = {}
        for name in ("history", "events"):
            offset, lines = _lines(body, name)
            self.rows[name] = list(enumerate(map(_object, lines), offset))
        offset, lines = _lines(body, "log")
        self.console = list(enumerate(map(_console_line, lines), offset))
        self.summary = _object("".join(_lines(body, "summary")[1][-1:]))
        self.exit_code = field(body, "exitcode", int, 0) if field(body, "complete", bool, False) else None


def _console_line(line: str) -> tuple[str, float, str]:
    stream, at, text = "stdout", time.time(), line
    if found := _CONSOLE.fullmatch(line):
        with contextlib.suppress(ValueError, OverflowError):
            at = datetime.fromisoformat(found[2]).replace(tzinfo=UTC).timestamp()
        stream, text = "stderr" if found[1] else "stdout", found[3]
    return stream, at, text.rstrip("\r\n").rpartition("\r")[2]


def take(caller: Caller, lines: Lines, client_run: ClientRun) -> bool:
    """Store what is new, and return whether the script should stop."""
    state, masker = client_run.state, describing.masker_for(client_run)
    rows = {name: list(_new_rows(state, name, given)) for name, given in lines.rows.items()}
    # On a pool, the task's own output and readings are recorded already.
    console = _new_console(state, lines.console) if not client_run.is_in_task else []
    times = [_number(row.get("_timestamp"), time.time()) for some in rows.values() for row in some if row]
    times += [at for _, (_, at, _) in console]
    if times and not recording.is_open(client_run):
        resume(caller, client_run, min(times))
    _date(client_run, rows, times)
    assembly = recording.assembly_for(client_run)
    _add_history(client_run, assembly, masker, rows["history"])
    if not client_run.has_joined:
        _add_readings(client_run, assembly, rows["events"])
    _add_console(state, assembly, masker, console, lines.exit_code is not None)
    recording.store(client_run, *assembly.take())
    if lines.summary is not None:
        set_summary(client_run, masker, lines.summary)
    if recording.is_open(client_run):
        endings.note_heartbeat(client_run)
        if lines.exit_code is not None:
            _end(client_run, lines.exit_code)
    client_run.save(update_fields=["state", "heard_at"])
    return is_cancelled(client_run)


def _new_rows(state: Json, name: str, given: list[tuple[int, Json | None]]) -> Iterator[Json | None]:
    """A script that reuses an id without resuming numbers its lines from 0 again, so a later time is new too."""
    counts, newest = state.setdefault("counts", {}), state.setdefault("newest", {})
    for index, row in given:
        at = _number(row.get("_timestamp"), 0) if row else 0
        if index >= counts.get(name, 0) or at > newest.get(name, 0):
            counts[name], newest[name] = index + 1, max(at, newest.get(name, 0))
            yield row


def _new_console(
    state: Json, given: list[tuple[int, tuple[str, float, str]]]
) -> list[tuple[int, tuple[str, float, str]]]:
    counts, newest = state.setdefault("counts", {}), state.setdefault("newest", {})
    if given and not state.get("held") and given[0][0] == 0 and given[0][1][1] > newest.get("log", math.inf):
        counts["log"] = 0
    new = [(index, line) for index, line in given if index >= counts.get("log", 0) - len(state.get("held", ()))]
    if new:
        newest["log"] = max(newest.get("log", 0), *(at for _, (_, at, _) in new))
    return new


def _date(client_run: ClientRun, rows: dict[str, list[Json | None]], times: list[float]) -> None:
    """Move the start back to where the first records say that it was."""
    state = client_run.state
    if not times or state.get("is_dated"):
        return
    state["is_dated"], start = True, min(times)
    assert client_run.attempt is not None
    if (
        first := next(filter(None, [*rows["history"], *rows["events"]]), None)
        if client_run.attempt.number == 1
        else None
    ):
        start = min(start, _number(first.get("_timestamp"), start) - _number(first.get("_runtime"), 0))
    if time.time() - limits.ELAPSED_SECONDS < start < client_run.attempt.origin.timestamp():
        state["is_offline"] = start < client_run.attempt.origin.timestamp() - _CLOCK_MARGIN_SECONDS
        recording.move_start(client_run, start)
    state["is_offline"] = state.get("is_offline") or max(times) < time.time() - endings.SILENT_AFTER.total_seconds()


def _flat(row: Json, prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Join nested names with dots, as W&B does."""
    for name, value in row.items():
        if not prefix and name in ("_step", "_timestamp", "_runtime", "_wandb"):
            continue
        if isinstance(value, dict) and "_type" not in value and depth < limits.NESTING:
            yield from _flat(value, f"{prefix}{name}.", depth + 1)
        else:
            yield f"{prefix}{name}", value


def _as_float(value: Any) -> float | None:
    if isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity"):
        with contextlib.suppress(OverflowError):
            return float(value)
    return None


def _add_history(client_run: ClientRun, assembly: Assembly, masker: Masker, rows: list[Json | None]) -> None:
    others = media.Collector(client_run, assembly, masker)
    for row in rows:
        if row is None or type(step := row.get("_step")) is not int or abs(step) > limits.INTEGER:
            assembly.drop()
            continue
        at = _number(row.get("_timestamp"), time.time())
        for name, value in _flat(row):
            if (number := _as_float(value)) is not None:
                assembly.point(name, step, at, number)
            elif value is not None:
                others.add(name, step, at, value)
        client_run.state["tail"] = {"_step": step, "_timestamp": at, "_runtime": _number(row.get("_runtime"), 0)}
    others.save()


def _add_readings(client_run: ClientRun, assembly: Assembly, rows: list[Json | None]) -> None:
    """W&B's CPU reading is a share of all cores, so it keeps a name of its own, as the others that Pooldeck lacks."""
    for row in filter(None, rows):
        at = _number(row.get("_timestamp"), time.time())
        for name, value in row.items():
            if not name.startswith("system.") or type(value) not in (int, float) or not abs(value) < 1e300:
                continue
            if (gpu := _GPU.fullmatch(name)) and gpu[2] in _GPU_READINGS:
                name = f"gpu/{gpu[1]}/{_GPU_READINGS[gpu[2]]}"
            elif name == "system.proc.memory.rssMB":
                name, value = "memory_used_bytes", value * limits.MIB
            assembly.point(name, assembly.time_ms(at) // 1000, at, value, is_reading=True)


def _add_console(
    state: Json, assembly: Assembly, masker: Masker, given: list[tuple[int, tuple[str, float, str]]], is_last: bool
) -> None:
    """The last lines may still be redrawn. They are shown as open lines until others have followed them."""
    count, held = state["counts"].get("log", 0), state.get("held", [])
    if not (given or (held and is_last)):
        return
    texts = masker.text("\n".join(text.replace("\n", " ") for _, (_, _, text) in given)).split("\n")
    by_index = dict(enumerate(held, count - len(held)))
    by_index |= {index: [stream, at, text] for (index, (stream, at, _)), text in zip(given, texts, strict=False)}
    lines = [by_index[index] for index in sorted(by_index)]
    cut = len(lines) if is_last else max(0, len(lines) - HELD_LINES)
    for line in lines[:cut]:
        assembly.lines(*line)
    state["counts"]["log"] = max(count, max(by_index) + 1)
    state["held"] = [[stream, at, text[-limits.LOG_LINE_CHARS :]] for stream, at, text in lines[cut:]]
    assembly.open_lines(
        {name: "\n".join(text for stream, _, text in state["held"] if stream == name) for name in STREAMS}
    )


def set_summary(client_run: ClientRun, masker: Masker, summary: Json) -> None:
    """Keep it as text, which may hold NaN."""
    if len(text := json.dumps(describing.masked(masker, summary))) <= SUMMARY_BYTES:
        client_run.state["summary"] = text


def store_summary(client_run: ClientRun) -> None:
    """Make metrics of the numbers that only the summary has, so that tables, filters and sweeps see them.

    A value that the script has set for a logged metric gets `summary/` in front.
    """
    run = Run.objects.get(pk=client_run.run_id)
    known, assembly = series.summaries([run])[run.pk], recording.assembly_for(client_run)
    step, at = recording.last_step(client_run), _last_time(client_run)
    for name, value in _flat(json.loads(client_run.state.get("summary", "{}"))):
        if (number := _as_float(value)) is None or _is_last(known, name, number):
            continue
        is_logged = name in known and name not in client_run.state.get("summary_names", ())
        if not _is_last(known, own := f"summary/{name}" if is_logged else name, number):
            assembly.point(own, step, at, number)
            client_run.state["summary_names"] = sorted({*client_run.state.get("summary_names", ()), own})
    recording.store(client_run, *assembly.take())


def _is_last(known: Json, name: str, number: float) -> bool:
    return name in known and (math.isnan(number) or float(known[name]["last"]) == number)


def _last_time(client_run: ClientRun) -> float:
    state, origin = client_run.state, recording.assembly_for(client_run).origin
    summary = json.loads(state.get("summary", "{}"))
    runtime = _number(summary["_wandb"].get("runtime") if isinstance(summary.get("_wandb"), dict) else 0, 0)
    is_first = client_run.attempt and client_run.attempt.number == 1
    return (
        max(origin + runtime * bool(is_first), *state.get("newest", {}).values(), 0)
        if state.get("is_offline")
        else time.time()
    )


def _end(client_run: ClientRun, exit_code: int) -> None:
    store_summary(client_run)
    # The client reports 255 after Ctrl-C.
    reason, message = (
        "cancelled" if exit_code == 255 else "exited",
        f"The script exited with {exit_code}." * bool(exit_code),
    )
    recording.end(client_run, _last_time(client_run), exit_code, reason, message)
