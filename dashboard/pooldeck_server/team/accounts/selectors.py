import contextlib
from uuid import UUID

from django.db.models import QuerySet

from pooldeck.protocol.records import storable
from pooldeck_server.core import raw_sql
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import NotFound
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, SignInLink, Token, User


def projects(caller: Caller) -> QuerySet[Project]:
    return Project.objects.filter(caller.sees("pk")).order_by("name")


def project_named(caller: Caller, name: str) -> Project:
    """Return the project with this name or id, if the caller may see it."""
    named = raw_sql.load(Project, name=storable(name).strip().lower())
    project = next((one for one in named if caller.role_in(one.pk)), None)
    with contextlib.suppress(ValueError):
        identity = UUID(name.strip())
        project = projects(caller).filter(uuid=identity).first() or project
    if project is None:
        own = ", ".join(projects(caller).values_list("name", flat=True)[:10])
        advice = (
            f"Your projects: {own}. POOLDECK_PROJECT or --project chooses one."
            if own
            else "Ask an admin to add you to one."
        )
        raise NotFound(f"You are in no project named {name[:80]!r}. {advice}", "no_such_project")
    return project


def users(caller: Caller) -> QuerySet[User]:
    caller.require_admin()
    return User.objects.order_by("username")


def user_named(name: str) -> User:
    missing = f"There is no user {name[:80]!r}. An admin adds users under Settings > Users."
    return first_or_404(User.objects.filter(username__iexact=name.strip()), missing)


def token_owner(caller: Caller, username: str) -> User:
    if username.strip().lower() in ("", caller.user.username.lower()):
        return caller.user
    caller.require_admin()
    return user_named(username)


def tokens(caller: Caller, username: str = "") -> QuerySet[Token]:
    caller.require_whole_account()
    return Token.objects.valid().filter(user=token_owner(caller, username)).select_related("project").order_by("-pk")


def sign_in_links(caller: Caller) -> QuerySet[SignInLink]:
    caller.require_whole_account()
    return SignInLink.objects.valid().filter(**({} if caller.is_admin else {"user": caller.user})).order_by("-pk")
