"""The `pooldeck models` and `pooldeck datasets` commands."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pooldeck.cli.common import AsJson, RunReference, connect, print_result
from pooldeck.cli.listing import print_rows
from pooldeck.client.api import Api
from pooldeck.errors import PooldeckError
from pooldeck.protocol import registry
from pooldeck.protocol.units import format_bytes

Project = Annotated[str, typer.Option(envvar="POOLDECK_PROJECT", help="The project, unless the name starts with one.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="NAME or PROJECT/NAME.")]
Reference = Annotated[str, typer.Argument(metavar="NAME[@ALIAS|:N]", help="A version. Default: the latest.")]


def _kind(context: typer.Context) -> str:
    return registry.DATASET if context.parent and context.parent.info_name == "datasets" else registry.MODEL


def _entry(api: Api, context: typer.Context, text: str, project: str) -> dict[str, Any]:
    reference, kind = registry.parse_reference(text), _kind(context)
    project = reference.project or project
    if found := api.get("registry/entries/", kind=kind, project=project, name=reference.name)["results"]:
        return found[0]
    raise PooldeckError(
        f"Project {project} has no {registry.NOUNS[kind]} {reference.name!r}. `pooldeck {kind}s list` lists them."
    )


def list_entries(context: typer.Context, as_json: AsJson = False) -> None:
    """List all that you may read, with their aliases."""
    page = connect().collect("registry/entries/", kind=_kind(context))
    rows = [
        (
            one["name"],
            one["project"],
            one["last_number"],
            " ".join(f"@{name}={to}" for name, to in one["aliases"].items()),
        )
        for one in page["results"]
    ]
    print_rows(
        page, ("Name", "Project", "Latest", "Aliases"), rows, f"None yet. `run.log_{_kind(context)}` adds one.", as_json
    )


def show(context: typer.Context, name: Reference, project: Project = "default", as_json: AsJson = False) -> None:
    """List the versions of a name, or the files of one version."""
    api = connect()
    if set(name) & set("@:"):
        version = api.post("registry/uses/", kind=_kind(context), reference=name, project=project)
        files = [(one["path"], format_bytes(one["size_bytes"]), one["checksum"][:16]) for one in version["files"]]
        print_rows(version, (version["reference"], "Size", "Checksum"), files, "", as_json)
        return
    entry = _entry(api, context, name, project)
    versions = api.collect(f"registry/entries/{entry['id']}/versions/")["results"]
    rows = [
        (
            one["number"],
            " ".join(one["aliases"]),
            one["run"] or "",
            format_bytes(one["size_bytes"]),
            one["created_at"][:10],
            one["creator"],
        )
        for one in versions
    ]
    print_rows(
        {**entry, "versions": versions},
        ("Version", "Aliases", "Run", "Size", "Added", "By"),
        rows,
        "No versions.",
        as_json,
    )


def alias(
    context: typer.Context,
    name: Name,
    version: Annotated[str, typer.Argument(metavar="VERSION", help="A number or another alias. `none` removes it.")],
    alias: Annotated[str, typer.Argument(metavar="ALIAS")],
    project: Project = "default",
    as_json: AsJson = False,
) -> None:
    """Point an alias at a version."""
    api, alias = connect(), registry.check_alias(alias.lstrip("@"))
    entry = _entry(api, context, name, project)
    path = f"registry/entries/{entry['id']}/aliases/{alias}/"
    if version.lower() == "none":
        print_result(api.request("DELETE", path), f"Removed the alias {alias}.", as_json)
        return
    reference = f"{entry['project']}/{entry['name']}{':' if version.isdecimal() else '@'}{version.lstrip('@')}"
    number = api.post("registry/uses/", kind=entry["kind"], reference=reference)["number"]
    print_result(
        api.send("PUT", path, {"version": number}), f"{entry['name']}@{alias} is now version {number}.", as_json
    )


def download(
    context: typer.Context,
    name: Reference,
    to: Annotated[Path, typer.Option(help="The folder for its files.")] = Path(),
    project: Project = "default",
    as_json: AsJson = False,
) -> None:
    """Download a version's files, and check their hashes."""
    from pooldeck.client import versions

    version = versions.resolve(api := connect(), _kind(context), name, project)
    versions.download(api, version, to)
    print_result(
        {**version, "folder": str(to.absolute())}, f"Saved {version['reference']} in {to.absolute()}.", as_json
    )


def register(
    context: typer.Context,
    run: RunReference,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file or folder that the run has logged.")],
    name: Annotated[str, typer.Argument(metavar="NAME")],
    aliases: Annotated[list[str] | None, typer.Option("--alias", help="Point this alias at it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a version of a run's files."""
    given = {"kind": _kind(context), "run": run.lstrip("#"), "path": path, "name": name, "aliases": aliases}
    version = connect().post("registry/versions/", id=str(uuid.uuid4()), **given)
    print_result(version, f"Registered {version['reference']}.", as_json)


def share(
    context: typer.Context,
    name: Name,
    readers: Annotated[list[str], typer.Argument(metavar="PROJECT")],
    remove: Annotated[bool, typer.Option("--remove", help="Stop sharing it with them.")] = False,
    project: Project = "default",
    as_json: AsJson = False,
) -> None:
    """Let other projects read all versions of a name."""
    entry, given = _entry(api := connect(), context, name, project), {one.lower() for one in readers}
    wanted = set(entry["readers"]) - given if remove else {*entry["readers"], *given}
    entry = api.send("PATCH", f"registry/entries/{entry['id']}/", {"readers": sorted(wanted)})
    print_result(
        entry, f"Other projects that may read {entry['name']}: {', '.join(entry['readers']) or 'none'}.", as_json
    )


def delete(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME:N")],
    project: Project = "default",
    as_json: AsJson = False,
) -> None:
    """Delete a version that no alias points at."""
    if not registry.parse_reference(name).number:
        raise PooldeckError("Give the version by its number, as in NAME:3.")
    version = (api := connect()).post("registry/uses/", kind=_kind(context), reference=name, project=project)
    api.delete(f"registry/versions/{version['id']}/")
    print_result({}, f"Deleted {version['reference']}.", as_json)


COMMANDS: dict[str, Callable[..., None]] = {
    "list": list_entries,
    **{command.__name__: command for command in (show, alias, download, register, share, delete)},
}
