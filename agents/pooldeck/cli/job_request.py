"""Turns a job's options into a request: it locks the environment and uploads this folder."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pooldeck.client.api import Api
from pooldeck.errors import PooldeckError
from pooldeck.protocol import jobs
from pooldeck.protocol.names import clean_name
from pooldeck.protocol.records import storable
from pooldeck.protocol.units import parse_bytes, parse_duration

if TYPE_CHECKING:
    from pooldeck.cli.upload.selection import Upload

NO_ENVIRONMENT = "none"
_INDEXES = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?")


@dataclass(frozen=True)
class JobOptions:
    name: str | None = None
    pool: str | None = None
    project: str = "default"
    gpus: int = 0
    nodes: int | None = None
    gpu_type: str | None = None
    cpus: float | None = None
    memory: str | None = None
    mode: str = jobs.DEDICATED
    priority: int = 0
    retries: int = 0
    time: str | float | None = None
    queue: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    output_path: str | None = None
    env: str | None = None
    image: str | None = None
    allow_incompatible: bool = False
    no_upload: bool = False
    variables: Mapping[str, object] = field(default_factory=dict)
    tags: Sequence[str] = ()

    @classmethod
    def of_command(cls, arguments: Mapping[str, Any]) -> "JobOptions":
        """Pick the job's options from a command's arguments."""
        given = {name: value for name, value in arguments.items() if name in cls.__dataclass_fields__}
        given.update(variables=parse_variables(given.get("variables") or []), tags=given.get("tags") or ())
        return cls(**given)


def parse_variables(pairs: Iterable[str]) -> dict[str, str]:
    found = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not equals and name not in os.environ:
            raise PooldeckError(f"{name[:80]} is not set here. Give its value, as in --var NAME=VALUE.")
        found[name] = value if equals else os.environ[name]
    return found


def parse_array(text: str) -> tuple[list[int], int | None]:
    """Return the indexes and the cap of an array that is written as for Slurm, such as `0-15:2,20%4`."""
    ranges, percent, cap = text.replace(" ", "").partition("%")
    parts = [_INDEXES.fullmatch(part) for part in ranges.split(",")]
    spans = [range(int(one[1]), int(one[2] or one[1]) + 1, int(one[3] or 1)) for one in parts if one]
    if len(spans) < len(parts) or not all(spans) or (percent and not re.fullmatch(r"[1-9]\d{0,8}", cap)):
        raise PooldeckError(f"{text[:80]!r} is no array. Write 0-9 or 1,3,5 or 0-20:5. For 4 at once, add %4.")
    if sum(map(len, spans)) > jobs.MAX_BULK_JOBS:
        raise PooldeckError(f"An array has up to {jobs.MAX_BULK_JOBS:,} jobs. Split it.")
    return sorted({index for span in spans for index in span}), int(cap) if percent else None


def parse_runs(texts: Iterable[str]) -> list[str]:
    """Return the runs that `--after` names. Each text has numbers, ids, or spans such as 12-21, between commas."""
    found: list[str] = []
    for part in (part.strip().lstrip("#") for text in texts for part in text.split(",")):
        span = re.fullmatch(r"(\d{1,15})-(\d{1,15})", part)
        if span and not 0 <= int(span[2]) - int(span[1]) < jobs.MAX_AFTER:
            raise PooldeckError(f"{part} is no span of 1 to {jobs.MAX_AFTER:,} runs. Write it as FIRST-LAST.")
        found += map(str, range(int(span[1]), int(span[2]) + 1)) if span else [part]
    return found


def clean_mode(text: str) -> str:
    if text.strip().lower() not in jobs.MODES:
        raise PooldeckError(f"{text[:80]!r} is no mode. Use one of {', '.join(jobs.MODES)}.")
    return text.strip().lower()


def environment_file(options: JobOptions, notify: Callable[[str], None]) -> str:
    """Return the file that declares the job's environment, or "" if it has none."""
    if options.env is not None or options.image:
        return "" if (options.env or NO_ENVIRONMENT).lower() == NO_ENVIRONMENT else str(options.env)
    if not any(map(os.path.isfile, ("pyproject.toml", "pylock.toml"))):
        return ""
    from pooldeck.environments.reading import own_project

    file, lock = own_project(Path.cwd())
    if file:
        notify(f"Using this project's environment, from {lock}. To use the node's Python, add --env none.")
    return file


def prepare(
    connect: Callable[[], Api],
    commands: list[list[str]],
    options: JobOptions,
    notify: Callable[[str], None],
    is_quiet: bool,
) -> tuple[Api, dict[str, Any], "Upload | None"]:
    """Return the request without its command, and what was uploaded. All that can be refused here is, before that."""
    # Other commands should not pay for these imports.
    from pooldeck.cli.upload import projects, report

    size: dict[str, Any] = {name: getattr(options, name) for name in ("gpus", "nodes", "gpu_type", "cpus")}
    size["memory_bytes"] = parse_bytes(options.memory) if options.memory else None
    request = size | {
        name: getattr(options, name) for name in ("priority", "retries", "image", "pool", *jobs.PLACEMENT)
    }
    request |= {"mode": clean_mode(options.mode), "time_seconds": _time_seconds(options.time), "flow": options.name}
    request |= {"output_path": _absolute(options.output_path), "allow_incompatible": options.allow_incompatible or None}
    variables = jobs.checked_variables({name: str(value) for name, value in options.variables.items()})
    request |= {"variables": variables or None, "tags": list(options.tags) or None}
    chosen = None if options.no_upload else report.choose(commands)
    api, project = connect(), clean_name(options.project, "project")
    if file := environment_file(options, notify):
        from pooldeck.environments import submitting

        fields, local = submitting.job_fields(
            api, project, file, options.image, notify, is_quiet, pool=options.pool, **size
        )
        request |= fields
        if chosen:
            projects.add(chosen, local)
        elif local:
            notify("Nothing is uploaded, so the job gets the project's dependencies but not the project.")
    if chosen:
        request |= _upload_folder(api, project, options.pool, chosen)
        report.print_notices(chosen)
    return api, {name: value for name, value in request.items() if value is not None} | {"project": project}, chosen


def _time_seconds(given: str | float | None) -> int | None:
    if given is None:
        return None
    if not 1 <= (seconds := parse_duration(given) if isinstance(given, str) else round(given)) <= jobs.MAX_TIME_SECONDS:
        raise PooldeckError("A time limit is from 1 s to 365 days. For none, leave out --time.")
    return seconds


def _absolute(path: str | None) -> str | None:
    """Make a path absolute. `~` is not expanded, since the node's account may have another home."""
    return path and (str(path) if str(path).startswith("~") else str(Path(path).absolute()))


def _upload_folder(api: Api, project: str, pool: str | None, chosen: "Upload") -> dict[str, Any]:
    """Upload the chosen files, and return the fields of the job's request that describe its code."""
    from pooldeck.cli import code_archive
    from pooldeck.sdk import provenance, secrets

    if pool:
        # Check the pool's name first, so that a typo does not waste an upload.
        api.get(f"pools/{clean_name(pool, 'pool')}/")
    sha256 = code_archive.upload(api, project, chosen)
    # The upload has no .git folder, so the git state must be read here and not in the task.
    secrets.learn_environment()
    git = provenance.git(Path.cwd())
    return {"code_sha256": sha256, "git": git and {**vars(git), "diff": storable(git.diff)}}
