"""Transactions for reading, and short cuts for the few queries that every batch and heartbeat makes.

There, building a query costs the ORM several times what running it costs the database.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from django.db import OperationalError, connection, models, transaction

log = logging.getLogger(__name__)
Row = TypeVar("Row", bound=models.Model)


@contextmanager
def consistent_read() -> Iterator[None]:
    """Several queries that see one moment, without the write lock that our transactions take."""
    connection.ensure_connection()
    mode = connection.transaction_mode  # type: ignore[attr-defined]
    connection.transaction_mode = "DEFERRED"  # type: ignore[attr-defined]
    try:
        with transaction.atomic():
            yield
    finally:
        connection.transaction_mode = mode  # type: ignore[attr-defined]


def quick_filter(model: type[Row], **equal: Any) -> list[Row]:
    """`model.objects.filter(**equal)`, for plain columns and values other than None."""
    columns, values = _columns(model, equal)
    where = " AND ".join(f"{column} = %s" for column in columns)
    return list(model._default_manager.raw(f"SELECT * FROM {model._meta.db_table} WHERE {where}", values))


def quick_save(row: models.Model, *names: str) -> None:
    """`row.save(update_fields=names)`."""
    columns, values = _columns(type(row), {name: getattr(row, name) for name in names})
    changes = ", ".join(f"{column} = %s" for column in columns)
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE {row._meta.db_table} SET {changes} WHERE id = %s", [*values, row.pk])


def _columns(model: type[models.Model], values: dict[str, Any]) -> tuple[list[str], list[Any]]:
    fields: list[Any] = [model._meta.get_field(name) for name in values]
    prepared = [field.get_db_prep_save(value, connection) for field, value in zip(fields, values.values(), strict=True)]
    return [connection.ops.quote_name(field.column) for field in fields], prepared


def log_failure(what: str, error: Exception) -> None:
    """A full or busy database is said in one line; anything else is a bug, and gets its traceback."""
    if isinstance(error, OperationalError):
        log.error("%s: %s. Check the disk of POOLDECK_HOME; agents keep their records meanwhile.", what, error)
    else:
        log.error("%s.", what, exc_info=error)
