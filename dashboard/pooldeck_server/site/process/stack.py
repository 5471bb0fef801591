"""Assembles the ASGI application: pages, API, static files, sockets, and the background threads."""

import contextlib
from pathlib import Path
from typing import Any

from asgiref.sync import sync_to_async
from channels.routing import ProtocolTypeRouter
from django.apps import apps
from django.conf import settings
from servestatic import ServeStaticASGI

from pooldeck_server.compute.entry.proxy import NotebookHosts
from pooldeck_server.core.configuration import WORKER
from pooldeck_server.core.pages import static_files
from pooldeck_server.core.replicas import membership
from pooldeck_server.site.process import maintenance
from pooldeck_server.site.process.body_limit import BodyLimit
from pooldeck_server.site.process.handler import OneThreadHandler
from pooldeck_server.site.process.proxy import BehindProxy, WithPrefix
from pooldeck_server.site.process.roles import RoleCheck
from pooldeck_server.site.process.scheduler import Scheduler
from pooldeck_server.site.sockets.routing import router


def build_application() -> Any:
    # Browsers check the ETag of each file that has no version in its address, so an upgrade leaves none stale.
    pages, versioned = BodyLimit(WithPrefix(OneThreadHandler())), f"/static/{static_files.version()}/"
    http = ServeStaticASGI(pages, max_age=0, autorefresh=settings.DEBUG, immutable_file_test=f"^{versioned}")
    http.add_files(settings.STATICFILES_DIRS[0], prefix=versioned)
    app_folders = [Path(apps.get_app_config(label).path, "static") for label in ("admin", "drf_spectacular_sidecar")]
    for folder in (*app_folders, *settings.STATICFILES_DIRS):
        http.add_files(folder, prefix="/static/")
    routes = ProtocolTypeRouter({"http": http, "websocket": router, "lifespan": _lifespan})
    return BehindProxy(RoleCheck(NotebookHosts(routes)))


async def _lifespan(scope: Any, receive: Any, send: Any) -> None:
    await receive()
    running = contextlib.ExitStack()
    running.callback(membership.this_server.leave)
    if WORKER in settings.ROLES:
        await sync_to_async(_start_worker)(running)
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await sync_to_async(running.close)()
    await send({"type": "lifespan.shutdown.complete"})


def _start_worker(running: contextlib.ExitStack) -> None:
    parts: list[Scheduler | maintenance.Maintenance] = [Scheduler(), maintenance.Maintenance()]
    for part in parts:
        part.start()
        running.callback(part.stop)
