"""Uploads a run's code for nodes.

Metaflow's package has the user's files and a library, which is mostly Metaflow. The user's files become the run's code,
which agents unpack for each task. The library is cached on the node, so that tasks do not each compile it.
"""

from __future__ import annotations

import gzip
import hashlib
import io
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

from metaflow.exception import MetaflowException

import pooldeck
from metaflow_extensions.pooldeck.link import Link
from metaflow_extensions.pooldeck.running import bootstrap
from pooldeck.protocol.task_side import is_task_side
from pooldeck.sdk import withholding
from pooldeck.sdk.notices import notify

BOOTSTRAP_NAME = ".pooldeck-step.py"


class Uploaded(NamedTuple):
    code_sha256: str
    library_key: str
    url: str
    sha1: str


def library_files() -> Iterator[tuple[Path, str]]:
    home = Path(pooldeck.__file__).parent
    named = ((path, path.relative_to(home.parent).as_posix()) for path in sorted(home.rglob("*.py")))
    return ((path, name) for path, name in named if is_task_side(name))


def upload(package: Any, flow_datastore: Any, link: Link, project_files: dict[str, Path]) -> Uploaded:
    blob = _without_credentials(package)
    ((url, sha1),) = flow_datastore.save_data([blob], len_hint=1)
    library, code = hashlib.sha256(), io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(blob)) as packed, zipfile.ZipFile(code, "w") as archive:
        _add(archive, BOOTSTRAP_NAME, Path(bootstrap.__file__).read_bytes(), 0o644)
        for member in packed:
            content = (packed.extractfile(member) or io.BytesIO()).read()
            if member.name.startswith(f"{bootstrap.LIBRARY}/"):
                library.update(f"{member.name}\0{len(content)}\0".encode(errors="replace") + content)
            else:
                _add(archive, member.name, content, member.mode)
        for name in sorted(project_files.keys() - set(archive.namelist())):
            _add(archive, name, project_files[name].read_bytes(), project_files[name].stat().st_mode & 0o755)
    sha256 = hashlib.sha256(code.getvalue()).hexdigest()
    link.upload_code(sha256, code)
    return Uploaded(sha256, library.hexdigest()[:32], url, sha1)


def withheld_names(files: Iterable[tuple[str, str]]) -> set[str]:
    """Return the files that look like credentials, and tell the user. Metaflow selects files by suffix alone."""
    reasons = {name: withholding.reason_unless_tracked(Path(path), name) for path, name in files}
    withheld = {name: why for name, why in reasons.items() if why}
    if Path(sys.argv[0]).name in withheld:
        raise MetaflowException(f"The flow's own file cannot be uploaded. {withholding.notice(withheld)}")
    if withheld:
        notify(withholding.notice(withheld))
    return set(withheld)


def _without_credentials(package: Any) -> bytes:
    if not (withheld := withheld_names(package.user_tuples())):
        return bytes(package.blob)
    copy = io.BytesIO()
    # The archive has no timestamp, so that unchanged code is stored once.
    with gzip.GzipFile(fileobj=copy, mode="wb", compresslevel=3, mtime=0) as zipped:  # noqa: SIM117
        with tarfile.open(fileobj=io.BytesIO(package.blob)) as packed, tarfile.open(None, "w", zipped) as kept:
            for member in packed:
                if member.name not in withheld:
                    kept.addfile(member, packed.extractfile(member))
    return copy.getvalue()


def _add(archive: zipfile.ZipFile, name: str, content: bytes, mode: int) -> None:
    # The entry has no timestamp, so that unchanged code is stored once.
    entry = zipfile.ZipInfo(name)
    entry.external_attr = mode << 16
    archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
