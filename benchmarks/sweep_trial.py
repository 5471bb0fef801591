"""Trains a small network on scikit-learn's digits. As a script it is one trial of the `sweeps` benchmark."""

import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

EPOCHS = 81
# A trial waits out the rest of each epoch, so that eight of them fit on two cores and the pruner's delay counts.
EPOCH_SECONDS = 0.25


def accuracies(data_path: str, params: Mapping[str, float]) -> Iterator[float]:
    import numpy as np

    with np.load(data_path) as data:
        images, labels = data["images"], data["labels"]
    random, width = np.random.default_rng(0), int(params["width"])
    weights = [random.normal(0, 0.15, (64, width)), random.normal(0, width**-0.5, (width, 10))]
    speeds = [np.zeros_like(one) for one in weights]
    for _ in range(EPOCHS):
        with np.errstate(all="ignore"):
            for rows in random.permutation(1200).reshape(-1, 60):
                hidden = np.maximum(images[rows] @ weights[0], 0)
                scores = hidden @ weights[1]
                error = np.exp(scores - scores.max(1, keepdims=True))
                error = (error / error.sum(1, keepdims=True) - np.eye(10)[labels[rows]]) / len(rows)
                gradients = [images[rows].T @ (error @ weights[1].T * (hidden > 0)), hidden.T @ error]
                for weight, speed, gradient in zip(weights, speeds, gradients, strict=True):
                    speed[:] = params["momentum"] * speed + gradient + params["decay"] * weight
                    weight -= params["rate"] * speed
            guesses = (np.maximum(images[1200:] @ weights[0], 0) @ weights[1]).argmax(1)
        yield float((guesses == labels[1200:]).mean())


if __name__ == "__main__":
    import pooldeck

    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with pooldeck.init() as run:
        for accuracy in accuracies(sys.argv[1], json.loads(Path(sys.argv[2]).read_text())):
            time.sleep(EPOCH_SECONDS)
            run.log({"accuracy": accuracy})
