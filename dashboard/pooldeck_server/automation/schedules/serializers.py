from typing import Any

from django.urls import reverse
from rest_framework import serializers

from pooldeck.protocol import limits
from pooldeck_server.automation.schedules import actions
from pooldeck_server.automation.schedules.models import Schedule, Tick
from pooldeck_server.automation.sweeps.serializers import SweepRequest
from pooldeck_server.compute.jobs.admission import CommandRequest
from pooldeck_server.compute.jobs.serializers import LineField, NewJob
from pooldeck_server.core.api.base import Input, absolute_url, choice_errors


class ScheduledJob(NewJob):
    id = after = None  # type: ignore[assignment]


class NewSchedule(Input):
    name = LineField(required=False, max_length=limits.TITLE_CHARS - 20, help_text="Default: the job's flow.")
    job = ScheduledJob(required=False, help_text="As in `jobs/`. Give either this or `sweep`.")
    sweep = SweepRequest(required=False)
    cron = serializers.CharField(required=False, max_length=500)
    timezone = serializers.CharField(required=False, max_length=100)
    after_flows = serializers.ListField(child=LineField(max_length=limits.TITLE_CHARS), required=False, max_length=20)
    on_alias = serializers.CharField(required=False, max_length=500, help_text="Such as `lenet@champion`.")
    overlap = serializers.ChoiceField(
        Schedule.Overlap.choices, required=False, error_messages=choice_errors(Schedule.Overlap.values)
    )
    replace = serializers.BooleanField(required=False, help_text="Replace the schedule with this name.")

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        if ("job" in given) == ("sweep" in given):
            raise serializers.ValidationError("Give either `job` or `sweep`.")
        work = CommandRequest(**given.pop("job")) if "job" in given else SweepRequest.to_new(given.pop("sweep"))
        return {"new": actions.NewSchedule(work, **given)}


class ScheduleChoice(Input):
    name = serializers.CharField(required=False, max_length=limits.TITLE_CHARS)
    project = serializers.CharField(required=False, max_length=250)


class ScheduleSerializer(serializers.ModelSerializer):
    project = serializers.CharField(source="project.name")
    owner = serializers.CharField(source="owner.username")
    when = serializers.CharField()
    after_flows = serializers.ListField(child=serializers.CharField())
    next_times = serializers.ListField(child=serializers.CharField(), help_text="The next five, in its time zone.")
    url = serializers.SerializerMethodField()

    class Meta:
        model = Schedule
        fields = [
            "id",
            "name",
            "project",
            "owner",
            "when",
            "cron",
            "timezone",
            "after_flows",
            "overlap",
            "is_paused",
            "next_times",
            "url",
        ]

    def get_url(self, schedule: Schedule) -> str:
        return absolute_url(self.context["request"], reverse("schedule", args=[schedule.pk]))


class TickSerializer(serializers.ModelSerializer):
    run = serializers.IntegerField(source="run_id", allow_null=True)
    state = serializers.CharField(source="run.state", allow_null=True)
    outcome = serializers.CharField(help_text="`waiting`, `started`, `skipped` or `failed`.")

    class Meta:
        model = Tick
        fields = ["at", "cause", "outcome", "detail", "run", "state"]
