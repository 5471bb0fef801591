"""One thread writes all that agents and scripts send, with one commit for whatever has queued up."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from django.db import connection, transaction

from pooldeck_server import database, metrics

T = TypeVar("T")


class Job(NamedTuple):
    work: Callable[[], Any]
    future: Future
    queued_at: float


# Bounds how long an acknowledgement, or a page that wants to write, waits behind a backlog.
GROUP_SECONDS = 0.05
# A job that may wait does so this long, since a commit for each would cost more than the jobs.
GATHER_SECONDS = 0.05
BEHIND_SECONDS = 0.1

_jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
_is_started = threading.Lock()
_is_urgent = threading.Event()
# When the job in hand was queued.
_in_hand_since: list[float] = []


def submit(work: Callable[[], T], may_wait: bool = False) -> Future[T]:
    """Jobs run in order. The future completes only after the commit; a failed job is rolled back alone."""
    _start()
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    _jobs.put(Job(work, future, time.monotonic()))
    if not may_wait:
        _is_urgent.set()
    return future


def run(work: Callable[[], T]) -> T:
    """Wait for the commit. Inside a transaction the work joins that, whose lock the writer could never get."""
    if not connection.in_atomic_block:
        database.let_go()
        return submit(work).result()
    with transaction.atomic():
        return work()


def lag_seconds() -> float:
    return max((time.monotonic() - since for since in list(_in_hand_since)), default=0.0)


def give_way(longest_seconds: float) -> None:
    """Before work that keeps the interpreter busy, beside which the writer would hardly move."""
    deadline = time.monotonic() + longest_seconds
    while lag_seconds() > BEHIND_SECONDS and time.monotonic() < deadline:
        time.sleep(0.01)


def _start() -> None:
    # Never released. A second writer would take an agent's batches out of order.
    if _is_started.acquire(blocking=False):
        threading.Thread(target=_run, name="writer", daemon=True).start()


def _run() -> None:
    while True:
        job = _jobs.get()
        _is_urgent.wait(job.queued_at + GATHER_SECONDS - time.monotonic())
        _is_urgent.clear()
        _write_group(job)
        if _jobs.empty():
            _in_hand_since.clear()


def _write_group(job: Job) -> None:
    futures, outcomes = [job.future], []
    _in_hand_since[:] = [job.queued_at]
    try:
        with metrics.COMMIT_SECONDS.time(), transaction.atomic():
            deadline = time.monotonic() + GROUP_SECONDS
            outcomes.append(_attempt(job.work))
            while not _jobs.empty() and time.monotonic() < deadline and not connection.needs_rollback:
                job = _jobs.get()
                futures.append(job.future)
                outcomes.append(_attempt(job.work))
            # A full disk makes SQLite undo the whole transaction, and atomic() would then end quietly.
            if connection.needs_rollback:
                raise outcomes[-1][1] or RuntimeError("the transaction was rolled back")
    except Exception as error:
        outcomes = [(None, error)] * len(futures)
        connection.close()
    for future, (result, failure) in zip(futures, outcomes, strict=True):
        if failure is None:
            future.set_result(result)
        else:
            future.set_exception(failure)


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        with transaction.atomic():
            return work(), None
    except Exception as error:
        return None, error
