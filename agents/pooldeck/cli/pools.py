"""The `pooldeck pool` commands, with which an admin or a pool's owner creates and changes pools."""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from pooldeck.cli.common import AsJson, connect, notify, print_json, print_result, printable
from pooldeck.errors import PooldeckError
from pooldeck.protocol.names import clean_name
from pooldeck.protocol.units import parse_bytes

Name = Annotated[str, typer.Argument(metavar="POOL", help="The pool's name.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Repeat a key for a list; leave out its value for the default."),
]
# These are settings of the pool itself. Any other key is a setting of its back end.
_OF_ALL = (
    *("access", "registry", "base_image", "grace_seconds", "dedicated_gpus", "price", "stop_idle_minutes"),
    *("user_gpus", "max_time_seconds"),
)
_OF_AGENTS = (
    *("runs_images_on_host", "lease_seconds", "period_seconds", "cycle_seconds", "cycle_share_percent"),
    *("check_hours", "check_seconds", "cordons_slow_gpus"),
)
_GENERAL = (*_OF_ALL, *_OF_AGENTS)


def _path(name: str) -> str:
    return f"pools/{clean_name(name, 'pool')}/"


def _split(pairs: list[str] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split KEY=VALUE arguments into the pool's own settings and its back end's."""
    found: dict[str, list[str]] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise PooldeckError(f"{pair[:80]!r} is not like KEY=VALUE, such as namespace=training.")
        found.setdefault(key.strip().lower().replace("-", "_"), []).append(value)
    given = {key: values if len(values) > 1 else values[0] or None for key, values in found.items()}
    general = {key: given.pop(key) for key in _GENERAL if key in given}
    if "submitters" in given:
        general["submitters"] = list(filter(None, found["submitters"]))
        del given["submitters"]
    return general | {key: "" for key in ("registry", "base_image") if general.get(key, "") is None}, given


def _print_findings(test: dict[str, Any], say: Callable[[str], None] = print) -> None:
    for one in test["findings"]:
        say(printable(f"{'passed' if one['is_ok'] else 'FAILED'}  {one['check']}: {one['detail']}"))


def create(
    name: Name,
    settings: Settings = None,
    backend: Annotated[
        str, typer.Option(metavar="KIND", help="agents, ec2 or an engine. A wrong one lists all.")
    ] = "agents",
    no_test: Annotated[bool, typer.Option("--no-test", help="Create it although its connection may fail.")] = False,
    as_json: AsJson = False,
) -> None:
    """Test a new pool's connection, and create it."""
    api, (general, own) = connect(), _split(settings)
    request = {"name": name, "backend": backend.strip().lower().replace("-", "_"), "settings": own}
    if request["backend"] != "agents" and not no_test:
        test = api.post("connection-tests/", **request)
        # The launch template cannot pass yet, because its user data can be made only once the pool exists.
        test["findings"] = [one for one in test["findings"] if one["check"] != "Launch template"]
        _print_findings(test, notify)
        if not all(one["is_ok"] for one in test["findings"]):
            raise PooldeckError("The pool was not created. Mend what has failed, or add --no-test.")
    pool = api.post("pools/", **request)
    try:
        pool = api.send("PATCH", _path(name), general) if general else pool
    except PooldeckError as error:
        raise PooldeckError(f"The pool was created, but without its other settings. {error}") from None
    steps = {"agents": f"agent --pool {pool['name']}", "ec2": f"pool user-data {pool['name']}"}
    step = steps.get(pool["backend"], f"benchmark --pool {pool['name']}")
    if pool.get("owner"):
        step = f"agent --pool {pool['name']} --{pool['backend']}, on a login node"
    print_result(pool, f"Created pool {pool['name']}. Next: pooldeck {step}", as_json)


def show(name: Name, as_json: AsJson = False) -> None:
    """Show a pool's settings."""
    _show(connect().get(_path(name)), as_json)


def _show(pool: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(pool)
        return
    print(printable(f"Pool {pool['name']} ({pool['backend']}){pool['trouble'] and ' is degraded. '}{pool['trouble']}"))
    general = _GENERAL if pool["backend"] in ("agents", "ec2") else _OF_ALL
    for key, value in ({key: pool[key] for key in general} | (pool["settings"] or {})).items():
        for one in (value or [""]) if isinstance(value, list) else [value]:
            print(printable(f"{key}={'' if one is None else one}"))


def change(name: Name, settings: Settings = None, as_json: AsJson = False) -> None:
    """Change a pool's settings."""
    general, own = _split(settings)
    _show(connect().send("PATCH", _path(name), {**general, "settings": own}), as_json)


def test(name: Name, as_json: AsJson = False) -> None:
    """Test a pool's connection. Exit 0 only if every check passes."""
    result = connect().post(f"{_path(name)}test/")
    print_json(result) if as_json else _print_findings(result)
    sys.exit(not result["is_ok"])


def user_data(name: Name, as_json: AsJson = False) -> None:
    """Print the user data for an ec2 pool's launch template, with a new join token."""
    made = connect().post(f"{_path(name)}user-data/")
    print_json(made) if as_json else print(made["user_data"], end="")


def declare(
    name: Name,
    cpus: Annotated[int, typer.Option(help="CPUs on each node.")],
    memory: Annotated[str, typer.Option(help="Memory on each node, such as 64GB.")],
    gpus: Annotated[int, typer.Option(help="GPUs on each node.")] = 0,
    gpu_model: Annotated[str, typer.Option(help="On an engine, as in the node's label.")] = "",
    nodes: Annotated[int, typer.Option(help="The maximum number of such nodes.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Declare a kind of node that the pool can scale up to, even if it has none now."""
    size = {"gpus": gpus, "gpu_model": gpu_model, "cpus": cpus, "memory_bytes": parse_bytes(memory)}
    shape = connect().post(f"{_path(name)}shapes/", most_nodes=nodes, **size)
    print_result(shape, f"Pool {name} now accepts jobs that fit such nodes.", as_json)


def delete(name: Name, as_json: AsJson = False) -> None:
    """Delete a pool that has no nodes, and that no run has used."""
    connect().delete(_path(name))
    print_result({}, f"Deleted pool {name}.", as_json)


COMMANDS: dict[str, Callable[..., None]] = {
    "create": create,
    "show": show,
    "set": change,
    "test": test,
    "user-data": user_data,
    "declare": declare,
    "delete": delete,
}
