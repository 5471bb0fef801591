from django.db import transaction
from django.db.models import Q, QuerySet
from django.http import QueryDict

from pooldeck.protocol import limits
from pooldeck.protocol.names import one_line
from pooldeck_server.core import live, locks
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import Conflict, Forbidden, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.tracking.workspace.models import SavedView
from pooldeck_server.tracking.workspace.serializers import QUERY_CHARS

VIEWS_PER_USER = 200


def of(caller: Caller) -> QuerySet[SavedView]:
    is_visible = Q(project=None, owner=caller.user) | (Q(project__isnull=False) & caller.sees("project_id"))
    return SavedView.objects.filter(is_visible).select_related("project").order_by("name", "pk")


def numbered(caller: Caller, number: int) -> SavedView:
    return first_or_404(of(caller).filter(pk=number), "There is no such view. It may be private, or deleted.")


def may_change(caller: Caller, view: SavedView) -> bool:
    is_own = view.owner_id == caller.user.pk
    return (
        is_own if view.project_id is None else caller.has_role(view.project_id, Role.MEMBER if is_own else Role.ADMIN)
    )


@transaction.atomic
def save(caller: Caller, name: str, project: Project | None, query: str) -> SavedView:
    """Save a view, in place of one with the same name."""
    if not 0 < len(name := one_line(name)) <= limits.TITLE_CHARS or len(query) > QUERY_CHARS:
        raise Refused(f"A view's name has 1 to {limits.TITLE_CHARS} characters, and its address up to {QUERY_CHARS:,}.")
    if project:
        caller.require_role(project, Role.MEMBER)
    locks.hold_named("saved views")
    view = of(caller).filter(name=name, project=project).first() or SavedView(
        owner=caller.user, project=project, name=name
    )
    if not may_change(caller, view):
        raise Conflict(f"Someone else has a view named {name!r} in this project. Choose another name.")
    if not view.pk and SavedView.objects.filter(owner=caller.user).count() >= VIEWS_PER_USER:
        raise Refused(f"You have {VIEWS_PER_USER} views, which is the most. Delete some.")
    kept = QueryDict(query.lstrip("?"), mutable=True)
    for key in ("page", "view"):
        kept.pop(key, None)
    view.query = kept.urlencode()
    view.save()
    live.changed(live.RUNS)
    return view


def delete(caller: Caller, view: SavedView) -> None:
    if not may_change(caller, view):
        raise Forbidden("Only its owner or an admin of its project may delete a view.")
    view.delete()
    live.changed(live.RUNS)
