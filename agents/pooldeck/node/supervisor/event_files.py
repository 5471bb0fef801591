"""Records the TensorBoard files that a task writes in its folder or its output folder."""

from __future__ import annotations

import os
import queue
import time
from pathlib import Path
from typing import Callable

from pooldeck.delivery.outbox import task_outbox
from pooldeck.delivery.outbox.writer import OutboxWriter
from pooldeck.node.supervisor.accounts import acting_as
from pooldeck.node.supervisor.launch import Launch
from pooldeck.protocol.masking import Masker
from pooldeck.tensorboard import following
from pooldeck.tensorboard.summaries import Item

# After the task's exit, a disk that gives nothing for this long is taken for hung.
PATIENCE_SECONDS = 10.0


class EventFiles:
    """The follower's thread only reads. The supervisor's own thread writes, since it can act as the task's account."""

    def __init__(self, launch: Launch, outbox: Path, masker: Masker) -> None:
        self._launch, self._outbox, self._masker = launch, outbox, masker
        # The ranks of a gang share their output folder.
        output = (
            [Path(launch.gang.output_path)] if launch.gang and launch.gang.output_path and not launch.gang.rank else []
        )
        self._slices: queue.Queue[list[Item]] = queue.Queue(maxsize=2)
        owner = launch.account.uid if launch.account else None
        self._follower = following.Follower([Path(launch.work_dir), *output], self._slices.put, owner)
        self._prefix: str | None = None
        self._follower.thread.start()

    def write_some(self) -> bool:
        """Write one slice to the outbox, and return whether there was one."""
        if self._slices.empty():
            return False
        items = self._slices.get()
        with acting_as(self._launch.account):
            if not task_outbox.read_mark(self._outbox, following.OWN_MARK):
                if self._prefix is None:
                    self._prefix = "tensorboard/" * self._has_other_logger()
                following.write(writer := OutboxWriter(self._outbox), items, self._masker, self._prefix)
                writer.close()
        return True

    def _has_other_logger(self) -> bool:
        """A script that also logs to its run in another way would have each point twice under one name."""
        return bool(task_outbox.read_mark(self._outbox, "launch")) or os.path.lexists(
            f"{self._launch.work_dir}/wandb/latest-run"
        )

    def finish(self, collect: Callable[[], bool]) -> None:
        self._follower.stop()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (self._follower.thread.is_alive() or not self._slices.empty()) and time.monotonic() < deadline:
            if self.write_some():
                collect()
                deadline = time.monotonic() + PATIENCE_SECONDS
            else:
                self._follower.thread.join(0.01)
