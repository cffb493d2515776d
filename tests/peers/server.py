"""A peer's own server on a free port. Prints its URL."""

import os
import socket
import sys

import uvicorn

os.environ["PEER_LIBRARY"], os.environ["PEER_EVENTS"] = sys.argv[1:]

from environments import ENVIRONMENTS, library  # noqa: E402 (it reads the variables)

listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
app = library.Server(ENVIRONMENTS).app
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
os.dup2(
    os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
)  # nobody reads on, and its logs would fill the pipe
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
