"""Computes a confusion matrix, and precision-recall and ROC curves."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import Any, Callable, Iterator, List, Sequence, Tuple

from pooldeck.errors import PooldeckError
from pooldeck.protocol.media import CLASSES, CURVE_POINTS, Curve, Curves, Matrix

# These are the true and false positives at each threshold, from the highest down.
Counts = List[Tuple[int, int]]


def _plain(values: Any) -> Any:
    if hasattr(values, "tolist"):
        return values.tolist()
    return values if isinstance(values, (str, int, float)) else list(map(_plain, values))


def _paired(labels: Any, others: Any) -> tuple[list[Any], list[Any]]:
    # A column vector is read as the list of its values.
    truth, given = (
        [row[0] if isinstance(row, list) and len(row) == 1 else row for row in _plain(one)] for one in (labels, others)
    )
    if not truth or len(truth) != len(given):
        raise PooldeckError(f"There are {len(truth):,} labels and {len(given):,} predictions. Each item needs both.")
    return truth, given


def _classes(seen: set[Any], names: Sequence[str] | None, count: int = 0) -> dict[Any, str]:
    """Map each label to its name. Whole numbers are indexes into the names, or into a row of scores."""
    indexes = range(count or len(names or ()))
    labels: list[Any] = list(indexes) if seen.issubset(indexes) else sorted(seen)
    if names is not None and seen.issubset(names):
        labels = list(names)
    if len(labels) > CLASSES:
        raise PooldeckError(f"There are {len(labels):,} classes, and the most is {CLASSES}. Are these scores?")
    if len({len(labels), count or len(labels), len(labels if names is None else names)}) > 1:
        raise PooldeckError(f"The labels have {len(labels)} classes. The names and the scores must have as many.")
    return dict(zip(labels, map(str, labels if names is None else names)))


def confusion_matrix(labels: Any, predictions: Any, names: Sequence[str] | None) -> Matrix:
    truth, predicted = _paired(labels, predictions)
    if isinstance(predicted[0], list):
        classes = _classes(set(truth), names, len(predicted[0]))
        order = list(classes)
        predicted = [order[row.index(max(row))] for row in predicted]
    else:
        classes = _classes({*truth, *predicted}, names)
    pairs = Counter(zip(truth, predicted))
    return Matrix(list(classes.values()), [[pairs[actual, guess] for guess in classes] for actual in classes])


def roc_curves(labels: Any, scores: Any, names: Sequence[str] | None) -> Curves:
    return Curves("False positive rate", "True positive rate", list(_curves(labels, scores, names, _roc)), "AUC")


def pr_curves(labels: Any, scores: Any, names: Sequence[str] | None) -> Curves:
    return Curves("Recall", "Precision", list(_curves(labels, scores, names, _precision_recall)), "AP")


def _curves(labels: Any, scores: Any, names: Sequence[str] | None, measure: Callable[..., Any]) -> Iterator[Curve]:
    truth, given = _paired(labels, scores)
    has_columns = isinstance(given[0], list)
    classes = _classes(set(truth), names, len(given[0]) if has_columns else 2)
    # A record must fit a batch, however many classes there are.
    most = min(CURVE_POINTS, 20_000 // len(classes))
    for place, (label, name) in list(enumerate(classes.items()))[0 if has_columns else 1 :]:
        own = [row[place] for row in given] if has_columns else given
        if any(map(math.isnan, own)):
            raise PooldeckError("Some scores are NaN, so they have no order.")
        counts = _counts([one == label for one in truth], own)
        # Neither curve is defined for a class that no item, or every item, has.
        if all(counts[-1]):
            x, y, area = measure(counts, *counts[-1])
            kept = _evenly_along(x, y, most)
            yield Curve(name, [round(x[index], 6) for index in kept], [round(y[index], 6) for index in kept], area)


def _counts(are_positive: list[bool], scores: list[float]) -> Counts:
    counts, positives = [], 0
    ordered = sorted(zip(scores, are_positive), reverse=True)
    for seen, (score, is_positive) in enumerate(ordered, 1):
        positives += is_positive
        if seen == len(ordered) or ordered[seen][0] != score:
            counts.append((positives, seen - positives))
    return counts


def _roc(counts: Counts, positives: int, negatives: int) -> tuple[list[float], list[float], float]:
    x, y = [0.0, *(false / negatives for _, false in counts)], [0.0, *(true / positives for true, _ in counts)]
    return x, y, sum((x[at] - x[at - 1]) * (y[at] + y[at - 1]) / 2 for at in range(1, len(x)))


def _precision_recall(counts: Counts, positives: int, _negatives: int) -> tuple[list[float], list[float], float]:
    x, y = [0.0, *(true / positives for true, _ in counts)], [1.0, *(true / (true + false) for true, false in counts)]
    return x, y, sum((x[at] - x[at - 1]) * y[at] for at in range(1, len(x)))


def _evenly_along(x: list[float], y: list[float], most: int) -> list[int]:
    """Choose points at even distances along the curve, which keeps its steep parts."""
    if len(x) <= most:
        return list(range(len(x)))
    lengths = list(itertools.accumulate(abs(x[at] - x[at - 1]) + abs(y[at] - y[at - 1]) for at in range(1, len(x))))
    return [0, *{int(length / lengths[-1] * (most - 2)): at for at, length in enumerate(lengths, 1)}.values()]
