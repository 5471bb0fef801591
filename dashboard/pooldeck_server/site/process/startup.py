"""Start-up steps before the server answers requests: migrating, and making sure that an admin can sign in."""

import sys
import time
from typing import Any

from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.utils import timezone

from pooldeck.client import config
from pooldeck.errors import PooldeckError
from pooldeck_server.core.database import is_postgres
from pooldeck_server.core.replicas import membership
from pooldeck_server.core.replicas.models import Server
from pooldeck_server.site.backups import creation
from pooldeck_server.team.accounts import actions as accounts
from pooldeck_server.team.accounts.caller import Caller

MIGRATION_LOCK = int.from_bytes(b"migrate")
# A server that was killed counts as running until its lease ends.
OLDER_SERVERS_SECONDS = membership.LEASE_SECONDS + 2


def migrate() -> None:
    if not is_postgres():
        _migrate()
        return
    # Servers that start together migrate one at a time.
    with _direct_connection() as turn:
        turn.execute("SET lock_timeout = 0")
        turn.execute("SELECT pg_advisory_lock(%s)", [MIGRATION_LOCK])
        _migrate()


def require_database() -> None:
    if is_postgres():
        _direct_connection().close()


def require_current_data() -> None:
    """Check that the database exists and is migrated, for commands that run alongside the server."""
    require_database()
    if not creation.has_data():
        raise PooldeckError(f"No server has used {place_of_data()}. Run this with the server's variables.")
    executor = MigrationExecutor(connection)
    if executor.migration_plan(executor.loader.graph.leaf_nodes()):
        raise PooldeckError("The database is from an older Pooldeck. Start the server once, which upgrades it.")


def _direct_connection() -> Any:
    """Connect without the pool, which would hide the reason for a failure."""
    import psycopg

    try:
        own = psycopg.connect(**connection.get_connection_params(), autocommit=True)
    except psycopg.Error as error:
        cause = " ".join(str(error).split()[:60])
        raise PooldeckError(f"Cannot connect to PostgreSQL ({cause}). Check POOLDECK_DATABASE_URL.") from None
    if own.info.parameter_status("server_encoding") != "UTF8":
        own.close()
        raise PooldeckError("The database is not in UTF-8. Make one with `createdb -E UTF8 -T template0`.")
    return own


def place_of_data() -> str:
    return "PostgreSQL" if is_postgres() else str(config.home())


def _migrate() -> None:
    executor = MigrationExecutor(connection)
    loader = executor.loader
    assert loader.applied_migrations is not None and loader.disk_migrations is not None
    if loader.applied_migrations.keys() - loader.disk_migrations.keys():
        raise PooldeckError(
            f"The data in {place_of_data()} is from a newer Pooldeck, or an unreleased one. "
            "Upgrade this one, or give it other data."
        )
    if executor.migration_plan(loader.graph.leaf_nodes()):
        _wait_for_older_servers()
        _back_up()
        call_command("migrate", verbosity=0, skip_checks=True)


def _wait_for_older_servers() -> None:
    """Wait until no server uses the database, since one could not work with its tables after the upgrade."""
    if not is_postgres() or Server._meta.db_table not in connection.introspection.table_names():
        return
    deadline = time.monotonic() + OLDER_SERVERS_SECONDS
    while hosts := sorted(set(membership.alive().values_list("host", flat=True))):
        if time.monotonic() > deadline:
            raise PooldeckError(
                f"The database needs an upgrade, but an older server still runs on {', '.join(hosts)}. "
                "Stop all servers first."
            )
        time.sleep(0.5)


def _back_up() -> None:
    if not creation.has_data():
        return
    try:
        path = creation.before_migration(timezone.now())
    except OSError as error:
        raise PooldeckError(
            f"The database needs an upgrade, but no backup could be written to {settings.BACKUP_DIR} first "
            f"({error.strerror}). Make room there, or set POOLDECK_BACKUP_DIR."
        ) from None
    print(f"Upgrading the database. Its former state is in {path}.", file=sys.stderr, flush=True)


def sign_in_admin(url: str) -> tuple[Caller, config.SignIn]:
    """Save an admin's token for the local CLI, unless the CLI has been signed in as someone else."""
    admin = Caller(accounts.ensure_first_admin())
    former = config.read_sign_in(config.own_server_sign_in_path())
    if accounts.use_token(former.token) == admin:
        own = config.SignIn(url, former.token)
    else:
        own = config.SignIn(url, accounts.create_token(admin, "CLI on the server")[1])
    saved = config.read_sign_in(config.sign_in_path())
    if saved.token in ("", former.token) or (saved.url == url and accounts.use_token(saved.token) is None):
        config.write_sign_in(config.sign_in_path(), own)
    config.write_sign_in(config.own_server_sign_in_path(), own)
    return admin, own
