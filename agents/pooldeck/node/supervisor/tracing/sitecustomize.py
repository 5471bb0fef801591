"""Lets the supervisor's own children read this process. Each Python runs this, since a child does not inherit it."""

import contextlib
import os
import sys

_PR_SET_PTRACER = 0x59616D61


def _allow() -> None:
    with contextlib.suppress(Exception):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(os.environ["POOLDECK_TRACER"])), 0, 0, 0)


_allow()
os.register_at_fork(after_in_child=_allow)
# Whichever `sitecustomize` this one hides must still run.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]  # noqa: PTH120
_own = sys.modules.pop(__name__)
with contextlib.suppress(ImportError):
    __import__(__name__)
sys.modules.setdefault(__name__, _own)
