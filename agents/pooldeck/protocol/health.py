"""What agent and server say about the health of a node's GPUs."""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from pooldeck.protocol.records import Facts

# The benchmark states this fact when its product does not match float64.
WRONG_PRODUCT_FACT = "wrong_product"
XID_CODES = 64


@dataclass(frozen=True)
class Xid:
    """The latest event with this code, by the node's clock."""

    code: int
    wall_time: float


@dataclass(frozen=True)
class GpuCondition:
    """None means that the card does not say. Errors count from the driver's last load."""

    corrected_errors: Optional[int] = None
    uncorrected_errors: Optional[int] = None
    remapped_rows: Optional[int] = None
    remap_is_pending: Optional[bool] = None
    remap_has_failed: Optional[bool] = None
    pcie_generation: Optional[int] = None
    pcie_best_generation: Optional[int] = None
    pcie_lanes: Optional[int] = None
    pcie_best_lanes: Optional[int] = None
    power_limit_watts: Optional[float] = None
    xids: Optional[List[Xid]] = None


@dataclass(frozen=True)
class Conditions:
    """By UUID. Sent on each new connection and at each change, so a repeat must be harmless."""

    gpus: Dict[str, GpuCondition] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    """A benchmark that the agent runs once this is due and the GPU is idle. It books nothing."""

    gpu: str
    number: int
    due_in_seconds: float
    dim: int
    dtype: str
    seconds: float


@dataclass(frozen=True)
class Checked:
    """Sent until the server no longer asks for that check."""

    gpu: str
    number: int
    facts: Facts = field(default_factory=dict)
