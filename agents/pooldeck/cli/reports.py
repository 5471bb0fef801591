"""Commands about runs and pools that exist."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from pooldeck.cli import following
from pooldeck.cli.common import AsJson, RunReference, connect, print_json, run_path
from pooldeck.client.api import Api

PAGE_SIZE = 500


def _collect(api: Api, path: str, limit: int | None = None, **query: Any) -> dict[str, Any]:
    """Several pages as one, in a page's shape."""
    results: list[dict[str, Any]] = []
    for number in itertools.count(1):
        page = api.get(path, page=number, page_size=min(limit or PAGE_SIZE, PAGE_SIZE), **query)
        results += page["results"]
        if not page["next"] or (limit and len(results) >= limit):
            break
    return {**page, "previous": None, "results": results[:limit]}


def runs(
    project: Annotated[str | None, typer.Option(envvar="POOLDECK_PROJECT", help="Default: all of yours.")] = None,
    state: Annotated[str | None, typer.Option(help="Such as running or failed.")] = None,
    flow: Annotated[str | None, typer.Option(help="Only this flow's runs.")] = None,
    pool: Annotated[str | None, typer.Option(help="Only runs on this pool.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    page = _collect(connect(), "runs/", limit, project=project, state=state and state.lower(), flow=flow, pool=pool)
    if as_json:
        print_json(page)
    elif page["results"]:
        from pooldeck.cli import tables

        tables.console().print(tables.runs(page["results"]))
        if page["count"] > limit:
            print(f"{limit} of {page['count']:,}; --limit shows more.")
    else:
        print("No runs match." if project or state or flow or pool else "No runs yet. Try `pooldeck benchmark`.")


def show(run: RunReference, as_json: AsJson = False) -> None:
    """Show a run with its tasks and metrics."""
    found = connect().get(run_path(run))
    if as_json:
        print_json(found)
    else:
        from pooldeck.cli import tables

        tables.console().print(tables.run_details(found))


def logs(
    run: RunReference,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    task: Annotated[str | None, typer.Option(help="Only the task of this name.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON; with -f, one object a line.")] = False,
) -> None:
    """Print a run's output."""
    api = connect()
    found = api.get(run_path(run))
    printer = following.LogPrinter(api, found, task, as_json)
    if as_json and not follow:
        print_json({"results": [line for page in printer.pages() for line in page]})
        return
    states: Iterator[Any] = following.updates(api, found, "log", explain_waits=not as_json) if follow else iter([found])
    for _ in states:
        printer.print_new()
    printer.print_open_lines()


def cancel(run: RunReference, as_json: AsJson = False) -> None:
    """Cancel a run.

    Its tasks get SIGTERM and the pool's grace period; then every process is ended.
    """
    found = connect().post(f"{run_path(run)}cancel/")
    if as_json:
        print_json(found)
    elif found["ended_at"] is None:
        print(f"Run {found['number']} is stopping.")
    elif found["state"] == "cancelled":
        print(f"Run {found['number']} is cancelled.")
    else:
        print(f"Run {found['number']} had already {found['state']}.")


def pools(as_json: AsJson = False) -> None:
    """List pools with their free capacity."""
    page = _collect(connect(), "pools/")
    if as_json:
        print_json(page)
    elif page["results"]:
        from pooldeck.cli import tables

        tables.console().print(tables.pools(page["results"]))
    else:
        print("No pools yet. An admin makes one by running `pooldeck agent --pool NAME`.")
