"""Describes runs for `wandb.Api()`, whichever client has made them."""

import contextlib
import json
from collections.abc import Sequence

from django.db.models import Max, Q

from pooldeck.protocol.masking import MASK
from pooldeck_server.core.database import batched, filter_in
from pooldeck_server.core.errors import NotFound
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import parse
from pooldeck_server.integrations.wandb import calls, filters
from pooldeck_server.integrations.wandb.calls import WANDB, Call, Json
from pooldeck_server.tracking.runs.models import Run, State
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.series.models import Stream

_STATES = {
    State.COMPLETED: "finished",
    State.FAILED: "failed",
    State.CANCELLED: "killed",
    State.LOST: "crashed",
    State.RUNNING: "running",
}


def config_of(run: Run, without_masked: bool = False) -> str:
    kept = {name: value for name, value in run.params.items() if not (without_masked and MASK in json.dumps(value))}
    return json.dumps({name: {"value": value} for name, value in kept.items()})


def messages(run_ids: Sequence[int], asked_for: ClientRun | None = None) -> list[Json]:
    found = Run.objects.select_related("flow", "owner").prefetch_related("tags").defer("request", "command")
    runs = {run.pk: run for run in filter_in(found, "pk", run_ids)}
    client_runs = {
        one.run_id: one for one in filter_in(ClientRun.objects.filter(tracker=WANDB).order_by("pk"), "run", runs)
    }
    client_runs |= {asked_for.run_id: asked_for} if asked_for else {}
    summaries = series.summaries(
        [run for run in runs.values() if "summary" not in getattr(client_runs.get(run.pk), "state", {})]
    )
    steps = dict(filter_in(Stream.objects.values_list("attempt__run").annotate(Max("next_step")), "attempt__run", runs))
    return [
        _message(
            run, client_runs.get(run.pk) or ClientRun(key=run.uuid.hex), summaries.get(run.pk, {}), steps.get(run.pk, 0)
        )
        for run in (runs[number] for number in run_ids if number in runs)
    ]


def _message(run: Run, client_run: ClientRun, summaries: Json, next_step: int) -> Json:
    state = client_run.state
    last_step = state["tail"]["_step"] if "tail" in state else next_step - 1
    labels = {f"{label}:{state[label]}" for label in ("group", "job_type") if label in state}
    own_summary = {name: float(one["last"]) for name, one in summaries.items()}
    return {
        "id": str(client_run.pk or run.uuid.hex),
        "name": client_run.key,
        "displayName": run.name or f"{run.flow.name}-{run.pk}",
        "projectId": str(run.flow_id),
        "tags": [name for name in run.tag_names if name not in labels],
        "sweepName": None,
        "state": _STATES.get(run.state, "pending"),  # type: ignore[call-overload]
        "config": config_of(run),
        "group": state.get("group"),
        "jobType": state.get("job_type"),
        "commit": state.get("commit"),
        "readOnly": False,
        "createdAt": f"{run.created_at:%Y-%m-%dT%H:%M:%SZ}",
        "heartbeatAt": f"{run.ended_at or client_run.heard_at or run.created_at:%Y-%m-%dT%H:%M:%SZ}",
        "description": None,
        "notes": run.notes or None,
        "systemMetrics": "{}",
        "summaryMetrics": state.get("summary") or json.dumps(own_summary),
        "historyLineCount": state["counts"].get("history", 0) if "counts" in state else next_step,
        "historyKeys": {"lastStep": last_step, "keys": {}},
        "user": {"name": run.owner.get_full_name() or run.owner.username, "username": run.owner.username},
    }


def one_run(call: Call) -> Json:
    project = call.project
    with contextlib.suppress(NotFound):
        client_run = calls.find(project, call.flow_name, call.first("name", "run"))
        return {"project": {"run": messages([client_run.run_id], client_run if client_run.pk else None)[0]}}
    return {"project": {"run": None}}


def list_runs(call: Call) -> Json:
    if (flow := call.project.flows.filter(name=call.flow_name).first()) is None:
        return {"project": None}
    guests = ClientRun.objects.filter(tracker=WANDB, flow=flow, has_joined=True).values("run")
    order, wanted = (
        call.get("order", str, "") or "+created_at",
        parse(call.get("filters", str, "") or "{}", dict, "filters"),
    )
    numbers = list(
        Run.objects.filter(Q(flow=flow) | Q(pk__in=guests)).order_by("created_at", "pk").values_list("pk", flat=True)
    )
    if wanted or order.lstrip("+-") not in ("created_at", "createdAt"):
        # Only what the filter and the order need is kept of each run.
        rows = [row for some in batched(numbers) for row in filters.rows_of(some, messages(some), wanted, order)]
        numbers = filters.in_order(rows, order)
    elif order.startswith("-"):
        numbers.reverse()
    page, info = call.page(numbers)
    found = {"edges": calls.edges(messages(page)), "pageInfo": info}
    return {"project": {"internalId": str(flow.pk), "runCount": len(numbers), "readOnly": False, "runs": found}}
