import re
from typing import Any

from rest_framework import serializers

from pooldeck.protocol import limits, media
from pooldeck_server.core.api.base import Input
from pooldeck_server.tracking.search.expression import FILTER_CHARS

KINDS = [*media.CONTENTS, media.IMAGE]
NAME: dict[str, Any] = {"max_length": limits.FILE_NAME_CHARS, "trim_whitespace": False}
STEP: dict[str, Any] = {"required": False, "min_value": -limits.INTEGER, "max_value": limits.INTEGER}
_TEXT: dict[str, Any] = {"required": False, "allow_blank": True, "max_length": FILTER_CHARS, "trim_whitespace": False}


class MediaChoice(Input):
    name = serializers.CharField(required=False, **NAME)
    kind = serializers.ChoiceField(KINDS, required=False)
    step = serializers.IntegerField(**STEP)
    page = serializers.CharField(required=False)
    page_size = serializers.CharField(required=False)


class MediaSerializer(serializers.Serializer):
    name = serializers.CharField()
    kind = serializers.ChoiceField(KINDS)
    step = serializers.IntegerField()
    logged_at = serializers.DateTimeField()
    content = serializers.DictField(help_text="It depends on the kind. docs/guides/media.md lists its keys.")
    url = serializers.CharField(allow_null=True, help_text="Where to download its file, if it has one.")


class PanelChoice(Input):
    name = serializers.CharField(**NAME)
    kind = serializers.ChoiceField(KINDS)
    step = serializers.IntegerField(**STEP)
    index = serializers.IntegerField(required=False, min_value=0, max_value=limits.INTEGER)


class TableChoice(Input):
    name = serializers.CharField(**NAME)
    runs = serializers.CharField(max_length=1000, help_text="Runs, each with an optional step, such as `7:0,7:500,9`.")
    key = serializers.CharField(help_text="The column that joins the tables. Default: the row's place.", **_TEXT)
    filter = serializers.CharField(help_text="Such as `score < 0.5 and answer ~ paris`.", **_TEXT)
    q = serializers.CharField(help_text="Text that any cell contains.", **_TEXT)
    sort = serializers.CharField(help_text="A column; with `-` in front, highest first.", **_TEXT)
    only_differing = serializers.BooleanField(default=False)

    def validate_runs(self, text: str) -> list[tuple[str, int | None]]:
        found = [re.fullmatch(r"#?([0-9a-fA-F-]+)(?::(-?[0-9]{1,16}))?", one.strip()) for one in text.split(",")]
        if not all(found):
            raise serializers.ValidationError("Give runs by number or id, each with an optional step: 7:0,7:500,9.")
        return [(one[1], int(one[2]) if one[2] else None) for one in found if one]


class TablePage(TableChoice):
    offset = serializers.IntegerField(default=0, min_value=0, max_value=10**9)
    limit = serializers.IntegerField(default=100, min_value=1, max_value=1000)
    format = serializers.ChoiceField(["json", "csv"], default="json", help_text="CSV has every row that matches.")


class TableSerializer(serializers.Serializer):
    columns = serializers.ListField(child=serializers.CharField())
    sources = serializers.ListField(child=serializers.DictField(), help_text="Each table's `run` and `step`.")
    count = serializers.IntegerField(help_text="How many rows match.")
    rows = serializers.ListField(
        child=serializers.ListField(), help_text="With several tables, a cell is the list of their values."
    )
