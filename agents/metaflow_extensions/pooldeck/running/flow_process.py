"""Reports for the process that a user starts with `run` or `resume`. The run ends when this process does."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from typing import Any, Callable, Iterator

from metaflow.exception import MetaflowException
from metaflow.includefile import IncludedFile
from metaflow.runtime import TaskFailed

from metaflow_extensions.pooldeck import settings
from metaflow_extensions.pooldeck.decorators import PoolDecorator, PoolError
from metaflow_extensions.pooldeck.environments.kinds import Anaconda
from metaflow_extensions.pooldeck.link import SHORT_RETRY_SECONDS
from metaflow_extensions.pooldeck.running.local_step import LocalStep
from metaflow_extensions.pooldeck.running.pool_steps import PoolStep, PoolSteps
from pooldeck.client.api import Api
from pooldeck.client.config import SignIn
from pooldeck.protocol import limits, steps
from pooldeck.protocol.batch import Ended
from pooldeck.protocol.tracking import Opening
from pooldeck.sdk import exits, secrets, starting, values
from pooldeck.sdk.notices import never_raises, notify
from pooldeck.sdk.sender_process.link import TIMEOUT_SECONDS


def prepare(flow: Any, datastore: Any, metadata: Any, environment: Any, options: dict[str, Any]) -> None:
    """Check the flow and build its environments first, so that a run that could not finish is never created."""
    if options.get("skip_decorator_hooks"):
        return
    in_order = [getattr(flow, name) for name in flow._graph.sorted_nodes]
    remote = [next((one for one in step.decorators if isinstance(one, PoolDecorator)), None) for step in in_order]
    decorators = [one for one in remote if one]
    if datastore.TYPE == steps.BACKEND and metadata.TYPE != steps.BACKEND:
        raise PoolError("Pooldeck's datastore needs its metadata too. Add --datastore=local, or leave out --metadata.")
    if decorators and datastore.TYPE != steps.BACKEND:
        raise PoolError(
            "Steps on pools need Pooldeck's datastore. Leave out --datastore; or, for Metaflow's own @kubernetes and "
            f"@batch, set {settings.MODE_VARIABLE}={settings.METADATA}."
        )
    if metadata.TYPE != steps.BACKEND:
        return
    metadata.extra_run_fields = {"reports_exit": True, "resumes": str(options.get("clone_run_id") or "")}
    routes = metadata.link.call("routes", [one.request() for one in decorators]) if decorators else []
    notices = [notice for route in routes for notice in route["notices"]]
    notices += [f"Pools ignore these options: {', '.join(one.ignored)}." for one in decorators if one.ignored]
    for notice in dict.fromkeys(notices):
        notify(notice)
    if isinstance(environment, Anaconda):
        environment.build()


class FlowProcess:
    def __init__(self, flow: Any, graph: Any, datastore: Any, metadata: Any, environment: Any, package: Any) -> None:
        self._flow, self._metadata, self._link = flow, metadata, metadata.link
        self._api = Api(SignIn(settings.current.url, settings.current.token))
        self._pool_steps = PoolSteps(self._link, datastore, package, environment)
        self._steps: dict[str, LocalStep | PoolStep] = {}
        self._sender_threads: list[threading.Thread] = []
        self._expected: Counter[str] = Counter()
        self._is_cancelled, self._failure = False, ""
        secrets.learn_environment()
        # The session's sender is a separate process, so it can report that this one was killed.
        self._session = starting.open_session(self._opening(metadata.run_uuid), self._api.url)
        starting.record_provenance(self._session, with_git=True)
        described = [steps.GraphStep(node.name, node.type, node.out_funcs, node.doc or "") for node in graph]
        self._link.describe(described, plan.lock_ids if (plan := getattr(environment, "plan", None)) else [])

    def _opening(self, attempt: str, task: int = 0) -> Opening:
        place = (self._metadata.run_uuid, self._link.project, self._flow.name, os.uname().nodename)
        return Opening(attempt, *place, time.time(), task=task)

    def recording(self, logger: Callable[..., None]) -> Callable[..., None]:
        """Wrap Metaflow's logger to copy its messages into the run's log, except step output, which has a `head`."""

        def log(body: str = "", *arguments: Any, **options: Any) -> None:
            logger(body, *arguments, **options)
            if not options.get("head") and not self._session.is_over:
                lines = [line[: limits.LOG_LINE_CHARS] for line in str(body).splitlines()]
                never_raises(self._session.writer.lines)("stdout", secrets.masked_lines(lines))

        return log

    def expect(self, step: str) -> None:
        self._expected[step] += 1
        self._link.expect(step, self._expected[step])

    def launch(self, task: Any, command: list[str], env: dict[str, str], **_: Any) -> LocalStep | PoolStep:
        name = f"{task.step}/{task.task_id}"
        # Forget the finished steps, since each keeps two pipes open.
        for over in [other for other, step in self._steps.items() if step.poll() is not None]:
            self._is_cancelled |= self._steps.pop(over).is_cancelled
        step: LocalStep | PoolStep
        if getattr(task, "on_pool", None):
            step = self._pool_steps.start(task)
        else:
            opening = self._opening(str(uuid.uuid4()), self._metadata.task_numbers[name])
            own = {settings.TASK_VARIABLE: name, settings.CHECKOUTS_VARIABLE: json.dumps(settings.checkouts)}
            step = LocalStep(opening, command, {**env, **own}, self._api)
            self._sender_threads = [*filter(threading.Thread.is_alive, self._sender_threads), step.sender_thread]
        self._steps[name] = step
        return step

    def abort(self, error: BaseException | None) -> None:
        for name, step in self._steps.items():
            if isinstance(error, TaskFailed) and step.poll() and f"task-id {name.rpartition('/')[2]})" in str(error):
                self._failure = f"Task {name} failed. {step.failure}".strip()
            if isinstance(step, PoolStep):
                step.kill()
            else:
                step.is_interrupted = isinstance(error, KeyboardInterrupt)
        if isinstance(error, KeyboardInterrupt):
            self._link.retry_seconds = SHORT_RETRY_SECONDS

    @contextlib.contextmanager
    def running(self, parameters: Any) -> Iterator[None]:
        self._record_parameters(parameters)
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            # Treat SIGTERM like Ctrl-C. It arrives, for example, when the job that runs this flow is cancelled.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield
            self._link.flush()
        finally:
            error = sys.exc_info()[1]
            self._is_cancelled |= any(step.is_cancelled for step in self._steps.values())
            self._end(Ended("cancelled") if error and self._is_cancelled else _end_of(error, self._failure))
            if isinstance(error, Exception) and self._is_cancelled:
                raise PoolError("The run was cancelled in Pooldeck.") from None

    @never_raises
    def _record_parameters(self, stored: Any) -> None:
        given = {name: stored[name] for name, _ in self._flow._get_parameters() if name in stored}
        files = {
            name: f"a file of {value.size:,} bytes" for name, value in given.items() if isinstance(value, IncludedFile)
        }
        self._session.describe(params=values.params_of({**given, **files}))

    def _end(self, ended: Ended) -> None:
        """Deliver the steps' records first, since ending the run cancels any step that is still open."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            for sender_thread in self._sender_threads:
                sender_thread.join(max(0.0, deadline - time.monotonic()))
        finally:
            self._session.end(ended)
        self._session.wait()


def _end_of(error: BaseException | None, failure: str) -> Ended:
    if isinstance(error, MetaflowException):
        message = failure or secrets.masked(" ".join(str(error).replace("*", "").split()))
        return Ended("exited", exit_code=1, message=message[:1000])
    return exits.end_for_exception(error)
