"""The values that `log` and a table's cells take besides numbers. Each is converted when it is logged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence


class Media:
    pass


@dataclass(eq=False)
class Histogram(Media):
    """An array, a tensor or a list of numbers, or the pair of counts and edges that `numpy.histogram` returns."""

    values: Any
    bins: int = 64


@dataclass(eq=False)
class Text(Media):
    text: Any
    markdown: bool = False


@dataclass(eq=False)
class Table(Media):
    """A DataFrame, dicts, a dict of columns, or rows with the names of their `columns`."""

    rows: Any
    columns: Sequence[str] | None = None


@dataclass(eq=False)
class Image(Media):
    """An array, a tensor, a PIL image, a figure or a file. Outside a table, it may be a list or a batch of them."""

    image: Any
    caption: str | Sequence[str] = ""


@dataclass(eq=False)
class Audio(Media):
    """A file, or samples with their rate. Floats range from -1 to 1."""

    audio: Any
    sample_rate: int | None = None
    caption: str = ""


@dataclass(eq=False)
class Video(Media):
    """A file, or frames that are each like an image."""

    video: Any
    fps: float = 10
    caption: str = ""


@dataclass(eq=False)
class Html(Media):
    """A page's text, its `Path`, or an object that has `to_html` or `_repr_html_`."""

    html: Any


@dataclass(eq=False)
class Classified(Media):
    # This names a function of `classification.py`.
    measure: str
    labels: Any
    predictions: Any
    classes: Sequence[str] | None


def as_media(value: Any) -> Media | None:
    """Return the media that a value plainly is. An array could be a histogram, an image or a sound, so it is none."""
    if isinstance(value, Media):
        return value
    if isinstance(value, str):
        return Text(value)
    kind = type(value)
    if hasattr(kind, "savefig") or hasattr(kind, "getbands"):
        return Image(value)
    if hasattr(kind, "itertuples") or hasattr(kind, "iter_rows"):
        return Table(value)
    if kind in (list, tuple) and value and all(isinstance(one, Image) or hasattr(one, "getbands") for one in value):
        return Image(value)
    return None
