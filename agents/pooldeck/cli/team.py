"""The `pooldeck user`, `project`, `token` and `audit` commands."""

import sys
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import quote

import typer

from pooldeck.cli.common import AsJson, connect, print_result
from pooldeck.cli.listing import print_rows
from pooldeck.client.api import with_query
from pooldeck.protocol.names import clean_name

User = Annotated[str, typer.Argument(metavar="USER")]
Project = Annotated[str, typer.Argument(metavar="PROJECT")]
Email = Annotated[str | None, typer.Option(help="Sign-on finds the account by this address.")]
UnixAccount = Annotated[str | None, typer.Option(help="Isolated nodes run the user's tasks as this.")]
Owner = Annotated[str | None, typer.Option("--user", help="Another user or a service account, for admins.")]


def _user_path(name: str) -> str:
    return f"users/{quote(name.strip() or '-', safe='', errors='replace')}/"


def _project_path(name: str) -> str:
    return f"projects/{clean_name(name, 'project')}/"


def _list(path: str, as_json: bool, columns: dict[str, Callable[[Any], object]], **query: Any) -> None:
    page = connect().collect(path, **query)
    print_rows(
        page,
        list(columns),
        [[cell(one) or "" for cell in columns.values()] for one in page["results"]],
        "There are none.",
        as_json,
    )


def list_users(as_json: AsJson = False) -> None:
    """List the users and service accounts."""

    def kind(user: Any) -> str:
        return (
            "deactivated" if not user["is_active"] else "service" if user["is_service"] else "admin" * user["is_admin"]
        )

    def roles(user: Any) -> str:
        return ", ".join(f"{project} ({role})" for project, role in user["roles"].items())

    _list(
        "users/",
        as_json,
        {"User": lambda one: one["username"], "E-mail": lambda one: one["email"], "Kind": kind, "Projects": roles},
    )


def add_user(
    name: User,
    email: Email = None,
    unix_account: UnixAccount = None,
    admin: Annotated[bool, typer.Option("--admin", help="Make an admin of the server.")] = False,
    service: Annotated[bool, typer.Option("--service", help="Make an account that has only tokens.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add a user or a service account."""
    user = connect().post(
        "users/", username=name, email=email, unix_account=unix_account, is_admin=admin, is_service=service
    )
    way = (
        f"pooldeck token create NAME --user {user['username']}" if service else f"pooldeck user link {user['username']}"
    )
    print_result(
        user, f"Added {user['username']}. `pooldeck project add-member` gives a role, and `{way}` a way in.", as_json
    )


def _change(name: str, text: str, as_json: bool, **changes: Any) -> None:
    user = connect().send(
        "PATCH", _user_path(name), {key: value for key, value in changes.items() if value is not None}
    )
    print_result(user, text, as_json)


def set_user(
    name: User,
    email: Email = None,
    unix_account: UnixAccount = None,
    admin: Annotated[
        bool | None, typer.Option("--admin/--no-admin", help="Whether it is an admin of the server.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change a user."""
    _change(name, f"Saved {name}.", as_json, email=email, unix_account=unix_account, is_admin=admin)


def deactivate(name: User, as_json: AsJson = False) -> None:
    """End a user's sessions and tokens, and let them in no more. Their runs stay."""
    _change(
        name,
        f"{name} has no access now. To stop their work too: pooldeck cancel --filter 'owner = \"{name}\"'",
        as_json,
        is_active=False,
    )


def activate(name: User, as_json: AsJson = False) -> None:
    """Let a deactivated user in again. Their old tokens stay revoked."""
    _change(name, f"{name} may sign in again.", as_json, is_active=True)


def link(name: User, as_json: AsJson = False) -> None:
    """Print a link that signs a user in once."""
    print_result(found := connect().post("sign-in-links/", username=name), found["url"], as_json)


def list_projects(as_json: AsJson = False) -> None:
    """List your projects."""
    _list("projects/", as_json, {"Project": lambda one: one["name"], "Your role": lambda one: one["role"]})


def create_project(name: Project, as_json: AsJson = False) -> None:
    """Create a project."""
    print_result(found := connect().post("projects/", name=name), f"Created project {found['name']}.", as_json)


def members(project: Project, as_json: AsJson = False) -> None:
    """List a project's members."""
    _list(
        f"{_project_path(project)}members/",
        as_json,
        {"User": lambda one: one["username"], "Role": lambda one: one["role"]},
    )


def _member_path(project: str, user: str) -> str:
    return _project_path(project) + _user_path(user).replace("users/", "members/", 1)


def add_member(
    project: Project,
    user: User,
    role: Annotated[str, typer.Option(metavar="viewer|member|admin")] = "member",
    as_json: AsJson = False,
) -> None:
    """Give a user a role in a project, or change it."""
    connect().send("PUT", _member_path(project, user), {"role": role.lower()})
    print_result(
        {"username": user, "role": role.lower()}, f"{user} now has the {role.lower()} role in {project}.", as_json
    )


def remove_member(project: Project, user: User, as_json: AsJson = False) -> None:
    """Remove a user from a project."""
    connect().delete(_member_path(project, user))
    print_result({}, f"{user} is no longer in {project}.", as_json)


def quota(
    project: Project,
    pool: Annotated[str, typer.Argument(metavar="POOL")],
    gpus: Annotated[str, typer.Argument(metavar="GPUS", help="A number, or `none` to lift the quota.")],
    as_json: AsJson = False,
) -> None:
    """Limit the GPUs that a project uses at once in a pool."""
    most = None if gpus.lower() == "none" else gpus
    found = connect().send("PATCH", f"pools/{clean_name(pool, 'pool')}/", {"quotas": {project: most}})
    print_result(found, f"Project {project} may use {most or 'any number of'} GPUs in pool {pool}.", as_json)


def list_tokens(user: Owner = None, as_json: AsJson = False) -> None:
    """List your tokens, or another user's."""
    columns: dict[str, Callable[[Any], object]] = {"Number": lambda one: one["id"], "Name": lambda one: one["name"]}
    columns["Limits"] = lambda one: ", ".join(filter(None, [one["project"], "read only" * one["is_read_only"]]))
    columns |= {
        "Last used": lambda one: (one["last_used_at"] or "")[:10],
        "Expires": lambda one: (one["expires_at"] or "")[:10],
    }
    _list("tokens/", as_json, columns, username=user)


def create_token(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What it is for.")],
    user: Owner = None,
    project: Annotated[str | None, typer.Option(help="Limit it to this project.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Let it change nothing.")] = False,
    days: Annotated[int | None, typer.Option(help="Let it expire after this many days.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a new token. It is shown only this once."""
    found = connect().post("tokens/", name=name, username=user, project=project, is_read_only=read_only, days=days)
    print_result(found, found["token"], as_json)


def revoke(number: Annotated[int, typer.Argument(metavar="NUMBER", min=1)], as_json: AsJson = False) -> None:
    """Revoke a token. An admin may revoke anyone's."""
    connect().delete(f"tokens/{number}/")
    print_result({}, f"Revoked token {number}.", as_json)


def audit(
    actor: Annotated[str | None, typer.Option("--user", help="Only what this user did.")] = None,
    kind: Annotated[str | None, typer.Option(metavar="sign-in|rights|secret|pool|alias|deletion")] = None,
    project: Annotated[str | None, typer.Option(help="Only what concerns this project.")] = None,
    since: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD")] = None,
    until: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD")] = None,
    limit: Annotated[int, typer.Option(min=1, help="List this many of the latest.")] = 100,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all that match, as CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show who signed in, and who changed or deleted what."""
    query = {"actor": actor, "kind": kind, "project": project, "since": since, "until": until}
    if as_csv:
        connect().download(with_query("audit/export/", **query), sys.stdout.buffer)
        return
    columns: dict[str, Callable[[Any], object]] = {"When (UTC)": lambda one: one["at"][:19].replace("T", " ")}
    columns |= {"Who": lambda one: one["actor"], "Project": lambda one: one["project"], "What": lambda one: one["text"]}
    _list("audit/", as_json, columns, limit=limit, **query)


Commands = dict[str, Callable[..., None]]
USER_COMMANDS: Commands = {
    "list": list_users,
    "add": add_user,
    "set": set_user,
    "deactivate": deactivate,
    "activate": activate,
    "link": link,
}
PROJECT_COMMANDS: Commands = {
    "list": list_projects,
    "create": create_project,
    "members": members,
    "add-member": add_member,
    "remove-member": remove_member,
    "quota": quota,
}
TOKEN_COMMANDS: Commands = {"list": list_tokens, "create": create_token, "revoke": revoke}
