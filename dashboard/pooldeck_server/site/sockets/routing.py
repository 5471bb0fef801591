from channels.routing import URLRouter
from django.urls import path, re_path

from pooldeck.protocol import entries
from pooldeck.protocol.messages import SOCKET_PATH
from pooldeck_server.compute.agents.consumer import AgentConsumer
from pooldeck_server.compute.entry.consumer import EntryConsumer
from pooldeck_server.core.sockets.base import Consumer
from pooldeck_server.site.sockets.viewer import ViewerConsumer


class NoSuchSocket(Consumer):
    async def connect(self) -> None:
        await self.close()


router = URLRouter(
    [
        path(SOCKET_PATH, AgentConsumer.as_asgi()),
        path("ws/live/", ViewerConsumer.as_asgi()),
        path(f"{entries.SOCKET_PATH}<uuid:id>/", EntryConsumer.as_asgi()),
        re_path("", NoSuchSocket.as_asgi()),
    ]
)
