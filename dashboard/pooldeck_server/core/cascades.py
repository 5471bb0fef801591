"""Deletes rows and everything that refers to them, in small steps that can be spread over many transactions.

Django's own cascade loads every row and deletes them all at once. This follows the same foreign keys from the leaves
up, so the tables are consistent after each step, and a later transaction carries on from whatever is left.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from django.db import models
from django.db.models import Model

from pooldeck_server.core.database import is_postgres, rows

ROWS_AT_ONCE = 400
BYTES_AT_ONCE = 4_000_000
# PostgreSQL checks foreign keys at the commit, where the clock does not see them.
MAX_ROWS = 5000


class _Reference(NamedTuple):
    model: type[Model]
    column: str
    cascades: bool


class Cascade:
    """The share of a deletion that one transaction does. The caller's locks must keep others from adding rows.

    Each callback in `on_release` gets the keys of its model that deleted rows referred to.
    """

    def __init__(self, has_time: Callable[[], bool], on_release: Mapping[type[Model], Callable[[set], None]]) -> None:
        self._has_time, self._on_release = has_time, on_release
        self.deleted_rows = self._changed_rows = 0
        if is_postgres():
            # For a parent that had most of a table's rows, the planner would scan the table at each step.
            rows("SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true)")
            # The commit checks each row against every table that can refer to it. With table scans off, these checks
            # can safely keep their plans, which makes the commit four times as fast.
            rows("SELECT set_config('plan_cache_mode', 'force_generic_plan', true)")

    def delete(self, model: type[Model], keys: Sequence[Any]) -> bool:
        """Delete up to a few hundred rows. Return False if the time ran out before all were gone."""
        return self._clear(_Reference(model, _key(model), cascades=True), keys)

    def _clear(self, reference: _Reference, parents: Sequence[Any]) -> bool:
        model = reference.model
        query = f"SELECT {_key(model)}, {_size(model)} FROM {model._meta.db_table} WHERE {reference.column} IN"
        while found := rows(f"{query} ({_marks(parents)}) LIMIT {ROWS_AT_ONCE}", *parents):
            bytes_before = itertools.accumulate((size for _, size in found), initial=0)
            keys = [key for (key, _), before in zip(found, bytes_before, strict=False) if before < BYTES_AT_ONCE]
            if not reference.cascades:
                if self._is_spent() or not self._set_null(reference, keys):
                    return False
            elif all(self._clear(one, keys) for one in references_to(model)) and not self._is_spent():
                self._delete_rows(model, keys)
            else:
                return False
            if len(keys) == len(found) < ROWS_AT_ONCE:
                break
        return True

    def _is_spent(self) -> bool:
        """Return whether to stop. Some row must change first, or a slow database might never get anywhere."""
        return self._changed_rows >= MAX_ROWS or (self._changed_rows > 0 and not self._has_time())

    def _set_null(self, reference: _Reference, keys: list[Any]) -> bool:
        """Return False if some rows are locked. The caller's locks do not cover them, so waiting could deadlock."""
        table, key = reference.model._meta.db_table, _key(reference.model)
        lock = " FOR NO KEY UPDATE SKIP LOCKED" if is_postgres() else ""
        free = f"SELECT {key} FROM {table} WHERE {key} IN ({_marks(keys)}){lock}"
        changed = rows(f"UPDATE {table} SET {reference.column} = NULL WHERE {key} IN ({free}) RETURNING 1", *keys)
        self._changed_rows += len(changed)
        return len(changed) == len(keys)

    def _delete_rows(self, model: type[Model], keys: list[Any]) -> None:
        watched = [field for field in model._meta.concrete_fields if field.related_model in self._on_release]
        columns = ", ".join([*(f'"{field.column}"' for field in watched), "1"])
        gone = rows(
            f"DELETE FROM {model._meta.db_table} WHERE {_key(model)} IN ({_marks(keys)}) RETURNING {columns}", *keys
        )
        self.deleted_rows += len(gone)
        self._changed_rows += len(gone)
        for index, field in enumerate(watched):
            if released := {row[index] for row in gone} - {None}:
                self._on_release[field.related_model](released)  # type: ignore[index]


@functools.cache
def references_to(model: type[Model]) -> list[_Reference]:
    """Return the foreign keys that point at a model. Those to be set to null come first, since users may see them."""
    relations: list[Any] = [
        one
        for one in model._meta.get_fields(include_hidden=True)
        if one.auto_created and not one.concrete and (one.one_to_many or one.one_to_one)
    ]
    assert all(one.on_delete in (models.CASCADE, models.SET_NULL) for one in relations), model
    found = [
        _Reference(one.related_model, f'"{one.field.column}"', one.on_delete is models.CASCADE) for one in relations
    ]
    return sorted(found, key=lambda reference: reference.cascades)


@functools.cache
def _size(model: type[Model]) -> str:
    """Return SQL for the bytes in a row's binary columns. Both databases know them without reading the content."""
    binary = [field.column for field in model._meta.concrete_fields if isinstance(field, models.BinaryField)]
    return " + ".join(f'COALESCE(length("{column}"), 0)' for column in binary) or "0"


def _key(model: type[Model]) -> str:
    return f'"{model._meta.pk.column}"'


def _marks(values: Sequence[Any]) -> str:
    return ",".join(["%s"] * len(values))
