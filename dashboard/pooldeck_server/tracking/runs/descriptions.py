"""Writes a run's metadata: its parameters, name, notes and tags."""

import contextlib
import json
import math
from collections.abc import Collection
from typing import Any

from django.db import transaction

from pooldeck.protocol import limits, tracking
from pooldeck.protocol.names import one_line
from pooldeck.protocol.params import flattened, merged
from pooldeck.protocol.records import storable
from pooldeck_server.core import live, locks
from pooldeck_server.core.database import batched, filter_in
from pooldeck_server.core.errors import Forbidden, Refused
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.runs import provenance, selectors, signals
from pooldeck_server.tracking.runs.models import Attempt, KnownName, Param, Run, Tag

NAME_CHARS = 1000
# A name and its value must fit in one row of a PostgreSQL index.
INDEXED_BYTES = 1000
_GPU_FIELDS = ("uuid", "index", "model", "memory_bytes", "capability", "power_limit_watts")


def apply(attempt: Attempt, description: tracking.Description) -> None:
    """Store the metadata that an attempt's script has sent. Raise Refused if it exceeds a limit."""
    has_texts = description.params or description.name is not None or description.notes is not None
    # The attempt's own copy of its run may lack the parameters and notes, or have older ones.
    run = Run.objects.get(pk=attempt.run_id) if has_texts else attempt.run
    defers = description.defers or attempt.task.has_joined
    add_params(run, description.params, defers)
    _change_tags(run, description.tags, [])
    if description.name is not None or description.notes is not None:
        keeps_name, keeps_notes = (defers and text for text in (run.name, run.notes))
        _set_name_and_notes(run, None if keeps_name else description.name, None if keeps_notes else description.notes)
    if description.provenance and not attempt.task.has_joined:
        provenance.add(run, description.provenance, attempt.origin)
    if description.sources:
        provenance.add_sources(attempt, description.sources)
    if description.uses:
        signals.versions_used.send(Run, run=run, uses=description.uses)
    if description.gpus is not None and attempt.node_id is None:
        gpus = description.gpus[: limits.GPUS_PER_NODE]
        attempt.host_gpus = [{field: getattr(gpu, field) for field in _GPU_FIELDS} for gpu in gpus]
        attempt.save(update_fields=["host_gpus"])
    live.changed(live.run_topic(run.uuid), live.RUNS)


@transaction.atomic
def annotate(
    caller: Caller,
    run: Run,
    *,
    name: str | None = None,
    notes: str | None = None,
    tags: Collection[str] | None = None,
    add_tags: Collection[str] = (),
    remove_tags: Collection[str] = (),
) -> None:
    """Change a run's name, notes and tags. `tags` replaces all of its existing tags."""
    if not selectors.may_annotate(caller, run):
        raise Forbidden(f"Changing run {run.pk} needs the member role in project {run.project.name}.")
    locks.hold(Run, [run.pk])
    _set_name_and_notes(run, name, notes)
    if tags is not None:
        run.tags.all().delete()
    _change_tags(run, [*(tags or ()), *add_tags], remove_tags)
    live.changed(live.run_topic(run.uuid), live.RUNS)


def _set_name_and_notes(run: Run, name: str | None, notes: str | None) -> None:
    if len(name or "") > limits.TITLE_CHARS or len(notes or "") > limits.NOTES_CHARS:
        raise Refused(f"A name has up to {limits.TITLE_CHARS} characters, and notes up to {limits.NOTES_CHARS:,}.")
    changes = {"name": name and one_line(name), "notes": notes and storable(notes).replace("\r\n", "\n")}
    Run.objects.filter(pk=run.pk).update(**{field: text for field, text in changes.items() if text is not None})


def _change_tags(run: Run, add: Collection[str], remove: Collection[str]) -> None:
    added = {one_line(tag) for tag in add}
    if not all(0 < len(tag) <= limits.TAG_CHARS for tag in added):
        raise Refused(f"A tag has 1 to {limits.TAG_CHARS} characters.")
    if remove:
        run.tags.filter(name__in=list(map(one_line, remove))).delete()
    if added:
        Tag.objects.bulk_create([Tag(run=run, name=tag) for tag in added], ignore_conflicts=True)
        if run.tags.count() > limits.TAGS:
            raise Refused(f"Run {run.pk} would have over {limits.TAGS} tags. Remove some first.")


def add_params(run: Run, params: dict[str, Any], defers: bool = False) -> None:
    if not params:
        return
    given, before = _storable_params(params), dict(flattened(run.params))
    run.params = merged(given, run.params) if defers else merged(run.params, given)
    after = dict(flattened(run.params))
    if len(after) > limits.PARAMS or len(json.dumps(run.params)) > limits.PARAMS_BYTES:
        raise Refused(f"A run's parameters hold up to {limits.PARAMS:,} values and {limits.PARAMS_BYTES:,} bytes.")
    run.save(update_fields=["params"])
    # Values are compared as JSON, since True == 1 in Python.
    changed = [name for name in after if name not in before or json.dumps(before[name]) != json.dumps(after[name])]
    for stale in batched(list(before.keys() - (after.keys() - changed))):
        Param.objects.filter(run=run, name__in=stale).delete()
    indexed = [name for name in changed if name == indexed_part(name)]
    Param.objects.bulk_create(Param(run=run, name=name, **_indexed(after[name])) for name in indexed)
    register_names(run.project_id, KnownName.Kind.PARAM, indexed)


def _storable_params(value: Any, depth: int = 0) -> Any:
    if isinstance(value, dict | list) and depth > limits.NESTING:
        raise Refused(f"Parameters nest up to {limits.NESTING} deep.")
    if isinstance(value, dict):
        return {storable(name)[:NAME_CHARS]: _storable_params(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list):
        return [_storable_params(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return storable(value) if isinstance(value, str) else value


def _indexed(value: Any) -> dict[str, Any]:
    if type(value) is float or (type(value) is int and abs(value) <= limits.INTEGER):
        return {"number": value, "text": None}
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return {"number": number_in(text), "text": indexed_part(text)}


def indexed_part(text: str) -> str:
    return text[:INDEXED_BYTES].encode(errors="replace")[:INDEXED_BYTES].decode(errors="ignore")


def number_in(text: str) -> float | None:
    """Parse a number or return None. Unlike float(), refuse "1_2" and non-ASCII digits, which are probably names."""
    with contextlib.suppress(ValueError):
        if text.isascii() and "_" not in text and not math.isnan(number := float(text)):
            return number
    return None


def register_names(project_id: int, kind: KnownName.Kind, names: list[str]) -> None:
    if not names:
        return
    locks.keep_shared_rows()
    known = KnownName.objects.filter(project=project_id, kind=kind).values_list("name", flat=True)
    # Two runs that add the same names in one order cannot deadlock.
    new = sorted(set(names).difference(filter_in(known, "name", names)))
    KnownName.objects.bulk_create(
        (KnownName(project_id=project_id, kind=kind, name=name) for name in new), ignore_conflicts=True
    )
