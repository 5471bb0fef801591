"""Does what `init(tensorboard=…)` asks for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from pooldeck.delivery.outbox import OUTBOX_VARIABLE, task_outbox
from pooldeck.sdk import secrets
from pooldeck.sdk.session import Session
from pooldeck.tensorboard import following

PATIENCE_SECONDS = 60


def follow(session: Session, folder: Any) -> None:
    if outbox := os.environ.get(OUTBOX_VARIABLE):
        task_outbox.mark(Path(outbox), following.OWN_MARK)
    # The ranks of a launch see the same files.
    if session.rank:
        return
    top = Path("." if folder is True else folder).expanduser().resolve()
    follower = following.Follower([top], lambda items: following.write(session.writer, items, secrets.masker))

    def finish() -> None:
        follower.stop()
        follower.thread.join(PATIENCE_SECONDS)

    session.before_end.append(finish)
    follower.thread.start()
