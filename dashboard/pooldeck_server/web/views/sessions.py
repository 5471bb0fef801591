"""Signing in, and the health check: all that needs no user."""

from django.contrib import auth, messages
from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, JsonResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_GET

from pooldeck_server.accounts import actions
from pooldeck_server.accounts.models import Project
from pooldeck_server.web.pages import own_path


@login_not_required
@require_GET
def sign_in_by_link(request: HttpRequest) -> HttpResponse:
    if user := actions.use_sign_in_link(request.GET.get("token", "")):
        auth.login(request, user)
    elif not request.user.is_authenticated:
        messages.error(request, "That link was used already or has expired. Use your password, or get a new link.")
        return redirect("sign-in")
    return HttpResponseRedirect(own_path(request.GET.get("next"), reverse("overview")))


@login_not_required
def health(request: HttpRequest) -> JsonResponse:
    try:
        Project.objects.exists()
    except DatabaseError:
        return JsonResponse({"status": "the database does not answer"}, status=503)
    return JsonResponse({"status": "ok"})
