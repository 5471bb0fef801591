"""Builds the Metaflow sections of the run page and the task page."""

from typing import Any

from django.db.models import Case, QuerySet, When
from django.http import HttpRequest

from pooldeck_server.integrations.metaflow import graph as flow_graph
from pooldeck_server.integrations.metaflow import reading
from pooldeck_server.integrations.metaflow.models import StepTask
from pooldeck_server.tracking.runs.models import Run, State, Task
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.series.catalog import natural_order

# A flow with more tasks than this shows only unfinished and failed ones until a step is chosen.
CARDS_PER_PAGE = 12
ARTIFACT_ROWS = 500


def overview(request: HttpRequest, run: Run, tasks: QuerySet[Task]) -> tuple[QuerySet[Task], dict[str, Any]]:
    """Return the tasks whose cards are shown, and the rest of the page's context."""
    graph, tasks = flow_graph.of_run(run), tasks.filter(is_leader=False)
    step = next((node for node in graph.nodes if node.name == request.GET.get("step")), None)
    is_wide = graph.task_count > CARDS_PER_PAGE
    if step:
        tasks = tasks.filter(step_task__step__name=step.name)
    elif is_wide:
        troubled = Case(
            When(state__in=[State.FAILED, State.LOST], then=0), When(state=State.RUNNING, then=1), default=2
        )
        tasks = tasks.exclude(state__in=[State.COMPLETED, State.CANCELLED]).order_by(troubled, "pk")
    ends = StepTask.objects.filter(step__run=run, step__name=run.flow_run.end_step, task__state=State.COMPLETED)
    end = ends.select_related("step").last()
    context = {"graph": graph, "step": step, "is_selection": is_wide and not step, "end_task": end}
    return tasks, context | (artifacts(run, end) if end else {})


def chart_lines(run: Run) -> dict[str, Any]:
    """Return the context that gives each task its own chart line. A flow's tasks are not ranks, so are not averaged."""
    if run.kind != Run.Kind.METAFLOW or not run.metric_count:
        return {}
    tasks = list(series.tasks_with_metrics(run).select_related("step_task")[: series.CHARTED_TASKS + 1])
    charted = tasks[: series.CHARTED_TASKS]
    return {"charted_tasks": charted, "has_more_tasks": len(tasks) > len(charted)} if len(tasks) > 1 else {}


def original_of(task: StepTask | None) -> Task | None:
    """Return the task that really ran for a task cloned by a resume, unless its run has been deleted."""
    origin = task.origin if task else None
    has_run = origin and not origin.is_clone and origin.task.latest_attempt_id
    return origin.task if origin and has_run and not origin.task.run.deleted_at else None


def origin_runs(run: Run) -> list[int]:
    """Return the runs in which this run's cloned tasks really ran."""
    clones = StepTask.objects.filter(step__run=run, origin__is_clone=False, origin__task__run__deleted_at=None)
    return sorted(set(clones.values_list("origin__task__run", flat=True)))


def artifacts(run: Run, task: StepTask, attempt_index: int | None = None) -> dict[str, Any]:
    """Return the context of a task's artifact table. With another datastore, only the names are known."""
    sets = task.artifact_sets.all()
    stored = (sets if attempt_index is None else sets.filter(attempt_index=attempt_index)).last()
    if stored is None:
        return {}
    folder = f"{run.flow.name}/{run.flow_run}/{task.step}/{task}"
    described = reading.described_values(run.project_id, folder, stored.attempt_index)
    # Metaflow keeps the flow's name as an artifact too.
    names = sorted((name for name in stored.records if name[:1] != "_" and name != "name"), key=natural_order)
    return {
        "artifacts": [described.get(name) or reading.Value(name) for name in names[:ARTIFACT_ROWS]],
        "artifact_count": len(names),
        "pathspec": folder,
        "attempt_index": attempt_index,
    }
