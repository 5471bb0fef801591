"""Does the agent's work in Slurm. That can hang for minutes, so another thread reports to the server."""

import logging
import math
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pooldeck.errors import PooldeckError
from pooldeck.monitoring.threads import in_thread
from pooldeck.node.shared_jobs import SharedJobs
from pooldeck.node.slurm import checks, commands, nodes, preparing
from pooldeck.node.slurm.client import Deferred, InDoubt, Slurm
from pooldeck.node.slurm.passage import StepPassage
from pooldeck.node.slurm.submission import Launch
from pooldeck.protocol.entries import Enter
from pooldeck.protocol.login_agents import ENDED, RUNNING, Cluster, ClusterCheck, JobReport, Order, Reply

log = logging.getLogger(__name__)

NODES_SECONDS = 60
SUBMITS_PER_STEP = 5
DEFERRAL_SECONDS = 30
# A job that has started gets this long to exit by itself, so that Slurm's accounting does not show it as cancelled.
LEAVING_SECONDS = 5


def _disk_trouble(error: OSError) -> str:
    return f"The agent cannot use {error.filename or 'its folder'}: {error.strerror}."


@dataclass
class _Unsubmitted:
    order: Order
    launch: Future[Launch] | None = None
    retry_at: float = 0.0


class Worker:
    def __init__(self, first: Reply, folder: Path, shared: SharedJobs, python: str) -> None:
        self._slurm, self._shared = Slurm(first.pool_key, folder / "batch"), shared
        self._preparer = preparing.Preparer(shared, folder, python)
        self._settings: dict[str, Any] = first.settings
        # The lock covers these three, which the reporting thread uses too.
        self._lock = threading.Lock()
        self._reports: dict[str, JobReport] = {}
        self._unsubmitted: dict[str, _Unsubmitted] = {}
        self._cancelled_at: dict[str, float] = {}
        self._signalled: set[str] = set()
        self._nodes: list[nodes.Node] = []
        self._trial: tuple[dict[str, Any], ClusterCheck] | None = None
        self._polled_at = self._nodes_read_at = -math.inf
        self._has_polled = False
        self.trouble = ""
        self.cluster: Cluster | None = None

    def accept(self, reply: Reply) -> None:
        """Take the server's reply. The next report has all its orders, so the server never thinks one lost."""
        with self._lock:
            self._settings = reply.settings
            for order in reply.orders:
                known = self._reports.get(order.key)
                if known is None or known.needs_order:
                    self._unsubmitted[order.key] = _Unsubmitted(order)
                    self._reports[order.key] = JobReport(order.key, note="The agent is about to submit it.")
            moment, cancelled = time.monotonic(), self._reports.keys() & reply.cancel
            self._cancelled_at = dict.fromkeys(cancelled, moment) | self._cancelled_at

    def open_passage(self, request: Enter) -> StepPassage:
        with self._lock:
            report = self._reports.get(request.job)
        return StepPassage(request, report.engine_id if report else "", self._shared.library())

    def reports(self) -> list[JobReport] | None:
        """Return None until Slurm has been asked, since a job that is left out counts as gone."""
        with self._lock:
            return list(self._reports.values()) if self._has_polled else None

    def step(self) -> None:
        is_due = time.monotonic() >= self._polled_at + self._settings["poll_seconds"]
        if self.trouble and not is_due:
            return
        try:
            if self.trouble or time.monotonic() >= self._nodes_read_at + NODES_SECONDS or self._has_new_settings:
                self._read_cluster()
            if is_due and (self._reports or not self._has_polled):
                self._poll()
            self._cancel(is_after_poll=is_due)
            self._submit_some()
            trouble = ""
        except commands.Unavailable as error:
            trouble = str(error)
        except OSError as error:
            trouble = _disk_trouble(error)
        if trouble != self.trouble:
            log.warning(
                "%s", f"{trouble} Jobs go on, and the agent keeps trying." if trouble else "Slurm answers again."
            )
        if trouble:
            self._polled_at = time.monotonic()
        self.trouble = trouble

    @property
    def _has_new_settings(self) -> bool:
        return self._trial is None or self._trial[0] != self._settings

    def _read_cluster(self) -> None:
        self._nodes, settings, last = nodes.read(), self._settings, self._trial and self._trial[1]
        if self._trial is None or self._has_new_settings or not self._trial[1].is_ok:
            self._trial = (settings, checks.try_settings(settings, self._nodes))
        if not self._trial[1].is_ok and self._trial[1] != last:
            log.warning("%s Change them with `pooldeck pool set`.", self._trial[1].detail)
        self.cluster = checks.describe(self._nodes, self._preparer.runtimes, self._trial[1])
        self._nodes_read_at = time.monotonic()

    def _poll(self) -> None:
        seen = {report.key: report for report in self._slurm.observe()}
        self._polled_at = time.monotonic()
        for key, report in seen.items():
            # The server would close the attempt before it had the records that the runner has left.
            if (report.phase == ENDED or report.exit_codes) and not self._shared.deliver_rest(key):
                seen[key] = JobReport(key, RUNNING, report.engine_id)
        with self._lock:
            for key, report in seen.items():
                if not report.needs_order:
                    self._unsubmitted.pop(key, None)
            own = {key: one for key, one in self._reports.items() if key in self._unsubmitted or one.refusal}
            gone = {key: JobReport(key, ENDED) for key in self._reports}
            self._reports, self._has_polled = gone | seen | own, True

    def _cancel(self, is_after_poll: bool) -> None:
        job_ids = []
        for key, since in list(self._cancelled_at.items()):
            report = self._reports[key]
            if report.phase == ENDED or not report.engine_id:
                self._forget(key)
            elif self._slurm.has_started(key):
                job_ids += [report.engine_id] if is_after_poll and time.monotonic() > since + LEAVING_SECONDS else []
            elif is_after_poll or key not in self._signalled:
                self._signalled.add(key)
                job_ids.append(report.engine_id)
        self._slurm.cancel(job_ids)

    def _forget(self, key: str) -> None:
        job = self._unsubmitted.get(key)
        if job and job.launch and not job.launch.done():
            return
        # Slurm's folder goes last, since the next agent finds the job by it.
        self._shared.remove(key)
        self._slurm.forget(key)
        self._signalled.discard(key)
        with self._lock:
            for jobs in (self._reports, self._unsubmitted, self._cancelled_at):
                jobs.pop(key, None)

    def _submit_some(self) -> None:
        count = 0
        for key, job in list(self._unsubmitted.items()):
            if count < SUBMITS_PER_STEP and key not in self._cancelled_at and time.monotonic() >= job.retry_at:
                count += self._advance(job)

    def _advance(self, job: _Unsubmitted) -> bool:
        """Prepare the job, or submit it. Return whether Slurm was called."""
        order, key, settings = job.order, job.order.key, self._settings
        if order.is_guest and (path := preparing.saved_sign_in()):
            job.retry_at = time.monotonic() + self._settings["poll_seconds"]
            note = f"It waits until the pool's owner deletes {path}, with which a job could act as them in Pooldeck."
            self._set(JobReport(key, note=note))
            return False
        if job.launch is None:
            folder = self._slurm.create_folder(key)
            job.launch = in_thread(
                lambda: self._preparer.prepare(order, folder, settings, lambda: key not in self._cancelled_at)
            )
            futures.wait([job.launch], 0 if preparing.is_slow(order) else 1)
        if not job.launch.done():
            what = "environment" if order.lock or not order.image else "image"
            self._set(JobReport(key, note=f"Its {what} is being prepared on the login node."))
            return False
        try:
            # The runner gets the variables from its own folder.
            job_id = self._slurm.submit(replace(order, variables={}), job.launch.result(), settings, self._nodes)
            log.info("Submitted run %d as job %s.", order.run_number, job_id)
            self._set(JobReport(key, engine_id=job_id, note=f"Slurm has taken it as job {job_id}."), is_settled=True)
        except Deferred as error:
            self._defer(job, error)
        except OSError as error:
            job.launch = None
            self._defer(job, Deferred(_disk_trouble(error)))
        except commands.Unavailable:
            raise
        except PooldeckError as error:
            log.warning("Run %d was not submitted. %s", order.run_number, error)
            self._set(JobReport(key, refusal=str(error)[:1500]), is_settled=True)
        except Exception:
            # One job must not stop the agent, which would meet it again after a restart.
            log.exception("Run %d was not submitted.", order.run_number)
            refusal = "The agent met an error while it submitted the job. Its log has more."
            self._set(JobReport(key, refusal=refusal), is_settled=True)
        return True

    def _defer(self, job: _Unsubmitted, error: Deferred) -> None:
        """Hold back the job, and those that would meet the same limit."""

        def place(order: Order) -> tuple[str, ...]:
            return (order.key,) if isinstance(error, InDoubt) else (order.queue, order.account, order.qos)

        for other in list(self._unsubmitted.values()):
            if place(other.order) == place(job.order):
                other.retry_at = time.monotonic() + DEFERRAL_SECONDS
                self._set(JobReport(other.order.key, note=str(error)))

    def _set(self, report: JobReport, is_settled: bool = False) -> None:
        with self._lock:
            self._reports[report.key] = report
            if is_settled:
                del self._unsubmitted[report.key]
