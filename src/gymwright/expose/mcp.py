"""MCP over streamable HTTP, with the official SDK. Each session is one episode, and is stored."""

import asyncio
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from mcp import types
from mcp.server.runner import serve_loop
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, StreamableHTTPServerTransport
from mcp.server.transport_security import RequestBodyLimitMiddleware
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gymwright.authoring.environment import Environment
from gymwright.core.errors import UnknownTask
from gymwright.core.gym import Gym
from gymwright.core.world import Secrets
from gymwright.expose.archive import Archive
from gymwright.expose.choosing import Choice, Chooser, split_of
from gymwright.expose.mcp_session import Session
from gymwright.expose.origins import refuse_other_sites
from gymwright.ors.server.base import GymServer
from gymwright.ors.server.http import Rejected, reply
from gymwright.ors.server.routing import Routes
from gymwright.runs.origin import origin_of
from gymwright.runs.records import Played

logger = logging.getLogger(__name__)


class _Query(BaseModel, extra="forbid"):
    env: str | None = None
    split: str | None = None
    index: int | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**63)


class MCPServer(GymServer):
    """Serves at `/mcp?env=&split=&index=&seed=`, where each part may be left out.

    Args:
        store: The folder that keeps the episodes.
        secrets: For every episode, since an MCP client has no way to send any.
        origin: Says where a Gym came from, so that its run can be regraded by name.
        options: See `GymServer`.
    """

    path = "/mcp"

    def __init__(
        self,
        environments: Sequence[type[Environment] | Gym],
        *,
        store: str | os.PathLike[str] | None = None,
        secrets: Secrets | None = None,
        origin: Callable[[Gym], Played] = origin_of,
        **options: Any,
    ) -> None:
        super().__init__(environments, **options)
        self._secrets, keys = secrets or {}, [self._access.api_key, self._access.author_key]
        self._open_archive = partial(Archive, store, origin, self._secrets, keys)
        self._archive: Archive | None = None
        self._chooser, self._is_stopping = Chooser(), False
        self._transports: dict[str, StreamableHTTPServerTransport] = {}
        self._running: set[asyncio.Task[None]] = set()

    @property
    def live_sessions(self) -> int:
        return len(self._running)

    def _routes(self) -> Routes:
        return {(method, self.path): self._route for method in ("GET", "POST", "DELETE")}

    def _on_start(self) -> None:
        self._archive, self._is_stopping = self._open_archive(), False

    async def _route(self, request: Request) -> Response:
        refuse_other_sites(request, self._access)
        version = request.headers.get("mcp-protocol-version")
        if version and version not in HANDSHAKE_PROTOCOL_VERSIONS:
            # Later versions have no sessions. Told so, a client falls back on one that has.
            versions = {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": version}
            why = "an episode needs a session, which that version of MCP does not have"
            return _error(400, why, types.UNSUPPORTED_PROTOCOL_VERSION, versions)
        if name := request.headers.get(MCP_SESSION_ID_HEADER):
            if name not in self._transports:
                return _error(404, "no such session: it has ended, or has expired")
            return _Handled(self._transports[name], self.limits.max_body_bytes, is_first=False)
        try:
            session = await self._session_for(request)
        except (Rejected, UnknownTask) as error:
            return _error(400, str(error.detail if isinstance(error, Rejected) else error))
        if self._is_draining:
            return _error(503, "this server is shutting down")
        if self.live_sessions >= self.limits.max_sessions:
            return _error(503, f"this server is at its limit of {self.limits.max_sessions:,} live sessions")
        return _Handled(await self._open(session), self.limits.max_body_bytes, is_first=True)

    async def _session_for(self, request: Request) -> Session:
        try:
            asked = _Query.model_validate(dict(request.query_params))
        except ValidationError as error:
            name, known = error.errors()[0]["loc"][0], ", ".join(_Query.model_fields)
            raise Rejected(400, f"{name} in the URL: {error.errors()[0]['msg']}; it takes {known}") from None
        gym = self._directory.chosen_by(request, asked.env)
        split = await split_of(gym, asked.split)
        if asked.index is not None:
            await gym.locate(split, asked.index)
        assert self._archive
        choice = Choice(self._chooser, gym, split, asked.index, asked.seed)
        visible = partial(self._access.visible, request=request)
        return Session(choice, self._secrets, self._archive, visible)

    async def _open(self, session: Session) -> StreamableHTTPServerTransport:
        name, ready = uuid.uuid4().hex, asyncio.Event()
        transport = self._transports[name] = StreamableHTTPServerTransport(
            name, is_json_response_enabled=True, idle_timeout=self.limits.idle_timeout
        )

        async def run() -> None:
            try:
                async with transport.connect() as (reading, writing):
                    ready.set()
                    with transport.idle_scope or nullcontext():
                        await serve_loop(session.server, reading, writing, lifespan_state={}, session_id=name)
            except Exception:
                logger.exception("an MCP session failed")
            finally:
                ready.set()
                del self._transports[name]
                await transport.terminate()
                if episode := await session.end(server_stops=self._is_stopping):
                    self._metrics.count_episode(episode, name)

        self._running.add(running := asyncio.create_task(run()))
        running.add_done_callback(self._running.discard)
        await ready.wait()
        return transport

    async def _close_sessions(self) -> None:
        self._is_stopping = True
        for transport in list(self._transports.values()):
            await transport.terminate()
        await asyncio.gather(*self._running)
        archive, self._archive = self._archive, None
        if archive:
            archive.close()


class _Handled(Response):
    """Leaves the request to the SDK."""

    def __init__(self, transport: StreamableHTTPServerTransport, max_bytes: int, *, is_first: bool) -> None:
        self._transport, self._max_bytes, self._is_first = transport, max_bytes, is_first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.status_code = 400

        async def watched(message: Message) -> None:
            self.status_code = message.get("status", self.status_code)
            await send(message)

        try:
            await RequestBodyLimitMiddleware(self._transport.handle_request, self._max_bytes)(
                scope, receive, watched
            )
        except asyncio.CancelledError:  # the server is stopping, and uvicorn would print it as a crash
            with suppress(RuntimeError):
                await _error(503, "this server is shutting down")(scope, receive, send)
        finally:
            # A first request that was no `initialize` leaves a session that no client knows.
            if self._is_first and self.status_code >= 400:
                await self._transport.terminate()


def _error(status: int, message: str, code: int = types.INVALID_REQUEST, data: object = None) -> Response:
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message, "data": data}}
    return reply(body, status, {"Retry-After": "1"} if status == 503 else None)
