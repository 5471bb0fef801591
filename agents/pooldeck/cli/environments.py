"""The `pooldeck env` commands. They import the solvers when they run, so that other commands start quickly."""

import dataclasses
import json
import re
import sys
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pooldeck.cli import launching
from pooldeck.cli.common import AsJson, Project, connect, notify, print_json, print_result, printable
from pooldeck.client.config import current_sign_in
from pooldeck.errors import PooldeckError
from pooldeck.protocol.messages import TASK_PYTHON
from pooldeck.protocol.names import clean_name
from pooldeck.protocol.units import counted, format_bytes

if TYPE_CHECKING:
    from pooldeck.environments.checks import Verdict
    from pooldeck.environments.sharing import SharedLock
    from pooldeck.environments.torch_detection import Torch
    from pooldeck.protocol.environments import Declaration, Lock

File = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="A requirements or conda file, pyproject.toml[EXTRAS] or its lock, a flow.py[STEP], or an image's name.",
    ),
]
Upgrade = Annotated[bool, typer.Option("--upgrade", help="Solve again, although the file has not changed.")]


def _read(file: str) -> "Declaration":
    from pooldeck.environments import reading

    return reading.read(file)


def _note(notices: list[str]) -> None:
    from pooldeck.environments.submitting import as_note

    for notice in notices:
        notify(as_note(notice))


def _print_fields(fields: dict[str, Any]) -> None:
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        lines = value if isinstance(value, list) else str(value or "").splitlines()
        for number, line in enumerate(lines or ["–"]):
            print(printable(f"{'' if number else f'{name}:':{width}}{line}".rstrip()))


def inspect(file: File, as_json: AsJson = False) -> None:
    """Show what a file declares. It needs no server or network."""
    from pooldeck.environments import credentials, torch_detection

    declared = credentials.without_credentials(_read(file))
    torch = torch_detection.in_declaration(declared)
    fields: dict[str, Any] = {
        "kind": declared.kind,
        "python": declared.python or None,
        "packages": [*declared.conda, *declared.pypi, *([] if declared.lock_file else declared.folders)],
        "indexes": list(dict.fromkeys(index.url for index in declared.indexes)),
        "channels": declared.channels,
        "image": declared.image or None,
        "lock": declared.lock_file or None,
    }
    if as_json:
        # An environment may have CUDA without torch, which is not a build of torch.
        build = {name: (torch.origin and getattr(torch, name)) or None for name in ("version", "cuda", "variant")}
        return print_json(fields | {"torch": build, "notices": declared.notices})
    shown = {name: value for name, value in fields.items() if value or name not in ("channels", "image", "lock")}
    cuda = torch.cuda or (f"none ({torch.variant})" if torch.variant else "not settled")
    _print_fields(shown | {"torch": torch.origin and f"version {torch.version or 'not settled'}, cuda {cuda}"})
    _note(declared.notices)
    return None


def _lock_for_pool(
    project: str, declared: "Declaration", pool: str | None, upgrade: bool = False
) -> tuple[dict[str, Any], "SharedLock"]:
    from pooldeck.environments import submitting

    return submitting.lock_for_pool(connect(), clean_name(project, "project"), declared, notify, upgrade, pool=pool)


def _lock_here(declared: "Declaration", upgrade: bool) -> "Lock":
    from pooldeck.environments import building, store, targets

    return building.lock_for(declared, targets.this_machine(), store.Store(), upgrade)


def lock(
    file: File,
    pool: Annotated[str | None, typer.Option(help="Default: the pool that `submit` would choose.")] = None,
    here: Annotated[
        bool, typer.Option("--here", help="For this machine, with no server. Default if not signed in.")
    ] = False,
    project: Project = "default",
    upgrade: Upgrade = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the lock to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Pin each package's version, hash and source, for a pool's nodes."""
    from pooldeck.environments import targets, torch_detection

    declared = _read(file)
    if here and pool:
        raise PooldeckError("A lock is either for a pool or for this machine. Leave out --pool or --here.")
    if here or not (pool or current_sign_in().token):
        made = _lock_here(declared, upgrade)
        record: dict[str, Any] = {"key": made.key, "lock": dataclasses.asdict(made)}
    else:
        _, (made, record) = _lock_for_pool(project, declared, pool, upgrade)
    if output:
        output.write_text(json.dumps(record["lock"], indent=1) + "\n")
    if as_json:
        return print_json(record)
    width = max((len(package.name) + len(package.version) for package in made.packages), default=0) + 3
    for package in made.packages:
        print(printable(f"{f'{package.name} {package.version}':{width}}{package.source}"))
    torch = str(torch_detection.in_lock(made))
    parts = filter(None, [counted(len(made.packages), "package"), made.python and f"Python {made.python}", torch])
    summary = f"Lock {made.key[:8]} for {targets.describe(made.target)}: {', '.join(parts)}."
    print(f"{summary} {record.get('url', '')}".strip())
    _note(declared.notices + made.notices)
    return None


def check(
    file: File,
    pool: Annotated[str | None, typer.Option(help="Lock for this pool, and check against its nodes.")] = None,
    driver: Annotated[str | None, typer.Option(help="NVIDIA's driver, such as 535.104. Needs no server.")] = None,
    capability: Annotated[str | None, typer.Option(help="The GPU's compute capability, such as 8.6.")] = None,
    project: Project = "default",
    as_json: AsJson = False,
) -> None:
    """Check whether an environment's torch can use the GPUs. Exit 1 only if it is incompatible."""
    from pooldeck.environments import checks

    if bool(pool) == bool(driver or capability):
        raise typer.BadParameter("Give either --pool, or --driver and --capability as nvidia-smi shows them.")
    try:
        declared = _read(file)
        verdict = _check_pool(declared, project, pool) if pool else _check_machine(declared, driver, capability)
    except PooldeckError as error:
        notify(str(error))
        raise typer.Exit(2) from None
    fields = {"verdict": verdict.verdict, "reason": verdict.reason, "fix": verdict.fix or None}
    print_json(fields) if as_json else _print_fields(fields)
    sys.exit(int(verdict.verdict == checks.INCOMPATIBLE))


def _check_pool(declared: "Declaration", project: str, pool: str) -> "Verdict":
    from pooldeck.environments.checks import Verdict

    chosen, shared = _lock_for_pool(project, declared, pool)
    found = next(one for one in shared.record["verdicts"] if one["pool"] == chosen["pool"])
    return Verdict(found["verdict"], found["reason"], found["fix"])


def _check_machine(declared: "Declaration", driver: str | None, capability: str | None) -> "Verdict":
    from pooldeck.environments import checks, torch_detection

    driver, capability = (driver or "").strip(), (capability or "").strip().lower()
    if found := re.fullmatch(r"(?:sm_?)?(\d{1,2})(\d)", capability):
        capability = f"{found[1]}.{found[2]}" if "sm" in capability or int(capability) > 20 else capability
    if driver and not re.fullmatch(r"\d{3,4}(\.\d{1,4}){0,2}", driver):
        raise PooldeckError(
            f"{driver[:40]!r} is no driver version. Give nvidia-smi's, such as 535.104.05, not its CUDA."
        )
    if capability and not re.fullmatch(r"\d{1,2}(\.\d)?", capability):
        raise PooldeckError(
            f"{capability[:40]!r} is no compute capability, such as 8.6. `nvidia-smi --query-gpu=compute_cap "
            "--format=csv` shows it."
        )
    torch = _locked_torch(declared) if declared.lock_file else torch_detection.in_declaration(declared)
    verdict = checks.check(torch, [checks.Machine(driver, capability)], declared.kind, declared.dialect)
    if verdict.verdict == checks.UNKNOWN and not (declared.image or (torch.version and torch.cuda)):
        return dataclasses.replace(verdict, reason=f"{verdict.reason} Pin torch, or use --pool, which locks the file.")
    return verdict


def _locked_torch(declared: "Declaration") -> "Torch":
    from pooldeck.environments import building, store, targets, torch_detection

    return torch_detection.in_lock(building.lock_for(declared, targets.DEFAULT, store.Store()))


def delete(
    name: Annotated[str | None, typer.Argument(help="The environment's name or id, as the dashboard shows it.")] = None,
    unused: Annotated[bool, typer.Option("--unused", help="Delete all that no run has used.")] = False,
    project: Project = "default",
    as_json: AsJson = False,
) -> None:
    """Delete an environment that no run has used, from the server."""
    if bool(name) == unused:
        raise typer.BadParameter("Give either an environment's name, or --unused.")
    api = connect()
    every = api.collect("environments/", project=project)["results"]
    chosen = [one for one in every if (not one["is_used"] if unused else name in (one["name"], str(one["id"])))]
    if name and len(chosen) != 1:
        ids = ", ".join(f"{one['id']} ({one['origin']})" for one in chosen)
        raise PooldeckError(
            f"Give one of these ids: {ids}." if chosen else f"Project {project} has no environment {name}."
        )
    for one in chosen:
        api.delete(f"environments/{one['id']}/")
    print_result({"deleted": chosen}, f"Deleted {counted(len(chosen), 'environment')}.", as_json)


def prune(
    days: Annotated[float, typer.Option(min=0, help="Keep those that were used in this many days.")] = 7,
    as_json: AsJson = False,
) -> None:
    """Delete this machine's builds that no task has used lately."""
    from pooldeck.environments.store import Store

    own = Store()
    freed_bytes = own.evict(notify, days * 86400) if own.root.is_dir() else 0
    print_result({"freed_bytes": freed_bytes}, f"Freed {format_bytes(freed_bytes)} in {own.root}.", as_json)


def build(
    file: File,
    pool: Annotated[str | None, typer.Option(help="Build on a node of this pool. Default: on this machine.")] = None,
    project: Project = "default",
    upgrade: Upgrade = False,
    as_json: AsJson = False,
) -> None:
    """Lock and build an environment, unless that is already done."""
    from pooldeck.environments import building, store

    declared = _read(file)
    if pool:
        return _build_on_pool(declared, clean_name(project, "project"), pool, upgrade, as_json)
    if declared.image:
        raise PooldeckError("An image is pulled by the nodes that run it. Add --pool to have one pull it now.")
    made = _lock_here(declared, upgrade)
    _note([] if as_json else declared.notices + made.notices)
    built = building.build(made, store.Store(), declared=declared)
    content = {"key": made.key, "prefix": str(built.prefix), "python": built.python}
    return print_result(content, f"Environment {made.key[:8]} is ready. Its Python is {built.python}", as_json)


def _build_on_pool(declared: "Declaration", project: str, pool: str, upgrade: bool, as_json: bool) -> None:
    api = connect()
    needs: dict[str, Any] = {"image": declared.image}
    if not declared.image:
        needs = {"lock": _lock_for_pool(project, declared, pool, upgrade)[1].record["id"]}
    job = {"flow": "env-build", "command": [TASK_PYTHON, "--version"], "pool": pool, "project": project, **needs}
    run = api.post("jobs/", id=str(uuid.uuid4()), **job)
    if not as_json:
        print(f"Run {run['number']} builds it on pool {run['pool']}: {run['url']}", flush=True)
    launching.report_submission(api, run, True, as_json)
