import base64

from drf_spectacular.utils import extend_schema
from rest_framework.decorators import api_view
from rest_framework.request import Request
from rest_framework.response import Response

from pooldeck_server.core.api.base import RUN_ID
from pooldeck_server.core.errors import NotFound
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.tracking.runs.models import Run
from pooldeck_server.tracking.runs.selectors import bare_run
from pooldeck_server.tracking.search import drawing, legends
from pooldeck_server.tracking.series import selectors as series
from pooldeck_server.tracking.workspace import lines, panels, serializers

NOTEBOOK_CHARTS = 6


@extend_schema(parameters=[serializers.LineChoice], responses=serializers.LinesSerializer)
@api_view(["GET"])
def panel_lines(request: Request) -> Response:
    """Return metrics and formulas against steps, time or another metric, for runs or for the means of groups."""
    query = serializers.LineChoice.read(request.query_params)
    asked = query.pop("runs")
    runs = Run.objects.filter(caller_of(request).sees("project_id"), pk__in=set().union(*asked.values()))
    if not (readable := set(runs.values_list("pk", flat=True))):
        raise NotFound("None of these runs is in your projects.")
    groups = {key: [number for number in members if number in readable] for key, members in asked.items()}
    return Response({"results": lines.read(groups, lines.Query(query.pop("metric"), **query))})


@extend_schema(parameters=[RUN_ID], responses=serializers.ChartsSerializer)
@api_view(["GET"])
def run_charts(request: Request, id: str) -> Response:
    """Draw the run's first six metrics as SVG, for a notebook."""
    number, results = bare_run(caller_of(request), id).pk, []
    names = list(dict.fromkeys([*series.leading_metrics([number]), *series.metric_names([number])]))
    for name in names[:NOTEBOOK_CHARTS]:
        data = panels.gather({"type": "line", "metrics": [name]}, legends.of_numbers([number]))
        if "problem" not in data:
            svg = base64.b64encode(drawing.titled(panels.svg_of(data), name).encode()).decode()
            results.append({"name": name, "image": f"data:image/svg+xml;base64,{svg}"})
    return Response({"results": results})
