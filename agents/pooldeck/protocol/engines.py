"""The messages between the server and a runner inside an engine's container."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import List, Optional, Sequence, Tuple

from pooldeck.protocol.messages import Assignment, GpuInfo
from pooldeck.protocol.records import Malformed, load, parse_object

ROUTE = "runners/visits/"
CODE_ROUTE = "runners/code/"
TOKEN_VARIABLE = "POOLDECK_RUNNER_TOKEN"
# This names a folder with free space, if the engine offers one.
SCRATCH_VARIABLE = "POOLDECK_RUNNER_FOLDER"
# This names a folder for the task's own files, if they do not belong in the runner's.
WORK_VARIABLE = "POOLDECK_RUNNER_WORK_FOLDER"
HOST_VARIABLE = "POOLDECK_RUNNER_HOST"
ADDRESS_VARIABLE = "POOLDECK_RUNNER_ADDRESS"
# These two contain the names of the engine's own variables for the process's rank and for the job's id.
RANK_FROM_VARIABLE = "POOLDECK_RUNNER_RANK_FROM"
REFERENCE_FROM_VARIABLE = "POOLDECK_RUNNER_REFERENCE_FROM"
# This names a file whose content the engine reports when the container has exited.
TERMINATION_LOG_VARIABLE = "POOLDECK_RUNNER_TERMINATION_LOG"
# This gives the seconds for which a runner keeps trying while the server is unreachable.
PATIENCE_VARIABLE = "POOLDECK_RUNNER_PATIENCE"
# This error code means that another runner has claimed that rank.
TAKEN = "taken"
MAX_BATCHES = 1000
_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Visit:
    """One request from a runner. The first claims its rank. Each is a heartbeat, and may carry batches."""

    # A random id that the engine never sees, so someone who reads the token there cannot take over the rank.
    runner: str
    rank: int
    host: str = ""
    address: str = ""
    # The engine's own id for the job, if it assigns one.
    reference: str = ""
    gpus: List[GpuInfo] = field(default_factory=list)
    wants_assignment: bool = False
    is_prepared: bool = False
    # The engine has stopped the task, and all its records are delivered. Only the engine knows why it stopped.
    was_stopped: bool = False


@dataclass(frozen=True)
class Orders:
    """The server's response to a `Visit`."""

    # The last batch that the server has finished with, or None if the server no longer recognises the job.
    seq: Optional[int] = None
    stop: bool = False
    may_leave: bool = False
    assignment: Optional[Assignment] = None


def pack(visit: Visit, batches: Sequence[bytes]) -> bytes:
    parts = [json.dumps(dataclasses.asdict(visit)).encode(), *batches]
    return b"".join(len(part).to_bytes(_LENGTH_BYTES, "little") + part for part in parts)


def unpack(body: bytes) -> Tuple[Visit, List[bytes]]:
    parts: List[bytes] = []
    end = 0
    while end < len(body) or not parts:
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(body[end:start], "little")
        if end > len(body) or len(parts) > MAX_BATCHES:
            raise Malformed(f"it is cut short, or has more than {MAX_BATCHES} batches")
        parts.append(body[start:end])
    return load(Visit, parse_object(parts[0])), parts[1:]
