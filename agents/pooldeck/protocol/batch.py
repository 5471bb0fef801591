"""A batch of one attempt's records: a JSON header, then packed little-endian arrays.

Times are milliseconds since the attempt started, on the monotonic clock, so that a node's
wrong or jumping wall clock cannot bend them.
"""

import dataclasses
import functools
import json
import struct
from array import array
from dataclasses import dataclass, field
from typing import Any, Dict, List, MutableMapping, Optional, Tuple

from pooldeck.protocol import VERSION, limits
from pooldeck.protocol.columns import Column as Column
from pooldeck.protocol.columns import SinglePoints
from pooldeck.protocol.ranked import name_and_rank
from pooldeck.protocol.records import Facts, Malformed, load, parse_object, storable

STREAMS = ("stdout", "stderr")

_ENVELOPE = struct.Struct("<4s16sQQ")
_MAGIC = b"PDKB"
_HEADER_LENGTH = struct.Struct("<I")
_POINT_BYTES = 24
_ROW_BYTES = 18
# A running task sends the same header again and again, so those up to this size are checked only once.
_CACHED_HEADER_BYTES, _CACHED_HEADERS = 8192, 256
# Removing one of many `SinglePoints` would be slow.
_SINGLE_POINTS = 500


@dataclass(frozen=True)
class Envelope:
    """Says which attempt a batch belongs to. It is outside the body, so that a broken body can still be answered."""

    attempt: str
    seq: int
    # The seq sent just before on this connection, or 0 if the sender has no earlier batch.
    previous: int

    def wrap(self, body: bytes) -> bytes:
        return _ENVELOPE.pack(_MAGIC, bytes.fromhex(self.attempt.replace("-", "")), self.seq, self.previous) + body


def unwrap(message: bytes) -> Tuple[Envelope, bytes]:
    if len(message) < _ENVELOPE.size or not message.startswith(_MAGIC):
        raise Malformed("the batch has no envelope")
    _, attempt, seq, previous = _ENVELOPE.unpack_from(message)
    if not previous < seq <= limits.INTEGER:
        raise Malformed("the batch's number is out of range")
    # The UUID is formatted by hand, because importing uuid would delay the start of every supervisor.
    groups = (attempt[:4], attempt[4:6], attempt[6:8], attempt[8:10], attempt[10:])
    return Envelope("-".join(group.hex() for group in groups), seq, previous), message[_ENVELOPE.size :]


@dataclass(frozen=True)
class Started:
    wall_time: float
    work_dir: str = ""
    account: str = ""
    master_port: int = 0
    output_path: str = ""
    # Whether the output folder is shared. Rank 0 looks for the last attempt's log, and others for rank 0's marker.
    found_output: Optional[bool] = None
    # Why the output folder could not be made.
    output_error: str = ""


@dataclass(frozen=True)
class Ended:
    reason: str
    elapsed_seconds: float = 0.0
    exit_code: Optional[int] = None
    signal: str = ""
    message: str = ""
    stderr_tail: str = ""
    # How many of the task's files and child runs the node will deliver later.
    undelivered: int = 0


def is_success(ended: Ended) -> bool:
    return ended.reason == "exited" and ended.exit_code == 0


@dataclass
class Rows:
    """Metrics as they were logged: each row has a step, a time and some named values.

    With thousands of names, a column for each would cost far more than its few points.
    """

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    times_ms: "array[int]" = field(default_factory=lambda: array("q"))
    # How many values each row has.
    widths: "array[int]" = field(default_factory=lambda: array("H"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    # Each value's name in UTF-8, with NUL between.
    joined_names: bytes = b""

    def append(self, step: int, time_ms: int, values: "array[float]") -> None:
        self.steps.append(step)
        self.times_ms.append(time_ms)
        self.widths.append(len(values))
        self.values.extend(values)

    @functools.cached_property
    def names(self) -> List[str]:
        return self.joined_names.decode(errors="replace").split("\0")


@dataclass
class Lines:
    times_ms: "array[int]" = field(default_factory=lambda: array("q"))
    streams: bytearray = field(default_factory=bytearray)
    texts: List[str] = field(default_factory=list)


@dataclass
class Batch:
    metrics: Dict[str, Column] = field(default_factory=dict)
    readings: MutableMapping[str, Column] = field(default_factory=dict)
    lines: Lines = field(default_factory=Lines)
    # For each stream, the text after the last newline, such as a progress bar. It replaces the previous text.
    open_lines: Dict[str, str] = field(default_factory=dict)
    facts: Facts = field(default_factory=dict)
    # Each is parsed separately as a `tracking.Description`, so that a bad one loses no other record.
    descriptions: List[Dict[str, Any]] = field(default_factory=list)
    dropped: int = 0
    started: Optional[Started] = None
    ended: Optional[Ended] = None
    # The task's processes have exited, so its GPUs are free. `ended` follows once its files are stored.
    released: bool = False
    # Base64 payloads of outbox records of an unknown kind. The server keeps them until it can read them.
    unknown: List[str] = field(default_factory=list)
    # The attempt's start, on the clock that the `unknown` records use.
    origin_us: int = 0
    # The header keys that `decode` did not know. This field is never sent.
    unknown_keys: List[str] = field(default_factory=list)
    # These metrics follow those in `metrics`.
    rows: Optional[Rows] = None
    # Each is parsed separately as a `media.Record`.
    media: List[Dict[str, Any]] = field(default_factory=list)

    @property
    def has_points(self) -> bool:
        return bool(self.metrics or self.readings or self.rows)

    def reading_points(self) -> List[Column]:
        """Return all the readings' points in order, in as few columns as they are held in."""
        return [self.readings.points] if isinstance(self.readings, SinglePoints) else list(self.readings.values())

    def record_count(self) -> int:
        points = sum(len(column.values) for column in (*self.metrics.values(), *self.reading_points()))
        points += len(self.rows.values) if self.rows else 0
        return len(self.lines.texts) + len(self.descriptions) + len(self.unknown) + len(self.media) + points


@dataclass(frozen=True)
class _RowSizes:
    count: int
    name_bytes: int


@dataclass(frozen=True)
class _Header:
    version: int
    metrics: Dict[str, int] = field(default_factory=dict)
    readings: Dict[str, int] = field(default_factory=dict)
    lines: int = 0
    open_lines: Dict[str, str] = field(default_factory=dict)
    facts: Facts = field(default_factory=dict)
    descriptions: List[Dict[str, Any]] = field(default_factory=list)
    dropped: int = 0
    started: Optional[Started] = None
    ended: Optional[Ended] = None
    released: bool = False
    # The type is Any, because a payload may exceed the limit that `load` puts on strings.
    unknown: List[Any] = field(default_factory=list)
    origin_us: int = 0
    rows: Optional[_RowSizes] = None
    media: List[Dict[str, Any]] = field(default_factory=list)


_HEADER_KEYS = frozenset(one.name for one in dataclasses.fields(_Header))
# For these fields of a batch, the header has only the lengths of their arrays. It has the others as they are.
ARRAY_FIELDS = ("metrics", "readings", "rows", "lines")
_PLAIN_FIELDS = [one.name for one in dataclasses.fields(Batch) if one.name in _HEADER_KEYS.difference(ARRAY_FIELDS)]


def encode(batch: Batch) -> bytes:
    rows = batch.rows
    header = _Header(
        VERSION,
        {name: len(column.values) for name, column in batch.metrics.items()},
        {name: len(column.values) for name, column in batch.readings.items()},
        len(batch.lines.texts),
        rows=_RowSizes(len(rows.steps), len(rows.joined_names)) if rows else None,
        **{name: getattr(batch, name) for name in _PLAIN_FIELDS},
    )
    present = {key: value for key, value in vars(header).items() if value}
    parts = [body_of(present)]
    for column in (*batch.metrics.values(), *batch.readings.values()):
        parts += [column.steps.tobytes(), column.times_ms.tobytes(), column.values.tobytes()]
    if rows:
        parts += [one.tobytes() for one in (rows.steps, rows.times_ms, rows.widths, rows.values)] + [rows.joined_names]
    lines = batch.lines
    parts += [lines.times_ms.tobytes(), bytes(lines.streams), "\n".join(lines.texts).encode()]
    return b"".join(parts)


def decode(body: bytes) -> Batch:
    """Decode and validate a body that came from the network."""
    if len(body) > limits.BATCH_BYTES:
        raise Malformed(f"the batch is larger than {limits.BATCH_BYTES // limits.MIB} MB")
    text, arrays = _split(body)
    layout = _cached_layout(text) if len(text) <= _CACHED_HEADER_BYTES else _layout(text)
    header = layout.header
    if len(text) <= _CACHED_HEADER_BYTES and (header.descriptions or header.unknown):
        # The caller may change what is inside these, so it gets its own.
        header = _layout(text).header
    if layout.array_bytes > len(arrays):
        raise Malformed("the batch is shorter than its header says")
    metrics, arrays = _take_columns(header.metrics, arrays)
    readings: MutableMapping[str, Column]
    if layout.single_readings:
        readings, arrays = _take_single_points(layout.single_readings, arrays)
    else:
        readings, arrays = _take_columns(header.readings, arrays)
    rows, arrays = _take_rows(header.rows, arrays) if header.rows else (None, arrays)
    lines = _take_lines(header.lines, arrays)
    _check_range(lines.times_ms, 0, limits.ELAPSED_SECONDS * 1000, "time")
    plain = {name: getattr(header, name) for name in _PLAIN_FIELDS}
    plain.update((name, plain[name].copy()) for name in ("open_lines", "facts", "descriptions", "unknown", "media"))
    return Batch(metrics, readings, lines, **plain, unknown_keys=list(layout.unknown_keys), rows=rows)


@dataclass(frozen=True)
class _Layout:
    header: _Header
    unknown_keys: List[str]
    # The columns and lines need at least this much.
    array_bytes: int
    # This has each reading's place, if there is one point of each.
    single_readings: Dict[str, int]


def _layout(text: bytes) -> _Layout:
    given = parse_object(text)
    header = load(_Header, given)
    _check_header(header)
    reading_count = sum(header.readings.values())
    array_bytes = (sum(header.metrics.values()) + reading_count) * _POINT_BYTES + header.lines * 9
    is_single = reading_count == len(header.readings) <= _SINGLE_POINTS
    places = {name: place for place, name in enumerate(header.readings)} if is_single else {}
    return _Layout(header, [key for key in given if key not in _HEADER_KEYS], array_bytes, places)


_cached_layout = functools.lru_cache(_CACHED_HEADERS)(_layout)


def split_header(body: bytes) -> Tuple[Dict[str, Any], memoryview]:
    """Return the unvalidated header, whatever its version, and the bytes that follow it."""
    text, arrays = _split(body)
    return parse_object(text), arrays


def _split(body: bytes) -> Tuple[bytes, memoryview]:
    start = _HEADER_LENGTH.size
    end = start + int.from_bytes(body[:start], "little")
    if end > len(body):
        raise Malformed("the batch ends inside its header")
    return bytes(body[start:end]), memoryview(body)[end:]


def body_of(header: Dict[str, Any]) -> bytes:
    """Build a body that consists only of this header."""
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False, default=dataclasses.asdict)
    head = text.encode(errors="surrogatepass")
    return _HEADER_LENGTH.pack(len(head)) + head


def _check_header(header: _Header) -> None:
    if not 1 <= header.version <= VERSION:
        raise Malformed(f"the batch has version {header.version}; this server reads up to {VERSION}")
    series = [*header.metrics.items(), *header.readings.items()]
    too_long = (name for name, _ in series if len(name) > limits.METRIC_NAME_CHARS)
    if not all(name for name, _ in series) or any(_is_too_long(name, header) for name in too_long):
        raise Malformed(f"a series name is empty or longer than {limits.METRIC_NAME_CHARS} characters")
    if any(count < 1 for _, count in series) or header.lines < 0 or header.dropped < 0:
        raise Malformed("a count is out of range")
    if any(name not in STREAMS or len(text) > limits.LOG_LINE_CHARS for name, text in header.open_lines.items()):
        raise Malformed("an open line is too long or on an unknown stream")
    if len(json.dumps(header.facts)) > limits.FACTS_BYTES:
        raise Malformed(f"the facts are larger than {limits.FACTS_BYTES} bytes")
    if header.ended and not 0 <= header.ended.elapsed_seconds <= limits.ELAPSED_SECONDS:
        raise Malformed("the attempt's duration is out of range")


def _is_too_long(name: str, header: _Header) -> bool:
    """Return whether a long name is over the limit even without a metric's rank suffix."""
    return name in header.readings or len(name_and_rank(name)[0]) > limits.METRIC_NAME_CHARS


def _check_range(numbers: "array[int]", lowest: int, highest: int, what: str) -> None:
    if numbers and not (lowest <= min(numbers) and max(numbers) <= highest):
        raise Malformed(f"a {what} is out of range")


def _take_columns(counts: Dict[str, int], arrays: memoryview) -> Tuple[Dict[str, Column], memoryview]:
    length = sum(counts.values()) * _POINT_BYTES
    # Slicing these arrays is much cheaper than converting each of a GPU node's many short columns.
    integers, floats = array("q"), array("d")
    integers.frombytes(arrays[:length])
    floats.frombytes(arrays[:length])
    columns, start, axes = {}, 0, None
    for name, count in counts.items():
        values_start = start + 2 * count
        # Metrics that are logged together have the same steps and times, which are then checked once, and shared.
        if axes != (axes := integers[start:values_start]):
            steps, times_ms = axes[:count], axes[count:]
            _check_range(steps, -limits.INTEGER, limits.INTEGER, "step")
            _check_range(times_ms, 0, limits.ELAPSED_SECONDS * 1000, "time")
        start = values_start + count
        columns[name] = Column(steps, times_ms, floats[values_start:start])
    return columns, arrays[length:]


def _take_single_points(places: Dict[str, int], arrays: memoryview) -> Tuple[SinglePoints, memoryview]:
    length = len(places) * _POINT_BYTES
    integers, floats = array("q"), array("d")
    integers.frombytes(arrays[:length])
    floats.frombytes(arrays[:length])
    points = Column(integers[0::3], integers[1::3], floats[2::3])
    _check_range(points.steps, -limits.INTEGER, limits.INTEGER, "step")
    _check_range(points.times_ms, 0, limits.ELAPSED_SECONDS * 1000, "time")
    return SinglePoints(places, points), arrays[length:]


def _take_rows(sizes: _RowSizes, arrays: memoryview) -> Tuple[Rows, memoryview]:
    rows, count = Rows(), sizes.count
    if count < 1 or sizes.name_bytes < 1 or count * _ROW_BYTES > len(arrays):
        raise Malformed("a count is out of range")
    rows.steps.frombytes(arrays[: count * 8])
    rows.times_ms.frombytes(arrays[count * 8 : count * 16])
    rows.widths.frombytes(arrays[count * 16 : count * _ROW_BYTES])
    names_start = count * _ROW_BYTES + 8 * sum(rows.widths)
    if (end := names_start + sizes.name_bytes) > len(arrays):
        raise Malformed("the batch is shorter than its header says")
    rows.values.frombytes(arrays[count * _ROW_BYTES : names_start])
    rows.joined_names = bytes(arrays[names_start:end])
    _check_range(rows.steps, -limits.INTEGER, limits.INTEGER, "step")
    _check_range(rows.times_ms, 0, limits.ELAPSED_SECONDS * 1000, "time")
    if not min(rows.widths) or len(rows.names) != len(rows.values):
        raise Malformed("the rows' names do not match their values")
    longest = max(map(len, rows.names))
    if longest > limits.METRIC_NAME_CHARS:
        longest = max(len(name_and_rank(name)[0]) for name in rows.names)
    if not all(rows.names) or longest > limits.METRIC_NAME_CHARS:
        raise Malformed(f"a series name is empty or longer than {limits.METRIC_NAME_CHARS} characters")
    return rows, arrays[end:]


def _take_lines(count: int, arrays: memoryview) -> Lines:
    if count * 9 > len(arrays):
        raise Malformed("the batch is shorter than its header says")
    lines = Lines(streams=bytearray(arrays[count * 8 : count * 9]))
    lines.times_ms.frombytes(arrays[: count * 8])
    text = storable(str(arrays[count * 9 :], "utf-8", "replace"))
    lines.texts = text.split("\n") if count or text else []
    if len(lines.texts) != count or max(lines.streams, default=0) >= len(STREAMS):
        raise Malformed("the log lines do not match the header")
    if max(map(len, lines.texts), default=0) > limits.LOG_LINE_CHARS:
        raise Malformed(f"a log line is longer than {limits.LOG_LINE_CHARS} characters")
    return lines
