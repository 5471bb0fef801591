# ruff: noqa: F401
from pooldeck_server.tracking.runs.models.bulk import BulkPart
from pooldeck_server.tracking.runs.models.descriptions import KnownName, Param, Provenance, SharedText, SourceFile, Tag
from pooldeck_server.tracking.runs.models.lifecycle import (
    FINAL_STATES,
    WAITING_STATES,
    Attempt,
    AttemptState,
    DeletedRun,
    Flow,
    Hold,
    Job,
    Run,
    State,
    StateChange,
    Task,
)
from pooldeck_server.tracking.runs.models.usage import Usage
