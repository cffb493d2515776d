"""Several ASGI applications in one process, each on a free loopback port."""

import asyncio
import json
import socket

import uvicorn


def free_socket():
    return socket.create_server(("127.0.0.1", 0))


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def serve_all(apps, announcement):
    """`apps` are by socket. The announcement is the one line of JSON that the test waits for."""
    servers = {each: uvicorn.Server(uvicorn.Config(app, log_level="critical")) for each, app in apps.items()}
    serving = asyncio.gather(*(server.serve([each]) for each, server in servers.items()))
    print(json.dumps(announcement), flush=True)
    await serving
