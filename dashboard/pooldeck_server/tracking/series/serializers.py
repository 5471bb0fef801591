import math

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from pooldeck.protocol import limits
from pooldeck_server.core.api.base import Input
from pooldeck_server.tracking.series.buckets import AXES
from pooldeck_server.tracking.series.models import Kind

MAX_BUCKETS = 100_000
NUMBER = {"oneOf": [{"type": "number"}, {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]}]}


@extend_schema_field(NUMBER)
class NumberField(serializers.ReadOnlyField):
    pass


class SummarySerializer(serializers.Serializer):
    last = NumberField()
    min = serializers.FloatField(allow_null=True)
    max = serializers.FloatField(allow_null=True)
    mean = serializers.FloatField(allow_null=True)
    count = serializers.IntegerField()


class Source(Input):
    task = serializers.CharField(required=False, max_length=250, help_text="A task's name, number or id. Default: all.")
    attempt = serializers.IntegerField(required=False, min_value=1, help_text="An attempt's number within the task.")


class SeriesRange(Input):
    name = serializers.CharField(max_length=limits.METRIC_NAME_CHARS, trim_whitespace=False)
    buckets = serializers.IntegerField(default=1000, min_value=1, max_value=MAX_BUCKETS)
    axis = serializers.ChoiceField(AXES, default="step", help_text="The axis for the buckets and the range.")
    start = serializers.FloatField(required=False, help_text="A step, Unix seconds, or seconds since the run started.")
    end = serializers.FloatField(required=False)

    def validate(self, query: dict[str, float]) -> dict[str, float]:
        if any(math.isnan(query.get(bound, 0)) for bound in ("start", "end")):
            raise serializers.ValidationError("start and end must be numbers.")
        return query


class RunSeriesRange(SeriesRange, Source):
    kind = serializers.ChoiceField(Kind.choices, default=Kind.METRIC)


class TaskSeriesRange(SeriesRange):
    buckets = serializers.IntegerField(default=200, min_value=1, max_value=2000)


class ComparedSeriesRange(TaskSeriesRange):
    runs = serializers.CharField(max_length=5000, help_text="Their numbers or ids, with commas between.")


class PointChoice(Source):
    name = serializers.ListField(
        child=serializers.CharField(max_length=limits.METRIC_NAME_CHARS, trim_whitespace=False),
        required=False,
        max_length=1000,
    )
    exact = serializers.BooleanField(default=False, help_text="No apostrophe before a name that looks like a formula.")


class SeriesSerializer(serializers.Serializer):
    """Parallel arrays with one entry for each bucket that has points."""

    name = serializers.CharField()
    step = serializers.ListField(child=serializers.IntegerField(), help_text="Each bucket's last step.")
    position = serializers.ListField(
        child=serializers.IntegerField(),
        required=False,
        help_text="Present if steps repeat or go back. It always rises, and `start` and `end` then refer to it.",
    )
    time = serializers.ListField(child=serializers.FloatField(), help_text="Each bucket's last Unix time.")
    min = serializers.ListField(child=serializers.FloatField(allow_null=True))
    max = serializers.ListField(child=serializers.FloatField(allow_null=True))
    mean = serializers.ListField(child=serializers.FloatField(allow_null=True))
    first = serializers.ListField(child=NumberField())
    last = serializers.ListField(child=NumberField())
    count = serializers.ListField(child=serializers.IntegerField())
    nonfinite = serializers.ListField(child=serializers.IntegerField(), help_text="How many were NaN or infinite.")
    resumes = serializers.ListField(
        child=serializers.DictField(), required=False, help_text="The `position` and `time` of each later attempt."
    )
    origin = serializers.FloatField(help_text="When the run started, in Unix seconds.")
    cursor = serializers.IntegerField(help_text="Live deltas with a higher cursor are newer than this answer.")


class RunsSeriesSerializer(SeriesSerializer):
    run = serializers.IntegerField(help_text="The run's number.")


class ComparedSeriesSerializer(serializers.Serializer):
    results = RunsSeriesSerializer(many=True)
    missing = serializers.ListField(child=serializers.CharField(), help_text="The requested runs that were not found.")


class OneTasksSeriesSerializer(SeriesSerializer):
    task = serializers.IntegerField(help_text="The task's number.")


class TaskSeriesSerializer(serializers.Serializer):
    results = OneTasksSeriesSerializer(many=True)
