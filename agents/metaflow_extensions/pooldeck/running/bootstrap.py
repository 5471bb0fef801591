"""Starts a step on a node: fetches the run's library, then replaces itself with the step's command.

This file is sent with the run's code and needs only the standard library. Its one argument is the datastore path of the
step's specification.
"""

from __future__ import annotations

import base64
import contextlib
import http.client
import importlib.util
import io
import json
import os
import shutil
import ssl
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

LIBRARY = ".mf_code"
WORK_DIR = "{work_dir}"
KEPT_DAYS = 60


def _pinning() -> list:
    if not os.environ.get("POOLDECK_CERTIFICATE"):
        return []
    context = ssl.create_default_context(cadata=base64.b64decode(os.environ["POOLDECK_CERTIFICATE"]))
    # Only this key is trusted, under any name, and without its issuer.
    context.check_hostname, context.verify_flags = False, ssl.VerifyFlags(0x80000)
    return [urllib.request.HTTPSHandler(context=context)]


def _fetch(path: str) -> bytes:
    route = f"/metaflow/{os.environ['POOLDECK_PROJECT']}/files/{quote(path)}"
    if "POOLDECK_RELAY_FOLDER" in os.environ and importlib.util.find_spec("pooldeck"):
        return _fetch_with_client(route)
    url = os.environ["POOLDECK_URL"] + route
    request = urllib.request.Request(url)
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['POOLDECK_TOKEN']}")
    is_local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None), *_pinning())
    while True:
        try:
            with opener.open(request, timeout=120) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            if error.code < 500:
                sys.exit(
                    f"PooldeckError: The server would not hand over the step's code ({error.code} {error.reason})."
                )
        except (OSError, http.client.HTTPException):
            pass
        # The server may be restarting.
        time.sleep(1)


def _fetch_with_client(route: str) -> bytes:
    """Use the runner's own client on a node that may have no network, since it knows the file relay."""
    from pooldeck.client.api import Api, ApiError, retry_while_unreachable
    from pooldeck.client.config import current_sign_in

    api = Api(current_sign_in(), 120)
    while True:
        try:
            return retry_while_unreachable(lambda: api.request("GET", route, parse=bytes))
        except ApiError as error:
            if error.status < 500:
                sys.exit(f"PooldeckError: The server would not hand over the step's code ({error}).")
        time.sleep(1)


def _unpack(package: bytes, folder: Path) -> None:
    import tarfile

    with tarfile.open(fileobj=io.BytesIO(package)) as packed:
        for member in packed:
            top, *rest = Path(member.name).parts
            if top == LIBRARY and rest and ".." not in rest:
                folder.joinpath(*rest).parent.mkdir(parents=True, exist_ok=True)
                folder.joinpath(*rest).write_bytes((packed.extractfile(member) or io.BytesIO()).read())


def _library(spec: dict[str, Any]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pooldeck", "metaflow")
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    # Some accounts have no writable home folder.
    library = (cache if os.access(cache, os.W_OK) else Path.cwd()) / f".library-{spec['library_key']}"
    if not library.is_dir():
        for old in library.parent.glob(".library-*"):
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > KEPT_DAYS * 86400:
                    shutil.rmtree(old)
        draft = Path(tempfile.mkdtemp(prefix=".library-draft-", dir=library.parent))
        _unpack(_fetch(spec["package"]), draft)
        try:
            draft.rename(library)
        except OSError:
            # Another task unpacked the library first.
            shutil.rmtree(draft)
    os.utime(library)
    return library


def _environment(spec: dict[str, Any], rank: int) -> dict[str, str]:
    env = {**os.environ, **spec["env"], **spec["ranks"][rank]["env"]}
    for name, value in spec["paths"].items():
        value = value.replace(WORK_DIR, str(Path.cwd()))
        # In Metaflow's notation, a name that ends in a colon is set, and any other is prepended to.
        env[name.rstrip(":")] = value if name.endswith(":") else os.pathsep.join(filter(None, [value, env.get(name)]))
    if "MF_PARALLEL_NUM_NODES" in env:
        env["MF_PARALLEL_MAIN_IP"] = env.get("MASTER_ADDR", "127.0.0.1")
    return env


def _add_requests() -> None:
    """Install `requests` in an image that lacks it, as Metaflow would, but only for this task."""
    import subprocess

    if "POOLDECK_IMAGE" not in os.environ:
        sys.exit(
            f"PooldeckError: Metaflow needs `requests`. On the node, run `{sys.executable} -m pip install requests`."
        )
    folder = Path(".mf_requests").absolute()
    if subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", "--target", str(folder), "requests"]):
        sys.exit("PooldeckError: Metaflow needs `requests`, which pip could not install here. Add it to the image.")
    os.environ["PYTHONPATH"] += f"{os.pathsep}{folder}"


def main() -> None:
    spec = json.loads(_fetch(sys.argv[1]))
    if not spec["executable"] and importlib.util.find_spec("requests") is None:
        _add_requests()
    # This must be a real folder and not a link, since Metaflow finds the rest of the package through its `..`.
    Path(LIBRARY).mkdir()
    for part in _library(spec).iterdir():
        Path(LIBRARY, part.name).symlink_to(part)
    rank = int(os.environ["NODE_RANK"]) if len(spec["ranks"]) > 1 else 0
    command = [spec["executable"] or sys.executable, *spec["arguments"], *spec["ranks"][rank]["arguments"]]
    try:
        os.execvpe(command[0], command, _environment(spec, rank))
    except OSError as error:
        sys.exit(f"PooldeckError: Could not start {command[0]}: {error.strerror}. Check the step's `executable`.")


if __name__ == "__main__":
    main()
