"""Defines `@pool`, and versions of `@kubernetes` and `@batch` that use pools. `running.pool_steps` runs the steps."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metaflow.decorators import StepDecorator
from metaflow.exception import MetaflowException
from metaflow.metaflow_environment import MetaflowEnvironment
from metaflow.plugins.aws.batch import batch_decorator
from metaflow.plugins.kubernetes import kubernetes_decorator
from metaflow.unbounded_foreach import UBF_CONTROL

from metaflow_extensions.pooldeck import settings

if TYPE_CHECKING:
    from pooldeck.protocol.steps import StepRequest

RUNTIME_ENVIRONMENT = "pooldeck"
_AMOUNTS = ("cpu", "gpu", "memory")
_SUPPORTED = {*_AMOUNTS, "name", "gpu_type", "priority", "image", "queue", "compute_pool", "executable"}


class PoolError(MetaflowException):
    headline = "Pooldeck"


class PoolEnvironment(MetaflowEnvironment):
    """The base class of the `--environment` kinds that a pool can build. Pools cannot build Metaflow's own kinds."""

    def with_environment(self, request: StepRequest) -> StepRequest:
        """Return the request with the lock or the image that its step runs in."""
        raise NotImplementedError

    def project_files(self) -> dict[str, Path]:
        """Return the files that nodes need to install the flow's own project, by their names in the run's code."""
        return {}


class PoolDecorator(StepDecorator):
    """Run this step on a Pooldeck pool.

    Parameters
    ----------
    name : str, optional
        The pool. Without one, any of yours that fits.
    cpu, gpu, memory : number, optional
        What to reserve on each node; memory is in MB. Where `@resources` gives one too, the larger counts.
    gpu_type : str, optional
        A model or a size, such as "H100" or "24GB".
    priority : int, optional
        From -100 to 100.
    image : str, optional
        A container image.
    """

    name = "pool"
    backend = ""
    defaults: dict[str, Any] = dict.fromkeys(("name", *_AMOUNTS, "gpu_type", "priority", "image"))

    def step_init(
        self, flow: Any, graph: Any, step_name: str, decorators: Any, environment: Any, flow_datastore: Any, logger: Any
    ) -> None:
        self._step, self._decorators, self._environment = step_name, decorators, environment
        has_stock_environment = environment.TYPE == "uv" or any(
            one.name in ("conda", "pypi") and str(one.attributes.get("disabled")).lower() != "true"
            for one in decorators
        )
        if settings.current.mode != settings.ON:
            raise PoolError(
                f"Step *{step_name}* is to run on a pool, but Metaflow is not using Pooldeck. Run `pooldeck login`; "
                f"if Metaflow is set up for something else, also set {settings.MODE_VARIABLE}=on."
            )
        if has_stock_environment and not isinstance(environment, PoolEnvironment):
            raise PoolError(
                f"Step *{step_name}* is to run on a pool, which builds @conda, @pypi and @anaconda. That takes "
                "--environment=conda, pypi, uv, anaconda or fast-bakery, and all of Pooldeck here, not only its SDK."
            )
        self.request()

    def _attribute(self, *names: str) -> Any:
        """Return the first value that any of the pool decorators sets, since `--with pool` adds one beside `@batch`."""
        values = (
            one.attributes.get(name) for name in names for one in self._decorators if isinstance(one, PoolDecorator)
        )
        return next((value for value in values if value not in (None, "")), None)

    def _amount(self, name: str) -> float | None:
        """Return the largest amount that the user stated. Metaflow's defaults, such as 4 GB, do not count."""
        declaring = [
            one
            for one in self._decorators
            if (isinstance(one, PoolDecorator) or one.name == "resources")
            and one.attributes.get(name) is not None
            and (name in one._user_defined_attributes or one.attributes[name] != one.defaults[name])
        ]
        return max((self._number(name, one.attributes[name]) for one in declaring), default=None)

    def _number(self, name: str, value: Any) -> float:
        is_whole = name in ("gpu", "priority")
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not abs(number) < 1e9 or (number < 0 and name != "priority") or (is_whole and number % 1):
            raise PoolError(
                f"Step *{self._step}* has {name}={value!r}. Give a {'whole ' * is_whole}number, without a unit."
            )
        return number

    def request(self) -> StepRequest:
        from pooldeck.protocol import limits, steps

        request = steps.StepRequest(
            self._step,
            pool=str(self._attribute("name") or ""),
            hint=str(self._attribute("compute_pool", "queue") or ""),
            backend=next(
                (one.backend for one in self._decorators if isinstance(one, PoolDecorator) and one.backend), ""
            ),
            gpus=int(self._amount("gpu") or 0),
            gpu_type=str(self._attribute("gpu_type") or ""),
            cpus=self._amount("cpu"),
            memory_bytes=int((self._amount("memory") or 0) * limits.MIB),
            priority=int(self._number("priority", self._attribute("priority") or 0)),
            image=str(self._attribute("image") or ""),
            allow_incompatible=os.environ.get(steps.OVERRIDE_VARIABLE, "").lower() in ("1", "true", "yes", "on"),
        )
        return (
            self._environment.with_environment(request) if isinstance(self._environment, PoolEnvironment) else request
        )

    @property
    def executable(self) -> str:
        return str(self._attribute("executable") or "")

    @property
    def ignored(self) -> list[str]:
        ours = (one for one in self._decorators if isinstance(one, PoolDecorator))
        return sorted({name for one in ours for name, value in one.attributes.items() if value} - _SUPPORTED)

    def runtime_step_cli(self, cli_args: Any, retry_count: int, max_user_code_retries: int, ubf_context: Any) -> None:
        # After a crash, `@catch` has one more attempt, which runs none of the user's code.
        cli_args.task.on_pool = (self, cli_args) if retry_count <= max_user_code_retries else None

    def task_pre_step(
        self,
        step_name: str,
        task_datastore: Any,
        metadata: Any,
        run_id: str,
        task_id: str,
        flow: Any,
        graph: Any,
        retry_count: int,
        max_user_code_retries: int,
        ubf_context: Any,
        inputs: Any,
    ) -> None:
        from pooldeck.protocol.steps import worker_id

        if ubf_context == UBF_CONTROL and os.environ.get("METAFLOW_RUNTIME_ENVIRONMENT") == RUNTIME_ENVIRONMENT:
            ranks = range(int(os.environ["MF_PARALLEL_NUM_NODES"]))
            flow._control_mapper_tasks = [f"{run_id}/{step_name}/{worker_id(task_id, rank)}" for rank in ranks]


class KubernetesDecorator(PoolDecorator):
    """Run this step on a Pooldeck pool. It takes the arguments of Metaflow's own `@kubernetes`."""

    name = backend = "kubernetes"
    defaults = dict.fromkeys(kubernetes_decorator.KubernetesDecorator.defaults)


class BatchDecorator(PoolDecorator):
    """Run this step on a Pooldeck pool. It takes the arguments of Metaflow's own `@batch`."""

    name, backend = "batch", "aws_batch"
    defaults = dict.fromkeys(batch_decorator.BatchDecorator.defaults)
