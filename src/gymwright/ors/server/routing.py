"""From a path to its handler in one look-up. A framework's router costs more than a whole tool call."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import Any

from starlette import requests
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from gymwright.ors.server.http import reply

Handler = Callable[[requests.Request], Awaitable[Response]]
Routes = Mapping[tuple[str, str], Handler]
"""By method and path. A path has one part, which `/{env}` may come before."""

ANY_ENVIRONMENT = "/{env}"


class Application:
    def __init__(
        self,
        routes: Routes,
        sockets: Mapping[str, Callable[[WebSocket], Awaitable[None]]],
        lifespan: Callable[[Any], AbstractAsyncContextManager[None]],
        observe: Callable[[str, int, float], None],
    ) -> None:
        self._routes, self._sockets, self._observe = routes, sockets, observe
        self._otherwise = Router(lifespan=lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", "")).removesuffix("/")
        if scope["type"] == "http":
            await self._answer(path, scope, receive, send)
        elif scope["type"] == "websocket" and path in self._sockets:
            await self._sockets[path](WebSocket(scope, receive, send))
        else:
            await self._otherwise(scope, receive, send)

    async def _answer(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        began, method = time.perf_counter(), "GET" if scope["method"] == "HEAD" else scope["method"]
        environment, _, route = path[1:].rpartition("/")
        if environment and "/" not in environment:
            scope["path_params"], pattern = {"env": environment}, f"{ANY_ENVIRONMENT}/{route}"
        else:
            scope["path_params"], pattern = {}, path
        if handler := self._routes.get((method, pattern)):
            response = await handler(_Request(scope, receive))
        else:
            route, response = "other", self._refusal(scope, pattern)
        try:
            await response(scope, receive, send)
        finally:
            self._observe(route, response.status_code, time.perf_counter() - began)

    def _refusal(self, scope: Scope, pattern: str) -> Response:
        asked = f"{scope['method']} {scope['path']}"
        if allowed := [method for method, known in self._routes if known == pattern]:
            return reply({"detail": f"Method Not Allowed: {asked}"}, 405, {"Allow": ", ".join(allowed)})
        return reply({"detail": f"Not Found: {asked}"}, 404)


class _Headers(dict[str, str]):
    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


class _Request(requests.Request):
    @cached_property
    def headers(self) -> Any:
        """Starlette's own searches the whole list for each name."""
        pairs = reversed(self.scope["headers"])  # the first of a name wins
        return _Headers({name.decode("latin-1"): value.decode("latin-1") for name, value in pairs})
