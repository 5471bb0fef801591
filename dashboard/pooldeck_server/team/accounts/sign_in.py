import re
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.contrib import auth, messages
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import AuthenticationForm
from django.contrib.auth.views import LoginView, redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_http_methods

from pooldeck_server.core.errors import Forbidden
from pooldeck_server.core.pages.base import safe_redirect_path
from pooldeck_server.team.accounts import actions, throttling

_BOT_OR_BROWSER = re.compile("bot|preview|externalhit|whatsapp|mozilla", re.IGNORECASE)


class SignInView(LoginView):
    template_name = "team/accounts/sign_in.html"
    redirect_authenticated_user = True

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        return super().get_context_data(sign_on=settings.SIGN_ON, **context)

    def post(self, request: HttpRequest, *arguments: Any, **options: Any) -> HttpResponse:
        if not settings.SIGN_ON.passwords:
            raise Forbidden("This server takes no passwords. Go back, and choose your provider.")
        username = AuthenticationForm.base_fields["username"].to_python(request.POST.get("username"))
        attempt = (username or "", request.META.get("REMOTE_ADDR", ""))
        try:
            throttling.count_attempt(*attempt, timezone.now())
        except throttling.TooManyAttempts as refusal:
            messages.error(request, str(refusal))
            context = self.get_context_data(form=AuthenticationForm(initial={"username": username}))
            return self.render_to_response(context, status=refusal.status, headers={"Retry-After": refusal.seconds})
        return super().post(request, *arguments, **options)

    def form_valid(self, form: AuthenticationForm) -> HttpResponse:
        if form.get_user().is_service:
            raise Forbidden("A service account cannot sign in. Use its token.")
        throttling.clear_attempts(form.cleaned_data["username"], self.request.META.get("REMOTE_ADDR", ""))
        return super().form_valid(form)


@login_not_required
def admin_sign_in(request: HttpRequest) -> HttpResponse:
    """Replace the sign-in form of Django's admin, which does not limit password guesses."""
    if request.user.is_authenticated:
        raise Forbidden("Django's admin is for admins of the server. Ask one of them.")
    return redirect_to_login(safe_redirect_path(request.GET.get("next"), reverse("admin:index")))


def _may_be_a_preview(request: HttpRequest) -> bool:
    """Return whether the request may be a chat app's link preview, which comes from a bot or poses as a browser.

    A real browser sends `Sec-Fetch-Mode: navigate`, but only over HTTPS and on loopback.
    """
    is_meant = request.method == "POST" or request.headers.get("Sec-Fetch-Mode") == "navigate"
    return not is_meant and bool(_BOT_OR_BROWSER.search(request.headers.get("User-Agent", "")))


@login_not_required
@require_http_methods(["GET", "POST"])
def sign_in_by_link(request: HttpRequest) -> HttpResponse:
    secret = request.GET.get("token", "")
    if _may_be_a_preview(request) and actions.is_invitation(secret):
        return render(request, "team/accounts/sign_in_link.html")
    if user := actions.use_sign_in_link(secret):
        request.signed_in_by = "link"  # type: ignore[attr-defined]
        auth.login(request, user)
    elif not request.user.is_authenticated:
        messages.error(request, "That link was used already or has expired. Use your password, or get a new link.")
        return redirect("sign-in")
    return HttpResponseRedirect(safe_redirect_path(request.GET.get("next"), reverse("overview")))


def sign_in_path(secret: str, landing: str = "") -> str:
    """Return a sign-in link's path. The token goes in the query string, which Django leaves out of its logs."""
    query = {"token": secret, **({"next": landing} if landing else {})}
    return f"{reverse('sign-in-link')}?{urlencode(query, safe='/')}"
