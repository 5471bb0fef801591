"""Runs the chaos suite and prints its report as JSON. Arguments: database, number of faults, seed."""

import collections
import contextlib
import itertools
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.support.chaos import faults
from tests.support.chaos.audit import Audit
from tests.support.chaos.rig import Rig
from tests.support.chaos.workload import Workload


def shuffled_for_ever(kinds, rng):
    """Yield the kinds in random order, each once before any repeats."""
    while True:
        yield from rng.sample(kinds, len(kinds))


def inject_faults(rig, count, rng):
    """Inject faults alone or in pairs. Return the count of each kind, and the attempts that met a full spool disk."""
    caused, on_full_disk = collections.Counter(), set()
    coming = itertools.islice(shuffled_for_ever(faults.kinds(rig), rng), count)
    while together := list(itertools.islice(coming, rng.choice([1, 2]))):
        # Faults are undone in reverse. A server needs its database to start, and PostgreSQL needs room on its disk.
        together.sort(key=lambda kind: (kind[0] != "kill_server", kind[0] != "kill_postgres"))
        seconds = faults.LONG_SECONDS if rng.random() < 0.15 else rng.uniform(0.2, 3)
        hit = []
        with contextlib.ExitStack() as lasting:
            for name, fault, targets in together:
                target = rng.choice([one for one in targets if (name, one) not in hit and one not in hit] or [None])
                if target:
                    # Faults that target the whole rig do not interfere with each other, so they may overlap.
                    hit.append((name, target) if target is rig else target)
                    caused[name] += 1
                    if name == "fill_spool_disk":
                        lasting.enter_context(noting_attempts(target, on_full_disk))
                    lasting.enter_context(fault(target, rng))
            time.sleep(seconds)
        time.sleep(rng.uniform(0, 2))
    return caused, on_full_disk


@contextlib.contextmanager
def noting_attempts(node, noted):
    def listed(place):
        return {path.name for path in node.disk.folder.glob(f"*/*/*/{place}/*")}

    former = listed("work") - listed("private/attempts")
    yield
    noted |= (listed("work") | listed("private/attempts")) - former


database, count, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
with tempfile.TemporaryDirectory(prefix="pooldeck-chaos-") as folder, Rig() as rig:
    rig.build(Path(folder), database)
    work = Workload(rig, Path(folder, "counts"), seed)
    work.start()
    time.sleep(2)
    caused, on_full_disk = inject_faults(rig, count, random.Random(seed))
    work.stop()
    for upload in rig.cancelled_uploads:
        upload.join()
    print(json.dumps({"faults": caused, **Audit(rig, work, on_full_disk).report()}, indent=1))
