"""The modes and limits of a request for compute. docs/guides/scheduling.md explains the modes."""

import re
from typing import Dict

from pooldeck.errors import PooldeckError

CYCLE = "cycle"
INTERRUPTIBLE = "interruptible"
DEDICATED = "dedicated"
MODES = (CYCLE, INTERRUPTIBLE, DEDICATED)

# A run in one of these states has ended.
FINAL_STATES = ("completed", "failed", "cancelled")

MAX_GPUS = 100_000
MAX_NODES = 1000
MAX_RETRIES = 100
MAX_PRIORITY = 100
MAX_TIME_SECONDS = 365 * 86400
GPU_TYPE_CHARS = 100
# An engine with queues of its own may let a job choose these. A pool's `supports` lists those that it takes.
PLACEMENT = ("queue", "account", "qos", "constraint")
PLACEMENT_CHARS = 200
PATH_CHARS = 1000
COMMAND_CHARS = 100_000
# These bound one request that submits many jobs.
MAX_BULK_JOBS = 10_000
MAX_BULK_BYTES = 2 * 1024 * 1024
# A job may wait for this many runs.
MAX_AFTER = 10_000
MAX_VARIABLES, VARIABLES_CHARS = 200, 100_000
ARRAY_INDEX_VARIABLE = "POOLDECK_ARRAY_INDEX"
# This names the run whose output folder a job continues in.
RESUMES_VARIABLE = "POOLDECK_RESUMES_RUN"
_SET_BY_POOLDECK = re.compile(
    r"POOLDECK_.*|(CUDA|NVIDIA)_VISIBLE_DEVICES|MASTER_(ADDR|PORT)|(NODE_)?RANK|NNODES|N_PROC|OUTPUT_PATH|\w+_ARTIFACT_PATH"
)

# A task reports this fact when a retry would only fail in the same way.
NO_RETRY_FACT = "no_retry"
# A task reports this fact, whose value says why, when it finds that it cannot use its GPU.
NO_GPU_FACT = "no_gpu"
# The errors that gloo, NCCL and torchrun print on the other ranks after one rank has failed.
PEER_FAILURE = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Dist(Network|Store)Error|RendezvousConnectionError|ncclRemoteError"
    r"|remote process exited|collective operation timeout"
)


def checked_variables(variables: Dict[str, str]) -> Dict[str, str]:
    if len(variables) > MAX_VARIABLES or sum(map(len, [*variables, *variables.values()])) > VARIABLES_CHARS:
        raise PooldeckError(f"A job has up to {MAX_VARIABLES} variables, of {VARIABLES_CHARS:,} characters in all.")
    for name in variables:
        if not (name.isascii() and name.isidentifier()):
            raise PooldeckError(f"{name[:80]!r} is no variable's name. Use letters, digits and underscores.")
        if _SET_BY_POOLDECK.fullmatch(name):
            raise PooldeckError(f"Pooldeck sets {name} itself. Leave it out, or use another name.")
    return variables
