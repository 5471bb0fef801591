"""Submits many commands in one request. Each becomes a run of its own."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4, uuid5

from pooldeck_server.compute.jobs import admission
from pooldeck_server.compute.jobs.admission import CommandRequest
from pooldeck_server.core.errors import Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs import queueing
from pooldeck_server.tracking.runs.models import Run

# Each different set of resources is checked against the pools, which takes a moment.
MAX_VARIANTS = 100
_NOT_RESOURCES = ("command", "flow", "variables", "tags", "array_index")


def submit(caller: Caller, shared: CommandRequest, jobs: Sequence[Mapping[str, Any]]) -> list[tuple[Run, list[str]]]:
    """Queue each job, whose own fields replace those of `shared`, and return the runs with their warnings.

    A run's id follows from the request's id and the job's own fields. So a repeat queues only what is missing, even
    if jobs were added to the list.
    """
    project, request_id = admission.project_to_run_in(caller, shared.project), shared.id or uuid4()
    variants: dict[frozenset[tuple[str, Any]], admission.Admitted] = {}
    repeats: Counter[str] = Counter()
    news = []
    for number, own in enumerate(jobs, 1):
        identity = json.dumps(own, sort_keys=True)
        repeats[identity] += 1
        request = dataclasses.replace(shared, **own, id=uuid5(request_id, f"{repeats[identity]} {identity}"))
        variant = frozenset(item for item in own.items() if item[0] not in _NOT_RESOURCES)
        if variant not in variants:
            if len(variants) == MAX_VARIANTS:
                raise Refused(f"The jobs of one request may have up to {MAX_VARIANTS} different sets of options.")
            try:
                variants[variant] = admission.admit_command(caller, project, request)
            except Refused as refusal:
                raise type(refusal)(f"Job {number}: {refusal}", refusal.code) if variant else refusal from None
        news.append(admission.new_run(variants[variant], request))
    runs = queueing.queue_runs(caller, admission.origin_of(caller, project, shared), news)
    return [(run, list(new.warnings)) for run, new in zip(runs, news, strict=True)]
