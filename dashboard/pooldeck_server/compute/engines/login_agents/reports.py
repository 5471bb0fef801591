"""Stores a login agent's report, and answers with the jobs that it has to submit and to cancel."""

from dataclasses import asdict, replace
from datetime import datetime, timedelta
from typing import Any

from pooldeck.protocol import login_agents
from pooldeck.protocol.login_agents import ENDED, JobReport, Order, Reply, Report
from pooldeck.protocol.names import one_line
from pooldeck_server.compute.agents import preparation
from pooldeck_server.compute.engines import reconciler
from pooldeck_server.compute.engines.interface import CAUSE_CHARS, Submission
from pooldeck_server.compute.entry import selectors as entries
from pooldeck_server.core.errors import Conflict, Refused
from pooldeck_server.fleet.pools import selectors as pools
from pooldeck_server.fleet.pools import setup
from pooldeck_server.fleet.pools.models import LoginAgent, NodeShape, Pool
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.runs.models import Job
from pooldeck_server.tracking.runs.selectors import queued_jobs

ORDERS_PER_REPLY = 20
# A report that brings no news is written down only this often.
HEARTBEAT = timedelta(seconds=5)
_REPLACED = "Another agent has taken over the pool, so this one is not needed."


def handle(agent: LoginAgent, report: Report, now: datetime) -> Reply:
    _validate(report)
    pool = agent.pool
    news: dict[str, Any] = {"trouble": one_line(report.trouble)[:CAUSE_CHARS]}
    if report.is_first:
        setup.require_same_place(agent, report.place)
        news |= {"instance": report.instance, "host": one_line(report.host), "place": report.place}
    elif report.instance != agent.instance:
        raise Conflict(_REPLACED, login_agents.REPLACED)
    if report.jobs is not None:
        news["jobs"] = [asdict(one) for one in [*report.jobs, *_forgotten(pool, report.jobs)]]
    if report.cluster:
        news["cluster"] = asdict(report.cluster)
    news = {name: value for name, value in news.items() if value != getattr(agent, name)}
    if news or not agent.last_seen_at or now - agent.last_seen_at > HEARTBEAT:
        # If another agent has taken over meanwhile, this writes nothing, and the next report is refused.
        LoginAgent.objects.filter(pk=agent.pk, instance=agent.instance).update(last_seen_at=now, **news)
    orders = [] if report.is_first or report.trouble else _orders(pool, news.get("jobs", agent.jobs))
    return Reply(pool.uuid.hex, pool.backend_settings, orders, agent.cancelled, entries.requests_for(agent, now))


def _validate(report: Report) -> None:
    groups = report.cluster.groups if report.cluster else []
    names = [name for group in groups for name in (*group.ready, *group.unready, *group.gpus)]
    limits = [(group.cpus, NodeShape.MAX_CPUS) for group in groups]
    limits += [(group.memory_bytes, NodeShape.MAX_MEMORY_BYTES) for group in groups]
    limits += [(count, NodeShape.MAX_CPUS) for group in groups for count in group.gpus.values()]
    limits += [(sum(len(group.gpus) or 1 for group in groups), setup.MAX_SHAPES)]
    limits += [(sum(len(group.ready) + len(group.unready) for group in groups), login_agents.MAX_NODES)]
    names += [report.cluster.platform, report.cluster.python] if report.cluster else []
    limits += [(len(report.place), 5000), *((len(text), 255) for text in (report.instance, report.host, *names))]
    for job in report.jobs or ():
        limits += [(len(job.engine_id), 255), (len(job.end_reason), 32), (len(job.note + job.refusal), 2000)]
        limits += [(code, 255) for code in job.exit_codes.values()]
    has_phases = all(job.phase in login_agents.PHASES for job in report.jobs or ())
    if not (has_phases and all(0 <= value <= most for value, most in limits)):
        raise Refused("That report has a value out of range. Use an agent of the server's version.")


def _forgotten(pool: Pool, reported: list[JobReport]) -> list[JobReport]:
    """Return an end for each started job that the agent no longer knows. A queued one is ordered again instead."""
    started = pool.jobs.exclude(engine_job=None).exclude(stage=Job.Stage.QUEUED).values_list("engine_job", flat=True)
    return [
        JobReport(key, ENDED) for key in sorted({one.hex for one in started if one} - {one.key for one in reported})
    ]


def _orders(pool: Pool, reported: list[dict[str, Any]]) -> list[Order]:
    known = {one["key"] for one in reported if not one["needs_order"]}
    accepted = queued_jobs().filter(pool=pool).exclude(engine_reference="").values_list("pk", "engine_job")
    ids = [pk for pk, key in accepted if key and key.hex not in known][:ORDERS_PER_REPLY]
    if not ids:
        return []
    pool = pools.pools().get(pk=pool.pk)
    jobs = queued_jobs().filter(pk__in=ids).exclude(engine_reference="").select_related("run", "lock__environment")
    orders = ((job, order_of(reconciler.submission_of(pool, job))) for job in jobs)
    return [_with_build(replace(order, is_guest=job.run.owner_id != pool.owner_id), job) for job, order in orders]


def order_of(job: Submission) -> Order:
    same = {name: value for name, value in vars(job).items() if name in Order.__dataclass_fields__}
    return replace(Order(**same), variables=job.variables | job.secret_variables, gpu_models=list(job.gpu_models))


def _with_build(order: Order, job: Job) -> Order:
    needs = preparation.needs_of(job, job.run)
    order = replace(order, helpers=needs.helpers) if needs else order
    if needs and needs.lock_key and job.lock:
        order = replace(order, code_sha256=job.run.code.sha256 if job.run.code else "")
        return replace(order, lock=job.lock.content.lock_json, secrets=secrets.values(job.run.project_id))
    return replace(order, needs_torch=bool(needs and needs.any_torch))
