"""W&B's client sends and fetches files without its token, so each address carries the right to one file."""

import dataclasses
from datetime import timedelta
from typing import Any

from django.core import signing
from django.http import HttpRequest
from django.urls import reverse

from pooldeck.protocol import limits
from pooldeck_server.core.errors import Forbidden
from pooldeck_server.integrations.trackers.requests import absolute_url
from pooldeck_server.team.accounts.caller import Caller, TaskScope
from pooldeck_server.team.accounts.models import User

LIFE = timedelta(hours=1)
UNCHECKED_BYTES = 2 * limits.MIB
UPLOAD, DOWNLOAD = "wandb-upload", "wandb-download"


def make(request: HttpRequest, caller: Caller, route: str, **what: Any) -> str:
    task = caller.task and dataclasses.astuple(caller.task)
    return absolute_url(request, reverse(route, args=[signing.dumps([caller.user.pk, task, what], salt=route)]))


def read(route: str, signed: str, life: timedelta = LIFE) -> tuple[Caller, dict[str, Any]]:
    """Return who asked for the address, whose rights are then checked as they are now, and what it is for."""
    try:
        user_id, task, what = signing.loads(signed, salt=route, max_age=life)
    except signing.BadSignature:
        raise Forbidden("That address is wrong or has expired. Ask for a new one.") from None
    if (user := User.objects.filter(pk=user_id, is_active=True).first()) is None:
        raise Forbidden("That address belongs to a deactivated user.")
    return Caller(user, task and TaskScope(*task)), what
