"""Prints what `submit` uploads and what it leaves out."""

from pathlib import Path

from pooldeck.cli.common import notify, print_json, printable
from pooldeck.cli.upload import projects
from pooldeck.cli.upload.missing_files import MissingFileCheck
from pooldeck.cli.upload.selection import Upload, select
from pooldeck.errors import PooldeckError
from pooldeck.protocol.records import storable
from pooldeck.protocol.units import counted, format_bytes

SHOWN_NOTICES = 20


def choose(commands: list[list[str]]) -> Upload:
    """Select the files to upload. Raise an error if a command's script would be left out."""
    upload = select(Path.cwd())
    if fatal := MissingFileCheck(upload, *commands).fatal:
        raise PooldeckError(printable(f"Nothing was submitted. {fatal}"))
    return upload


def print_notices(upload: Upload) -> None:
    for notice in upload.notices[:SHOWN_NOTICES]:
        notify(notice)
    if len(upload.notices) > SHOWN_NOTICES:
        notify(f"--dry-run shows {len(upload.notices) - SHOWN_NOTICES:,} more such notices.")


def dry_run(commands: list[list[str]], no_upload: bool, env_file: str, as_json: bool) -> None:
    upload = Upload(Path.cwd())
    if not no_upload:
        upload = select(Path.cwd())
        MissingFileCheck(upload, *commands)
        if env_file:
            from pooldeck.environments import reading

            projects.add(upload, reading.local_projects(reading.read(env_file)))
    left_out = [{"path": storable(name), "reason": why} for name, why in sorted(upload.left_out.items())]
    if as_json:
        print_json({"files": upload.names, "left_out": left_out})
    else:
        lines = [f"Would send {counted(len(upload.names), 'file')} ({format_bytes(sum(upload.sizes.values()))}):"]
        lines += [f"  {name} -> {upload.links[name]}" if name in upload.links else f"  {name}" for name in upload.names]
        lines += ["Left out:", *(f"  {one['path']}: {one['reason']}" for one in left_out)] if left_out else []
        print(printable(storable("\n".join(lines))), flush=True)
    for notice in upload.notices:
        notify(notice)
