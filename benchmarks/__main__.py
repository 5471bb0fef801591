import argparse
import importlib
import sys

NAMES = (
    *("overhead", "cost", "latency", "starts", "memory", "tracking", "large", "planning", "queues", "cycling"),
    *(
        "scripts",
        "flows",
        "foreach",
        "environments",
        "estimator",
        "sampling",
        "load",
        "cards",
        "faults",
        "uploads",
        "neighbours",
        "raw_sql",
        "ingest",
        "wide",
        "xshards",
        "relay",
        "entering",
        "workspace",
        "sweeps",
        "switching",
    ),
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Exits 1 if a target is missed.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"Any of {', '.join(NAMES)}. Default: all.")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no benchmark {unknown.pop()}")

all_met = True
for name in names:
    for result in importlib.import_module(f"benchmarks.{name}").measure():
        print(result, flush=True)
        all_met &= result.is_met
sys.exit(0 if all_met else 1)
