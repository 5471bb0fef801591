"""Samples per second of a tracked fit, divided by those of a hand-written DDP loop."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, frozen, running_site
from tests.support.site import Site

PAIRS = 5
WORKERS = 2
SCRIPT = str(Path(__file__).with_name("ddp_loop.py"))
TORCHRUN = ("-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}", "--master-addr=127.0.0.1")


def _train(site: Site, *arguments: str) -> tuple[float, float]:
    """Its samples per second, and the seconds of the whole process."""
    with tempfile.TemporaryDirectory() as folder:
        result, started = Path(folder, "rate"), time.perf_counter()
        env = site.env(DDP_LOOP_RESULT=result, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
        subprocess.run([sys.executable, *arguments], env=env, cwd=folder, check=True, capture_output=True)
        return float(result.read_text()), time.perf_counter() - started


def measure() -> Iterator[Result]:
    ours, bare = [], []
    with running_site() as site:
        for turn in range(2 * PAIRS):
            # Each side goes first in every other pair.
            if turn % 4 in (0, 3):
                ours.append(_train(site, SCRIPT, str(WORKERS)))
            else:
                with frozen(site):
                    bare.append(_train(site, *TORCHRUN, SCRIPT))
        assert len(site.get("runs/")["results"]) == PAIRS
    pairs = list(zip(ours, bare, strict=True))
    detail = "pairs, in samples/s: " + ", ".join(f"{one[0]:.0f}/{other[0]:.0f}" for one, other in pairs)
    ratio = statistics.median(one[0] / other[0] for one, other in pairs)
    yield Result("Estimator / hand-written DDP", ratio, "", 0.95, detail, higher_is_better=True)
    added = statistics.median(one[1] - other[1] for one, other in pairs)
    yield Result(
        "Added to the whole script", added, " s", None, f"by hand: {statistics.median(s for _, s in bare):.1f} s"
    )
