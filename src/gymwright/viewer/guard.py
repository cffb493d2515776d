"""Transcripts are hostile, and so may be the other sites that the reader has open."""

import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Guarded:
    def __init__(self, app: ASGIApp, hosts: Iterable[str]) -> None:
        self._app, self._names = app, {"localhost", *(host.lower() for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and not self._is_ours(Headers(scope=scope).get("host", "")):
            app = PlainTextResponse(
                "This viewer does not go by that name; start it with --allow-host NAME.", 403
            )
        await app(scope, receive, with_headers)

    def _is_ours(self, host: str) -> bool:
        """Another site can point a name of its own at this machine, but cannot make an address its origin."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return "@" not in host and (name in self._names or bool(ipaddress.ip_address(name)))
        except ValueError:
            return False
