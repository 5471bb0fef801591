"""Imports the runs in a `wandb` folder. The numbers are those of W&B's `wandb_internal.proto`."""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pooldeck.errors import PooldeckError
from pooldeck.importing.target import Target, files_in
from pooldeck.importing.wandb_sender import EVENTS, HISTORY, RunSender
from pooldeck.protocol.protobuf import Message, unpacked
from pooldeck.protocol.records import Malformed

_BLOCK_BYTES = 32768
_HEAD = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_HISTORY, _SUMMARY, _OUTPUT, _CONFIG, _STATS, _ARTIFACT, _RAW_OUTPUT, _RUN, _EXIT = 2, 3, 4, 5, 7, 8, 13, 17, 18


def find(top: Path) -> list[Path]:
    """A folder's name starts with its time, so a resumed run's parts come in order."""
    found = {
        path.resolve()
        for pattern in ("run-*.wandb", "*/run-*.wandb", "wandb/*/run-*.wandb")
        for path in top.glob(pattern)
    }
    return sorted(found, key=lambda path: path.parent.name.removeprefix("offline-"))


def _records(path: Path) -> Iterator[bytes | None]:
    """Yield each record, and None for each damaged stretch. Damage costs the rest of its block at most."""
    with path.open("rb") as file:
        parts: list[bytes] | None = None
        for number, block in enumerate(iter(lambda: file.read(_BLOCK_BYTES), b"")):
            # The file's own header takes the place of a chunk's.
            at = 0 if number else _HEAD.size
            while at + _HEAD.size <= len(block):
                checksum, size, kind = _HEAD.unpack_from(block, at)
                data, at = block[at + _HEAD.size : at + _HEAD.size + size], at + _HEAD.size + size
                if zlib.crc32(bytes([kind]) + data) != checksum:
                    parts = None
                    yield None
                    break
                parts = [data] if kind in (_WHOLE, _FIRST) else parts and [*parts, data]
                if parts and kind in (_WHOLE, _LAST):
                    yield b"".join(parts)
                    parts = None


def _value(item: Message, is_typed: bool) -> Any:
    """Newer clients give a history's values by their type."""
    if 16 in item or not is_typed:
        return json.loads(item.text(16) or "null")
    if 6 in item:
        return unpacked(item.raw(6), "d")[0]
    return (
        item.integer(5)
        if 5 in item
        else bool(item.integer(4))
        if 4 in item
        else json.loads(item.text(8))
        if 8 in item
        else item.text(7)
        if 7 in item
        else None
    )


def _update(values: dict[str, Any], items: list[Message], is_typed: bool = False) -> dict[str, Any]:
    for item in items:
        if 3 in item and not is_typed:
            continue
        inner, (*outer, name) = values, item.texts(2) or [item.text(1)]
        for key in outer:
            inner[key] = inner[key] if isinstance(inner.get(key), dict) else {}
            inner = inner[key]
        inner[name] = _value(item, is_typed)
    return values


def _time(stamp: Message) -> float:
    return stamp.integer(1) + stamp.integer(2) / 1e9


def import_all(target: Target, paths: list[Path], flow: str | None) -> None:
    for path in paths:
        with target.isolated("runs", path):
            _Import(target, path, flow).send()


class _Import:
    def __init__(self, target: Target, path: Path, flow: str | None) -> None:
        self._target, self._path, self._flow = target, path, flow
        self._sender: RunSender | None = None
        self._config: dict[str, Any] = {}
        self._summary: dict[str, Any] = {}
        self._open_lines = {True: "", False: ""}
        self._exit_code, self._started_at, self._last_at, self._next_step = 1, 0.0, 0.0, 0

    def send(self) -> None:
        for record in _records(self._path):
            try:
                if record is None:
                    raise Malformed("a record is damaged or cut short")
                self._take(Message(record))
            except (Malformed, ValueError, IndexError, OverflowError, RecursionError) as error:
                self._target.lose("damaged parts", f"{self._path}: {error}.")
        if self._sender is None:
            raise PooldeckError("it does not say which run it is.")
        for is_error, text in self._open_lines.items():
            if text:
                self._sender.add_output(is_error, self._last_at, text)
        self._sender.describe(self._config)
        self._sender.flush()
        for name, path in files_in(self._path.parent / "files").items():
            self._sender.add_file(name, path)
        self._sender.finish(self._summary, self._exit_code)

    def _take(self, record: Message) -> None:
        if _RUN in record:
            self._begin(record.child(_RUN))
        elif self._sender is None:
            return
        elif _HISTORY in record:
            history = record.child(_HISTORY)
            row = _update({}, history.children(1), is_typed=True)
            self._last_at = row.setdefault("_timestamp", self._started_at + history.integer(3) / 1000)
            row.setdefault("_runtime", self._last_at - self._started_at)
            self._next_step = (
                row.setdefault("_step", history.child(2).integer(1) if 2 in history else self._next_step) + 1
            )
            self._summary |= row
            self._sender.add_row(HISTORY, row)
        elif _SUMMARY in record or _CONFIG in record:
            _update(
                self._summary if _SUMMARY in record else self._config,
                record.child(_SUMMARY if _SUMMARY in record else _CONFIG).children(1),
            )
        elif _OUTPUT in record or _RAW_OUTPUT in record:
            self._output(self._sender, record.child(_OUTPUT if _OUTPUT in record else _RAW_OUTPUT))
        elif _STATS in record:
            stats = record.child(_STATS)
            row = {f"system.{item.text(1)}": _value(item, False) for item in stats.children(3)}
            self._sender.add_row(
                EVENTS, row | {"_timestamp": (at := _time(stats.child(2))), "_runtime": at - self._started_at}
            )
        elif _ARTIFACT in record:
            with self._target.isolated("artifacts", f"{self._path}, {record.child(_ARTIFACT).text(5)}"):
                self._artifact(self._sender, record.child(_ARTIFACT))
        elif _EXIT in record:
            self._exit_code = record.child(_EXIT).integer(1)
            self._summary["_wandb"] = {"runtime": record.child(_EXIT).integer(2)}

    def _begin(self, run: Message) -> None:
        _update(self._config, run.child(4).children(1))
        texts = {
            name: run.text(number) or None
            for name, number in (("groupName", 6), ("jobType", 7), ("displayName", 8), ("notes", 9))
        }
        described: dict[str, Any] = {**texts, "tags": [*run.texts(10), "imported"], "config": self._config}
        if self._sender:
            self._sender.describe(**described)
        else:
            self._started_at = self._last_at = _time(run.child(17))
            self._sender = RunSender(
                self._target, self._flow or run.text(3) or "uncategorized", run.text(1), **described
            )
            # This dates the run, even if it has no history.
            self._sender.add_row(EVENTS, {"_timestamp": self._started_at, "_runtime": 0})

    def _output(self, sender: RunSender, output: Message) -> None:
        is_error, self._last_at = not output.integer(1), _time(output.child(2)) or self._last_at
        *lines, rest = (self._open_lines[is_error] + output.text(3)).split("\n")
        self._open_lines[is_error] = rest[max(0, rest.rfind("\r", 0, -1)) :]
        for line in lines:
            sender.add_output(is_error, self._last_at, line)

    def _artifact(self, sender: RunSender, artifact: Message) -> None:
        entries, kind = artifact.child(12).children(4), artifact.text(4)
        files = {entry.text(1): Path(entry.text(6)) for entry in entries if not entry.text(3)}
        if missing := [name for name, path in files.items() if not path.is_file()]:
            # The run's own copy of a table takes its place.
            if kind == "run_table":
                return
            raise PooldeckError(f"W&B's client has removed its copy of {missing[0]}. Import it from W&B's server.")
        references = {
            entry.text(1): {"digest": entry.text(2), "ref": entry.text(3), "size": entry.integer(4)}
            for entry in entries
            if entry.text(3)
        }
        described = {
            "artifactCollectionName": artifact.text(5),
            "artifactTypeName": kind,
            "digest": artifact.text(6),
            "clientID": artifact.text(15),
        }
        described |= {"description": artifact.text(7), "metadata": artifact.text(8)}
        sender.add_artifact(
            {**described, "aliases": [{"alias": alias} for alias in artifact.texts(11)]}, files, references
        )
