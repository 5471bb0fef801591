import argparse
import sys

from benchmarks import (
    cost,
    cycling,
    environments,
    estimator,
    flows,
    large,
    latency,
    memory,
    overhead,
    planning,
    starts,
    tracking,
)

MODULES = (overhead, cost, latency, starts, memory, tracking, large, planning, cycling, flows, environments, estimator)
MEASURES = {module.__name__.rpartition(".")[2]: module for module in MODULES}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Exits 1 if a target is missed.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"Any of {', '.join(MEASURES)}. Default: all.")
names = parser.parse_args().names or list(MEASURES)
if unknown := set(names) - MEASURES.keys():
    parser.error(f"there is no benchmark {unknown.pop()}")

all_met = True
for name in names:
    for result in MEASURES[name].measure():
        print(result, flush=True)
        all_met &= result.is_met
sys.exit(0 if all_met else 1)
