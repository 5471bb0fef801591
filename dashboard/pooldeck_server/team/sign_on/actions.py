import re
import secrets
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from pooldeck.protocol.names import one_line
from pooldeck_server.core import live
from pooldeck_server.core.database import first_or_404
from pooldeck_server.core.errors import Forbidden, NotFound
from pooldeck_server.core.sign_on_file import Provider
from pooldeck_server.team.accounts import actions as accounts
from pooldeck_server.team.accounts import tokens
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Membership, Project, Role, User
from pooldeck_server.team.accounts.throttling import TooManyAttempts
from pooldeck_server.team.audit.recording import Kind, record
from pooldeck_server.team.sign_on.models import Identity, TerminalLogin

LOGIN_LIFE = timedelta(minutes=10)
LOGINS_PER_ADDRESS, LOGINS = 20, 10_000
_CODE_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"


def admit(provider: Provider, claims: Mapping[str, Any]) -> User:
    """Return the user whom checked claims describe, with the roles that their groups give them now."""
    given = claims.get(provider.groups_claim)
    groups = {one for one in (given if isinstance(given, list) else [given]) if isinstance(one, str)} - {"*"}
    is_verified = claims.get("email_verified") in (True, "true")
    address = one_line(str(claims.get("email") or "")).lower()[:254] if is_verified else ""
    refusal = _why_refused(provider, address, groups)
    with transaction.atomic():
        accounts.hold_team()
        identity = Identity.objects.filter(issuer=provider.issuer, subject=str(claims["sub"])[:255]).first()
        if identity is None and not refusal:
            user = _with_address(provider, address) or _new_user(claims, address)
            identity = user.identities.create(issuer=provider.issuer, subject=str(claims["sub"])[:255])
        if identity:
            _give_roles(provider, identity, set() if refusal else groups | {"*"})
            refusal = refusal or "An admin has deactivated your account." * (not identity.user.is_active)
        if refusal:
            record(
                identity and identity.user,
                Kind.SIGN_IN,
                f"Was refused after signing in at {provider.issuer}: {refusal}",
            )
    if refusal or identity is None:
        raise Forbidden(refusal)
    return identity.user


def _why_refused(provider: Provider, address: str, groups: set[str]) -> str:
    if not provider.domains:
        return (
            ""
            if groups & {*provider.groups, *provider.admin_groups}
            else "You are in no group that may use Pooldeck. Ask an admin."
        )
    if not address:
        return "Your provider has not verified your e-mail address. Verify it there, and try again."
    allowed = [domain.lower().lstrip("@") for domain in provider.domains]
    return "" if address.rpartition("@")[2] in allowed else f"Only addresses at {', '.join(allowed)} may sign in."


def _with_address(provider: Provider, address: str) -> User | None:
    """A provider may claim an existing account only by a verified address in a domain that the admin has given it."""
    if not (address and provider.domains):
        return None
    # An address may have passed to another person, who then has another subject.
    found = list(
        User.objects.filter(email__iexact=address, is_service=False).exclude(identities__issuer=provider.issuer)[:2]
    )
    return found[0] if len(found) == 1 else None


def _new_user(claims: Mapping[str, Any], address: str) -> User:
    wanted = str(claims.get("preferred_username") or address or claims["sub"]).partition("@")[0]
    name = base = re.sub(r"[^\w.+-]", "", User.normalize_username(wanted))[:100].strip(".") or "user"
    while User.objects.filter(username__iexact=name).exists():
        name = f"{base}-{secrets.randbelow(9000) + 1000}"
    record(None, Kind.RIGHTS, f"Added the user {name}, at a first sign-on.")
    return User.objects.create_user(name, address)


def _give_roles(provider: Provider, identity: Identity, groups: Collection[str]) -> None:
    """Roles that an admin has given by hand stay as they are."""
    user = identity.user
    wanted: dict[str, str] = {}
    for roles in (provider.groups.get(group, {}) for group in groups):
        for name, given in roles.items():
            wanted[name.lower()] = max(
                given.lower(), wanted.get(name.lower(), Role.VIEWER.value), key=list(map(str, Role)).index
            )
    present = {one.project.name: one for one in user.memberships.select_related("project")}
    for name in sorted(wanted.keys() | present.keys()):
        had, role = present.get(name), wanted.get(name)
        if had and (had.given_by != provider.issuer or had.role == role):
            continue
        if role:
            project = Project.objects.get_or_create(name=name)[0]
            Membership.objects.update_or_create(
                project=project, user=user, defaults={"role": role, "given_by": provider.issuer}
            )
        elif had:
            had.delete()
        record(None, Kind.RIGHTS, f"{user} has {f'the {role} role' if role else 'no role'} now, by their groups.", name)
    is_admin = bool(set(groups) & set(provider.admin_groups))
    if is_admin != user.is_superuser and (is_admin or identity.has_made_admin):
        user.is_superuser = user.is_staff = identity.has_made_admin = is_admin
        user.save(update_fields=["is_superuser", "is_staff"])
        identity.save(update_fields=["has_made_admin"])
        record(None, Kind.RIGHTS, f"{user} is {'now' if is_admin else 'no longer'} an admin, by their groups.")
    live.changed(live.ACCESS)


@transaction.atomic
def begin_login(machine: str, address: str, now: datetime) -> tuple[TerminalLogin, str]:
    TerminalLogin.objects.filter(expires_at__lte=now).delete()
    if (
        TerminalLogin.objects.filter(address=address).count() >= LOGINS_PER_ADDRESS
        or TerminalLogin.objects.count() >= LOGINS
    ):
        raise TooManyLogins("Too many sign-ins are waiting. Try again in ten minutes, or pass a token on stdin.")
    secret, code = (
        tokens.new(tokens.Prefix.SIGN_IN),
        "-".join("".join(secrets.choice(_CODE_LETTERS) for _ in range(4)) for _ in range(2)),
    )
    terms = {"code": code, "machine": one_line(machine), "address": address, "expires_at": now + LOGIN_LIFE}
    return TerminalLogin.objects.create(digest=tokens.digest(secret), **terms), secret


class TooManyLogins(Forbidden):
    status, code = TooManyAttempts.status, "too_many_logins"


def waiting_login(code: str, now: datetime) -> QuerySet[TerminalLogin]:
    letters = re.sub("[^A-Z]", "", code.upper())
    return TerminalLogin.objects.filter(code=f"{letters[:4]}-{letters[4:9]}", expires_at__gt=now, user=None)


def confirm_login(caller: Caller, code: str, now: datetime) -> None:
    caller.require_whole_account()
    if not waiting_login(code, now).update(user=caller.user):
        raise NotFound("That code has expired or is used. Run `pooldeck login` again.")


@transaction.atomic
def token_of_login(secret: str, now: datetime) -> str | None:
    """Return the token once, or None while the user has not confirmed."""
    found = TerminalLogin.objects.select_for_update().filter(digest=tokens.digest(secret), expires_at__gt=now)
    login = first_or_404(found, "Nobody confirmed the code in time. Run `pooldeck login` again.")
    if login.user is None or not login.user.is_active:
        return None
    login.delete()
    return accounts.create_token(Caller(login.user), f"CLI on {login.machine}")[1]
