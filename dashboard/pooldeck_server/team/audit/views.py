from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from pooldeck_server.core.pages.base import page_of
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.audit import selectors
from pooldeck_server.team.audit.models import Event


def event_list(request: HttpRequest) -> HttpResponse:
    page = page_of(request, selectors.events(caller_of(request), request.GET), 100)
    return render(request, "team/audit/events.html", {"page": page, "kinds": Event.Kind.choices})
