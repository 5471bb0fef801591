from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from django.db.models import QuerySet

from pooldeck_server.core.database import first_or_404
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.runs.models import Run


@dataclass
class Entry:
    """A file or folder in a listing. A folder's size and count cover everything below it."""

    name: str
    path: str
    size_bytes: int
    logged_at: datetime
    count: int = 1
    artifact_id: int | None = None
    step: int | None = None


def of_run(run: Run) -> QuerySet[Artifact]:
    return run.artifacts.select_related("blob").order_by("-logged_at", "-pk")


def artifact(caller: Caller, number: int) -> Artifact:
    visible = Artifact.objects.filter(caller.sees("run__project_id"), run__deleted_at=None).select_related(
        "blob", "run"
    )
    missing = "There is no such file in your projects. It may have been deleted."
    return first_or_404(visible.filter(pk=number), missing)


def listing(run: Run, folder: str) -> list[Entry]:
    prefix, folders, files = f"{folder}/" if folder else "", {}, []
    # "0" sorts right after "/", so this range selects the folder and can use the index.
    below = {"name__gte": prefix, "name__lt": f"{folder}0"} if folder else {}
    found = run.artifacts.filter(kind=Artifact.Kind.FILE, **below).order_by("name", "-step")
    rows = found.values_list("pk", "name", "step", "blob__size_bytes", "logged_at")
    for pk, path, step, size_bytes, logged_at in rows:
        name, is_deeper, _ = path.removeprefix(prefix).partition("/")
        if not is_deeper:
            files.append(Entry(name, path, size_bytes, logged_at, artifact_id=pk, step=step))
        elif name not in folders:
            folders[name] = Entry(name, prefix + name, size_bytes, logged_at)
        else:
            entry = folders[name]
            entry.count, entry.size_bytes = entry.count + 1, entry.size_bytes + size_bytes
            entry.logged_at = max(entry.logged_at, logged_at)
    return [*folders.values(), *files]


def image_steps(run: Run, name: str) -> dict[str, list]:
    images = run.artifacts.filter(kind=Artifact.Kind.IMAGE, name=name).order_by("step")
    rows = list(images.values_list("step", "pk", "blob__sha256", "caption"))
    return {key: [row[index] for row in rows] for index, key in enumerate(("step", "id", "sha256", "caption"))}


def paths_to_register(run: Run, most: int = 200) -> list[str]:
    """Return the run's top-level files and folders and then their contents, each with the largest first."""
    sizes: Counter[str] = Counter()
    for name, size_bytes in run.artifacts.filter(kind=Artifact.Kind.FILE).values_list("name", "blob__size_bytes")[
        :10_000
    ]:
        for path in {"/".join(name.split("/")[:depth]) for depth in (1, 2)}:
            sizes[path] += size_bytes
    return sorted(sizes, key=lambda path: ("/" in path, -sizes[path]))[:most]
