import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import orjson
from django.db.models import Count, Max, Q, QuerySet

from pooldeck.protocol import media
from pooldeck_server.core.database import filter_in
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.media.models import Item, MediaSeries
from pooldeck_server.tracking.runs.models import Run

# The images of a list are stored as NAME/0, NAME/1 and so on.
_IN_LIST = re.compile(r"(.+)/[0-9]{1,3}", re.DOTALL)

File = dict[str, Any]


class Named(NamedTuple):
    name: str
    kind: str


def exists_in(runs: Sequence[Run]) -> bool:
    with_files = [run for run in runs if run.artifact_count]
    images = Artifact.objects.filter(run__in=with_files, kind=Artifact.Kind.IMAGE)
    return MediaSeries.objects.filter(run__in=runs).exists() or images.exists()


def versions(runs: Sequence[Run]) -> dict[Named, str]:
    """Map each name and kind to a text that changes whenever there is more to show."""
    found: dict[Named, str] = defaultdict(str)
    file_count = sum(run.artifact_count for run in runs)
    for name, kind, count in MediaSeries.objects.filter(run__in=runs).values_list("name", "kind", "count"):
        # A record may arrive before its files.
        has_files = media.CONTENTS[kind] in (media.Clip, media.Table)
        found[Named(name, kind)] += f"{count}.{file_count * has_files}-"
    images = Artifact.objects.filter(run__in=runs, kind=Artifact.Kind.IMAGE).values_list("name")
    lists: dict[str, float] = defaultdict(float)
    for name, count, at in images.annotate(Count("pk"), Max("logged_at")):
        lists[list_name(name)] += count + at.timestamp()
    return found | {Named(name, media.IMAGE): str(version) for name, version in lists.items()}


def list_name(image_name: str) -> str:
    return found[1] if (found := _IN_LIST.fullmatch(image_name)) else image_name


def images(run_id: int, name: str) -> QuerySet[Artifact]:
    """Return the images of a name, alone or in a list."""
    # ":" sorts right after "9", so the index finds the range.
    in_list = Q(name__gte=f"{name}/0", name__lt=f"{name}/:")
    found = Artifact.objects.filter(run=run_id, kind=Artifact.Kind.IMAGE)
    names = found.filter(Q(name=name) | in_list).values_list("name", flat=True).distinct()
    return found.filter(name__in=[one for one in names if name in (one, list_name(one))])


def items(run_id: int, name: str, kind: str) -> QuerySet[Item]:
    series = MediaSeries.objects.filter(run=run_id, name=name, kind=kind).values_list("pk", flat=True).first()
    return Item.objects.filter(series=series or 0).order_by("step", "pk")


def steps(run_id: int, named: Named) -> list[int]:
    """Return the steps in order. A step that has several records is repeated."""
    if named.kind == media.IMAGE:
        return list(images(run_id, named.name).order_by("step").values_list("step", flat=True).distinct())  # type: ignore[arg-type]
    return list(items(run_id, *named).values_list("step", flat=True))


def content_of(item: Item) -> dict[str, Any]:
    return orjson.loads(item.content)


def images_at(run_id: int, name: str, step: int) -> list[Artifact]:
    found = images(run_id, name).filter(step=step).select_related("blob")
    return sorted(found, key=lambda image: (len(image.name), image.name))


def attachments(run_id: int, names: Iterable[str]) -> dict[str, Artifact]:
    """Return those of the named files that have arrived, and that retention has not removed."""
    found = Artifact.objects.filter(run=run_id, kind=Artifact.Kind.MEDIA, step=None).select_related("blob")
    return {one.name: one for one in filter_in(found, "name", set(names))}


def file_of(artifact: Artifact | None) -> File | None:
    """Describe a file as JSON, so that a frozen report can keep the description."""
    if artifact is None:
        return None
    return {"id": artifact.pk, "blob": artifact.blob_id, "sha256": artifact.blob.sha256, "type": artifact.media_type}


def kind_of(run_ids: Collection[int], name: str) -> str:
    series = MediaSeries.objects.filter(run__in=run_ids, name=name).order_by("pk")
    return series.values_list("kind", flat=True).first() or media.IMAGE
