"""Finds event files, and decides which run each belongs to. Writers spread one run over several folders."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pooldeck.tensorboard.event_files import is_event_file
from pooldeck.tensorboard.summaries import PARAMS, Item

_SPLITS = re.compile(r"train|training|val|valid|validation|eval|evaluation|test", re.IGNORECASE)
_SKIPPED = ("__pycache__", "node_modules", "site-packages")


class Placement(NamedTuple):
    run_folder: Path
    # This names the series of a subfolder. `{}` stands for the tag.
    pattern: str = "{}"

    def name_of(self, tag: str) -> str:
        return self.pattern.replace("{}", tag, 1)


def find(top: Path, most_entries: int) -> Iterator[Path]:
    """Yield event files, the shallow ones first. It follows no link, and gives up after `most_entries`."""
    folders = [top]
    for folder in folders:
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry, _ in zip(listing, range(most_entries))]
        except OSError:
            continue
        for entry in sorted(entries, key=lambda one: one.name):
            if entry.is_dir(follow_symlinks=False):
                folders += [Path(entry.path)] * (not entry.name.startswith(".") and entry.name not in _SKIPPED)
            elif is_event_file(entry.name) and entry.is_file(follow_symlinks=False):
                yield Path(entry.path)
        if (most_entries := most_entries - len(entries)) <= 0:
            return


def place(path: Path, top: Path, first: Item | None) -> Placement:
    """`first` is the file's first item."""
    folder, inner = path.parent, path.parent.relative_to(top).parts
    if not inner or first is None:
        return Placement(folder)
    # `add_hparams` makes a folder that is named by the time.
    if first.kind == PARAMS and re.fullmatch(r"\d{10}\.\d+", folder.name):
        return Placement(folder.parent)
    # `add_scalars` makes a folder for each series. PyTorch calls it GROUP_KEY, and tensorboardX GROUP/KEY.
    group = first.tag.split("/")
    if folder.name.startswith(start := f"{'_'.join(group)}_") and _has_events(folder.parent):
        return Placement(folder.parent, f"{{}}/{folder.name[len(start) :]}")
    if list(inner[-len(group) - 1 : -1]) == group and _has_events(folder.parents[len(group)]):
        return Placement(folder.parents[len(group)], f"{{}}/{folder.name}")
    return Placement(folder.parent, f"{folder.name}/{{}}") if _SPLITS.fullmatch(folder.name) else Placement(folder)


def _has_events(folder: Path) -> bool:
    return any(is_event_file(path.name) for path in folder.iterdir())
