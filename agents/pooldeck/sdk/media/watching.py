"""Logs a torch model's weights and gradients at an interval.

The hook is on torch's optimizers, so the model stays as it is for `torch.compile`, pickling and copying.
"""

from __future__ import annotations

import importlib
import weakref
from typing import TYPE_CHECKING, Any

from pooldeck.errors import PooldeckError
from pooldeck.protocol import media
from pooldeck.sdk.media import histograms
from pooldeck.sdk.notices import never_raises

if TYPE_CHECKING:
    from pooldeck.sdk.session import Session

BINS = 64


class Watcher:
    def __init__(self, session: Session, model: Any, every: int, kinds: list[str]) -> None:
        if not hasattr(model, "named_parameters") or every < 1:
            raise PooldeckError("`watch` takes a torch.nn.Module, and an interval of at least one step.")
        self._session, self._model, self._every, self._kinds = session, weakref.ref(model), every, kinds
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # Before the step, Lightning has not computed the gradients yet.
        importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(self._after_step)

    @never_raises
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        model = self._model()
        if model is None or self._session.is_over:
            return
        self._steps[optimizer] = count = self._steps.get(optimizer, 0) + 1
        if count % self._every:
            return
        trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        parameters = [(name, one) for name, one in model.named_parameters() if id(one) in trained]
        for kind in self._kinds:
            tensors = {name: one.grad if kind == "gradients" else one for name, one in parameters}
            if present := {name: tensor for name, tensor in tensors.items() if tensor is not None}:
                self._log(kind, present)

    def _log(self, kind: str, tensors: dict[str, Any]) -> None:
        session, norms = self._session, {}
        step = session.media_steps.place(f"{kind}/{next(iter(tensors))}", None, session.latest_step)
        for name, tensor in tensors.items():
            session.add_media(f"{kind}/{name}", media.HISTOGRAM, histograms.of(tensor, BINS), step)
            norms[name] = sum(float(piece.float().norm()) ** 2 for piece in histograms.pieces_of(tensor)) ** 0.5
        norms = {"total": sum(norm**2 for norm in norms.values()) ** 0.5, **norms}
        session.add_points({f"{kind[:-1]}_norm/{name}": norm for name, norm in norms.items()}, step)
