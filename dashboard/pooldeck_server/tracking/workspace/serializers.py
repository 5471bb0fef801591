import json
import re
from typing import Any

from rest_framework import serializers

from pooldeck.protocol import limits
from pooldeck_server.core.api.base import FiniteField, Input
from pooldeck_server.core.api.exceptions import detail_of
from pooldeck_server.core.errors import Refused
from pooldeck_server.tracking.media import serializers as media
from pooldeck_server.tracking.media.tables import JOINED_TABLES
from pooldeck_server.tracking.search.expression import FILTER_CHARS
from pooldeck_server.tracking.search.filters import KEY_CHARS
from pooldeck_server.tracking.workspace.formulas import FORMULA_CHARS

PANELS = 60
METRICS_PER_PANEL = 8
AXES_PER_PANEL = 12
DRAWN_RUNS = 500
QUERY_CHARS = 30_000
_AXIS = rf"\A(step|elapsed|metrics\.(?s:.{{1,{limits.METRIC_NAME_CHARS}}}))\Z"
_AXIS_ERRORS: Any = {"invalid": "Use step, elapsed or metrics.NAME."}


def _texts(chars: int, most: int, **options: Any) -> serializers.ListField:
    return serializers.ListField(
        child=serializers.CharField(max_length=chars), min_length=1, max_length=most, **options
    )


def _numbers(most: int) -> serializers.ListField:
    number = serializers.IntegerField(min_value=-limits.INTEGER, max_value=limits.INTEGER)
    return serializers.ListField(child=number, max_length=most, required=False)


class Panel(Input):
    """docs/guides/workspace.md explains the keys."""

    NEEDS = {"line": "metrics", "bar": "keys", "parallel": "keys", "media": "name", "table": "name"}

    type = serializers.ChoiceField(list(NEEDS), default="line")
    title = serializers.CharField(required=False, max_length=limits.TITLE_CHARS)
    wide = serializers.BooleanField(required=False)
    metrics = _texts(FORMULA_CHARS, METRICS_PER_PANEL, required=False)
    x = serializers.RegexField(_AXIS, required=False, error_messages=_AXIS_ERRORS)
    log = serializers.BooleanField(required=False)
    smoothing = FiniteField(required=False, min_value=0, max_value=0.99)
    zoom = serializers.ListField(child=FiniteField(), min_length=2, max_length=2, required=False)
    keys = _texts(KEY_CHARS, AXES_PER_PANEL, required=False)
    name = serializers.CharField(required=False, **media.NAME)
    step = serializers.IntegerField(**media.STEP)
    # These choose the runs, and are left out of a workspace's own panels.
    runs = _numbers(100)
    search = serializers.CharField(required=False, allow_blank=True, max_length=QUERY_CHARS)
    # These describe a table.
    steps = _numbers(JOINED_TABLES)
    key = serializers.CharField(required=False, max_length=FILTER_CHARS, trim_whitespace=False)
    filter = serializers.CharField(required=False, max_length=FILTER_CHARS)
    q = serializers.CharField(required=False, max_length=FILTER_CHARS)
    sort = serializers.CharField(required=False, max_length=FILTER_CHARS, trim_whitespace=False)
    only_differing = serializers.BooleanField(required=False)

    def validate(self, panel: dict[str, Any]) -> dict[str, Any]:
        if (needed := self.NEEDS[panel["type"]]) not in panel:
            raise serializers.ValidationError(f"A panel of type {panel['type']} needs `{needed}`.")
        return panel


def read_panels(text: str) -> list[dict[str, Any]]:
    """Read one panel or a list of them from JSON. Raise Refused if anything is wrong."""
    try:
        given = json.loads(text)
        if len(listed := given if isinstance(given, list) else [given]) > PANELS:
            raise Refused(f"There are up to {PANELS} panels. Remove some.")
        return [Panel.read(one) for one in listed]
    except serializers.ValidationError as error:
        raise Refused(f"A panel is wrong. {detail_of(error)}") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"A panel is no valid JSON: {error}.") from None


def read_panel(text: str) -> dict[str, Any]:
    if len(panels := read_panels(text)) != 1:
        raise Refused("Give one panel.")
    return panels[0]


class LineChoice(Input):
    runs = serializers.CharField(
        max_length=10_000,
        help_text="Numbers with commas between. `-1:4.5.6` is the mean of three runs, with the id -1.",
    )
    metric = _texts(FORMULA_CHARS, METRICS_PER_PANEL, help_text="A name, or a formula such as `val/loss - loss`.")
    axis = serializers.RegexField(_AXIS, default="step", error_messages=_AXIS_ERRORS)
    buckets = serializers.IntegerField(default=300, min_value=1, max_value=1000)
    start = FiniteField(required=False)
    end = FiniteField(required=False)

    def validate_runs(self, text: str) -> dict[int, list[int]]:
        found = [re.fullmatch(r"(?:(-?[0-9]{1,15}):)?([0-9]{1,15}(?:\.[0-9]{1,15})*)", one) for one in text.split(",")]
        groups = {int(one[1] or one[2].split(".")[0]): list(map(int, one[2].split("."))) for one in found if one}
        if not all(found) or len(groups) > 101 or sum(map(len, groups.values())) > DRAWN_RUNS + 1:
            raise serializers.ValidationError(f"Give the numbers of up to 100 lines, of {DRAWN_RUNS} runs in all.")
        return groups


class LinesSerializer(serializers.Serializer):
    results = serializers.ListField(
        child=serializers.DictField(), help_text="Each has `run`, `name`, and the arrays `x`, `mean`, `min` and `max`."
    )


class ChartsSerializer(serializers.Serializer):
    results = serializers.ListField(
        child=serializers.DictField(), help_text="Each has `name`, and `image` as a data URL."
    )
