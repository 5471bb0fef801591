"""A task's token is derived from its attempt, so it can be sent again without being stored."""

from django.utils.crypto import constant_time_compare, salted_hmac

from pooldeck_server.accounts.caller import Caller, TaskScope
from pooldeck_server.accounts.secrets import Prefix
from pooldeck_server.runs.models import Attempt
from pooldeck_server.runs.selectors import by_number_or_id, open_attempts


def issue(attempt: Attempt) -> str:
    signature = salted_hmac("pooldeck.task-token", attempt.uuid.hex, algorithm="sha256").hexdigest()
    return f"{Prefix.TASK}{attempt.uuid.hex}_{signature}"


def caller_for(token: str) -> Caller | None:
    """The exit is an attempt's last record, so the token lasts until the spool is delivered."""
    attempt_id = token.removeprefix(Prefix.TASK).partition("_")[0]
    attempt = open_attempts().filter(by_number_or_id(attempt_id)).select_related("run__owner").first()
    if attempt and attempt.run.owner.is_active and constant_time_compare(token, issue(attempt)):
        return Caller(attempt.run.owner, TaskScope(attempt.run.project_id, attempt.run_id))
    return None
