"""Reads the task's launch on stdin, and the request and all that follows from the socket that the argument names."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import json
import os
import signal
import socket
import sys

from pooldeck.node.entry import commands, stacks
from pooldeck.node.supervisor import accounts
from pooldeck.node.supervisor.entrance import Inside
from pooldeck.protocol import entries, tunnel
from pooldeck.protocol.entries import Enter
from pooldeck.protocol.records import load, parse_object

START_SECONDS = 120


async def _connect_to_jupyter(channel: tunnel.Channel) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """A browser is opened as soon as the task runs, so its first request waits for Jupyter to start."""
    for _ in range(10 * START_SECONDS):
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return await asyncio.open_unix_connection(entries.NOTEBOOK_SOCKET)
        if channel.closed.is_set():
            break
        await asyncio.sleep(0.1)
    raise ConnectionRefusedError


async def _forward(request: Enter, channel: tunnel.Channel) -> None:
    await channel.read()
    try:
        if request.kind == entries.NOTEBOOK:
            streams = await _connect_to_jupyter(channel)
        else:
            streams = await asyncio.open_connection("localhost", request.port)
    except OSError:
        lack = f"Nothing listens on port {request.port} of its node" if request.port else "Jupyter has not started"
        await channel.close(error=f"{lack} yet.")
        return
    await channel.splice(*streams)


async def main() -> None:
    inside = load(Inside, parse_object(sys.stdin.buffer.read()))
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=int(sys.argv[1])), limit=2**20)
    given = parse_object(await reader.readline())
    request = load(Enter, given)

    async def send(data: bytes) -> None:
        writer.write(data)
        await writer.drain()

    if request.kind == entries.STACKS:
        await send(json.dumps(dataclasses.asdict(stacks.dump(inside, given["py_spy"]))).encode())
        writer.close()
        await writer.wait_closed()
        return
    if request.kind in (entries.EXEC, entries.SHELL):
        own = tunnel.Tunnel(send, commands.Command(inside, request).serve)
    else:
        # The task could put a link to any other socket in place of Jupyter's.
        if inside.launch.account:
            accounts.become(inside.launch.account)
        os.chdir(inside.work_dir)
        own = tunnel.Tunnel(send, functools.partial(_forward, request))
    # The supervisor signals this process along with the task's own.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, reader.feed_eof)
    with contextlib.suppress(OSError, AssertionError):
        while not own.closed.is_set() and (data := await reader.read(tunnel.CHUNK_BYTES)):
            own.feed(data)
    await own.send(tunnel.refusal("The task is ending."))
    own.end("")
    await asyncio.gather(*own.serving)


asyncio.run(main())
