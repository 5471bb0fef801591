"""One thread writes all that agents and scripts send, with one commit for whatever has queued up."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from django.db import connection, transaction

from pooldeck_server import database, metrics

T = TypeVar("T")
Item = TypeVar("Item")

# Bounds how long an acknowledgement, or a page that wants to write, waits behind a backlog.
GROUP_SECONDS = 0.05
# A job that may wait does so this long, since a commit for each would cost more than the jobs.
GATHER_SECONDS = 0.1
TAKEN_TOGETHER = 50
BEHIND_SECONDS = 0.1


class _Job(NamedTuple):
    # For each item, it returns a result or an exception.
    take: Callable[[list[Any]], list[Any]]
    item: Any
    future: Future
    queued_at: float


_ahead: deque[_Job] = deque()
_behind: deque[_Job] = deque()
_has_work, _is_urgent = threading.Event(), threading.Event()
_is_started = threading.Lock()
# When the oldest job that is not done was queued.
_behind_since: list[float] = []


def submit(work: Callable[[], T]) -> Future[T]:
    """Jobs run in order. The future completes only after the commit; a failed job is rolled back alone."""
    return _queue(_behind, _call, work, may_wait=False)


def submit_ahead(take: Callable[[list[Item]], list[T | Exception]], item: Item, may_wait: bool) -> Future[T]:
    """It overtakes what `submit` has queued, and nothing overtakes it. Neighbours share one call of `take`."""
    return _queue(_ahead, take, item, may_wait)


def run(work: Callable[[], T]) -> T:
    """Wait for the commit. Inside a transaction the work joins that, whose lock the writer could never get."""
    if not connection.in_atomic_block:
        database.let_go()
        return submit(work).result()
    with transaction.atomic():
        return work()


def lag_seconds() -> float:
    return max((time.monotonic() - since for since in list(_behind_since)), default=0.0)


def give_way(longest_seconds: float) -> None:
    """Before work that keeps the interpreter busy, beside which the writer would hardly move."""
    deadline = time.monotonic() + longest_seconds
    while lag_seconds() > BEHIND_SECONDS and time.monotonic() < deadline:
        time.sleep(0.01)


def _call(works: list[Callable[[], T]]) -> list[T]:
    return [work() for work in works]


def _queue(lane: deque[_Job], take: Callable[..., Any], item: Any, may_wait: bool) -> Future:
    # Never released. A second writer would take an agent's batches out of order.
    if _is_started.acquire(blocking=False):
        threading.Thread(target=_run, name="writer", daemon=True).start()
    future: Future = Future()
    future.set_running_or_notify_cancel()
    lane.append(_Job(take, item, future, time.monotonic()))
    if not may_wait:
        _is_urgent.set()
    _has_work.set()
    return future


def _run() -> None:
    while _has_work.wait():
        _is_urgent.wait(GATHER_SECONDS)
        _has_work.clear()
        _is_urgent.clear()
        began = time.monotonic()
        while _behind or (_ahead and _ahead[0].queued_at <= began):
            _behind_since[:] = [max(began, min(lane[0].queued_at for lane in (_ahead, _behind) if lane))]
            _write_group()
        _behind_since.clear()


def _next_jobs() -> list[_Job]:
    # Looked at first, so that all that was queued ahead before this job is seen.
    has_other = bool(_behind)
    if not _ahead:
        return [_behind.popleft()] if has_other else []
    jobs = [_ahead.popleft()]
    while _ahead and _ahead[0].take is jobs[0].take and len(jobs) < TAKEN_TOGETHER:
        jobs.append(_ahead.popleft())
    return jobs


def _write_group() -> None:
    jobs = _next_jobs()
    try:
        with metrics.COMMIT_SECONDS.time(), transaction.atomic():
            deadline = time.monotonic() + GROUP_SECONDS
            outcomes = _attempt(jobs)
            while time.monotonic() < deadline and not connection.needs_rollback and (more := _next_jobs()):
                jobs += more
                outcomes += _attempt(more)
            # A full disk makes SQLite undo the whole transaction, and atomic() would then end quietly.
            if connection.needs_rollback:
                raise outcomes[-1] if isinstance(outcomes[-1], Exception) else RuntimeError("It was rolled back.")
    except Exception as error:
        outcomes = [error] * len(jobs)
        connection.close()
    for job, outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)


def _attempt(jobs: list[_Job]) -> list[Any]:
    try:
        with transaction.atomic():
            return jobs[0].take([job.item for job in jobs])
    except Exception as error:
        return [error] * len(jobs)
