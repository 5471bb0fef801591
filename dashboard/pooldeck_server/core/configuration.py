"""Reads and validates the server's environment variables. Error messages never include a password."""

import importlib.util
import os
import re
import secrets
from email.utils import parseaddr
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pooldeck.client import config
from pooldeck.errors import PooldeckError

WEB, INGEST, WORKER = ROLES = ("web", "ingest", "worker")
SECRET_KEY_CHARS = 50
POSTGRES_CONNECTIONS = 30
# A URL prefix may not start with one of these, or we could not tell whether a proxy had already stripped it.
_RESERVED_PREFIXES = (
    *("admin", "api", "cards", "compute", "environments", "files", "flows", "healthz", "metaflow", "metrics"),
    *("runs", "settings", "sign-in", "sign-out", "static", "ws", "mlflow", "models", "shared", "wandb"),
)


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise PooldeckError(f'{purpose} needs the `{extra}` extra. In the checkout, run `pip install ".[{extra}]"`.')


def number(name: str, default: float, lowest: float) -> float:
    given = text(name) or str(default)
    if not given.replace(".", "", 1).isdecimal() or not lowest <= float(given) <= 10**5:
        raise PooldeckError(f"{name}={given} is not a number from {lowest:g} to 100,000. Correct or unset it.")
    return float(given)


def bucket(name: str) -> str:
    given = text(name)
    scheme, _, path = given.partition("://")
    if given and not (scheme.lower() == "s3" and path.strip("/")):
        raise PooldeckError(f"{name}={given} is not like s3://BUCKET/FOLDER. Correct it, or unset it to use the disk.")
    return given and f"s3://{path.strip('/')}"


def public_url(name: str) -> str:
    url = text(name) and config.clean_url(text(name))
    if (first := urlsplit(url).path.strip("/").partition("/")[0]) in _RESERVED_PREFIXES:
        raise PooldeckError(f"The path of {name} cannot start with /{first}, which Pooldeck uses. Choose another.")
    return url


def domain(name: str) -> str:
    given = text(name).lower().removeprefix("*").strip(".")
    if not re.fullmatch(r"([a-z0-9-]+(\.[a-z0-9-]+)*)?", given):
        raise PooldeckError(f"{name} is a domain without a scheme or port, such as notebooks.example.com.")
    return given


def secret_key(name: str, path: Path) -> str:
    if given := text(name):
        if len(given) < SECRET_KEY_CHARS:
            raise PooldeckError(f"{name} is shorter than {SECRET_KEY_CHARS} characters. Use `openssl rand -hex 32`.")
        return given
    if not path.exists() or not path.stat().st_size:
        path.write_text(secrets.token_urlsafe(SECRET_KEY_CHARS))
    return path.read_text()


def sqlite(path: Path) -> dict[str, Any]:
    return {
        "ENGINE": "pooldeck_server.core.sqlite",
        "NAME": path,
        "OPTIONS": {
            "init_command": (
                # An acknowledged batch is deleted from its spool, so a commit must survive a power cut.
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA journal_size_limit=8388608; "
                # By default each savepoint spills to a file, and some builds overwrite all deleted data.
                "PRAGMA temp_store=MEMORY; PRAGMA secure_delete=FAST"
            ),
            # A transaction that starts as a reader fails instead of waiting for the write lock.
            "transaction_mode": "IMMEDIATE",
            "timeout": 20,
        },
    }


def postgres(name: str) -> dict[str, Any] | None:
    if not text(name):
        return None
    require_extra("psycopg_pool", "postgres", name)
    from psycopg import ProgrammingError, conninfo

    from pooldeck_server.core.postgres import SESSION_OPTIONS, Connection, Cursor

    try:
        options: dict[str, Any] = conninfo.conninfo_to_dict(text(name))
    except ProgrammingError:
        options = {}
    if not options.get("dbname"):
        raise PooldeckError(f"{name} is not like postgresql://USER:PASSWORD@HOST/DATABASE. Correct or unset it.")
    options["options"] = f"{SESSION_OPTIONS} {options.get('options') or text('PGOPTIONS')}".strip()
    timeouts = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 3, "tcp_user_timeout": 20_000}
    # A short `reconnect_timeout` keeps the pool's backoff from outlasting an outage.
    pool = {"min_size": 4, "max_size": POSTGRES_CONNECTIONS, "timeout": 10, "reconnect_timeout": 2}
    hooks = {"pool": {**pool, "connection_class": Connection}, "cursor_factory": Cursor}
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": options.pop("dbname"),
        "OPTIONS": {"application_name": "pooldeck", **timeouts, **options, **hooks},
        "CONN_HEALTH_CHECKS": True,
        "DISABLE_SERVER_SIDE_CURSORS": True,
    }


def redis_url(name: str) -> str:
    if not text(name):
        return ""
    require_extra("redis", "redis", name)
    from redis.connection import parse_url

    try:
        parse_url(text(name))
    except ValueError:
        raise PooldeckError(f"{name} is not like redis://:PASSWORD@HOST:6379. Correct or unset it.") from None
    return text(name)


def roles(name: str) -> tuple[str, ...]:
    given = set(text(name).lower().replace(",", " ").split()) or set(ROLES)
    if unknown := sorted(given - set(ROLES)):
        raise PooldeckError(f"{unknown[0]!r} is not a role. Give --roles or {name} some of {', '.join(ROLES)}.")
    if given != set(ROLES) and not (text("POOLDECK_DATABASE_URL") and text("POOLDECK_REDIS_URL")):
        raise PooldeckError(
            "Servers with separate roles need PostgreSQL and Redis. Set POOLDECK_DATABASE_URL and POOLDECK_REDIS_URL, "
            f"or leave out --roles and {name} to run all roles in one process."
        )
    return tuple(role for role in ROLES if role in given)


def currency(name: str) -> str:
    if not re.fullmatch("[A-Z]{3}", code := text(name).upper() or "USD"):
        raise PooldeckError(f"{name}={text(name)} is not a code of three letters, such as EUR. Correct or unset it.")
    return code


def smtp(name: str) -> dict[str, Any]:
    """Return the arguments for Django's SMTP back end. TLS is always on when there is a login."""
    if not text(name):
        return {}
    try:
        url = urlsplit(text(name))
        is_tls, has_login = url.scheme == "smtps", bool(url.username)
        port = url.port or (465 if is_tls else 587 if has_login else 25)
    except ValueError:
        url = urlsplit("")
    if url.scheme not in ("smtp", "smtps") or not url.hostname or url.path.strip("/") or url.query or url.fragment:
        raise PooldeckError(
            f"{name} is not like smtp://USER:PASSWORD@HOST:587, with the password percent-encoded. Correct or unset it."
        )
    login = {"username": unquote(url.username or ""), "password": unquote(url.password or "")}
    return {"host": url.hostname, "port": port, **login, "use_ssl": is_tls, "use_tls": has_login and not is_tls}


def mail_sender(name: str, is_needed: bool) -> str:
    if (is_needed or text(name)) and not re.fullmatch(r"[^@\s]+@[^@\s]+", parseaddr(text(name))[1]):
        raise PooldeckError(f"Set {name} to the address that alerts come from, such as pooldeck@example.com.")
    return text(name)
