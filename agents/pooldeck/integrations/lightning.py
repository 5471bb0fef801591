"""`Trainer(logger=PooldeckLogger())`, for `lightning` and for `pytorch_lightning`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import uuid
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from pooldeck.integrations.loop_run import LoopRun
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
    """Takes the arguments of `pooldeck.init`. Only the first rank logs, as with Lightning's own loggers."""

    def __init__(self, flow: str | None = None, **options: Any) -> None:
        super().__init__()
        self._flow = flow
        # Made now, so that it is the same after `ddp_spawn` has copied the logger, and for `test` after `fit`.
        self._loop = LoopRun({"flow": flow, **options}, str(uuid.uuid4()))

    @property
    def name(self) -> str:
        return self._flow or "pooldeck"

    @property
    def version(self) -> str:
        """Lightning names the folder of its checkpoints after this."""
        return self._loop.id

    @property
    def experiment(self) -> Run:
        """On other ranks than the first, a run that records nothing."""
        return self._loop.open() if rank_zero_only.rank == 0 else Run(self.version, None, None)

    def log_hyperparams(self, params: Any, *_arguments: Any, **_options: Any) -> None:
        self.experiment.update(params)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log(metrics, step)

    def log_image(self, key: str, images: Sequence[Any], step: int | None = None) -> None:
        self.experiment.log_image(key, images, step)

    def finalize(self, status: str) -> None:
        # Lightning says "failed" while it handles the exception.
        self._loop.close((sys.exc_info()[1] or RuntimeError("Training failed")) if status == "failed" else None)
