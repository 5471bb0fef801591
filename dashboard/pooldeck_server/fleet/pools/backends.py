"""The kinds of pool. `Pool.backend` stores the name of one, and the setting POOL_BACKENDS lists their descriptors.

Code that treats kinds differently asks `pool.kind` for a property, and never compares an engine's name.
"""

import functools
from dataclasses import dataclass

from django.conf import settings
from django.utils.module_loading import import_string

from pooldeck.protocol.jobs import MODES
from pooldeck_server.core.configuration import require_extra
from pooldeck_server.fleet.pools.settings_forms import SettingsForm


@dataclass(frozen=True)
class Support:
    """What a job may ask of a pool."""

    modes: tuple[str, ...] = MODES
    gangs: bool = True
    priorities: bool = True
    # This says whether a job can choose among several GPU types.
    gpu_types: bool = True
    baking: bool = True
    images: bool = True
    # This covers exec, shell, stacks, forwarded ports and notebooks.
    entry: bool = True
    # These are the names in `protocol.jobs.PLACEMENT` that a job may set.
    placement: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Describes one kind of pool. `compute/engines/interface.py` adds what an engine must also say."""

    name: str
    label: str
    # The New pool page shows this.
    summary: str
    settings_form: type[SettingsForm] = SettingsForm
    # The module that the server needs for it, and the extra of Pooldeck that installs that.
    library: str = ""
    extra: str = ""
    support: Support = Support()
    # This names the engine's own way into a job, if Pooldeck has none.
    entry_advice: str = ""
    # An engine places the jobs itself. On other pools, Pooldeck places them on agents.
    is_engine: bool = False
    # Pooldeck starts and ends the machines that the agents run on.
    autoscales: bool = False
    # The engine reports the machines that it has now, and not only the types that it could start.
    lists_machines: bool = False
    # Several ranks of one job may run on the same machine.
    ranks_share_nodes: bool = False
    # All its tasks run as one user of the cluster, and can read each other's secrets. A new pool is for admins only.
    shares_account: bool = False
    # The engine stops a job at its time limit. Otherwise the task's supervisor does.
    enforces_time_limits: bool = False
    # With this option, `pooldeck agent` connects the pool from a login node. Such a pool belongs to one user.
    agent_option: str = ""
    # A task's home folder outlives it, and is the same on every node.
    has_shared_home: bool = False
    # A job that may be repeated stops when it is cut off, in case it has been started elsewhere meanwhile.
    needs_leases: bool = True

    def require_library(self) -> None:
        if self.library:
            require_extra(self.library, self.extra, f"For {self.label}, the server")


AGENTS = Backend(
    name="agents", label="Agents", summary="Your own machines, each with an agent. Pooldeck places the jobs."
)


def by_name() -> dict[str, Backend]:
    return _load(tuple(settings.POOL_BACKENDS))


def choices() -> list[tuple[str, str]]:
    return [(backend.name, backend.label) for backend in by_name().values()]


@functools.cache
def _load(paths: tuple[str, ...]) -> dict[str, Backend]:
    return {backend.name: backend for backend in (AGENTS, *map(import_string, paths))}
