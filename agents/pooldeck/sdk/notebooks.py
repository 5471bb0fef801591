"""Shows a run's charts in a notebook, and redraws them until the run has finished."""

from __future__ import annotations

import contextlib
import threading
import time
from html import escape
from typing import Any, Callable

from pooldeck.client.api import Api, run_path
from pooldeck.client.config import current_sign_in
from pooldeck.errors import PooldeckError

PAUSE_SECONDS = 3
# The last records may arrive a moment after the end.
REDRAWS_AFTER_END = 2


def show(run_id: str, link: str, is_over: Callable[[], bool]) -> None:
    from IPython.display import display

    handle = display({"text/html": link, "text/plain": f"<pooldeck.Run {run_id}>"}, raw=True, display_id=True)
    threading.Thread(target=_redraw, args=(handle, run_id, link, is_over), daemon=True).start()


def _redraw(handle: Any, run_id: str, link: str, is_over: Callable[[], bool]) -> None:
    shown, redraws_left = "", REDRAWS_AFTER_END
    while redraws_left:
        redraws_left -= is_over()
        with contextlib.suppress(PooldeckError):
            charts = Api(current_sign_in(), timeout_seconds=10).get(f"{run_path(run_id)}charts/")["results"]
            # As images, the charts take nothing from the notebook's styles and can run no script.
            pictures = "".join(f'<img alt="{escape(one["name"])}" src="{escape(one["image"])}">' for one in charts)
            if pictures != shown:
                shown = pictures
                handle.update({"text/html": f"{link}<div>{pictures}</div>"}, raw=True)
        time.sleep(PAUSE_SECONDS)
