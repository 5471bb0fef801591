"""The timed loop, apart from torch and from the clock."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Iterator

# A little under a quarter of a second, so that the card moves four times a second.
BATCH_SECONDS = 0.23
WARM_UP_SECONDS = 0.5

# Computes that many products and returns only when all have finished.
Square = Callable[[int], None]
Clock = Callable[[], float]


@dataclass(frozen=True)
class Progress:
    squarings: int
    elapsed_seconds: float
    recent_rate: float


def warm_up(square: Square, clock: Clock) -> float:
    """Let kernels load and clocks rise; return the last rate seen."""
    square(1)  # This one also loads libraries, so it says nothing of the rate.
    start, count = clock(), 1
    while True:
        before = clock()
        square(count)
        now = clock()
        rate = count / (now - before)
        if now - start >= WARM_UP_SECONDS:
            return rate
        count = min(2 * count, _batch_size(rate))


def measure(square: Square, clock: Clock, seconds: float, rate: float) -> Iterator[Progress]:
    """Time spent by the caller between batches counts, so reporting cannot flatter the rate."""
    start = last = clock()
    squarings = 0
    while last - start < seconds:
        count = _batch_size(rate)
        square(count)
        now = clock()
        squarings += count
        rate, last = count / (now - last), now
        yield Progress(squarings, now - start, rate)


def _batch_size(rate: float) -> int:
    return max(1, int(rate * BATCH_SECONDS))
