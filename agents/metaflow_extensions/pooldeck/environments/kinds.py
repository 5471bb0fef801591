"""Defines the values of `--environment`. Steps load this module too, so it imports the solvers only when needed."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

from metaflow.exception import MetaflowException
from metaflow.plugins.uv.uv_environment import UVEnvironment

from metaflow_extensions.pooldeck import settings
from metaflow_extensions.pooldeck.decorators import PoolEnvironment

if TYPE_CHECKING:
    from metaflow_extensions.pooldeck.environments.plan import Plan
    from pooldeck.protocol.steps import StepRequest


class EnvironmentRefused(MetaflowException):
    headline = "Environment"


@contextlib.contextmanager
def as_metaflow_errors() -> Iterator[None]:
    from pooldeck.errors import PooldeckError

    try:
        yield
    except (PooldeckError, OSError) as error:
        # The error is printed directly, since Metaflow would treat the asterisks in version pins as bold markup.
        print(error, file=sys.stderr)
        raise EnvironmentRefused("The flow was not started, for the reason above.") from None


class Anaconda(PoolEnvironment):
    TYPE = "anaconda"
    bakes = False
    plan: Plan | None = None

    def __init__(self, flow: Any) -> None:
        self._flow, self._has_server = flow, False

    def validate_environment(self, echo: Any, datastore_type: str) -> None:
        self._has_server = settings.current.mode == settings.ON and datastore_type == "pooldeck"

    def decospecs(self) -> tuple[str, ...]:
        return ("conda",)

    def pylint_config(self) -> list[str]:
        return ["--disable=F0401"]

    def init_environment(self, echo: Any) -> None:
        """Lock each step's environment. Metaflow calls this in the flow's own process, before the run."""
        if not settings.can_solve():
            raise EnvironmentRefused(
                f"--environment={self.TYPE} needs all of Pooldeck, on Python 3.11 or later, and this is only its SDK. "
                "Start the flow where the `pooldeck env` command works."
            )
        from metaflow_extensions.pooldeck.environments.plan import Plan

        with as_metaflow_errors():
            self.plan = Plan(self._flow, self._has_server, self.bakes, getattr(self, "_force_rebuild", False))
        if not self._has_server:
            self.build()

    def with_environment(self, request: StepRequest) -> StepRequest:
        return self.plan.with_environment(request) if self.plan else request

    def build(self) -> None:
        """Build the environments. With a server, this is called once the pools have accepted every step."""
        with as_metaflow_errors():
            if self.plan:
                self.plan.build()


class FastBakery(Anaconda):
    TYPE = "fast-bakery"
    bakes = True


class Conda(Anaconda):
    TYPE = "conda"


class Pypi(Anaconda):
    TYPE = "pypi"


class Uv(PoolEnvironment, UVEnvironment):
    """Runs a pool's steps in the uv project's locked environment. Local steps stay in the flow's own Python."""

    TYPE = "uv"
    plan: Plan | None = None

    def init_environment(self, echo: Any, only_steps: Any = None) -> None:
        if self.datastore_type == "pooldeck":
            from metaflow_extensions.pooldeck.environments.plan import Plan

            with as_metaflow_errors():
                self.plan = Plan(self.flow, has_server=True, bakes=False, again=False, from_project=True)

    def with_environment(self, request: StepRequest) -> StepRequest:
        return self.plan.with_environment(request) if self.plan else request

    def project_files(self) -> dict[str, Path]:
        return self.plan.project_files() if self.plan else {}
