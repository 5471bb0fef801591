"""Pairs each use of raw SQL with the operation that it speeds up, and with its ORM form."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from benchmarks.raw_sql import orm_forms as orm
from benchmarks.raw_sql import workloads as work
from pooldeck_server.compute.agents import batches, handlers, heartbeats
from pooldeck_server.compute.engines import runners
from pooldeck_server.core import raw_sql
from pooldeck_server.integrations.metaflow import selectors as metaflow
from pooldeck_server.integrations.mlflow import metrics as mlflow_metrics
from pooldeck_server.integrations.mlflow import reading as mlflow_reading
from pooldeck_server.integrations.trackers import recording
from pooldeck_server.team.accounts import actions as accounts
from pooldeck_server.team.accounts import selectors as projects
from pooldeck_server.tracking.ingest import node_readings, scripts, storing
from pooldeck_server.tracking.logs import blocks
from pooldeck_server.tracking.logs import selectors as logs
from pooldeck_server.tracking.runs import reports
from pooldeck_server.tracking.search import numbers
from pooldeck_server.tracking.series import journal, points, sealing, sources, step_means, summaries
from pooldeck_server.tracking.series.packs import writing
from tests.support.cluster import Cluster

# Each replacement has a module, the name of one of its attributes, and that attribute's ORM form.
Replacement = tuple[ModuleType, str, Any]

_HELPERS = {name: getattr(orm, name) for name in ("load", "load_with", "save", "update", "update_each", "insert")}


class Case(NamedTuple):
    name: str
    workload: Callable[[Cluster], work.Operation]
    replacements: list[Replacement]


def _helpers(*modules: ModuleType) -> list[Replacement]:
    """Give these modules the ORM's forms of raw_sql's `load`, `save`, `update` and `insert`."""
    return [(module, "raw_sql", SimpleNamespace(**vars(raw_sql) | _HELPERS)) for module in modules]


CASES = [
    Case(
        "Ten usual heartbeats, all statements",
        work.usual_heartbeats,
        [*_helpers(heartbeats, node_readings, journal), (heartbeats, "_sockets_of", orm.sockets_of)],
    ),
    Case(
        "A heartbeat with changes, its node and GPUs",
        work.unusual_heartbeat,
        [*_helpers(handlers, heartbeats), (heartbeats, "_real_gpus", orm.real_gpus)],
    ),
    Case("An agent's batch, its attempt and run", work.agent_batch, _helpers(batches)),
    Case("An agent's batch, its stream", work.agent_batch, _helpers(storing)),
    Case("An agent's batch, its journal row", work.agent_batch, _helpers(journal)),
    Case("An agent's batch, its summaries", work.agent_batch, [(points, "_add_to_summaries", orm.add_to_summaries)]),
    Case("An agent's batch, its log", work.agent_batch, [*_helpers(blocks), (blocks, "_tails", orm.tails)]),
    Case("A script's batch, its token", work.script_batch, _helpers(accounts)),
    Case("A script's batch, its attempt, task and run", work.script_batch, _helpers(scripts, reports)),
    Case("A runner's batch, its job, task and attempt", work.runner_batch, _helpers(runners, reports)),
    Case(
        "Batches of four ranks, their series",
        work.gang_batches,
        [*_helpers(summaries), (summaries, "_stored_states", orm.stored_states)],
    ),
    Case(
        "Batches of four ranks, their means",
        work.gang_batches,
        [
            *_helpers(step_means),
            (step_means, "_pop_blocks", orm.pop_blocks),
            (step_means, "summarise", orm.summarise_means),
        ],
    ),
    Case("A batch of eight local ranks, its card", work.torchrun_batch, [(points, "_last_values", orm.last_values)]),
    Case("A run of 400 metrics, its new series", work.wide_run, [(points, "_add_series", orm.add_series)]),
    Case("A run of 400 metrics, its chunks", work.wide_run, _helpers(sealing)),
    Case("A step of 15,000 metrics, its blocks", work.packed_batch, _helpers(writing)),
    Case(
        "A chart of 1M points, its outlines",
        work.long_chart,
        [(sources, "_outline_rows", orm.outline_rows), (sources, "_with_journal", orm.with_journal)],
    ),
    Case("A chart of 100,000 points, its chunks", work.decoded_chart, [(sources, "chunk_data", orm.chunk_data)]),
    Case("A chart of 16 running ranks, its journals", work.live_chart, [(journal, "_bodies", orm.journal_bodies)]),
    Case("A search of 100,000 lines, its blocks", work.log_search, [(logs, "_stored_blocks", orm.stored_blocks)]),
    Case("A Metaflow task's requests, their project", work.flow_task, _helpers(projects)),
    Case(
        "A Metaflow task's requests, their run and task",
        work.flow_task,
        [(metaflow, "find_run", orm.find_flow_run), (metaflow, "find_task", orm.find_step_task)],
    ),
    Case(
        "MLflow's batch, its run and latest points",
        work.mlflow_batch,
        [*_helpers(mlflow_reading, recording, mlflow_metrics), (mlflow_metrics, "_save_latest", orm.save_latest)],
    ),
    Case("MLflow's search, its runs", work.mlflow_search, _helpers(mlflow_reading)),
    Case("A filtered list of 10,000 runs, their numbers", work.run_list, [(numbers, "fetch", orm.run_numbers)]),
]
