"""HTTP connections, with limits on a request that is still arriving. They apply before a key is checked."""

import asyncio
import logging
import socket
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from gymwright.ors import wire
from gymwright.ors.server.http import Limits

MAX_ACCEPTED = 64

_quiet = logging.Logger("uvicorn", logging.CRITICAL)  # or a sandbox's bad requests would fill our log
_MAX_PIPELINED = 64
_CROWDED_SHARE = 1 / 20
"""The share of `request_timeout` that is left to the oldest requests, when too many are unfinished."""


class Connections:
    """Makes one server's connections, and closes those that take too long to send a request.

    Time passes only in `tick`, so a client is never blamed for a stall of the server's own loop.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self.now = limits, 0.0
        self.unfinished: dict[_Connection, float] = {}
        """Since when each has been sending its request, with the oldest first."""

    def __call__(self, **options: Any) -> asyncio.Protocol:
        return _Connection(self, **options)

    def tick(self, seconds: float) -> None:
        """Let some time pass, and refuse the requests that are then overdue."""
        self.now += seconds
        timeout, most = self.limits.request_timeout, self.limits.max_unfinished
        while self.unfinished:
            oldest, since = next(iter(self.unfinished.items()))
            if self.now - since > timeout:
                oldest.refuse(408, f"the request did not arrive within this server's limit of {timeout:g} s")
            elif len(self.unfinished) > most and self.now - since > timeout * _CROWDED_SHARE:
                oldest.refuse(503, f"this server is at its limit of {most:,} unfinished requests")
            else:
                return


class AcceptedConnections:
    """Serves an application on connections that were accepted elsewhere, such as in a sandbox."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._connections, self._state = Connections(limits), ServerState()
        # A client may take any time between two requests, and would race with a close of ours.
        self._config = uvicorn.Config(
            app, ws="none", log_config=None, access_log=False, proxy_headers=False, timeout_keep_alive=86_400
        )
        self._accepting: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    def accept(self, connection: socket.socket) -> None:
        """Serve a connection, or close it if there are too many."""
        if self._is_closed or len(self._state.connections) + len(self._accepting) >= MAX_ACCEPTED:
            connection.close()
            return
        task = asyncio.create_task(
            asyncio.get_running_loop().connect_accepted_socket(self._protocol, connection)
        )
        self._accepting.add(task)
        task.add_done_callback(self._accepting.discard)

    async def aclose(self) -> None:
        """Close every connection, and cancel the requests that are under way."""
        self._is_closed = True
        await asyncio.gather(*self._accepting, return_exceptions=True)
        for connection in list(self._state.connections):
            connection.transport.abort()
        for task in (tasks := list(self._state.tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _protocol(self) -> asyncio.Protocol:
        protocol = _Connection(self._connections, config=self._config, server_state=self._state, app_state={})
        protocol.logger, protocol.access_log = _quiet, False
        return protocol


class _Connection(HttpToolsProtocol):
    """Uvicorn's connection, which by itself would buffer a header of any size, and wait for ever."""

    def __init__(self, connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self._all, self._is_finished = connections, False
        self._room = self._max_header_bytes = connections.limits.max_header_bytes
        """How many more bytes may come before some of a body does. So it limits trailers too."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.unfinished[self] = self._all.now

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.unfinished.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data:
            piece, data = data[: self._room], data[self._room :]
            self._room, self._is_finished = self._room - len(piece), False
            super().data_received(piece)
            if not self._room:
                limit = self._max_header_bytes
                self.refuse(431, f"the header is larger than this server's limit of {limit:,} bytes")
            elif len(self.pipeline) > _MAX_PIPELINED:
                self.refuse(429, f"more than {_MAX_PIPELINED} requests are waiting on this connection")
            elif not self._is_finished:
                self._all.unfinished.setdefault(self, self._all.now)
            if data and (self.transport.is_closing() or self.transport.get_protocol() is not self):
                return

    def on_body(self, body: bytes) -> None:
        self._room = self._max_header_bytes
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._room = self._max_header_bytes
        self._all.unfinished.pop(self, None)
        # Uvicorn sets no keep-alive timer if the answer went out before the request's end, so ours runs on.
        self._is_finished = not (self.cycle and self.cycle.response_complete)
        super().on_message_complete()

    def handle_websocket_upgrade(self) -> None:
        self._is_finished = True  # from here on the session's idle timeout applies
        super().handle_websocket_upgrade()

    def refuse(self, status: int, detail: str) -> None:
        """Answer with an error, unless another answer is half sent, and close the connection."""
        self._all.unfinished.pop(self, None)
        is_answering = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if is_answering or self.transport.is_closing() or self.transport.get_write_buffer_size():
            self.transport.abort()  # `close` would wait for a client that does not read
            return
        body = wire.encode({"detail": detail})
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)
        self.transport.close()
