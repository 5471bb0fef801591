"""What a server does before it answers: migrate, and make sure that someone can get in."""

from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from pooldeck.client import config
from pooldeck.errors import PooldeckError
from pooldeck_server.accounts import actions as accounts
from pooldeck_server.accounts.caller import Caller


def migrate() -> None:
    executor = MigrationExecutor(connection)
    loader = executor.loader
    assert loader.applied_migrations is not None and loader.disk_migrations is not None
    if loader.applied_migrations.keys() - loader.disk_migrations.keys():
        raise PooldeckError(
            f"The data in {config.home()} is from a newer Pooldeck, or an unreleased one. "
            "Upgrade this one, or set POOLDECK_HOME elsewhere."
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
