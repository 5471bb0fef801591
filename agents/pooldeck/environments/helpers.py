"""Installs what Pooldeck itself needs beside a task's packages, such as JupyterLab, and changes none of those."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pooldeck.environments import settings, tools
from pooldeck.environments.installing import log
from pooldeck.environments.store import BuiltEnvironment, Store
from pooldeck.protocol.environments import digest

_LIST = """
import importlib.metadata as m, json, sys
print(json.dumps([sys.version, {d.metadata["Name"]: d.version for d in list(m.distributions())[::-1]}]))
"""


def build(store: Store, python: str, names: Sequence[str]) -> BuiltEnvironment:
    """Return an entry whose `site` folder has those of the packages that `python` lacks."""
    version, present = json.loads(subprocess.run([python, "-Ic", _LIST], capture_output=True, check=True).stdout)
    present = {name.lower(): version for name, version in present.items() if name and version}
    wanted = [name for name in names if name not in present]

    def fill(prefix: Path, locks: Sequence[int]) -> dict[str, str]:
        for name in ("bin", "site"):
            (prefix / name).mkdir(parents=True)
        (prefix / "bin/python").symlink_to(python)
        if wanted:
            log(f"Adding {', '.join(wanted)}, which the environment lacks.")
            with tools.scratch_space(store.cache, tools.known_logins()) as (folder, env):
                tools.write_uv_project(folder, settings.current().indexes)
                # The folder comes first on the path, so whatever both have must be of the same version.
                (folder / "present.txt").write_text("".join(f"{name}=={one}\n" for name, one in present.items()))
                arguments = ["--python", python, "--target", prefix / "site", "--constraints", "present.txt", *wanted]
                tools.uv(f"Adding {wanted[0]}", ["pip", "install", *arguments], folder, env, locks, echo=True)
        return {}

    key = digest([python, version, wanted, present if wanted else {}])
    return store.find(key) or store.ensure(key, fill, log)
