import re

from django.db import transaction
from django.db.models import Sum
from django.utils import timezone

from pooldeck.protocol.limits import MIN_SECRET_CHARS
from pooldeck.protocol.records import storable
from pooldeck.protocol.units import format_bytes
from pooldeck_server.core import locks
from pooldeck_server.core.errors import Conflict, NotFound, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.accounts.models import Project, Role
from pooldeck_server.team.audit.recording import Kind, record
from pooldeck_server.team.secrets import cipher
from pooldeck_server.team.secrets.models import TaskSecret

_SET_BY_POOLDECK = re.compile(
    "POOLDECK_.*|HOME|PATH|PWD|USER|PYTHONPATH|CUDA_VISIBLE_DEVICES|MASTER_ADDR|MASTER_PORT|RANK|NODE_RANK|NNODES"
    "|N_PROC|OUTPUT_PATH|CHECKPOINT_ARTIFACT_PATH|LOSSY_ARTIFACT_PATH"
)


@transaction.atomic
def set_secret(caller: Caller, project: Project, name: str, value: str) -> TaskSecret:
    caller.require_role(project, Role.ADMIN)
    name, value = _clean_name(name), _clean_value(value)
    locks.hold_named(f"secrets of {project.pk}")
    others, size_bytes = project.secrets.exclude(name=name), len(value.encode())
    all_bytes = size_bytes + others.aggregate(size=Sum("size_bytes", default=0))["size"]
    if others.count() >= TaskSecret.MAX_COUNT or all_bytes > TaskSecret.MAX_TOTAL_BYTES:
        room = f"{TaskSecret.MAX_COUNT} secrets, of {format_bytes(TaskSecret.MAX_TOTAL_BYTES)} in all"
        raise Conflict(f"A project has up to {room}. Delete one first.")
    fields = {"ciphertext": cipher.encrypt(value), "size_bytes": size_bytes}
    stamp = {"updated_by": caller.user, "updated_at": timezone.now()}
    record(caller, Kind.SECRET, f"Set the secret {name}.", project)
    return project.secrets.update_or_create(name=name, defaults=fields | stamp)[0]


@transaction.atomic
def delete_secret(caller: Caller, project: Project, name: str) -> None:
    caller.require_role(project, Role.ADMIN)
    if not project.secrets.filter(name=name.strip()).delete()[0]:
        raise NotFound(f"Project {project.name} has no secret {name[:100]!r}. `pooldeck secret list` lists them.")
    record(caller, Kind.SECRET, f"Deleted the secret {name.strip()}.", project)


def _clean_name(text: str) -> str:
    name = text.strip()
    if len(name) > TaskSecret.NAME_CHARS or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise Refused(
            f"A secret is named like a variable, such as HF_TOKEN: up to {TaskSecret.NAME_CHARS} letters, digits and "
            "underscores."
        )
    if _SET_BY_POOLDECK.fullmatch(name):
        raise Refused(f"Pooldeck sets {name} itself. Choose another name.")
    return name


def _clean_value(text: str) -> str:
    """Strip and validate a value. A multi-line value keeps a final newline, which OpenSSH needs in a key."""
    value = text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    value += "\n" * ("\n" in value)
    if value != storable(value) or len(value.encode()) > TaskSecret.VALUE_BYTES:
        raise Refused(f"A secret is text of up to {format_bytes(TaskSecret.VALUE_BYTES)}. Encode a file in base64.")
    if len(value) < MIN_SECRET_CHARS:
        raise Refused(f"A secret has at least {MIN_SECRET_CHARS} characters, or it could not be masked in logs.")
    return value
