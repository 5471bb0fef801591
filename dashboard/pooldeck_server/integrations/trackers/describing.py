"""Masks and stores what a client says about its run. Pooldeck's own SDK masks before it sends; these cannot."""

import contextlib
import json
from collections.abc import Collection
from typing import Any

from django.db import transaction

from pooldeck.protocol import limits
from pooldeck.protocol.masking import MASK, Masker
from pooldeck.protocol.names import one_line
from pooldeck.protocol.params import flattened
from pooldeck.protocol.records import storable
from pooldeck_server.core.errors import Refused
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.team.secrets import cipher
from pooldeck_server.team.secrets import selectors as secrets
from pooldeck_server.tracking.runs import descriptions
from pooldeck_server.tracking.runs.models import Run


def masker_for(client_run: ClientRun) -> Masker:
    """Return a masker that knows the project's secrets, and those that the run's parameters have given away."""
    masker = secrets.masker(client_run.run.project_id)
    for value in (
        json.loads(cipher.decrypt(client_run.state["secrets"]) or "[]") if "secrets" in client_run.state else ()
    ):
        masker.add(value)
    return masker


def remember_secrets(client_run: ClientRun, masker: Masker, known_count: int) -> None:
    """Keep what the masker has learnt, encrypted, for the run's later output. The caller must save."""
    if len(masker.values) > known_count:
        client_run.state["secrets"] = cipher.encrypt(json.dumps(list(masker.values)))


def masked(masker: Masker, value: Any) -> Any:
    """Mask a JSON value. All of it is read first, since one part may hold a secret that a later one names."""
    return _texts_masked(masker, _named_masked(masker, value, "", 0))


def _named_masked(masker: Masker, value: Any, name: str, depth: int) -> Any:
    if isinstance(value, dict | list) and depth >= limits.NESTING:
        return "…"
    if isinstance(value, dict):
        return {key: _named_masked(masker, item, key, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_named_masked(masker, item, name, depth + 1) for item in value]
    return MASK if isinstance(value, str) and masker.learn(name, value) else value


def _texts_masked(masker: Masker, value: Any) -> Any:
    if isinstance(value, dict):
        return {storable(masker.code(key)): _texts_masked(masker, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_texts_masked(masker, item) for item in value]
    return storable(masker.text(value)) if isinstance(value, str) else value


def add_params(run_id: int, params: dict[str, Any]) -> int:
    """Add as many parameters as fit, and return how many did not."""
    run, kept = Run.objects.get(pk=run_id), {}
    room_count, room_bytes = (
        limits.PARAMS - len(list(flattened(run.params))),
        limits.PARAMS_BYTES - len(json.dumps(run.params)),
    )
    changed = {
        name: value for name, value in params.items() if json.dumps(run.params.get(name, [name])) != json.dumps(value)
    }
    for name, value in changed.items():
        count, size_bytes = len(list(flattened({name: value}))), len(json.dumps({name: value}))
        if count <= room_count and size_bytes <= room_bytes:
            kept[name], room_count, room_bytes = value, room_count - count, room_bytes - size_bytes
    descriptions.add_params(run, kept)
    return len(changed) - len(kept)


def annotate(
    caller: Caller,
    run: Run,
    name: str | None,
    notes: str | None,
    add: Collection[str] = (),
    remove: Collection[str] = (),
) -> None:
    """Set what fits. The client's own copy keeps the tags that are too long or too many for a run."""
    fitting = [tag for tag in add if 0 < len(one_line(tag)) <= limits.TAG_CHARS][: limits.TAGS]
    if name is not None or notes is not None or remove:
        name, notes = name and name[: limits.TITLE_CHARS], notes and notes[: limits.NOTES_CHARS]
        descriptions.annotate(caller, run, name=name, notes=notes, remove_tags=remove)
    if fitting:
        with contextlib.suppress(Refused), transaction.atomic():
            descriptions.annotate(caller, run, add_tags=fitting)
