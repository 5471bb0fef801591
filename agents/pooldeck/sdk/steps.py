"""Chooses the step of media when the script gives none."""

from __future__ import annotations

from typing import NamedTuple

from pooldeck.protocol.limits import INTEGER


class Step(NamedTuple):
    number: int
    # If True, `number` counts from the end of the run's earlier attempts, which only the server knows.
    is_counted: bool = False
    # The lowest step that a counted number may become.
    floor: int = 0

    def plus(self, steps: int) -> Step:
        number, floor = (min(one + steps, INTEGER) for one in (self.number, self.floor))
        return Step(number, self.is_counted, floor if self.floor else 0)


class MediaSteps:
    def __init__(self) -> None:
        # For each name: its highest step so far, and its last explicit step with how often that was repeated.
        self._highest: dict[str, int] = {}
        self._repeats: dict[str, tuple[Step, int]] = {}

    def place(self, name: str, given: Step | None, latest: Step) -> Step:
        """Return the given step, or else the latest one at which the name has nothing yet."""
        highest = self._highest.get(name, -INTEGER)
        step = given or latest.plus(max(0, highest + 1 - max(latest.number, latest.floor)))
        self._highest[name] = max(highest, step.number, step.floor or -INTEGER)
        return step

    def place_image(self, name: str, given: Step | None, latest: Step) -> tuple[str, Step]:
        """Return an image's name and step. At a repeated step it gets a new name, or it would replace the other."""
        count = 1
        if given:
            last, before = self._repeats.get(name, (given, 0))
            count += before if last == given else 0
            self._repeats[name] = (given, count)
        return (name if count == 1 else f"{name} ({count})"), self.place(name, given, latest)
