from datetime import datetime

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone

from pooldeck.protocol.masking import Masker
from pooldeck_server.automation.schedules import actions, selectors
from pooldeck_server.automation.schedules.models import Schedule
from pooldeck_server.core.pages.base import page_of
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.secrets import selectors as secrets


def _next_times(schedule: Schedule) -> list[str]:
    return [f"{datetime.fromisoformat(time):%a %d %b %Y, %H:%M}" for time in schedule.next_times]


def schedule_list(request: HttpRequest) -> HttpResponse:
    page = page_of(request, selectors.schedules(caller_of(request)), 25)
    rows = [(one, _next_times(one), selectors.history(one).first()) for one in page]
    return render(request, "automation/schedules/list.html", {"page": page, "rows": rows})


def schedule_page(request: HttpRequest, schedule: int) -> HttpResponse:
    caller, now = caller_of(request), timezone.now()
    found = selectors.schedule(caller, schedule)
    if request.method == "POST":
        if "remove" in request.POST:
            actions.remove(caller, found, now)
            return redirect("schedules")
        if "run" in request.POST:
            actions.run_now(caller, found, now)
        else:
            actions.set_paused(caller, found, "pause" in request.POST, now)
        return redirect("schedule", schedule)
    context = {
        "schedule": found,
        "command": Masker(secrets.values(found.project_id).values()).command(found.job["command"]),
        "next_times": _next_times(found),
        "may_change": selectors.may_change(caller, found),
        "page": page_of(request, selectors.history(found)),
    }
    return render(request, "automation/schedules/schedule.html", context)
