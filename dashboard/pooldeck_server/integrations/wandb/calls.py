"""A GraphQL request of W&B's client. Its entity is a project, and its project is a flow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from django.http import HttpRequest

from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound, Refused
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import field
from pooldeck_server.team.accounts import selectors as accounts
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.tracking.runs.selectors import by_number_or_id

T = TypeVar("T")
Json = dict[str, Any]

WANDB = ClientRun.Tracker.WANDB
NO_FLOW = "uncategorized"
PAGE_SIZE = 5000


@dataclass(frozen=True)
class Call:
    request: HttpRequest
    caller: Caller
    query: str
    # Newer clients wrap their variables in `input`. This has them unwrapped.
    given: Json

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        return field(self.given, name, kind, default)

    def first(self, *names: str) -> str:
        """Return the first of these texts that is given. The operations do not agree on their names."""
        return next(filter(None, (self.get(name, str, "") for name in names)), "")

    @cached_property
    def project(self) -> Project:
        return project_for(self.caller, self.first("entity", "entityName"))

    @property
    def flow_name(self) -> str:
        return self.first("project", "projectName") or NO_FLOW

    def client_run(self, *names: str) -> ClientRun:
        return find(self.project, self.flow_name, self.first(*names))

    def page(
        self, items: Sequence[T], size_name: str = "perPage", cursor_name: str = "cursor"
    ) -> tuple[Sequence[T], Json]:
        start = field({"cursor": self.given.get(cursor_name) or 0}, "cursor", int)
        end = start + min(max(1, self.get(size_name, int, PAGE_SIZE)), PAGE_SIZE)
        if start < 0:
            raise Refused("That cursor is not one of ours.")
        return items[start:end], {"__typename": "PageInfo", "endCursor": str(end), "hasNextPage": end < len(items)}


def project_for(caller: Caller, entity: str) -> Project:
    """A task has only its own project, whatever team its script names."""
    if caller.task:
        return first_or_404(accounts.projects(caller), "The task's owner has left its project.")
    if entity:
        return accounts.project_named(caller, entity)
    visible = sorted(
        accounts.projects(caller),
        key=lambda one: (not caller.has_role(one.pk, Role.MEMBER), one.name != Project.DEFAULT_NAME),
    )
    return visible[0] if visible else accounts.project_named(caller, Project.DEFAULT_NAME)


def existing(project: Project, flow_name: str, key: str) -> ClientRun | None:
    found = ClientRun.objects.filter(
        tracker=WANDB, key=key, flow__project=project, flow__name=flow_name, run__deleted_at=None
    )
    return found.select_related("run__project", "flow", "attempt").defer("run__params", "run__notes").first()


def find(project: Project, flow_name: str, key: str) -> ClientRun:
    """Return the client's run with this id. For a run that W&B's client has not made, it is unsaved."""
    if found := existing(project, flow_name, key):
        return found
    if run := project.runs.filter(by_number_or_id(key), flow__name=flow_name).first():
        return run.client_runs.filter(tracker=WANDB).last() or ClientRun(
            tracker=WANDB, flow=run.flow, key=run.uuid.hex, run=run
        )
    raise NotFound(f"Pooldeck has no run {key[:80]!r} in {project.name}/{flow_name[:80]}.")


def edges(nodes: Sequence[Json]) -> list[Json]:
    return [{"node": node, "cursor": ""} for node in nodes]
