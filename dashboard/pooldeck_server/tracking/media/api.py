from typing import Any

from django.db.models import F
from django.http import HttpResponseBase
from django.urls import reverse
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck.protocol import media
from pooldeck_server.core.api.base import RUN_ID, absolute_url
from pooldeck_server.core.api.streaming import text_download
from pooldeck_server.core.errors import Refused
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.team.accounts.viewsets import CallerViewSet
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.media import selectors, serializers, tables
from pooldeck_server.tracking.media.models import Item
from pooldeck_server.tracking.runs.selectors import bare_run


class RunMedia(CallerViewSet):
    queryset = Item.objects.none()
    serializer_class = serializers.MediaSerializer

    @extend_schema(parameters=[RUN_ID, serializers.MediaChoice])
    def list(self, request: Request, id: str) -> Response:
        """List a run's histograms, text, tables, images, clips and curves, by name and step."""
        run, choice = bare_run(self.caller, id), serializers.MediaChoice.read(request.query_params)
        items = Item.objects.filter(series__run=run).annotate(own_name=F("series__name"), own_kind=F("series__kind"))
        images = (
            selectors.images(run.pk, choice["name"]) if "name" in choice else run.artifacts.filter(kind=media.IMAGE)
        )
        wanted = {key: choice[name] for key, name in (("own_kind", "kind"), ("step", "step")) if name in choice}
        parts = (
            items.filter(**({"own_name": choice["name"]} if "name" in choice else {})),
            images.annotate(own_name=F("name"), own_kind=F("kind")),
        )
        first, second = (part.filter(**wanted).values_list("step", "id", "own_name", "own_kind") for part in parts)
        page = self.paginate_queryset(first.union(second, all=True).order_by("own_name", "step", "id")) or []
        return self.get_paginated_response(self._described(run.pk, page))

    def _described(self, run_id: int, page: Any) -> Any:
        images = Artifact.objects.in_bulk([key for _, key, _, kind in page if kind == media.IMAGE])
        items = Item.objects.in_bulk([key for _, key, _, kind in page if kind != media.IMAGE])
        contents = {key: selectors.content_of(item) for key, item in items.items()}
        files = selectors.attachments(run_id, (one["file"] for one in contents.values() if "file" in one))
        results = []
        for step, key, name, kind in page:
            if (row := (images if kind == media.IMAGE else items).get(key)) is None:
                continue
            content: Any = {"caption": row.caption} if isinstance(row, Artifact) else contents[key]
            file = row if isinstance(row, Artifact) else files.get(content.get("file", ""))
            if kind == media.HISTOGRAM:
                content["edges"] = media.Histogram(**content).all_edges()
            url = file and absolute_url(self.request, reverse("api:artifact-content", args=[file.pk]))
            results.append(
                {"name": name, "kind": kind, "step": step, "logged_at": row.logged_at, "content": content, "url": url}
            )
        return results


def sources_of(caller: Caller, name: str, runs: list[tuple[str, int | None]]) -> list[tables.Source]:
    if len(runs) > tables.JOINED_TABLES:
        raise Refused(f"Choose 1 to {tables.JOINED_TABLES} tables.")
    return [tables.Source.at(bare_run(caller, reference).pk, name, step) for reference, step in runs]


@extend_schema(parameters=[serializers.TablePage], responses=serializers.TableSerializer)
@api_view(["GET"])
def table(request: Request) -> HttpResponseBase:
    """Return rows of a table, or of several that are joined, sorted and filtered."""
    query = serializers.TablePage.read(request.query_params)
    name, offset, limit, wanted = (query.pop(key) for key in ("name", "offset", "limit", "format"))
    joined = tables.Joined(sources_of(caller_of(request), name, query.pop("runs")), tables.Query(**query))
    if wanted == "csv":
        return text_download(joined.csv(), "text/csv", f"{name.rpartition('/')[2][:80] or 'table'}.csv")
    rows: list[Any] = joined.rows(offset, joined.page_size(limit))
    return Response(
        {
            "columns": joined.columns,
            "sources": [{"run": source.run_id, "step": source.step} for source in joined.sources],
            "count": joined.count,
            "rows": rows if len(joined.sources) > 1 else [[values[0] for values in row] for row in rows],
        }
    )
