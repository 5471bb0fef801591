"""Runs the application under uvicorn, for `pooldeck up` and for `manage.py runserver`."""

import asyncio
import contextlib
import gc
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable

import uvicorn
from django.conf import settings
from django.db import connection
from django.urls import get_resolver

from pooldeck import browser, lifetime
from pooldeck.client import config, trust
from pooldeck.delivery import local_run
from pooldeck.protocol import limits
from pooldeck_server.core.configuration import ROLES, WEB
from pooldeck_server.core.replicas import membership
from pooldeck_server.fleet.pools import actions as pools
from pooldeck_server.fleet.pools.models import Pool
from pooldeck_server.site.process import startup
from pooldeck_server.site.process.listening import Listener
from pooldeck_server.site.process.stack import build_application
from pooldeck_server.team.accounts import actions as accounts
from pooldeck_server.team.accounts.sign_in import sign_in_path
from pooldeck_server.tracking.storage import stores


class _Server(uvicorn.Server):
    def __init__(
        self, uvicorn_config: uvicorn.Config, on_ready: Callable[[], None], on_stop: Callable[[], None]
    ) -> None:
        super().__init__(uvicorn_config)
        self._on_ready, self._on_stop = on_ready, on_stop

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._on_stop)
        await super().shutdown(sockets)


def serve(listener: Listener, *, agent: bool = False, open_browser: bool = False, quiet: bool = False) -> None:
    stores.check_configured()
    membership.this_server.join()
    if WEB not in settings.ROLES:
        # Nobody signs in here, so this server makes neither a token nor a link.
        _run(listener, lambda: print(_running_at(listener.url), flush=True))
        return
    admin, sign_in = startup.sign_in_admin(listener.url)
    with contextlib.ExitStack() as children:
        if agent and settings.ROLES == ROLES:
            pools.ensure_pool(admin, Pool.LOCAL_NAME)
            # The agent starts while the server loads, and its connection waits in the socket's backlog.
            variables = {"POOLDECK_URL": sign_in.url, "POOLDECK_TOKEN": sign_in.token}
            arguments = ["agent", "--pool", Pool.LOCAL_NAME, "--quiet"]
            children.enter_context(lifetime.tied_child("pooldeck", arguments, variables))
        address = settings.PUBLIC_URL or listener.url
        origin = settings.PUBLIC_ORIGIN or listener.url
        # Others may read a log, so a sign-in link is written to one only if the admin has no password.
        is_logged = (
            not (sys.stdout.isatty() or open_browser)
            and admin.user.has_usable_password()
            and settings.SIGN_ON.passwords
        )
        link = "" if quiet or is_logged else origin + sign_in_path(accounts.create_sign_in_link(admin, admin.user))

        def announce() -> None:
            if not quiet:
                print(_banner(address, link, admin.user.username, sign_in), flush=True)
            if link and open_browser:
                browser.open_link(link)

        _run(listener, announce, children.close)


def _run(listener: Listener, announce: Callable[[], None], on_stop: Callable[[], None] = lambda: None) -> None:
    get_resolver().check()  # This loads every view now, not on the first request.
    connection.close()
    # Django spools uploads to the temporary folder, and /tmp is often small or in memory.
    tempfile.tempdir = str(settings.STATE_DIR)

    def on_ready() -> None:
        # Objects loaded so far live for ever, so the garbage collector need not scan them again.
        gc.freeze()
        # A page creates tens of thousands of objects, nearly all of which are freed without the collector.
        gc.set_threshold(10_000)
        # The writer releases the GIL for each row, and by default would wait 5 ms behind a page each time.
        sys.setswitchinterval(0.0001)
        announce()

    if threading.current_thread() is threading.main_thread():
        # uvicorn raises the signal again once it has shut down.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.suppress(KeyboardInterrupt):
        _Server(_uvicorn_config(listener), on_ready, on_stop).run([listener.socket])


def _uvicorn_config(listener: Listener) -> uvicorn.Config:
    certificate, key = listener.tls_files or (None, None)
    return uvicorn.Config(
        build_application(),
        ssl_certfile=certificate,
        ssl_keyfile=key,
        lifespan="on",
        loop="uvloop",
        log_config=None,
        # A sign-in link carries its token in the URL.
        access_log=False,
        server_header=False,
        # Proxies keep idle connections for 60 s, and answer 502 if ours has closed one first.
        timeout_keep_alive=75,
        ws="websockets-sansio",
        # An oversized batch must be able to arrive, so that it gets a final rejection instead of endless retries.
        ws_max_size=2 * limits.BATCH_BYTES,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=3,
    )


def _running_at(address: str) -> str:
    roles = "" if settings.ROLES == ROLES else f" as {' and '.join(settings.ROLES)}"
    return f"Pooldeck is running at {address}{roles}"


def _banner(address: str, link: str, username: str, sign_in: config.SignIn) -> str:
    lines = [_running_at(address), *([f"Sign in as {username} (works once): {link}"] if link else [])]
    if settings.PINNED_CERTIFICATE:
        fingerprint = trust.fingerprint(settings.PINNED_CERTIFICATE)
        lines.append(f"Browsers warn about its certificate, whose SHA-256 fingerprint is {fingerprint}")
    if (current := config.current_sign_in()).url != sign_in.url:
        lines.append(f"Commands here still go to {current.url}; `pooldeck login {sign_in.url}` changes that.")
    if local_run.any_left_behind():
        lines.append("Runs logged on this machine are waiting; `pooldeck sync` delivers them.")
    return "\n".join(
        [*lines, f"Data is in {startup.place_of_data()}. Ctrl-C stops the server; running tasks carry on."]
    )
