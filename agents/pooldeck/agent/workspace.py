"""A task's working folder: filled from the uploaded code, and deleted some days after its end."""

import os
import shutil
import stat
import time
import zipfile
from collections.abc import Container
from pathlib import Path
from typing import IO

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits
from pooldeck.supervisor.launch import Account

_LINK_BYTES = 4096


def prepare(folder: Path, archive: IO[bytes] | None, owner: Account | None) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    if archive:
        try:
            _unpack(archive, folder)
        except Exception as error:
            # The archive is a user's, and zipfile has many ways to refuse one.
            raise PooldeckError(f"The uploaded code could not be unpacked ({error}). Submit it again.") from None
    if owner:
        # Bottom up, so that the account can enter nothing while root still works inside.
        for parent, folders, files in os.walk(folder, topdown=False):
            for name in (*folders, *files):
                os.lchown(Path(parent, name), owner.uid, owner.gid)
        os.chown(folder, owner.uid, owner.gid)


def _unpack(file: IO[bytes], folder: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if len(members) > limits.CODE_FILES or sum(member.file_size for member in members) > limits.CODE_BYTES:
            raise ValueError("it is over the size limit")
        links = {}
        for member in members:
            # extract() confines the name to the folder, and writes a link as a plain file.
            path, mode = Path(archive.extract(member, folder)), member.external_attr >> 16
            if stat.S_ISLNK(mode) and member.file_size <= _LINK_BYTES:
                links[path] = path.read_text()
            elif mode & stat.S_IXUSR:
                path.chmod(0o755)
    # Links come last, so that nothing is ever written through one.
    for path, target in links.items():
        path.unlink()
        path.symlink_to(target)


def delete_old(work: Path, keep_days: float, in_use: Container[str]) -> None:
    for folder in work.iterdir():
        # By its stem, since an attempt's outbox lies beside its folder.
        if folder.stem not in in_use and time.time() - folder.lstat().st_mtime > keep_days * 86400:
            shutil.rmtree(folder, ignore_errors=True)
