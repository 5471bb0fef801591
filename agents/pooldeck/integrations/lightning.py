"""The Lightning logger, for `lightning` and `pytorch_lightning`. Use it as `Trainer(logger=PooldeckLogger())`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from pooldeck.integrations.loop_run import LoopRun
from pooldeck.sdk.notices import never_raises
from pooldeck.sdk.run import Run

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.utilities import rank_zero_only
else:
    # The two packages do not know each other's classes, so take the one that the script uses.
    _is_old = "lightning" not in sys.modules and (
        "pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")
    )
    _package = "pytorch_lightning" if _is_old else "lightning.pytorch"
    Logger = importlib.import_module(f"{_package}.loggers").Logger
    rank_zero_only = importlib.import_module(f"{_package}.utilities").rank_zero_only


class PooldeckLogger(Logger):
    """Logs a Trainer's run. It takes the arguments of `pooldeck.init`. As usual in Lightning, only rank 0 logs.

    With `checkpoints=True`, each file that a ModelCheckpoint saves is stored with the run.
    """

    def __init__(self, flow: str | None = None, *, checkpoints: bool = False, **options: Any) -> None:
        super().__init__()
        self._stores_checkpoints = checkpoints
        self._stored: dict[str, int] = {}
        self._flow = flow
        # The id is made now, so that it stays the same after `ddp_spawn` copies the logger, and for `test` after `fit`.
        self._loop = LoopRun({"flow": flow, **options}, str(uuid.uuid4()))

    @property
    def name(self) -> str:
        return self._flow or "pooldeck"

    @property
    def version(self) -> str:
        """Return the run's id. Lightning names its checkpoint folder after this."""
        return self._loop.id

    @property
    def experiment(self) -> Run:
        """Return the run. Ranks other than 0 get a run that records nothing."""
        return self._loop.open() if rank_zero_only.rank == 0 else Run(self.version, None, None)

    def log_hyperparams(self, params: Any, *_arguments: Any, **_options: Any) -> None:
        self.experiment.update(params)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log(metrics, step)

    def log_image(self, key: str, images: Sequence[Any], step: int | None = None) -> None:
        self.experiment.log_image(key, images, step)

    @never_raises
    def after_save_checkpoint(self, callback: Any) -> None:
        paths = (*callback.best_k_models, callback.best_model_path, callback.last_model_path)
        for path in map(Path, filter(None, paths if self._stores_checkpoints else ())):
            if path.exists() and self._stored.get(str(path)) != (saved_at := path.stat().st_mtime_ns):
                self._stored[str(path)] = saved_at
                self.experiment.log_file(path, f"checkpoints/{path.name}")

    def finalize(self, status: str) -> None:
        # Lightning passes "failed" while it is still handling the exception.
        self._loop.close((sys.exc_info()[1] or RuntimeError("Training failed")) if status == "failed" else None)
