"""Stores locks that clients have made. The server never solves an environment or follows a URL in a lock."""

import dataclasses
import json
import re
import zlib
from typing import Any

from django.db import transaction
from django.db.models import ProtectedError
from django.utils import timezone

from pooldeck.environments import credentials, targets, torch_detection
from pooldeck.protocol import environments as formats
from pooldeck.protocol import limits
from pooldeck_server.core import live
from pooldeck_server.core.errors import Conflict, Refused
from pooldeck_server.core.locks import hold_named
from pooldeck_server.fleet.environments.models import Environment, Lock, LockContent
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role

_WORD_CHARS = 4000
_SETTINGS_BYTES = 64 * 1024


def store_lock(caller: Caller, project: Project, declared: formats.Declaration, lock: formats.Lock) -> Lock:
    """Store a lock and its environment. Sending the same lock again only updates its time."""
    caller.require_role(project, Role.MEMBER)
    _check(declared, lock)
    declared, lock = credentials.without_credentials(declared), credentials.without_credentials(lock)
    content = LockContent(declaration_data=_packed(declared), lock_data=_packed(lock))
    identity = {"key": lock.key, "fingerprint": lock.fingerprint, "target": dataclasses.asdict(lock.target)}
    summary = {
        "python": lock.python,
        "package_count": len(lock.packages),
        "torch_fields": dataclasses.asdict(torch_detection.in_lock(lock)),
        "dialect": declared.dialect[:16],
        "has_own_python": lock.has_own_python,
        "import_paths": lock.import_paths,
        "projects_digest": lock.projects_digest,
        "variables": lock.variables,
        "made_by": caller.user,
    }
    with transaction.atomic():
        hold_named(f"environments of {project.pk}")
        environment = _environment(project, declared, lock)
        now = {"locked_at": timezone.now()}
        stored, is_new = environment.locks.update_or_create(**identity, defaults=now, create_defaults=summary | now)
        if is_new:
            content.lock = stored
            content.save()
        live.changed(live.ENVIRONMENTS)
    return stored


def _environment(project: Project, declared: formats.Declaration, lock: formats.Lock) -> Environment:
    """Get or create the environment. One without an origin adopts that of the first file with a matching lock."""
    named = Environment.objects.filter(project=project, name=declared.name, kind=declared.kind)
    if not named.filter(origin=declared.origin).exists():
        named.filter(origin="", locks__fingerprint=lock.fingerprint).update(origin=declared.origin)
    return named.get_or_create(project=project, name=declared.name, kind=declared.kind, origin=declared.origin)[0]


@transaction.atomic
def delete_environment(caller: Caller, environment: Environment) -> None:
    """Delete an environment that no run has used, with its locks and the logs of its builds."""
    caller.require_role(environment.project, Role.MEMBER)
    hold_named(f"environments of {environment.project_id}")
    own = Lock.objects.filter(environment=environment)
    # A job that is being queued waits for this lock, and then finds its lock gone.
    list(own.select_for_update().values_list("pk"))
    if own.filter(runs__isnull=False).exists() or own.filter(jobs__isnull=False).exists():
        raise Conflict(
            f"Runs have used {environment.name}, and need it to be run again. Delete those runs first.", "in_use"
        )
    if own.exclude(made_by=caller.user).exists():
        caller.require_role(environment.project, Role.ADMIN)
    try:
        environment.delete()
    except ProtectedError:
        raise Conflict(
            f"A schedule or a registered version needs {environment.name}. Delete that first.", "in_use"
        ) from None
    live.changed(live.ENVIRONMENTS)


def image_lock(caller: Caller, project: Project, image: str) -> Lock:
    """Get or create a lock for an image, so that it has a page, builds and verdicts like any other environment."""
    known = Lock.objects.filter(environment__project=project, environment__kind=formats.IMAGE, environment__name=image)
    declared = formats.Declaration(formats.IMAGE, image, image=image)
    return known.first() or store_lock(
        caller, project, declared, formats.Lock(formats.digest(image), targets.DEFAULT, image=image)
    )


def _packed(record: Any) -> bytes:
    return zlib.compress(json.dumps(dataclasses.asdict(record)).encode())


def _check(declared: formats.Declaration, lock: formats.Lock) -> None:
    if lock.format > formats.LOCK_FORMAT:
        raise Refused("That lock is from a newer Pooldeck. Upgrade the server, or lock with the server's version.")
    if max(len(lock.packages), len(declared.pypi) + len(declared.conda)) > formats.PACKAGES:
        raise Refused(f"An environment has up to {formats.PACKAGES:,} packages. Name fewer.")
    words = [lock.python, *vars(lock.target).values(), *lock.import_paths, *lock.projects, lock.project_version]
    words += [text for one in lock.packages for text in (one.name, one.version, one.source, one.url, one.build)]
    is_sound = (
        declared.kind in formats.KINDS
        and 0 < len(declared.name) <= Environment.NAME_CHARS
        and len(declared.origin) <= formats.ORIGIN_CHARS
        and re.fullmatch("[0-9a-f]{20}", lock.fingerprint)
        and (declared.kind == formats.IMAGE) == bool(lock.image)
        and (not lock.image or (formats.is_image(lock.image) and lock.image == declared.name))
        and all(
            one.kind in (formats.CONDA, formats.PYPI) and re.fullmatch("([0-9a-f]{64})?", one.sha256)
            for one in lock.packages
        )
        and all(len(json.dumps(one.details)) <= limits.FACTS_BYTES and _is_flat(one.details) for one in lock.packages)
        and max(map(len, words)) <= _WORD_CHARS
        and all(name.isidentifier() for name in lock.variables)
        and len(json.dumps([lock.variables, lock.import_paths, lock.projects, lock.build_settings])) <= _SETTINGS_BYTES
    )
    if not is_sound:
        raise Refused("That is no lock, or a name in it is too long. Make it with `pooldeck env lock`.")


def _is_flat(details: dict[str, Any]) -> bool:
    values = (item for value in details.values() for item in (value if isinstance(value, list) else [value]))
    return all(isinstance(value, (str, int)) for value in values)
