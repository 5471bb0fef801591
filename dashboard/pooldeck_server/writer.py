"""One thread writes all that agents and scripts send, with one commit for whatever has queued up."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from django.db import connection, transaction

from pooldeck_server import database, metrics

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future]

# Bounds how long an acknowledgement, or a page that wants to write, waits behind a backlog.
GROUP_SECONDS = 0.05

_jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
_is_started = threading.Lock()


def submit(work: Callable[[], T]) -> Future[T]:
    """Jobs run in order. The future completes only after the commit; a failed job is rolled back alone."""
    _start()
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    _jobs.put((work, future))
    return future


def run(work: Callable[[], T]) -> T:
    """Wait for the commit. Inside a transaction the work joins that, whose lock the writer could never get."""
    if not connection.in_atomic_block:
        database.let_go()
        return submit(work).result()
    with transaction.atomic():
        return work()


def _start() -> None:
    # Never released. A second writer would take an agent's batches out of order.
    if _is_started.acquire(blocking=False):
        threading.Thread(target=_run, name="writer", daemon=True).start()


def _run() -> None:
    while True:
        _write_group(_jobs.get())


def _write_group(job: Job) -> None:
    futures, outcomes = [job[1]], []
    try:
        with metrics.COMMIT_SECONDS.time(), transaction.atomic():
            deadline = time.monotonic() + GROUP_SECONDS
            outcomes.append(_attempt(job[0]))
            while not _jobs.empty() and time.monotonic() < deadline and not connection.needs_rollback:
                work, future = _jobs.get()
                futures.append(future)
                outcomes.append(_attempt(work))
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
