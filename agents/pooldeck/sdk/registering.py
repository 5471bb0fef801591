"""Logs versions of models and data sets through the outbox, and fetches them."""

from __future__ import annotations

import json
import os
import time
import uuid
from pathlib import Path
from typing import Iterable

from pooldeck.client import references, versions
from pooldeck.client.api import Api
from pooldeck.client.config import current_sign_in
from pooldeck.delivery.outbox import files as staging
from pooldeck.delivery.outbox.layout import now_us
from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits, registry
from pooldeck.protocol.media import ATTACHMENT
from pooldeck.sdk.session import Session

DELIVERY_SECONDS = 3600


def log(session: Session, kind: str, given: str | os.PathLike[str], name: str, aliases: Iterable[str] | str) -> None:
    wanted = list(map(registry.check_alias, [aliases] if isinstance(aliases, str) else aliases))
    registry.check_name(name)
    source = os.fspath(given)
    if kind == registry.DATASET and source.startswith((references.FOLDER, references.S3)):
        source, files, is_file = references.describe(source)
        registry.check_files(files)
    elif (path := Path(source).expanduser()).exists():
        source, files, is_file = "", _stage(session, path), path.is_file()
    else:
        raise PooldeckError(f"There is no file or folder {path.absolute()}, so {name!r} is not logged.")
    version = registry.NewVersion(str(uuid.uuid4()), kind, name, files, wanted, is_file, source)
    content = json.dumps(version, default=vars).encode()
    if len(content) > registry.MANIFEST_BYTES:
        raise PooldeckError(f"The list of the files of {name!r} is too long. Pack small files into archives.")
    session.versions_on_their_way[kind, name] = session.stage(
        staging.Label(version.id, registry.VERSION_FILE, now_us()), content
    )


def _stage(session: Session, path: Path) -> list[registry.File]:
    folder, paths = (
        (path.parent, [path]) if path.is_file() else (path, references.files_in(path, limits.FILES_IN_FOLDER))
    )
    files = [registry.File(one.relative_to(folder).as_posix(), attachment=os.urandom(12).hex()) for one in paths]
    registry.check_files(files)
    staged = []
    try:
        for file in files:
            staged.append(session.stage(staging.Label(file.attachment, ATTACHMENT, now_us()), folder / file.path))
    except PooldeckError as error:
        list(map(staging.discard, staged))
        raise PooldeckError(f"{path} is not logged. {error}") from None
    return files


def use(session: Session | None, run_id: str, project: str, kind: str, reference: str) -> Path:
    api, name = Api(current_sign_in()), registry.parse_reference(reference).name
    # A version that this script has just logged must arrive first, or the one before it would be used.
    if label := session and session.versions_on_their_way.get((kind, name)):
        deadline = time.monotonic() + DELIVERY_SECONDS
        while label.exists():
            if time.monotonic() > deadline or not api.is_up():
                raise PooldeckError(f"The new version of {name!r} has not reached {api.url} yet. Use your own copy.")
            time.sleep(0.2)
    version = versions.resolve(api, kind, reference, project, run_id)
    # A script's run may not have reached the server yet.
    if session and not session.is_over and not version["is_recorded"]:
        session.describe(uses=[{"reference": version["asked"], "version": version["id"]}])
    return versions.fetch(api, version)
