"""The worker process that `tools` starts. It reads a request on stdin, logs on stderr and answers on stdout."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from pooldeck.environments import credentials, tools
from pooldeck.environments.settings import Settings
from pooldeck.environments.store import Store
from pooldeck.errors import PooldeckError
from pooldeck.protocol.accounts import Account
from pooldeck.protocol.environments import Declaration, Lock, Package, Target
from pooldeck.protocol.records import load


def handle_request(verb: str, request: dict[str, Any]) -> Any:
    if verb == "solve-conda":
        from pooldeck.environments import conda_solving

        declared, target = load(Declaration, request["declared"]), load(Target, request["target"])
        return conda_solving.solve(declared, target, load(Settings, request["settings"]), Path(request["cache"]))
    from pooldeck.environments import building, helpers, images, installing, local_projects

    if verb == "install-conda":
        packages = load(list[Package], request["packages"])
        return installing.install_conda(packages, Path(request["prefix"]), Path(request["cache"]))
    # Exit through an exception, so that a stopped build removes its files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    if verb == "pull":
        return images.pull(request["engine"], request["image"])
    if verb == "bake":
        account = request["account"] and load(Account, request["account"])
        return images.bake(**{**request, "prefix": Path(request["prefix"]), "account": account})
    store = Store(Path(request["store"]))
    if verb == "evict":
        return store.evict(installing.log)
    if verb == "find":
        built = store.find(request["key"])
        return built and {"python": built.python, "variables": built.variables}
    if verb == "torch":
        return building.build_torch(store, request["python"], request["version"]).prefix.name
    if verb == "helpers":
        return helpers.build(store, request["python"], request["names"]).prefix.name
    lock, code = load(Lock, request["lock"]), Path(request["code"]) if request.get("code") else None
    built = building.build(lock, store, request["python"], code=code)
    if code and lock.projects:
        local_projects.build(lock, store, code, request["code_sha256"])
    return built.prefix.name


def main() -> None:
    # Install scripts print to stdout, so the answer gets a descriptor of its own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        answer = {"result": handle_request(sys.argv[1], json.load(sys.stdin))}
    except (PooldeckError, OSError) as error:
        answer = {"error": credentials.scrub(str(error)), "is_unsolvable": isinstance(error, tools.Unsolvable)}
    except KeyboardInterrupt:
        sys.exit(130)
    with answers:
        answers.write(tools.as_json(answer))
    # rattler's threads may crash a Python that is shutting down.
    os._exit(0)


main()
