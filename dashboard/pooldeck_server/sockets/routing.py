from channels.routing import URLRouter
from django.urls import path, re_path

from pooldeck.protocol.messages import SOCKET_PATH
from pooldeck_server.sockets.agent import AgentConsumer
from pooldeck_server.sockets.base import Consumer
from pooldeck_server.sockets.viewer import ViewerConsumer


class NoSuchSocket(Consumer):
    async def connect(self) -> None:
        await self.close()


router = URLRouter(
    [
        path(SOCKET_PATH, AgentConsumer.as_asgi()),
        path("ws/live/", ViewerConsumer.as_asgi()),
        re_path("", NoSuchSocket.as_asgi()),
    ]
)
