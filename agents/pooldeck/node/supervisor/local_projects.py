"""Gives a task its built projects, as if `pip install -e` had run in its folder."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Mapping

from pooldeck.protocol.environments import SITE_VARIABLE, WORK_DIR_MARK

SITE = ".pooldeck-site"


def variables(work_dir: str, env: Mapping[str, str]) -> dict[str, str]:
    site = Path(work_dir, SITE)
    return {SITE_VARIABLE: str(site), "PATH": f"{site / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}"}


def copy_into(work_dir: str, built: str) -> None:
    """Call this with the task's own rights, since its account controls both folders."""
    site = Path(work_dir, SITE)
    shutil.copytree(Path(built, "site"), site, symlinks=True, dirs_exist_ok=True)
    for entry in Path(built, "generated").iterdir():
        if entry.is_dir():
            shutil.copytree(entry, Path(work_dir, entry.name), symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy2(entry, work_dir, follow_symlinks=False)
    for pattern in ("*.pth", "*.py", "*.dist-info/direct_url.json"):
        for path in site.glob(pattern):
            path.write_bytes(path.read_bytes().replace(WORK_DIR_MARK, os.fsencode(work_dir)))
