"""Lays out the live cards of tasks. The browser fills in the numbers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pooldeck_server.fleet.pools.models import Gpu
from pooldeck_server.integrations.metaflow import cards as step_cards
from pooldeck_server.integrations.metaflow.models import StepCard, StepTask
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.findings.models import Finding
from pooldeck_server.tracking.runs import selectors as runs
from pooldeck_server.tracking.runs.models import FINAL_STATES, WAITING_STATES, Attempt, Job, Run, State, Task
from pooldeck_server.tracking.runs.tags import CLOSING_DETAIL
from pooldeck_server.tracking.series.gauges import GPU_READINGS, Gauge, gpu_gauge, host_gauges
from pooldeck_server.tracking.series.models import Kind

# With more GPUs than this, a brief card shows them all in one row.
BRIEF_GPU_ROWS = 2
_BENCHMARK_FIGURES = {"squarings_per_second": "squarings/s", "tflops": "TFLOP/s", "squarings": "completed"}
_ALL_REDUCE_FIGURES = {"bus_gb_per_second": "GB/s on the bus", "all_reduces": "all-reduces"}


@dataclass(frozen=True)
class Card:
    task: Task
    attempt: Attempt | None
    may_cancel: bool
    step_task: StepTask | None = None
    step_cards: Sequence[StepCard] = ()
    findings: Sequence[Finding] = ()
    # A card is brief when its page shows several.
    is_brief: bool = False
    may_enter: bool = False

    @property
    def offers_stacks(self) -> bool:
        if not (self.may_enter and self.attempt and self.task.job and self.state == State.RUNNING):
            return False
        return bool(self.attempt.node_id) or self.task.job.pool.support.entry

    @property
    def is_benchmark(self) -> bool:
        return self.task.run.kind == Run.Kind.BENCHMARK

    @property
    def is_earlier(self) -> bool:
        return self.attempt is not None and self.attempt.pk != self.task.latest_attempt_id

    @property
    def state(self) -> str:
        attempt = self.attempt
        if not (attempt and self.is_earlier):
            return self.task.state
        if attempt.ended_at is None:
            return State.LOST if (attempt.node or attempt).silent else State.RUNNING
        # `Stop.FAILED` marks a rank that was stopped because another rank had failed.
        if attempt.end_reason in ("cancelled", Job.Stop.INTERRUPTED, Job.Stop.FAILED):
            return "stopped"
        return State.COMPLETED if attempt.has_succeeded else State.FAILED

    @property
    def cause(self) -> str:
        return self.attempt.message if self.attempt and self.is_earlier else self.task.cause

    @property
    def has_ended(self) -> bool:
        return self.state in (*FINAL_STATES, "stopped")

    @property
    def cancel_detail(self) -> str:
        if self.step_task:
            return "The flow cannot go on without it, so the whole run is cancelled."
        if self.task.state == State.LOST:
            return CLOSING_DETAIL
        if self.task.state in WAITING_STATES:
            return "It leaves the queue, with any other ranks of its job."
        if self.task.job and self.task.job.nodes > 1:
            return "Its whole gang is cancelled with it. Each rank gets SIGTERM and the pool's grace period."
        if self.task.job_id:
            return "It gets SIGTERM and the pool's grace period; then all its processes are ended."
        return "Its script is interrupted, as by Ctrl-C."

    @property
    def is_stopping(self) -> bool:
        job, task = self.task.job, self.task
        is_told = task.cancel_requested or (
            task.state == State.RUNNING and job is not None and job.stage == Job.Stage.STOPPING
        )
        return is_told and not task.is_final and not self.is_earlier

    @cached_property
    def gpus(self) -> list[Gpu]:
        return self.attempt.own_gpus if self.attempt else []

    @property
    def is_simulated(self) -> bool:
        return any(gpu.simulated for gpu in self.gpus)

    @property
    def device(self) -> str:
        if self.attempt and (stated := self.attempt.facts.get("device_name")):
            return str(stated)[:100]
        gpus = [gpu for gpu in self.gpus if not gpu.simulated]
        return "" if not gpus else gpus[0].model if len(gpus) == 1 else f"{len(gpus)} × {gpus[0].model}"

    @cached_property
    def figures(self) -> list[Gauge]:
        shown = getattr(getattr(self.attempt, "stream", None), "card_metrics", [])
        if not self.is_benchmark:
            return [Gauge(Kind.METRIC, name, name) for name, _ in shown[:3]]
        if self.attempt is None or (self.has_ended and not shown):
            return []
        finals = {name: value for name, value in self.attempt.facts.items() if isinstance(value, int | float)}
        labels = _ALL_REDUCE_FIGURES if "nodes" in self.task.run.params else _BENCHMARK_FIGURES
        labels = labels | ({"pair_gb_per_second": "GB/s in its best pair"} if "pair_gb_per_second" in finals else {})
        return [Gauge(Kind.METRIC, name, label, final=finals.get(name)) for name, label in labels.items()]

    @property
    def gauge_rows(self) -> list[list[Gauge]]:
        # The first readings arrive after one second, or after two for a step outside a pool.
        if self.attempt is None or (self.has_ended and (self.attempt.duration_seconds or 0) < 1):
            return []
        if self.step_task and not self.task.job_id:
            is_unread = self.has_ended and (self.attempt.duration_seconds or 0) < 2.5
            # An attempt without a host has no process that takes readings.
            if is_unread or not self.attempt.host:
                return []
        real = [gpu for gpu in self.gpus if not gpu.simulated]
        if self.is_brief and len(real) > BRIEF_GPU_ROWS:
            return [_card_gauges(real, f"{len(real)} GPUs")]
        return [_card_gauges([gpu], str(gpu)) for gpu in real] or [host_gauges()]


def _card_gauges(gpus: Sequence[Gpu], label: str) -> list[Gauge]:
    """Build one row of gauges. With several GPUs, each gauge draws a line for each and shows their mean."""
    row: list[Gauge] = []
    for name in list(GPU_READINGS)[:4]:
        first, *others = gauges = [gpu_gauge(gpu, name) for gpu in gpus]
        top = max((gauge.top for gauge in gauges if gauge.top), default=None)
        row.append(replace(first, label=first.label if row else label, top=top, others=[one.key for one in others]))
    return row


def cards(caller: Caller, tasks: Iterable[Task], earlier: Attempt | None = None, is_brief: bool = False) -> list[Card]:
    """Build a card for each task's latest attempt. For a single task, `earlier` may select another attempt."""
    attempts = {task: earlier or task.latest_attempt for task in tasks}
    step_tasks = StepTask.objects.in_bulk([task.pk for task in attempts if task.run.kind == Run.Kind.METAFLOW])
    # Metaflow numbers attempts from 0.
    shown = step_cards.of_tasks(step_tasks.values(), earlier.number - 1 if earlier else None) if step_tasks else {}
    findings = defaultdict(list)
    for finding in Finding.objects.filter(attempt__in=[attempt.pk for attempt in attempts.values() if attempt]):
        findings[finding.attempt_id].append(finding)
    return [
        Card(
            task,
            attempt,
            not (earlier or task.is_final or task.cancel_requested) and runs.may_change(caller, task.run),
            step_tasks.get(task.pk),
            shown.get(task.pk, ()),
            findings[attempt.pk] if attempt else (),
            is_brief,
            runs.may_enter(caller, task.run),
        )
        for task, attempt in attempts.items()
    ]
