"""Records of media by step. A record holds small content itself, and names the attachments that hold the rest."""

import math
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from pooldeck.protocol import limits
from pooldeck.protocol.records import Malformed, load

HISTOGRAM, TEXT, TABLE, AUDIO, VIDEO, HTML = "histogram", "text", "table", "audio", "video", "html"
MATRIX, CURVES = "confusion_matrix", "curves"
# Images have no record, since their files carry their own name and step.
IMAGE = "image"
# This is the kind of a file that a record or a table's cell names.
ATTACHMENT = "media"
COLUMN_TYPES = ("number", "boolean", "text", "media")

TEXT_CHARS = 250_000
HISTOGRAM_BINS = 2048
CLASSES = 200
CURVE_POINTS = 500
TABLE_ROWS = 5_000_000
TABLE_COLUMNS = 1000
TABLE_BYTES = limits.GIB
TABLE_ATTACHMENTS = 10_000
CELL_CHARS = 100_000
HTML_BYTES = 50 * limits.MIB
CLIP_BYTES = 2 * limits.GIB
IMAGES_IN_LIST = 1000
RECORDS_PER_RUN = 5_000_000


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Malformed(problem)


@dataclass(frozen=True)
class Histogram:
    counts: List[float]
    # There is one more edge than counts. Bins of equal width give only the first and the last.
    edges: List[float]
    nonfinite: int = 0

    def __post_init__(self) -> None:
        counts, edges = self.counts, self.edges
        _require(0 < len(counts) <= HISTOGRAM_BINS, f"a histogram has 1 to {HISTOGRAM_BINS:,} bins")
        _require(len(edges) in (2, len(counts) + 1), "a histogram has one more edge than counts")
        _require(min(counts) >= 0 and sum(counts) < 1e300 and self.nonfinite >= 0, "a count is negative or too large")
        _require(edges == sorted(edges) and all(abs(edge) < 1e300 for edge in edges), "edges must rise, and be finite")

    def all_edges(self) -> List[float]:
        bins, low, high = len(self.counts), self.edges[0], self.edges[-1]
        return self.edges if len(self.edges) > 2 else [*(low + (high - low) / bins * at for at in range(bins)), high]

    @classmethod
    def of_bins(cls, counts: List[float], edges: List[float], nonfinite: int = 0) -> "Histogram":
        whole = cls([int(count) if float(count).is_integer() else count for count in counts], edges, nonfinite)
        width = (edges[-1] - edges[0]) / (len(edges) - 1)
        is_even = all(math.isclose(high - low, width, rel_tol=1e-4) for low, high in zip(edges, edges[1:]))
        return cls(whole.counts, [edges[0], edges[-1]], nonfinite) if is_even else whole


@dataclass(frozen=True)
class Text:
    text: str
    is_markdown: bool = False

    def __post_init__(self) -> None:
        _require(len(self.text) <= TEXT_CHARS, f"a text has up to {TEXT_CHARS:,} characters")


@dataclass(frozen=True)
class Clip:
    """Audio, a video or a page of HTML."""

    file: str
    caption: str = ""


@dataclass(frozen=True)
class Table:
    """Describes a table. `tables.py` defines its file."""

    file: str
    columns: List[str]
    types: List[str]
    row_count: int

    def __post_init__(self) -> None:
        _require(0 < len(self.columns) <= TABLE_COLUMNS, f"a table has 1 to {TABLE_COLUMNS:,} columns")
        _require(len(set(self.columns)) == len(self.columns) == len(self.types), "each column has a name of its own")
        _require(set(self.types).issubset(COLUMN_TYPES), "a column's type is unknown")


@dataclass(frozen=True)
class Matrix:
    classes: List[str]
    # There is a row for each true class, and in it a count for each predicted class.
    counts: List[List[int]]

    def __post_init__(self) -> None:
        _require(0 < len(self.classes) <= CLASSES, f"a confusion matrix has 1 to {CLASSES} classes")
        _require({len(self.counts), *map(len, self.counts)} == {len(self.classes)}, "a confusion matrix is square")
        _require(min(map(min, self.counts)) >= 0, "a count is negative")


@dataclass(frozen=True)
class Curve:
    label: str
    x: List[float]
    y: List[float]
    area: Optional[float] = None

    def __post_init__(self) -> None:
        _require(len(self.x) == len(self.y) <= CURVE_POINTS, f"a curve has up to {CURVE_POINTS} pairs of x and y")


@dataclass(frozen=True)
class Curves:
    x_label: str
    y_label: str
    curves: List[Curve]
    area_label: str = ""

    def __post_init__(self) -> None:
        _require(len(self.curves) <= CLASSES, f"there are up to {CLASSES} curves")


CONTENTS: Dict[str, Any] = {HISTOGRAM: Histogram, TEXT: Text, TABLE: Table, MATRIX: Matrix, CURVES: Curves}
CONTENTS.update(dict.fromkeys((AUDIO, VIDEO, HTML), Clip))


@dataclass(frozen=True)
class Record:
    name: str
    kind: str
    step: int
    time_ms: int
    content: Dict[str, Any] = field(default_factory=dict)


def read(given: Any) -> Record:
    """Validate a record that came from the network. Its content is then a dataclass."""
    record = load(Record, given)
    _require(record.kind in CONTENTS, f"it holds media of a kind that this server does not know ({record.kind[:40]!r})")
    _require(0 < len(record.name) <= limits.FILE_NAME_CHARS, "the name of some media is empty or too long")
    _require(0 <= record.time_ms <= limits.ELAPSED_SECONDS * 1000, "a time is out of range")
    return Record(record.name, record.kind, record.step, record.time_ms, load(CONTENTS[record.kind], record.content))
