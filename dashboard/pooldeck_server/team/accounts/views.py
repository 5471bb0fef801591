"""The Settings pages: account, tokens, projects and users."""

from functools import partial
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.forms import SetPasswordForm
from django.db import transaction
from django.db.models import Count
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from pooldeck_server.core import pinning
from pooldeck_server.core.pages.base import (
    page_of,
    post_data,
    run_form_action,
    safe_redirect_path,
    server_address,
    server_origin,
    status_for_secret,
)
from pooldeck_server.team.accounts import actions, forms, selectors
from pooldeck_server.team.accounts.caller import Caller, caller_of
from pooldeck_server.team.accounts.models import Project, Role, User
from pooldeck_server.team.accounts.sign_in import sign_in_path


def account(request: HttpRequest) -> HttpResponse:
    user = caller_of(request).user
    # The old password is not required, because someone who forgot it signs in by a link and then resets it here.
    form = SetPasswordForm(user, post_data(request) if settings.SIGN_ON.passwords else None)
    form.fields["new_password1"].help_text = "At least 8 characters, and not a common one."
    form.fields["new_password2"].label, form.fields["new_password2"].help_text = "Once more", ""
    if form.is_valid():
        update_session_auth_hash(request, form.save())
        messages.success(request, "Saved your password, and ended your other sessions and sign-in links.")
        return redirect("account")
    links = selectors.sign_in_links(caller_of(request)).filter(user=user)
    return render(request, "team/accounts/account.html", {"form": form, "links": links, "sign_on": settings.SIGN_ON})


@require_POST
def revoke_sign_in_link(request: HttpRequest, link: int) -> HttpResponse:
    actions.revoke_sign_in_link(caller_of(request), link)
    messages.success(request, "Revoked the sign-in link.")
    return HttpResponseRedirect(safe_redirect_path(request.POST.get("next"), reverse("account")))


def tokens(request: HttpRequest) -> HttpResponse:
    caller, form = caller_of(request), forms.TokenForm(post_data(request))
    made = run_form_action(form, partial(actions.create_token, caller))
    secret = made[1] if made else ""
    context = {
        "form": forms.TokenForm() if made else form,
        "secret": secret,
        "tokens": selectors.tokens(caller),
        "login_command": pinning.login_command(server_address(request)),
    }
    return render(request, "team/accounts/tokens.html", context, status=status_for_secret(secret))


@require_POST
def revoke_token(request: HttpRequest, token: int) -> HttpResponse:
    actions.revoke_token(caller_of(request), token)
    messages.success(request, "Revoked the token.")
    return redirect("tokens")


def project_list(request: HttpRequest) -> HttpResponse:
    caller, form = caller_of(request), forms.NameForm(post_data(request))
    if project := run_form_action(form, partial(actions.create_project, caller)):
        return redirect("project", project.name)
    projects = selectors.projects(caller).annotate(member_count=Count("memberships"))
    rows = [(project, caller.role_in(project.pk)) for project in projects]
    return render(request, "team/accounts/projects.html", {"form": form, "rows": rows})


def project_page(request: HttpRequest, project: str) -> HttpResponse:
    caller = caller_of(request)
    found = selectors.project_named(caller, project)
    form = forms.MemberForm(post_data(request))
    if "former_role" in request.POST and form.is_valid():
        return _change_role(request, found, request.POST["former_role"], **form.cleaned_data)
    if run_form_action(form, partial(actions.set_role, caller, found)):
        messages.success(request, f"{form.cleaned_data['username']} now has the {form.cleaned_data['role']} role.")
        return redirect("project", found.name)
    return render_project(request, found, form=form)


@transaction.atomic
def _change_role(request: HttpRequest, project: Project, former: str, username: str, role: Role) -> HttpResponse:
    """Change a member's role, unless someone else has changed it since the page was loaded."""
    caller_of(request).require_role(project, Role.ADMIN)
    actions.hold_team()
    present = project.memberships.filter(user__username=username).values_list("role", flat=True).first()
    if present == former:
        actions.set_role(caller_of(request), project, username, role)
        messages.success(request, f"{username} now has the {role} role.")
    else:
        change = f"got the {present} role" if present else "left the project"
        messages.error(request, f"Nothing was saved: {username} {change} after you opened the page.")
    return redirect("project", project.name)


def render_project(request: HttpRequest, project: Project, **refused_forms: Any) -> HttpResponse:
    """Render a project's page. Other features add their sections to it through template tags."""
    context = {
        "project": project,
        "form": forms.MemberForm(),
        "memberships": project.memberships.select_related("user").order_by("user__username"),
        "roles": Role.choices,
        "may_manage": caller_of(request).has_role(project.pk, Role.ADMIN),
    }
    return render(request, "team/accounts/project.html", context | refused_forms)


@require_POST
def remove_member(request: HttpRequest, project: str) -> HttpResponse:
    caller, username = caller_of(request), request.POST.get("username", "")
    actions.set_role(caller, selectors.project_named(caller, project), username, None)
    messages.success(request, f"{username} is no longer in the project.")
    return redirect("projects") if username == caller.user.username else redirect("project", project)


def _link_for(request: HttpRequest, user: User) -> str:
    secret = actions.create_sign_in_link(caller_of(request), user)
    return server_origin(request) + sign_in_path(secret, reverse("account"))


@transaction.atomic
def _invite(caller: Caller, project: Project | None, role: Role, **user_fields: Any) -> User:
    user = actions.create_user(caller, **user_fields)
    if project:
        actions.set_role(caller, project, user.username, role)
    return user


def user_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    users, form = selectors.users(caller), forms.NewUserForm(post_data(request))
    invited = run_form_action(form, partial(_invite, caller))
    link = _link_for(request, invited) if invited else ""
    context = {
        "page": page_of(request, users.prefetch_related("memberships__project"), 100),
        "form": forms.NewUserForm() if invited else form,
        "person": invited,
        "link": link,
    }
    return render(request, "team/accounts/users.html", context, status=status_for_secret(link))


def user_page(request: HttpRequest, user: int) -> HttpResponse:
    caller = caller_of(request)
    person, wants_link = get_object_or_404(selectors.users(caller), pk=user), "link" in request.POST
    initial = {
        "email": person.email,
        "unix_account": person.unix_account,
        "is_admin": person.is_superuser,
        "is_active": person.is_active,
    }
    form = forms.EditUserForm(None if wants_link else post_data(request), initial=initial)
    if run_form_action(form, partial(actions.update_user, caller, person)):
        messages.success(request, f"Saved {person.username}.")
        return redirect("users")
    link = _link_for(request, person) if wants_link else ""
    links = selectors.sign_in_links(caller).filter(user=person)
    context = {"person": person, "form": form, "link": link, "links": links}
    return render(request, "team/accounts/user.html", context, status=status_for_secret(link))
