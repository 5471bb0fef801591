"""The Compute > Queue page, which shows each pool's waiting jobs, running jobs and GPU timeline."""

from dataclasses import dataclass

from django.core.paginator import Page, Paginator
from django.db.models import Case, When
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from pooldeck.protocol.jobs import CYCLE, INTERRUPTIBLE
from pooldeck.protocol.units import format_rough
from pooldeck_server.compute.scheduling import timeline
from pooldeck_server.compute.scheduling.policy.model import Need
from pooldeck_server.compute.scheduling.timeline_layout import Timeline, lay_out
from pooldeck_server.core.database import consistent_read
from pooldeck_server.fleet.pools import selectors
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.team.accounts.selectors import projects
from pooldeck_server.tracking.runs.models import Job, State, Task
from pooldeck_server.tracking.runs.selectors import may_change, queue_of

RANGES = {"10m": 600, "2h": 7200, "12h": 12 * 3600, "2d": 2 * 86400}
# The first page size is for a single pool, and the second for each of several.
ROWS, FEW_ROWS = 25, 8
NODES, FEW_NODES = 16, 4
FORECAST_BUDGET_SECONDS = 0.25


@dataclass(frozen=True)
class Row:
    job: Job
    position: int
    # This is the predicted time until the job starts or stops.
    change: str
    may_change: bool
    # This is the cause if the job is lost.
    loss: str

    @property
    def need(self) -> str:
        job = self.job
        total = Need(job.total_gpus, job.millicpus * job.nodes, job.memory_bytes * job.nodes, gpu_type=job.gpu_type)
        return f"{total} on {job.nodes} nodes" if job.nodes > 1 else str(total)


@dataclass(frozen=True)
class PoolQueue:
    pool: Pool
    waiting: Page
    waiting_rows: list[Row]
    running: Page
    running_rows: list[Row]
    nodes: Page
    timeline: Timeline
    is_cut: bool
    lost_count: int

    @property
    def running_count(self) -> int:
        return self.running.paginator.count - self.lost_count

    @property
    def has_priorities(self) -> bool:
        return self.pool.support.priorities


def _rows(caller: Caller, page: Page, changes: dict[int, float], losses: dict[int, str]) -> list[Row]:
    return [
        Row(
            job,
            position,
            format_rough(changes[job.pk]) if changes.get(job.pk, 0) >= 1 else "",
            # A job that is stopping for good has already been cancelled or has failed.
            may_change(caller, job.run) and (job.stage != Job.Stage.STOPPING or job.tries_again),
            losses.get(job.pk, ""),
        )
        for position, job in enumerate(page, page.start_index())
    ]


def _queue_of(request: HttpRequest, pool: Pool, own_projects: set[int], seconds: int, pool_count: int) -> PoolQueue:
    rows, node_count = (ROWS, NODES) if pool_count == 1 else (FEW_ROWS, FEW_NODES)
    placed = pool.jobs.filter(stage__in=[Job.Stage.PLACED, Job.Stage.STOPPING]).select_related("run__flow")
    placed = placed.order_by(Case(When(mode=CYCLE, then=0), When(mode=INTERRUPTIBLE, then=1), default=2), "pk")
    waiting = Paginator(queue_of(pool.pk, timezone.now()), rows).get_page(request.GET.get("page"))
    running = Paginator(placed, rows).get_page(request.GET.get("running"))
    nodes = Paginator(selectors.nodes_with_gpus().filter(pool=pool), node_count).get_page(request.GET.get("nodes"))

    now, names = timezone.now(), {node.name for node in nodes}
    past = timeline.history(list(nodes), now, seconds)
    coming = timeline.forecast(pool, now, max(seconds, pool.period_seconds), FORECAST_BUDGET_SECONDS / pool_count)
    shown = [one for one in coming.bookings if one.placement.node in names and one.start < seconds]
    bookings = [*past, *shown[: timeline.MAX_BOOKINGS]]
    jobs = Job.objects.select_related("run__flow").defer("run__params", "run__notes")
    drawing = lay_out(
        list(nodes), bookings, jobs.in_bulk({one.job_id for one in bookings}), own_projects, seconds, coming.seconds
    )
    caller, is_cut = caller_of(request), len(past) == timeline.MAX_BOOKINGS
    losses = dict(Task.objects.filter(state=State.LOST, job__in=placed.order_by()).values_list("job", "cause"))
    waiting_rows = _rows(caller, waiting, coming.next_starts, {})
    running_rows = _rows(caller, running, coming.next_stops, losses)
    return PoolQueue(pool, waiting, waiting_rows, running, running_rows, nodes, drawing, is_cut, len(losses))


@consistent_read()
def queue(request: HttpRequest) -> HttpResponse:
    pools, own_projects = list(selectors.bare_pools()), set(projects(caller_of(request)).values_list("pk", flat=True))
    chosen = selectors.bare_pool_named(request.GET["pool"]) if request.GET.get("pool") else None
    active = Job.objects.filter(stage__in=[Job.Stage.QUEUED, Job.Stage.PLACED, Job.Stage.STOPPING])
    busy = set(active.values_list("pool_id", flat=True).distinct())
    with_gpus = set(selectors.nodes_with_gpus().order_by().values_list("pool_id", flat=True).distinct())
    shown = [chosen] if chosen else [pool for pool in pools if pool.pk in busy | with_gpus]
    span = request.GET["range"] if request.GET.get("range") in RANGES else "2h"
    context = {
        "pools": pools,
        "chosen": chosen,
        "queues": [_queue_of(request, pool, own_projects, RANGES[span], len(shown)) for pool in shown],
        "own_projects": own_projects,
        "ranges": RANGES,
        "range": span,
    }
    return render(request, "compute/scheduling/queue.html", context)
