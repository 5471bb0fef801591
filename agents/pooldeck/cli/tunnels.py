"""Opens an entry into a running task, and joins it to this machine's terminal or to a local port."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from pooldeck.cli.common import notify
from pooldeck.client.api import Api, ApiError, run_path
from pooldeck.errors import PooldeckError
from pooldeck.protocol import entries, tunnel
from pooldeck.protocol.tunnel import Channel, Tunnel, TunnelClosed

# As with ssh, this code means that the connection failed and not the command.
NO_OUTCOME = 255
_LOST = "The connection to the server was lost."


@contextlib.asynccontextmanager
async def opened(api: Api, run: str, request: dict[str, Any]) -> AsyncIterator[Tunnel]:
    entry = await asyncio.to_thread(api.post, f"{run_path(run)}entries/", **request)
    try:
        server = await connect(**api.socket_options(f"{entries.SOCKET_PATH}{entry['id']}/"))
        await server.recv()
    except (OSError, WebSocketException) as error:
        reason = error.rcvd.reason if isinstance(error, ConnectionClosed) and error.rcvd else ""
        raise TunnelClosed(reason or f"No websocket to {api.url} ({error}). A proxy must pass them on.") from None

    async def send(data: bytes) -> None:
        with contextlib.suppress(ConnectionClosed):
            await server.send(data)

    async def receive() -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                own.feed(await server.recv(decode=False))
        own.end(server.close_reason or _LOST)

    own = Tunnel(send)
    receiving = asyncio.create_task(receive())
    try:
        yield own
    finally:
        receiving.cancel()
        await server.close()


@contextlib.contextmanager
def _raw_terminal(on_resize: Callable[[], object]) -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(0)
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, on_resize)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _size() -> list[int]:
    columns, rows = os.get_terminal_size(0)
    return [rows, columns]


def _send_input(channel: Channel, loop: asyncio.AbstractEventLoop) -> None:
    """Read on a thread, since stdin may be a file, which an event loop cannot wait for."""
    with contextlib.suppress(BaseException):
        with contextlib.suppress(OSError):
            while data := os.read(0, tunnel.CHUNK_BYTES):
                asyncio.run_coroutine_threadsafe(channel.write(data), loop).result()
        asyncio.run_coroutine_threadsafe(channel.signal(tunnel.EOF), loop).result()


async def run_command(api: Api, run: str, request: dict[str, Any]) -> int:
    """Join the command to this process's input and output, and return its exit code."""
    loop, is_raw = asyncio.get_running_loop(), bool(request["terminal"])
    async with opened(api, run, request) as own:
        channel = await own.open(size=_size() if is_raw else None)
        resize = lambda: asyncio.ensure_future(channel.signal(tunnel.RESIZE, _size()))  # noqa: E731
        with _raw_terminal(resize) if is_raw else contextlib.nullcontext():
            threading.Thread(target=_send_input, args=(channel, loop), daemon=True).start()
            while (received := await channel.read())[0] != tunnel.CLOSE:
                try:
                    # A pager that has stopped reading must not keep the connection from being served.
                    await asyncio.to_thread(_write, 2 if received[0] == tunnel.STDERR else 1, received[1])
                except BrokenPipeError:
                    return 128 + signal.SIGPIPE
    if error := channel.outcome.get("error"):
        notify(str(error))
    return int(channel.outcome.get("code", NO_OUTCOME))


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise PooldeckError(
            f"Cannot listen on port {port} here ({os.strerror(error.errno or 0)}). Use --local-port."
        ) from None


async def forward(
    api: Api, run: str, request: dict[str, Any], listener: socket.socket, announce: Callable[[], None]
) -> None:
    """Pass each local connection on until the task ends. If the server or the agent restarts, connect again."""
    current: list[Tunnel] = []
    said: set[str] = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(TunnelClosed, asyncio.CancelledError):
            channel = await current[0].open()
            await channel.splice(reader, writer)
            if (error := channel.outcome.get("error")) and error not in said:
                said.add(error)
                notify(str(error))

    while True:
        try:
            async with opened(api, run, request) as own:
                is_first, current[:] = not current, [own]
                if is_first:
                    await asyncio.start_server(serve, sock=listener)
                    announce()
                await own.closed.wait()
        except PooldeckError as error:
            if not current or (isinstance(error, ApiError) and error.code != "node_offline"):
                raise
        await asyncio.sleep(1)
