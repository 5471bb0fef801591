"""Runs a flow's steps on pools. One thread follows them all, while Metaflow's own decorators use a process each."""

from __future__ import annotations

import io
import json
import os
import signal
import threading
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from metaflow import metaflow_config
from metaflow.exception import METAFLOW_EXIT_DISALLOW_RETRY
from metaflow.mflog import TASK_LOG_SOURCE, mflog
from metaflow.package import MetaflowPackage
from metaflow.unbounded_foreach import UBF_CONTROL, UBF_TASK
from metaflow.util import get_username

from metaflow_extensions.pooldeck import settings
from metaflow_extensions.pooldeck.datastore import SCHEME
from metaflow_extensions.pooldeck.decorators import RUNTIME_ENVIRONMENT, PoolEnvironment
from metaflow_extensions.pooldeck.link import Link, LinkError, quoted
from metaflow_extensions.pooldeck.running import bootstrap, package
from metaflow_extensions.pooldeck.running.pipes import StepProcess
from pooldeck.protocol import steps
from pooldeck.protocol.messages import TASK_PYTHON
from pooldeck.protocol.units import format_duration

MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 1.0
# `@timeout` is a signal inside the step, which compiled code may never handle. The job is stopped this much later,
# which leaves time to save its artifacts.
TIMEOUT_MARGIN_SECONDS = 60
_FORWARDED = ("METAFLOW_PRODUCTION_TOKEN", "METAFLOW_RUNTIME_NAME", "METAFLOW_OWNER")
_FORWARDED_SETTINGS = ("DEFAULT_SECRETS_BACKEND_TYPE", "DEFAULT_SECRETS_ROLE", "AWS_SECRETS_MANAGER_DEFAULT_REGION")


class PoolStep(StepProcess):
    def __init__(self, submitted: dict[str, Any], timeout_seconds: float) -> None:
        super().__init__()
        self.number = submitted["tasks"][0]["number"]
        self.names = [task["name"] for task in submitted["tasks"]]
        self.failure = ""
        self.is_cancelled = False
        self._pool, self._timeout_seconds = submitted["pool"], timeout_seconds
        self._status = ""

    def kill(self) -> None:
        """Report the step as killed. The server stops its job once the run has ended."""
        self.exit(-signal.SIGTERM)

    def print_notice(self, text: str) -> None:
        # In this format, Metaflow shows the line but does not store it in the task's log.
        self.stderr.write(mflog.decorate(TASK_LOG_SOURCE, text) + b"\n")

    def relay(self, line: dict[str, Any]) -> None:
        text = line["text"] if line["task"] == self.names[0] else f"[{line['task']}] {line['text']}"
        moment = datetime.fromtimestamp(line["time"], timezone.utc).replace(tzinfo=None)
        # Metaflow sorts the lines of one millisecond by their ids.
        decorated = mflog.decorate(TASK_LOG_SOURCE, text, now=moment, lineid=b"%016d" % line["line"])
        self.pipe(line["stream"]).write(mflog.set_should_persist(decorated) + b"\n")

    def show_status(self, report: dict[str, Any]) -> None:
        place = (
            f"Running on {', '.join(report['nodes'])} in pool {self._pool}."
            if len(report["nodes"]) == len(self.names)
            else ""
        )
        status = place or (report["waiting_reason"] and f"Queued in pool {self._pool}. {report['waiting_reason']}")
        if status and status != self._status:
            self._status = status
            self.print_notice(status)

    def finish(self, report: dict[str, Any]) -> None:
        self.failure, self.is_cancelled = report["cause"], report["state"] == "cancelled"
        if report["state"] != "completed":
            self.print_notice(report["cause"] or "The job was cancelled in Pooldeck.")
        self.exit(
            {"completed": 0, "cancelled": METAFLOW_EXIT_DISALLOW_RETRY}.get(report["state"], report["exit_code"] or 1)
        )

    def overdue_cause(self, report: dict[str, Any]) -> str:
        if not self._timeout_seconds or report["running_seconds"] < self._timeout_seconds + TIMEOUT_MARGIN_SECONDS:
            return ""
        return f"It was stopped, since it ran past its @timeout of {format_duration(self._timeout_seconds)}."


class PoolSteps:
    def __init__(self, link: Link, flow_datastore: Any, code: Any, environment: Any) -> None:
        self._project_files = environment.project_files if isinstance(environment, PoolEnvironment) else dict
        self._link, self._datastore, self._code = link, flow_datastore, code
        self._route = quoted("flows", link.flow, "runs", link.run)
        self._uploaded: package.Uploaded | None = None
        self._steps: dict[int, PoolStep] = {}
        self._cursor = 0
        self._lock = threading.Lock()
        self._poll_now = threading.Event()
        self._watcher: threading.Thread | None = None

    def start(self, task: Any) -> PoolStep:
        decorator, cli_args = task.on_pool
        self._uploaded = uploaded = self._uploaded or package.upload(
            self._code, self._datastore, self._link, self._project_files()
        )
        spec = self._spec(task, decorator.executable, cli_args, uploaded)
        path = f"{task.flow_name}/{task.path}/{task.retries}.pool.json"
        self._datastore._storage_impl.save_bytes([(path, io.BytesIO(json.dumps(spec).encode()))], overwrite=True)
        self._link.flush()
        others = {one.name: one for one in task.decos}
        pause_minutes = (
            others["retry"].attributes["minutes_between_retries"] if "retry" in others and task.retries else 0
        )
        job = steps.StepJob(
            decorator.request(),
            task.task_id,
            task.retries,
            [TASK_PYTHON, package.BOOTSTRAP_NAME, path],
            uploaded.code_sha256,
            nodes=len(spec["ranks"]),
            may_retry=task.retries < task.user_code_retries + task.error_retries,
            delay_seconds=60 * float(pause_minutes),
        )
        # The lock keeps a concurrent poll from moving the log cursor past this step's first lines.
        with self._lock:
            submitted = self._link.call(f"{self._route}/jobs", job)
            step = PoolStep(submitted, others["timeout"].secs if "timeout" in others else 0)
            self._cursor = self._cursor if self._steps else submitted["cursor"]
            self._steps[step.number] = step
        self._poll_now.set()
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        return step

    def _spec(self, task: Any, executable: str, cli_args: Any, uploaded: package.Uploaded) -> dict[str, Any]:
        # This file exists only on this machine, and the package already has the configs' values.
        cli_args.top_level_options.pop("local-config-file", None)
        script, *arguments = cli_args.get_args()[len(cli_args.entrypoint) - 1 :]
        env = {
            **{name: os.environ[name] for name in _FORWARDED if name in os.environ},
            **{f"METAFLOW_{name}": value for name in _FORWARDED_SETTINGS if (value := getattr(metaflow_config, name))},
            **cli_args.env,
            settings.MODE_VARIABLE: settings.ON,
            "METAFLOW_USER": get_username(),
            "METAFLOW_RUN_ID": str(task.run_id),
            "METAFLOW_RUNTIME_ENVIRONMENT": RUNTIME_ENVIRONMENT,
            "METAFLOW_CODE_METADATA": self._code.package_metadata,
            "METAFLOW_CODE_SHA": uploaded.sha1,
            "METAFLOW_CODE_URL": uploaded.url,
            "METAFLOW_CODE_DS": steps.BACKEND,
        }
        return {
            "executable": executable,
            "arguments": [Path(script).name, *arguments],
            "env": {name: value for name, value in env.items() if value is not None},
            "paths": MetaflowPackage.get_post_extract_env_vars(self._code.package_metadata, bootstrap.WORK_DIR),
            "package": uploaded.url[len(SCHEME) :].partition("/")[2],
            "library_key": uploaded.library_key,
            "ranks": _ranks(task),
        }

    def _watch(self) -> None:
        pause_seconds = MIN_PAUSE_SECONDS
        stop: dict[str, str] = {}
        while True:
            if self._poll_now.wait(pause_seconds if self._steps else None):
                self._poll_now.clear()
                pause_seconds = MIN_PAUSE_SECONDS
            with self._lock:
                asked = self._steps = {number: step for number, step in self._steps.items() if step.poll() is None}
                asked = dict(asked)
                try:
                    answer = self._link.call(f"{self._route}/watch", steps.Watch(list(asked), self._cursor, stop))
                except LinkError as error:
                    answer = _failure_response(asked, error, self._cursor)
                self._cursor = answer["cursor"]
            stop = _dispatch(answer, asked)
            pause_seconds = MIN_PAUSE_SECONDS if answer["lines"] else min(1.1 * pause_seconds, MAX_PAUSE_SECONDS)
            if answer["more"]:
                self._poll_now.set()
            else:
                time.sleep(MIN_PAUSE_SECONDS / 2)


def _failure_response(asked: dict[int, PoolStep], error: LinkError, cursor: int) -> dict[str, Any]:
    report = {
        "state": "failed",
        "cause": str(error),
        "exit_code": METAFLOW_EXIT_DISALLOW_RETRY,
        "nodes": [],
        "waiting_reason": "",
    }
    return {"tasks": dict.fromkeys(map(str, asked), report), "lines": [], "cursor": cursor, "more": False}


def _dispatch(answer: dict[str, Any], asked: dict[int, PoolStep]) -> dict[str, str]:
    """Pass log lines and statuses to their steps. Return the tasks that must be stopped, each with its cause."""
    report = {asked[int(number)]: one for number, one in answer["tasks"].items()}
    by_name = {name: step for step in asked.values() for name in step.names}
    for step, one in report.items():
        step.show_status(one)
    for line in answer["lines"]:
        by_name[line["task"]].relay(line)
    for step, one in report.items():
        if one["state"]:
            step.finish(one)
    return {
        str(step.number): cause
        for step, one in report.items()
        if not one["state"] and (cause := step.overdue_cause(one))
    }


def _ranks(task: Any) -> list[dict[str, Any]]:
    """Return each node's extra arguments and variables. If an option is given twice, Metaflow uses the last."""
    nodes = getattr(task.ubf_iter, "num_parallel", 0) if task.ubf_context == UBF_CONTROL else 0
    if not nodes:
        return [{"arguments": [], "env": {settings.TASK_VARIABLE: f"{task.step}/{task.task_id}"}}]
    return [
        {
            "arguments": [
                *("--task-id", steps.worker_id(task.task_id, rank), "--split-index", str(rank)),
                *("--ubf-context", UBF_TASK if rank else UBF_CONTROL),
            ],
            "env": {
                settings.TASK_VARIABLE: f"{task.step}/{steps.worker_id(task.task_id, rank)}",
                "MF_PARALLEL_NUM_NODES": str(nodes),
                "MF_PARALLEL_NODE_INDEX": str(rank),
                "MF_PARALLEL_CONTROL_TASK_ID": task.task_id,
            },
        }
        for rank in range(nodes)
    ]
