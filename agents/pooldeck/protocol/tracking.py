"""A script's description of its run, and the messages of an attempt that reports over HTTP."""

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from pooldeck.protocol.gpu_info import GpuInfo
from pooldeck.protocol.registry import UsedVersion
from pooldeck.protocol.sources import Source

# These are the error codes that a sender acts on.
NO_IMAGE = "no_image"
RUN_DELETED = "run_deleted"
# The run has an open attempt, and the server cannot yet tell whether that attempt is alive.
UNDECIDED = "undecided"
# This is set when an earlier attempt of the task started child runs. The task's own run is then a finished trial.
RUN_TAKEN_VARIABLE = "POOLDECK_RUN_IS_TAKEN"


@dataclass(frozen=True)
class Git:
    commit: str
    branch: str = ""
    remote: str = ""
    # The changes to tracked files since the commit.
    diff: str = ""
    diff_is_cut: bool = False


@dataclass(frozen=True)
class Provenance:
    command: List[str] = field(default_factory=list)
    work_dir: str = ""
    host: str = ""
    platform: str = ""
    python: str = ""
    git: Optional[Git] = None
    packages: Dict[str, str] = field(default_factory=dict)
    # The id that squeue shows for the job in which the script runs.
    slurm_job: str = ""


@dataclass(frozen=True)
class Description:
    """An update to a run. Parameters and tags are added to the existing ones, and None leaves a value unchanged."""

    name: Optional[str] = None
    notes: Optional[str] = None
    tags: List[str] = field(default_factory=list)
    params: Dict[str, Any] = field(default_factory=dict)
    # Ranks other than 0 set this. Their values only fill gaps, and replace nothing.
    defers: bool = False
    provenance: Optional[Provenance] = None
    # GPUs are sent only outside a pool, where no scheduler knows them.
    gpus: Optional[List[GpuInfo]] = None
    sources: List[Source] = field(default_factory=list)
    uses: List[UsedVersion] = field(default_factory=list)


@dataclass(frozen=True)
class Opening:
    """Starts an attempt outside any pool, and creates its run and task if they are new. It is safe to send twice."""

    attempt: str
    run: str
    project: str
    flow: str
    host: str
    # Unix seconds, by the script's clock.
    started_at: float
    # This process's rank, and the number of processes that were launched together.
    rank: int = 0
    ranks: int = 1
    # The number of the Metaflow task that this attempt belongs to.
    task: int = 0
    # Another process on the same machine keeps the run alive, so this one only adds records.
    joins: bool = False
    # The run of the task or step that started this run.
    parent_run: str = ""


@dataclass(frozen=True)
class Receipt:
    """The server's answer to an opening or a batch. It tells the sender where to continue."""

    seq: int
    position: int
    # The first automatic step number, so that a resumed run continues from its earlier steps.
    first_step: int = 0
    ended: bool = False
    # Someone has cancelled the run.
    stop: bool = False
