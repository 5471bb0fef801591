from dataclasses import dataclass
from functools import cached_property
from typing import cast

from django.db.models import Q
from django.http import HttpRequest
from rest_framework.request import Request

from pooldeck_server.core.errors import Forbidden
from pooldeck_server.team.accounts.models import Project, Role, User


@dataclass(frozen=True)
class TaskScope:
    project_id: int
    run_id: int


@dataclass(frozen=True)
class TokenLimit:
    project_id: int | None
    is_read_only: bool


@dataclass(frozen=True)
class Caller:
    """The author of a request: a user, or a task that acts for its submitter within its own project."""

    user: User
    task: TaskScope | None = None
    # A limited token has its user's rights in one project, or only those of a viewer.
    limit: TokenLimit | None = None

    @property
    def is_admin(self) -> bool:
        return self.user.is_superuser and self.task is None and self.limit is None

    @cached_property
    def _roles(self) -> dict[int, str]:
        return dict(self.user.memberships.values_list("project_id", "role"))

    @property
    def _only_project(self) -> int | None:
        return self.task.project_id if self.task else self.limit.project_id if self.limit else None

    def with_roles_loaded(self) -> "Caller":
        """Load the caller's roles now, so that later permission checks need no query."""
        self.sees("project")
        return self

    def role_in(self, project_id: int) -> Role | None:
        role = Role.ADMIN if self.user.is_superuser else self._roles.get(project_id)
        if role is None or self._only_project not in (None, project_id):
            return None
        if self.limit and self.limit.is_read_only:
            return Role.VIEWER
        return Role.MEMBER if self.task and role == Role.ADMIN else Role(role)

    def has_role(self, project_id: int, least: Role) -> bool:
        role = self.role_in(project_id)
        return role is not None and Role.values.index(role) >= Role.values.index(least)

    def sees(self, project_field: str) -> Q:
        """Return a filter for the rows whose project, named by `project_field`, this caller may read."""
        if self.user.is_superuser and self._only_project is None:
            return Q()
        candidates = [self._only_project] if self._only_project else self._roles
        return Q(**{f"{project_field}__in": [project for project in candidates if self.role_in(project)]})

    def require_role(self, project: Project, least: Role) -> None:
        if not self.has_role(project.pk, least):
            advice = "This token can only read." if self.limit and self.limit.is_read_only else "Ask one of its admins."
            raise Forbidden(f"That needs the {least} role in project {project.name}. {advice}")

    def require_admin(self) -> None:
        if not self.is_admin:
            raise Forbidden("Only an admin of this server may do that.")

    def require_person(self) -> None:
        if self.task:
            raise Forbidden("A task's token cannot manage accounts. Use your own token.")

    def require_whole_account(self) -> None:
        """Guard what belongs to the user and to no project, such as making tokens."""
        self.require_person()
        if self.limit:
            raise Forbidden("A limited token cannot do that. Use one with all your rights.")


def caller_of(request: HttpRequest) -> Caller:
    """Return the caller for a page's signed-in user, or for an API request's token."""
    if isinstance(request, Request):
        return cast(Caller, request.auth)
    return Caller(cast(User, request.user))
