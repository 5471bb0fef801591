import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from pooldeck_server.accounts.caller import Caller
from pooldeck_server.accounts.models import Project, Role
from pooldeck_server.errors import Refused
from pooldeck_server.storage.models import Blob


def store(caller: Caller, project: Project, sha256: str, content: IO[bytes]) -> Blob:
    """The file appears whole or not at all."""
    caller.require_role(project, Role.MEMBER)
    path = Blob(project=project, sha256=sha256).path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, Path(scratch, "draft").open("w+b") as draft:
        shutil.copyfileobj(content, draft)
        draft.seek(0)
        if hashlib.file_digest(draft, "sha256").hexdigest() != sha256:
            raise Refused("The upload does not match its hash. Send it again.")
        os.fsync(draft.fileno())
        Path(draft.name).replace(path)
    blob, _ = Blob.objects.get_or_create(project=project, sha256=sha256, defaults={"size_bytes": path.stat().st_size})
    return blob
