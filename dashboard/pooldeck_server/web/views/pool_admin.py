"""What admins do on the Compute pages."""

import os
import shlex
import socket
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from pooldeck.client.config import is_loopback
from pooldeck_server.backends import liveness
from pooldeck_server.pools import actions, selectors
from pooldeck_server.pools.models import JoinToken
from pooldeck_server.web.forms import CordonForm, NameForm, PoolForm
from pooldeck_server.web.pages import caller_of, carried_out, cleaned, posted, server_address


@dataclass(frozen=True)
class Reach:
    """How another machine would reach this server."""

    url: str
    loopback_only: bool
    # The browser came by a loopback address, so the URL holds this machine's name instead.
    guessed: bool

    @property
    def has_tls(self) -> bool:
        return self.url.startswith("https://")


def _reach(request: HttpRequest) -> Reach:
    url, bound = server_address(request), os.environ.get("POOLDECK_HOST", "")
    parts = urlsplit(url)
    if not is_loopback(parts.hostname or ""):
        return Reach(url, loopback_only=False, guessed=False)
    if settings.PUBLIC_URL or not bound or is_loopback(bound):
        return Reach(url, loopback_only=True, guessed=False)
    return Reach(f"{parts.scheme}://{socket.gethostname()}:{request.get_port()}", loopback_only=False, guessed=True)


def _join_command(url: str, pool_name: str, secret: str, shell: str) -> str:
    """The token travels in a variable and on stdin, never in an argument, and the subshell forgets it."""
    return (
        f"(export POOLDECK_URL={shlex.quote(url)} POOLDECK_POOL={pool_name} POOLDECK_TOKEN={secret}\n"
        f' echo "Authorization: Bearer $POOLDECK_TOKEN" | curl -fsS -H @- "$POOLDECK_URL/api/v1/install/agent.sh" |\n'
        f" {shell})"
    )


def new_pool(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin()
    form = NameForm(posted(request))
    if pool := carried_out(form, partial(actions.create_pool, caller)):
        return redirect("add-node", pool.name)
    return render(request, "form_page.html", {"title": "New pool", "form": form, "action": "Create pool"})


def pool_settings(request: HttpRequest, pool: str) -> HttpResponse:
    caller, found = caller_of(request), selectors.pool_named(pool)
    caller.require_admin()
    form = PoolForm(found, posted(request))
    if carried_out(form, partial(actions.update_pool, caller, found)):
        messages.success(request, f"Saved the settings of pool {found.name}.")
        return redirect("pool", found.name)
    return render(request, "compute/pool_settings.html", {"pool": found, "form": form})


def add_node(request: HttpRequest, pool: str) -> HttpResponse:
    caller, found = caller_of(request), selectors.pool_named(pool)
    caller.require_admin()
    reach = _reach(request)
    secret = actions.create_join_token(caller, found)[1] if request.method == "POST" else ""
    context = {
        "pool": found,
        "secret": secret,
        "commands": {
            "terminal": _join_command(reach.url, found.name, secret, "sh"),
            "service": _join_command(reach.url, found.name, secret, "sudo -E sh -s -- --service"),
        },
        "hours": actions.JOIN_TOKEN_HOURS,
        "reach": reach,
        "tokens": JoinToken.objects.valid().filter(pool=found).select_related("created_by").order_by("-pk"),
    }
    return render(request, "compute/add_node.html", context)


@require_POST
def revoke_join_token(request: HttpRequest, pool: str, token: int) -> HttpResponse:
    actions.revoke_join_token(caller_of(request), selectors.pool_named(pool), token)
    messages.success(request, "Revoked the join token. Nodes that have joined with it stay.")
    return redirect("add-node", pool)


@require_POST
def forget_shape(request: HttpRequest, pool: str, shape: int) -> HttpResponse:
    actions.forget_shape(caller_of(request), selectors.pool_named(pool), shape)
    return redirect("pool", pool)


@require_POST
def cordon_node(request: HttpRequest, pool: str, node: str) -> HttpResponse:
    found = selectors.node_named(selectors.pool_named(pool), node)
    actions.set_cordon(caller_of(request), found, **cleaned(CordonForm(request.POST)))
    return redirect("node", pool, node)


@require_POST
def remove_node(request: HttpRequest, pool: str, node: str) -> HttpResponse:
    found = selectors.node_named(selectors.pool_named(pool), node)
    liveness.remove_node(caller_of(request), found)
    messages.success(request, f"Removed {found.name} and revoked its credential.")
    return redirect("pool", pool)
