"""The `pooldeck import` command."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from pooldeck.cli.common import AsJson, Project, connect, notify, print_result
from pooldeck.errors import PooldeckError

if TYPE_CHECKING:
    from pooldeck.importing.target import Target

SHOWN_PROBLEMS = 20
_KINDS = "a TensorBoard, wandb or mlruns folder, an MLflow database or server, or wandb://ENTITY/PROJECT"


def import_(
    source: Annotated[str, typer.Argument(metavar="PATH_OR_URL", help=f"Give {_KINDS}.")],
    project: Project = "default",
    flow: Annotated[str | None, typer.Option(help="Default: the folder's name, or W&B's project.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Read and count, but send nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Bring runs from TensorBoard, W&B or MLflow. You can interrupt and repeat it, and nothing comes twice."""
    from pooldeck.importing.target import Target

    readers, api = _readers(source, flow), None if dry_run else connect()
    if api:
        project = api.get(f"projects/{project.strip().lower()}/")["name"]
    target = Target(api, project, _Progress())
    try:
        for read in readers:
            read(target)
    except (KeyboardInterrupt, PooldeckError):
        if target.came:
            notify(f"\nIt has stopped after {_listed(target.came)}. Run the same command to go on.")
        raise
    lines = [
        f"{'Would import' if dry_run else f'Project {project} has'} {_listed(target.came) or 'nothing'} from {source}."
    ]
    if target.left_out:
        problems = list(dict.fromkeys(target.problems))
        lines += [f"Left out: {_listed(target.left_out)}.", *(f"  {one}" for one in problems[:SHOWN_PROBLEMS])]
        lines += ["  --json lists more."] * (len(problems) > SHOWN_PROBLEMS)
    print_result(
        {"imported": target.came, "left_out": target.left_out, "problems": target.problems}, "\n".join(lines), as_json
    )
    sys.exit(int(bool(target.left_out) and not target.came))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{what}: {count:,}" for what, count in counts.items())


class _Progress:
    def __init__(self) -> None:
        self._due = time.monotonic() + 2

    def __call__(self, target: "Target") -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + (2 if sys.stderr.isatty() else 30)
            notify(f"So far, {_listed(target.came)}")


def _readers(source: str, flow: str | None) -> list[Callable[["Target"], None]]:
    from pooldeck.importing import event_folders, mlflow_store, wandb_folders, wandb_project
    from pooldeck.tensorboard import folders
    from pooldeck.tensorboard.event_files import is_event_file

    source = source.removeprefix("sqlite:///") if Path(source.removeprefix("sqlite:///")).is_file() else source
    if "://" in source:
        parts = urlsplit(source)
        if parts.scheme == "wandb" or parts.hostname == "wandb.ai":
            names = f"{parts.netloc * (parts.scheme == 'wandb')}{parts.path}".strip("/").split("/")[:2]
            return [partial(wandb_project.import_all, path="/".join(names), flow=flow)]
        return [partial(mlflow_store.import_all, source=source)]
    path = Path(source).expanduser().resolve()
    if not path.exists():
        raise PooldeckError(f"There is no {source}. Give {_KINDS}.")
    if path.is_file() and is_event_file(path.name):
        return [partial(event_folders.import_all, top=path.parent, flow=flow, only=path)]
    if path.suffix == ".wandb":
        return [partial(wandb_folders.import_all, paths=[path], flow=flow)]
    if path.suffix.lower() in (".db", ".sqlite", ".sqlite3") or any(path.glob("*/meta.yaml")):
        return [partial(mlflow_store.import_all, source=path)]
    if runs := wandb_folders.find(path):
        return [partial(wandb_folders.import_all, paths=runs, flow=flow)]
    if next(folders.find(path, sys.maxsize), None):
        return [partial(event_folders.import_all, top=path, flow=flow)]
    raise PooldeckError(f"{source} holds nothing to import. Give {_KINDS}.")
