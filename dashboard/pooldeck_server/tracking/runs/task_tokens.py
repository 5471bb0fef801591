"""Issues and checks task and runner tokens. Each is signed from the id of its attempt or job, and is not stored."""

from dataclasses import dataclass
from uuid import UUID

from django.utils.crypto import constant_time_compare, salted_hmac

from pooldeck_server.team.accounts.caller import Caller, TaskScope
from pooldeck_server.team.accounts.tokens import Prefix
from pooldeck_server.tracking.runs.models import Attempt, Job, Run
from pooldeck_server.tracking.runs.selectors import by_number_or_id, reporting_attempts


@dataclass(frozen=True)
class EngineJob:
    """The identity of an engine's job. Its containers may download the runner, and each may claim one rank."""

    key: UUID


def _signed(prefix: Prefix, salt: str, key: str) -> str:
    return f"{prefix}{key}_{salted_hmac(salt, key, algorithm='sha256').hexdigest()}"


def issue(attempt: Attempt) -> str:
    return _signed(Prefix.TASK, "pooldeck.task-token", attempt.uuid.hex)


def issue_for_engine(key: str) -> str:
    return _signed(Prefix.RUNNER, "pooldeck.runner-token", key)


def for_notebook(run: Run) -> str:
    """Return the token that a notebook's own Jupyter server asks for. It opens nothing in Pooldeck."""
    return salted_hmac("pooldeck.notebook-token", run.uuid.hex, algorithm="sha256").hexdigest()


def engine_job_for(token: str) -> EngineJob | None:
    key = token.removeprefix(Prefix.RUNNER).partition("_")[0]
    is_current = constant_time_compare(token, issue_for_engine(key)) and Job.objects.filter(engine_job=key).exists()
    return EngineJob(UUID(key)) if is_current else None


def caller_for(token: str) -> Caller | None:
    """Return the caller for a task token, which is valid until the attempt's records and files are delivered."""
    attempt_id = token.removeprefix(Prefix.TASK).partition("_")[0]
    attempt = reporting_attempts().filter(by_number_or_id(attempt_id)).select_related("run__owner").first()
    if attempt and attempt.run.owner.is_active and constant_time_compare(token, issue(attempt)):
        return Caller(attempt.run.owner, TaskScope(attempt.run.project_id, attempt.run_id))
    return None
