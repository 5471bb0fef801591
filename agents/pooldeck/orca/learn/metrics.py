"""Metrics that are a mean over samples. Any torchmetrics metric will do too."""

from __future__ import annotations

import torch

from pooldeck.errors import PooldeckError

__all__ = ["MAE", "MSE", "Accuracy", "Top5Accuracy"]


class Metric:
    def scores(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Those whose mean it is."""
        raise NotImplementedError

    def _like(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Broadcasting (N, 1) against (N) would compare each with all."""
        if output.numel() != target.numel():
            shapes = f"outputs of shape {tuple(output.shape)} with targets of shape {tuple(target.shape)}"
            raise PooldeckError(f"{type(self).__name__} cannot compare {shapes}. Choose another metric.")
        return target.reshape(output.shape)


class Accuracy(Metric):
    """Of scores for classes, against labels or one-hot rows. A single score counts as 1 above 0.5."""

    _GUESSES = 1

    def __init__(self, zero_based_label: bool = True) -> None:
        self.zero_based_label = zero_based_label

    def scores(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        offset = 0 if self.zero_based_label else 1
        if output.numel() == len(output):
            return (output > 0.5) == (self._like(output, target) - offset > 0.5)
        if output.shape == target.shape:
            target, offset = target.argmax(-1), 0
        # As torch's losses have it, where that fits; sequence models put the classes last.
        classes = 1 if (output.shape[0], *output.shape[2:]) == target.shape else -1
        guesses = output.topk(min(self._GUESSES, output.shape[classes]), classes).indices.movedim(classes, -1)
        labels = self._like(guesses[..., 0], target)
        # torch's losses skip that label too.
        return (guesses == labels.unsqueeze(-1) - offset).any(-1)[labels != -100]


class Top5Accuracy(Accuracy):
    """Whether the label is among the five highest scores."""

    _GUESSES = 5


class MAE(Metric):
    def scores(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return (output - self._like(output, target)).abs()


class MSE(Metric):
    def scores(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return (output - self._like(output, target)).square()
