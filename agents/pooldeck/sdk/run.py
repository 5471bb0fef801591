from __future__ import annotations

import html
import itertools
import os
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

from pooldeck.delivery.outbox.files import Label
from pooldeck.delivery.outbox.layout import now_us
from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, registry
from pooldeck.protocol.batch import Ended
from pooldeck.sdk import exits, values
from pooldeck.sdk.media import kinds
from pooldeck.sdk.notices import never_raises, report
from pooldeck.sdk.open_runs import OpenRun
from pooldeck.sdk.session import Session
from pooldeck.sdk.steps import Step


class Run:
    """A run, as `pooldeck.init` returns it. Logging never raises, and never waits for the server.

    A run may be shared by threads, inherited by forked workers and pickled for spawned ones.
    """

    def __init__(self, id: str, url: str | None, session: Session | None, open_run: OpenRun | None = None) -> None:
        self.id = id
        self._project = ""
        self.url = url
        # This is None if the run could not be recorded anywhere, in which case `init` has printed a warning.
        self._session = session
        self._open_run = open_run
        if open_run:
            open_run.follow(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.id, self.url, self._session), {"_project": self._project}

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers and media. Nested dicts give names with slashes. Without a step, it takes the next one."""
        try:
            if self._session:
                self._session.log(metrics, step)
        except Exception as error:
            report("`log`", error)

    @never_raises
    def update(
        self,
        params: Any = None,
        *,
        tags: Iterable[str] | str | None = None,
        notes: str | None = None,
        name: str | None = None,
    ) -> None:
        """Add parameters and tags, or replace the notes or the name."""
        given: dict[str, tuple[Any, Callable[[Any], Any]]] = {
            "params": (params, values.params_of),
            "tags": (tags, values.tags_of),
            "notes": (notes, values.notes_of),
            "name": (name, values.title_of),
        }
        description = {}
        for key, (value, convert) in given.items():
            try:
                if value is not None:
                    description[key] = convert(value)
            except Exception as error:
                report(f"Reading the {key}", error)
        if self._session and description:
            self._session.describe(**description)

    def log_image(self, name: str, image: Any, step: int | None = None, caption: str | Sequence[str] = "") -> None:
        """Record an array, a tensor, a PIL image, a Matplotlib figure or an image file, or a list or batch of them.

        Like all media, it goes to the last step that was logged, unless a step is given.
        """
        self._log_media(name, kinds.Image(image, caption), step)

    def log_histogram(self, name: str, values: Any, step: int | None = None, bins: int = 64) -> None:
        """Record how the values of an array, a tensor or a list are distributed."""
        self._log_media(name, kinds.Histogram(values, bins), step)

    def log_text(self, name: str, text: Any, step: int | None = None, markdown: bool = False) -> None:
        self._log_media(name, kinds.Text(text, markdown), step)

    def log_table(
        self, name: str, rows_or_frame: Any, step: int | None = None, columns: Sequence[str] | None = None
    ) -> None:
        """Record a DataFrame, dicts, a dict of columns, or rows with the names of their `columns`."""
        self._log_media(name, kinds.Table(rows_or_frame, columns), step)

    def log_audio(
        self, name: str, audio: Any, step: int | None = None, sample_rate: int | None = None, caption: str = ""
    ) -> None:
        """Record an audio file, or samples with their rate."""
        self._log_media(name, kinds.Audio(audio, sample_rate, caption), step)

    def log_video(self, name: str, video: Any, step: int | None = None, fps: float = 10, caption: str = "") -> None:
        """Record a video file, or frames that are each like an image."""
        self._log_media(name, kinds.Video(video, fps, caption), step)

    def log_html(self, name: str, html: Any, step: int | None = None) -> None:
        """Record a page, which is shown in a sandbox without network access."""
        self._log_media(name, kinds.Html(html), step)

    def log_confusion_matrix(
        self, name: str, labels: Any, predictions: Any, step: int | None = None, classes: Sequence[str] | None = None
    ) -> None:
        """Record how often each class was taken for each other. A prediction is a label, or a row of scores."""
        self._log_media(name, kinds.Classified("confusion_matrix", labels, predictions, classes), step)

    def log_pr_curve(
        self, name: str, labels: Any, scores: Any, step: int | None = None, classes: Sequence[str] | None = None
    ) -> None:
        """Record precision against recall. An item has the positive class's score, or one score for each class."""
        self._log_media(name, kinds.Classified("pr_curves", labels, scores, classes), step)

    def log_roc_curve(
        self, name: str, labels: Any, scores: Any, step: int | None = None, classes: Sequence[str] | None = None
    ) -> None:
        """Record the ROC curve. The arguments are those of `log_pr_curve`."""
        self._log_media(name, kinds.Classified("roc_curves", labels, scores, classes), step)

    @never_raises
    def _log_media(self, name: str, value: kinds.Media, step: Any) -> None:
        if self._session:
            given = None if step is None else values.step_of(step)
            self._session.log_media(str(name), value, None if given is None else Step(given))

    @never_raises
    def watch(self, model: Any, every: int = 100, weights: bool = True, gradients: bool = True) -> None:
        """Record histograms and norms of a torch model's trained parameters, once in `every` steps of its optimizer."""
        from pooldeck.sdk.media.watching import Watcher

        if self._session and not self._session.rank:
            Watcher(self._session, model, every, ["weights"] * weights + ["gradients"] * gradients)

    @never_raises
    def log_file(self, path: str | os.PathLike[str], name: str | None = None, step: int | None = None) -> None:
        """Record a file or a folder as it is now. It replaces an earlier copy of the same file at the same step."""
        source = Path(path).expanduser()
        if not (source.is_file() or source.is_dir()):
            raise PooldeckError(f"There is no file or folder {source.absolute()}, so it is not logged.")
        inside = (file for file in source.rglob("*") if file.is_file())
        found = list(itertools.islice(inside, limits.FILES_IN_FOLDER + 1)) if source.is_dir() else [source]
        if len(found) > limits.FILES_IN_FOLDER:
            raise PooldeckError(f"{source} holds over {limits.FILES_IN_FOLDER:,} files. Log an archive of it instead.")
        whole = Path(os.path.normpath(source.absolute()))
        at = None if step is None else values.step_of(step)
        if session := self._session:
            start = session.start_folder if session.start_folder in whole.parents else whole.anchor
            # An explicit name identifies the file, whatever path it comes from.
            tops = (Path(name or whole.name), Path(name) if name else whole.relative_to(start))
            for file in sorted(found):
                short, full = ((top / file.relative_to(source)).as_posix() for top in tops)
                never_raises(session.stage)(Label(short, "file", now_us(), at, full_name=full), file)

    def log_model(self, path: str | os.PathLike[str], name: str, aliases: Iterable[str] | str = ()) -> None:
        """Add a file or a folder to the registry, as the model's next version."""
        self._log_version(registry.MODEL, path, name, aliases)

    def log_dataset(self, path_or_uri: str | os.PathLike[str], name: str, aliases: Iterable[str] | str = ()) -> None:
        """Add a data set's version. A path is copied. Of file:// and s3://, only the checksums are stored."""
        self._log_version(registry.DATASET, path_or_uri, name, aliases)

    @never_raises
    def _log_version(self, kind: str, source: Any, name: str, aliases: Iterable[str] | str) -> None:
        from pooldeck.sdk import registering

        # Every rank runs the same line, and one version is meant.
        if self._session and not self._session.rank:
            registering.log(self._session, kind, source, name, aliases)

    def use_model(self, reference: str) -> Path:
        """Return the local path of `name@alias` or `name:3`. This waits, and raises PooldeckError if it fails."""
        return self._use(registry.MODEL, reference)

    def use_dataset(self, reference: str) -> Path:
        """Do for a data set what `use_model` does."""
        return self._use(registry.DATASET, reference)

    def _use(self, kind: str, reference: str) -> Path:
        from pooldeck.sdk import registering

        return registering.use(self._session, self.id, self._project, kind, reference)

    @never_raises
    def finish(self, exit_code: int = 0) -> None:
        """End the run, and wait while its remaining records are sent. It is failed unless `exit_code` is 0."""
        self._finish(exits.end_for_code(exit_code))

    def _finish(self, ended: Ended) -> None:
        if self._session:
            try:
                (self._open_run.finish if self._open_run else self._session.end)(ended)
            finally:
                self._session.wait()

    def __enter__(self) -> Run:
        if self._open_run:
            self._open_run.is_in_block = True
        return self

    @never_raises
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._finish(exits.end_for_exception(error))

    def __repr__(self) -> str:
        return f"<pooldeck.Run {self.url or self.id}>"

    def _repr_html_(self) -> str | None:
        return self.url and f'Pooldeck run <a href="{html.escape(self.url)}" target="_blank">{self.id}</a>'

    @never_raises
    def _ipython_display_(self) -> None:
        from pooldeck.sdk import notebooks

        session = self._session
        notebooks.show(self.id, self._repr_html_() or self.id, lambda: not session or session.is_over)


class Guest(Run):
    """What `init` returns for a run that this process already has open. It logs to that run, but cannot end it."""

    def __init__(self, host: Run) -> None:
        super().__init__(host.id, host.url, host._session)
        self._host, self._project = host, host._project

    def _finish(self, ended: Ended) -> None:
        pass
