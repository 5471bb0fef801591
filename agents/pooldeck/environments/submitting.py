"""Locks the environment of a job that is about to be submitted, for the pool that will run it."""

from collections.abc import Callable
from typing import Any

from pooldeck.client.api import Api
from pooldeck.environments import credentials, locking, reading, sharing
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import Declaration
from pooldeck.protocol.names import one_line

Notify = Callable[[str], None]


def job_fields(
    api: Api, project: str, file: str, image: str | None, notify: Notify, is_quiet: bool = False, **job: Any
) -> tuple[dict[str, Any], list[str]]:
    """Return the `lock` and `image` of a job's request, and the lock's projects. `job` holds its pool and size."""
    declared = reading.read(file)
    if declared.image:
        if image:
            raise PooldeckError("--env names an image too. Give only --image.")
        return {"image": declared.image}, []
    _, shared = lock_for_pool(api, project, declared, notify, in_image=bool(image), **job)
    for notice in [] if is_quiet else declared.notices + shared.lock.notices:
        notify(as_note(notice))
    return {"lock": shared.record["id"], "image": image}, shared.lock.projects


def lock_for_pool(
    api: Api,
    project: str,
    declared: Declaration,
    notify: Notify,
    upgrade: bool = False,
    in_image: bool = False,
    **job: Any,
) -> tuple[dict[str, Any], sharing.SharedLock]:
    """Return the pool that would take the job, as the API describes it, and a lock for its nodes."""
    pool, target = sharing.pool_target(api, project, in_image, **job)
    if pool["is_assumed"]:
        notify(as_note(f"Pool {pool['pool']} has had no node yet, so the lock is for the usual kind."))
    declared = locking.with_own_python(declared) if in_image or pool["is_in_image"] else declared
    return pool, sharing.lock_for(api, project, declared, target, upgrade)


def as_note(notice: str) -> str:
    """Make a notice safe to print. It may quote a URL with a login, or come from another user's lock."""
    return f"Note: {one_line(credentials.scrub(notice))}"
