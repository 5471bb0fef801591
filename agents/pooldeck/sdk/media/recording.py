"""Writes media to a session's outbox."""

from __future__ import annotations

import itertools
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pooldeck.delivery.outbox.files import Label
from pooldeck.delivery.outbox.layout import now_us
from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, media, tables
from pooldeck.protocol.records import Malformed, storable
from pooldeck.sdk import secrets
from pooldeck.sdk.media import classification, clips, histograms, images, kinds, table_rows
from pooldeck.sdk.notices import warn_once
from pooldeck.sdk.steps import Step

if TYPE_CHECKING:
    from pooldeck.sdk.session import Session


def record(session: Session, name: str, value: kinds.Media, step: Step | None) -> None:
    """Record a value at `step`, or else at the latest step at which its name has nothing yet."""
    session.check_open()
    if isinstance(value, kinds.Image):
        _record_images(session, name, value, step)
        return
    try:
        kind, content = _content_of(session, name, value)
    except Malformed as error:
        raise PooldeckError(f"{name[:80]!r} is left out: {error}.") from None
    session.add_media(name, kind, content, step)


def _content_of(session: Session, name: str, value: kinds.Media) -> tuple[str, Any]:
    if isinstance(value, kinds.Histogram):
        return media.HISTOGRAM, histograms.of(value.values, value.bins)
    if isinstance(value, kinds.Text):
        text = value.text.decode(errors="replace") if isinstance(value.text, bytes) else str(value.text)
        return media.TEXT, media.Text(_cleaned(text, media.TEXT_CHARS, name), bool(value.markdown))
    if isinstance(value, kinds.Table):
        return media.TABLE, _table(session, name, value)
    if isinstance(value, kinds.Classified):
        classes = None if value.classes is None else list(value.classes)
        content = getattr(classification, value.measure)(value.labels, value.predictions, classes)
        return (media.MATRIX if isinstance(content, media.Matrix) else media.CURVES), content
    kind, file = _attach(session, value)
    return kind, media.Clip(file, _cleaned(str(getattr(value, "caption", "")), limits.CAPTION_CHARS, name))


def _cleaned(text: str, most: int, name: str) -> str:
    # Only known secrets are masked. Text such as "token: cat" is ordinary data here.
    masked = storable(secrets.masker.code(text))
    if len(masked) > most:
        warn_once(f"Text in {name[:80]!r} is cut to {most:,} characters. Use `log_file` for more.")
    return masked[:most]


def _record_images(session: Session, name: str, value: kinds.Image, step: Step | None) -> None:
    is_batch = images.is_batch(value.image)
    given = value.image if is_batch else [value.image]
    if len(given) > media.IMAGES_IN_LIST:
        warn_once(f"Only the first {media.IMAGES_IN_LIST:,} images of {name[:80]!r} are logged.")
    has_many = isinstance(value.caption, (list, tuple))
    captions = itertools.chain(value.caption if has_many else (), itertools.repeat("" if has_many else value.caption))
    free_name, at = session.media_steps.place_image(name, step, session.latest_step)
    for index, image, caption in zip(range(media.IMAGES_IN_LIST), given, captions):
        if isinstance(image, kinds.Image):
            image, caption = image.image, image.caption
        own_name = f"{free_name}/{index}" if is_batch else free_name
        words = _cleaned(str(caption), limits.CAPTION_CHARS, name)
        if images.is_batch(image):
            _record_images(session, own_name, kinds.Image(image, words), at)
        else:
            label = Label(own_name, media.IMAGE, now_us(), at.number, at.is_counted, words, at.floor)
            session.stage(label, images.content_of(image))


def _new_name(suffix: str) -> str:
    return os.urandom(12).hex() + suffix


def _attach(session: Session, value: kinds.Media) -> tables.Attached:
    kind, content, suffix = clips.file_of(value)
    file = _new_name(suffix)
    session.stage(Label(file, media.ATTACHMENT, now_us()), content)
    return tables.Attached(kind, file)


def _table(session: Session, name: str, table: kinds.Table) -> media.Table:
    attached = itertools.count(1)

    def convert(cell: Any) -> Any:
        if isinstance(cell, str) or not (value := kinds.as_media(cell)):
            return table_rows.plain(cell)
        if isinstance(value, kinds.Text):
            return str(value.text)
        try:
            if next(attached) > media.TABLE_ATTACHMENTS:
                raise PooldeckError(f"A table holds up to {media.TABLE_ATTACHMENTS:,} images and clips.")
            return _attach(session, value)
        except (PooldeckError, OSError) as error:
            warn_once(f"Some cells of {name[:80]!r} are left empty. {error}", about=f"cells {name[:80]}")
            return None

    columns, rows = table_rows.columns_and_rows(table.rows, table.columns)
    writer = tables.Writer(list(map(str, columns)), convert, lambda text: _cleaned(text, media.CELL_CHARS, name))
    with tempfile.TemporaryDirectory(dir=session.writer.folder) as scratch:
        path = Path(scratch, _new_name(".jsonl"))
        with path.open("wb") as file:
            content = writer.write(rows, file, path.name)
        session.stage(Label(path.name, media.ATTACHMENT, now_us()), path, is_final=True)
    if writer.is_cut:
        limit = f"{media.TABLE_ROWS:,} rows and {media.TABLE_BYTES // limits.GIB} GB"
        warn_once(f"The table {name[:80]!r} is cut after {content.row_count:,} rows: a table holds up to {limit}.")
    return content
