"""The peer's server on uvloop and httptools, with quiet logs. Given no environment, a bare ASGI reply."""

import socket
import sys
from typing import Any

import uvicorn

from benchmarks.speed import environments


async def bare(scope: Any, receive: Any, send: Any) -> None:
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"10")]})
    await send({"type": "http.response.body", "body": b"event: end"})


if __name__ == "__main__":
    library: Any = vars(environments)["library"]
    app = library.Server([getattr(environments, sys.argv[1])]).app if sys.argv[1] else bare
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="critical", access_log=False)
    uvicorn.Server(config).run([listener])
