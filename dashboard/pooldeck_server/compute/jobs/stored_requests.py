"""Keeps a request for a job as JSON, for sweeps and schedules to submit later."""

import dataclasses
from typing import Any

from pooldeck.protocol.tracking import Git
from pooldeck_server.compute.jobs.admission import CommandRequest
from pooldeck_server.core.errors import Forbidden
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import User


def stored(request: CommandRequest) -> dict[str, Any]:
    return dataclasses.asdict(dataclasses.replace(request, id=None, after=(), resumes=None))


def read(fields: dict[str, Any]) -> CommandRequest:
    return CommandRequest(**{**fields, "git": fields["git"] and Git(**fields["git"])})


def caller_for(owner: User) -> Caller:
    if not owner.is_active:
        raise Forbidden(f"Its owner {owner} is deactivated.")
    return Caller(owner)
