import functools
import logging
from typing import Any

from django.conf import settings
from django.contrib import auth, messages
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_GET

from pooldeck_server.core.errors import Forbidden, or_not_found
from pooldeck_server.core.pages.base import safe_redirect_path, server_origin
from pooldeck_server.team.accounts.caller import caller_of
from pooldeck_server.team.sign_on import actions

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
CLOCK_MARGIN_SECONDS = 60
_NEXT = "after_sign_on"


@functools.cache
def _client(name: str) -> Any:
    # Authlib and its HTTP client take a while to load, which a server without sign-on need not spend.
    from authlib.integrations.django_client import OAuth

    provider = or_not_found(settings.SIGN_ON.providers.get(name), "There is no such provider.")
    options = {"scope": provider.scopes, "code_challenge_method": "S256", "default_timeout": TIMEOUT_SECONDS}
    discovery = f"{provider.issuer.rstrip('/')}/.well-known/openid-configuration"
    secrets: dict[str, Any] = {"client_id": provider.client_id, "client_secret": provider.client_secret or None}
    return OAuth().register(name, server_metadata_url=discovery, client_kwargs=options, **secrets)


def _back_to_sign_in(request: HttpRequest, message: str) -> HttpResponse:
    messages.error(request, message)
    return redirect("sign-in")


@login_not_required
@require_GET
def begin(request: HttpRequest, provider: str) -> HttpResponse:
    client = _client(provider)
    request.session[_NEXT] = safe_redirect_path(request.GET.get("next"), reverse("overview"))
    try:
        return client.authorize_redirect(request, server_origin(request) + reverse("sign-on-done", args=[provider]))
    except (OSError, ValueError, RuntimeError) as error:
        log.warning("Cannot reach the OpenID provider %s: %s", provider, error)
        return _back_to_sign_in(request, "The provider does not answer. Try again, or ask an admin for a sign-in link.")


@login_not_required
@require_GET
def finish(request: HttpRequest, provider: str) -> HttpResponse:
    client, terms = _client(provider), settings.SIGN_ON.providers[provider]
    try:
        token = client.authorize_access_token(request, leeway=CLOCK_MARGIN_SECONDS)
        claims = dict(token["userinfo"])
        # Some providers give the address and the groups only when they are asked.
        if not claims.keys() >= {"email", terms.groups_claim} and client.server_metadata.get("userinfo_endpoint"):
            more = client.userinfo(token=token)
            claims = (
                {**more, **claims}
                if more.get("sub") == claims["sub"] and more.get("email") == claims.get("email", more.get("email"))
                else claims
            )
    except Exception as error:
        # Authlib, its JOSE library and its HTTP client each have their own errors, and all mean the same here.
        log.warning("A sign-on through %s failed: %r", provider, error)
        return _back_to_sign_in(
            request, "The provider's answer could not be accepted, or came too late. Sign in again."
        )
    try:
        user = actions.admit(terms, claims)
    except Forbidden as refusal:
        return _back_to_sign_in(request, str(refusal))
    landing, request.signed_in_by = request.session.pop(_NEXT, reverse("overview")), provider  # type: ignore[attr-defined]
    auth.login(request, user)
    return HttpResponseRedirect(landing)


def terminal(request: HttpRequest) -> HttpResponse:
    code, now = request.GET.get("code", "")[:20], timezone.now()
    if request.method == "POST":
        actions.confirm_login(caller_of(request), code, now)
        messages.success(request, "Your terminal is signed in. You can close this tab.")
        return redirect("overview")
    return render(
        request, "team/sign_on/terminal.html", {"code": code, "login": actions.waiting_login(code, now).first()}
    )
