from datetime import timedelta
from typing import Any

from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.models import Session
from django.db import transaction
from django.utils import timezone

from pooldeck.protocol.names import clean_name
from pooldeck_server.core import live, locks, raw_sql
from pooldeck_server.core.database import batched, first_or_404
from pooldeck_server.core.errors import Conflict, NotFound
from pooldeck_server.team.accounts import selectors, tokens
from pooldeck_server.team.accounts.caller import Caller, TokenLimit
from pooldeck_server.team.accounts.models import Membership, Project, Role, SignInLink, Token, User
from pooldeck_server.team.audit.recording import Kind, record

OWN_LINK_LIFETIME = timedelta(hours=1)
INVITATION_LIFETIME = timedelta(days=3)
# Recording every use would turn each read into a write.
LAST_USED_PRECISION = timedelta(minutes=5)


def hold_team() -> None:
    """Lock the users and their roles. They change so seldom that one lock is enough."""
    locks.hold_named("team")


@transaction.atomic
def ensure_first_admin() -> User:
    """Return the oldest active admin. Create an admin and the default project if they are missing."""
    hold_team()
    Project.objects.get_or_create(name=Project.DEFAULT_NAME)
    if admin := User.objects.filter(is_superuser=True, is_active=True).order_by("pk").first():
        return admin
    is_taken = User.objects.filter(username__iexact="admin").exists()
    return User.objects.create_superuser(f"admin-{User.objects.count()}" if is_taken else "admin")


@transaction.atomic
def create_user(caller: Caller, username: str, *, is_admin: bool = False, **fields: Any) -> User:
    """`fields` are `unix_account`, `email` and `is_service`."""
    caller.require_admin()
    hold_team()
    username = User.normalize_username(username)
    if User.objects.filter(username__iexact=username).exists():
        raise Conflict(f"There is already a user {username}. Choose another name.")
    kind = "service account" if fields.get("is_service") else "user"
    record(caller, Kind.RIGHTS, f"Added the {kind} {username}{', as an admin' * is_admin}.")
    return User.objects.create_user(username, is_superuser=is_admin, is_staff=is_admin, **fields)


@transaction.atomic
def update_user(
    caller: Caller,
    user: User,
    *,
    is_admin: bool | None = None,
    is_active: bool | None = None,
    unix_account: str | None = None,
    email: str | None = None,
) -> None:
    """Update a user. Arguments that are None are left unchanged."""
    caller.require_admin()
    if user == caller.user and False in (is_admin, is_active):
        raise Conflict("You cannot take away your own access. Ask another admin.")
    hold_team()
    # Reactivation also ends access, because release 0.1.0 revoked nothing when it deactivated a user.
    if is_active is not None and User.objects.filter(pk=user.pk).exclude(is_active=is_active).exists():
        revoke_access(user)
    given = {"is_superuser": is_admin, "is_staff": is_admin, "is_active": is_active, "unix_account": unix_account}
    user.refresh_from_db()
    changes = {
        name: value for name, value in (given | {"email": email}).items() if value not in (None, getattr(user, name))
    }
    User.objects.filter(pk=user.pk).update(**changes)
    if words := [
        f"{name.replace('superuser', 'admin')} to {value}" for name, value in changes.items() if name != "is_staff"
    ]:
        record(caller, Kind.RIGHTS, f"Set {user}'s {', '.join(words)}.")
    user.refresh_from_db()
    live.changed(live.ACCESS)


def revoke_access(user: User) -> None:
    now = timezone.now()
    sessions = Session.objects.filter(expire_date__gt=now).iterator()
    own = [one.pk for one in sessions if one.get_decoded().get(SESSION_KEY) == str(user.pk)]
    for some in batched(own):
        Session.objects.filter(pk__in=some).delete()
    for model in (Token, SignInLink):
        model.objects.valid().filter(user=user).update(revoked_at=now)
    live.changed(live.ACCESS)


class PasswordWatcher:
    """Revokes sign-in links when a password changes. It is a validator because Django notifies those of any change."""

    def validate(self, password: str, user: User | None = None) -> None:
        pass

    def get_help_text(self) -> str:
        return "A new password ends the user's sessions and sign-in links."

    def password_changed(self, password: str, user: User) -> None:
        SignInLink.objects.valid().filter(user=user).update(revoked_at=timezone.now())
        record(None, Kind.RIGHTS, f"{user} has a new password.")
        live.changed(live.ACCESS)


@transaction.atomic
def create_project(caller: Caller, name: str) -> Project:
    caller.require_admin()
    project, created = Project.objects.get_or_create(name=clean_name(name, "project"))
    if not created:
        raise Conflict(f"There is already a project {project.name}. Choose another name.")
    record(caller, Kind.RIGHTS, "Created the project.", project)
    return project


@transaction.atomic
def set_role(caller: Caller, project: Project, username: str, role: Role | None) -> None:
    """Give a user a role in the project. With None, remove the user from the project."""
    caller.require_role(project, Role.ADMIN)
    hold_team()
    user = selectors.user_named(username)
    if role:
        Membership.objects.update_or_create(project=project, user=user, defaults={"role": role, "given_by": ""})
    else:
        Membership.objects.filter(project=project, user=user).delete()
    record(caller, Kind.RIGHTS, f"Gave {user} the {role} role." if role else f"Removed {user}.", project)
    live.changed(live.ACCESS)


@transaction.atomic
def create_token(
    caller: Caller,
    name: str,
    days: int | None = None,
    *,
    username: str = "",
    project: str = "",
    is_read_only: bool = False,
) -> tuple[Token, str]:
    caller.require_whole_account()
    user = selectors.token_owner(caller, username)
    if user != caller.user and not (user.is_service and user.is_active):
        raise Conflict(f"{user} is no active service account. People make their own tokens.")
    only = selectors.project_named(Caller(user), project) if project else None
    secret, expires_at = tokens.new(tokens.Prefix.USER), timezone.now() + timedelta(days=days) if days else None
    terms = {"expires_at": expires_at, "project": only, "is_read_only": is_read_only}
    token = Token.objects.create(user=user, name=name, **terms, **tokens.stored_form(secret))
    record(
        caller, Kind.RIGHTS, f"Made the {'read-only ' * is_read_only}token {token.pk} ({name}) for {user}.", only or ""
    )
    return token, secret


@transaction.atomic
def revoke_token(caller: Caller, token_id: int) -> None:
    visible = Token.objects.valid() if caller.is_admin else selectors.tokens(caller)
    token = first_or_404(visible.filter(pk=token_id), "You have no such token; it may be revoked already.")
    Token.objects.filter(pk=token_id).update(revoked_at=timezone.now())
    record(caller, Kind.RIGHTS, f"Revoked the token {token.pk} ({token.name}) of {token.user}.")
    live.changed(live.ACCESS)


def use_token(secret: str) -> Caller | None:
    now, token = timezone.now(), next(iter(raw_sql.load_with(Token, {"user": ()}, digest=tokens.digest(secret))), None)
    if token is None or token.revoked_at or (token.expires_at and token.expires_at <= now):
        return None
    if not token.user.is_active:
        return None
    if token.last_used_at is None or now - token.last_used_at > LAST_USED_PRECISION:
        Token.objects.filter(pk=token.pk).update(last_used_at=now)
    is_limited = token.project_id or token.is_read_only
    return Caller(token.user, limit=TokenLimit(token.project_id, token.is_read_only) if is_limited else None)


def create_sign_in_link(caller: Caller, user: User) -> str:
    caller.require_whole_account()
    if user != caller.user:
        caller.require_admin()
    if not user.is_active:
        raise Conflict(f"{user.username} is deactivated, so no link would work. Let them sign in first.")
    if user.is_service:
        raise Conflict(f"{user.username} is a service account, which cannot sign in. Make it a token.")
    if user != caller.user:
        record(caller, Kind.RIGHTS, f"Made a sign-in link for {user}.")
    secret = tokens.new(tokens.Prefix.SIGN_IN)
    life = OWN_LINK_LIFETIME if user == caller.user else INVITATION_LIFETIME
    SignInLink.objects.create(user=user, expires_at=timezone.now() + life, **tokens.stored_form(secret))
    return secret


def revoke_sign_in_link(caller: Caller, link_id: int) -> None:
    if not selectors.sign_in_links(caller).filter(pk=link_id).update(revoked_at=timezone.now()):
        raise NotFound("There is no such sign-in link. It may be used, revoked or expired already.")


def is_invitation(secret: str) -> bool:
    """Return whether this is a valid sign-in link that an admin created for someone else."""
    link = SignInLink.objects.valid().filter(digest=tokens.digest(secret)).first()
    return bool(link and link.expires_at and link.expires_at - link.created_at > 2 * OWN_LINK_LIFETIME)


def use_sign_in_link(secret: str) -> User | None:
    links = SignInLink.objects.filter(digest=tokens.digest(secret), user__is_active=True)
    return links.get().user if links.valid().update(revoked_at=timezone.now()) else None
