"""What a server does before it answers: migrate, and make sure that someone can get in."""

from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from pooldeck.client import config
from pooldeck.errors import PooldeckError
from pooldeck_server.accounts import actions as accounts
from pooldeck_server.accounts.caller import Caller
from pooldeck_server.database import is_shared

MIGRATION_LOCK = int.from_bytes(b"migrate")


def migrate() -> None:
    if not is_shared():
        _migrate()
        return
    import psycopg

    # Not from the pool, which would hide why it cannot connect. Servers that start together migrate in turn.
    try:
        turn = psycopg.connect(**connection.get_connection_params(), autocommit=True)
    except psycopg.Error as error:
        cause = " ".join(str(error).split()[:60])
        raise PooldeckError(f"Cannot connect to PostgreSQL ({cause}). Check POOLDECK_DATABASE_URL.") from None
    with turn:
        if turn.info.parameter_status("server_encoding") != "UTF8":
            raise PooldeckError("The database is not in UTF-8. Make one with `createdb -E UTF8 -T template0`.")
        turn.execute("SELECT pg_advisory_lock(%s)", [MIGRATION_LOCK])
        _migrate()


def place_of_data() -> str:
    return "PostgreSQL" if is_shared() else str(config.home())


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
        call_command("migrate", verbosity=0, skip_checks=True)


def sign_in_admin(url: str) -> tuple[Caller, config.SignIn]:
    """Save an admin's token for the CLI, unless its user has signed in as someone else since."""
    admin = Caller(accounts.ensure_first_admin())
    former = config.read_sign_in(config.own_server_sign_in_path())
    if accounts.use_token(former.token) == admin.user:
        own = config.SignIn(url, former.token)
    else:
        own = config.SignIn(url, accounts.create_token(admin, "CLI on the server")[1])
    saved = config.read_sign_in(config.sign_in_path())
    if saved.token in ("", former.token) or (saved.url == url and accounts.use_token(saved.token) is None):
        config.write_sign_in(config.sign_in_path(), own)
    config.write_sign_in(config.own_server_sign_in_path(), own)
    return admin, own
