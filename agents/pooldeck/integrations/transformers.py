"""The callback for Hugging Face Transformers. Use it as `Trainer(callbacks=[PooldeckCallback()])`.

Transformers has no plug-in point, so `report_to="pooldeck"` works only once this module is imported.
"""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from pooldeck.integrations.loop_run import LoopRun
from pooldeck.sdk.notices import never_raises

# These are tables of class names, which can have tens of thousands of rows.
_NOT_PARAMETERS = ("id2label", "label2id")


def _metric_name(key: str) -> str:
    stage, _, rest = key.partition("_")
    if stage in ("eval", "test") and rest:
        return f"{stage}/{rest}"
    # The whole run's mean must not become the last point of the loss curve.
    return "train/mean_loss" if key == "train_loss" else f"train/{rest if stage == 'train' and rest else key}"


class PooldeckCallback(TrainerCallback):
    """Logs a Trainer's run. It takes the arguments of `pooldeck.init`. Only rank 0 logs.

    With `checkpoints=True`, or POOLDECK_CHECKPOINTS=1, each checkpoint is stored with the run.
    """

    def __init__(self, flow: str | None = None, *, checkpoints: bool | None = None, **options: Any) -> None:
        self._stores_checkpoints = os.environ.get("POOLDECK_CHECKPOINTS") == "1" if checkpoints is None else checkpoints
        self._options = {"flow": flow, **options}
        self._loop = LoopRun(self._options, str(uuid.uuid4()))
        self._is_training = self._has_trained = False
        self._epoch_step = -1

    @never_raises
    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        # When training starts again from step 0, as in a hyperparameter search, it gets a new run.
        if self._has_trained and state.global_step == 0:
            self._loop.close()
            self._loop = LoopRun(self._options, str(uuid.uuid4()))
        self._is_training = self._has_trained = True
        self._epoch_step = -1
        run, config = self._loop.open(), getattr(model, "config", None)
        is_named = args.run_name not in (None, args.output_dir) and not self._options.get("name")
        run.update(args.to_dict(), name=args.run_name if is_named else None)
        if config is not None and hasattr(config, "to_dict"):
            run.update({"model": {key: value for key, value in config.to_dict().items() if key not in _NOT_PARAMETERS}})
        if state.trial_params:
            run.update(state.trial_params)

    @never_raises
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        if state.is_world_process_zero and logs:
            # An evaluation repeats the epoch of its step, which would count as a second point there.
            if state.global_step == self._epoch_step:
                logs = {key: value for key, value in logs.items() if key != "epoch"}
            self._epoch_step = state.global_step
            self._loop.open().log({_metric_name(key): value for key, value in logs.items()}, state.global_step)
            if not self._is_training:
                self._loop.close()

    @never_raises
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stores_checkpoints and state.is_world_process_zero:
            name = f"checkpoint-{state.global_step}"
            # A hyperparameter search gives each trial a folder.
            places = [Path(args.output_dir, name), *Path(args.output_dir).glob(f"run-*/{name}")]
            newest = max(filter(Path.is_dir, places), key=lambda folder: folder.stat().st_mtime)
            self._loop.open().log_file(newest, name, state.global_step)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        self.on_log(args, state, control, metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = False
        self._loop.close()


INTEGRATION_TO_CALLBACK["pooldeck"] = PooldeckCallback
