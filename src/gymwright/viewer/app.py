"""The viewer as an ASGI application. It only reads the store."""

import asyncio
import base64
import logging
import os
import shlex
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import parse_qsl

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gymwright.ors.server.hosts import HostGuard
from gymwright.ors.server.listener import Listener, bind
from gymwright.runs.records import Row, StoredRun
from gymwright.runs.store import DEFAULT_FOLDER, NotStored, Store, StoreError, store_folder
from gymwright.viewer.pages import PAGES, Context, PageRequest
from gymwright.viewer.rendering import TEMPLATES
from gymwright.viewer.tokens import tokenizer_of
from gymwright.viewer.transcript import Part, Transcript

logger = logging.getLogger(__name__)

# By their bytes, whatever they claim to be. SVG is a document, so it is not among them.
_IMAGES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF": "image/webp",
}

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Viewer:
    """Serves a run store as web pages: `with Viewer(".gymwright").listen() as url: ...`.

    The store need not exist yet. `hosts` are the names, besides localhost, by which the viewer may be
    reached. `tokenizer` is a folder or a cached model with which to decode token ids, and `GymwrightError` is
    raised if it cannot be used.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        hosts: Iterable[str] = (),
        tokenizer: str | None = None,
    ) -> None:
        if tokenizer:
            tokenizer_of(tokenizer)
        self.folder, self._tokenizer = store_folder(store).absolute(), tokenizer
        self._parts = lru_cache(maxsize=4)(self._read_parts)  # a page asks for its images one by one
        routes = [
            *(Route(path, partial(self._page, page)) for path, page in PAGES.items()),
            Route("/rollouts/{rollout:int}/parts/{part:int}", self._part),
            Route("/rollouts/{rollout:int}/group", self._to_group),
            Route("/version", lambda _: Response(self._version())),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
        ]
        handlers = dict.fromkeys((HTTPException, StoreError, ValidationError, Exception), self._problem)
        self.app = SecurityMiddleware(Starlette(routes=routes, exception_handlers=handlers), hosts)

    def listen(self, host: str = "127.0.0.1", port: int = 0) -> Listener:
        """Bind a port, and return a listener that serves for the length of a `with` block."""

        async def prepare() -> None:
            await asyncio.to_thread(self._version)  # a store that cannot be read is an error now
            for name in TEMPLATES.list_templates():
                TEMPLATES.get_template(name)

        listener = Listener(self.app, prepare, bind(host, port), lifespan="off")
        if not listener.is_loopback:
            logger.warning("anyone who can reach %s can read every rollout, answers included", listener.url)
        return listener

    def _page(self, page: Callable[[PageRequest], Context], request: Request) -> Response:
        # A file's name may hold bytes that are not UTF-8, which only this field can take.
        raw = dict(parse_qsl(request.url.query, errors="surrogateescape"))
        query = {
            key: raw[key] if key == "under" else value for key, value in request.query_params.items() if value
        }
        version = self._version()
        if not version and request.url.path == "/":
            return self._render("runs", {"runs": [], "page": 1, "query": query, "version": version})
        with Store(self.folder, create=False) as store:
            context = page(PageRequest(store, request.path_params, query, self._tokenizer))
        return self._render(
            context.get("template", page.__name__), context | {"query": query, "version": version}
        )

    def _part(self, request: Request) -> Response:
        """Answer with one image of a rollout, or with the whole of a text that its page cuts short."""
        run, row = self._locate(request)
        parts, number = self._parts(run.id, row.id), request.path_params["part"]
        if number >= len(parts):
            raise NotStored(f"that rollout has no part {number}")
        if parts[number].kind != "image":
            return Response(parts[number].text.encode(errors="replace"), media_type="text/plain")
        try:
            data = base64.b64decode(parts[number].text)
        except ValueError:
            data = b""
        if kind := next((kind for start, kind in _IMAGES.items() if data.startswith(start)), None):
            return Response(data, media_type=kind)
        raise HTTPException(415, "That is not a PNG, JPEG, GIF or WebP image.")

    def _to_group(self, request: Request) -> Response:
        run, row = self._locate(request)
        return RedirectResponse(f"/runs/{run.id}/groups/{row.place.group}")

    def _locate(self, request: Request) -> tuple[StoredRun, Row]:
        with Store(self.folder, create=False) as store:
            return store.locate(request.path_params["rollout"])

    def _read_parts(self, run: str, rollout: int) -> list[Part]:
        """Return a rollout's parts. `run` is only a cache key, since a dropped run's ids are used again."""
        with Store(self.folder, create=False) as store:
            return Transcript(store.read(rollout)[1]).parts

    def _version(self) -> str:
        """Return a string that changes when the store does or a run dies, or "" while there is no store."""
        try:
            with Store(self.folder, create=False) as store:
                # Their rewards count too, since a group is scored after it is stored.
                recent = "SELECT id, reward FROM rollouts ORDER BY id DESC LIMIT 4096"
                latest = store.query(f"SELECT max(id), count(reward), total(reward) FROM ({recent})")
                runs = store.query("SELECT max(rowid), count(*), total(length(body)) FROM runs")
                unfinished = store.query(
                    "SELECT id FROM runs WHERE json_valid(body) AND NOT json_extract(body, '$.finished')"
                )
                return str([*latest, *runs, sum(store.is_running(name) for (name,) in unfinished)])
        except NotStored:
            return ""

    def _problem(self, _: Request, error: Exception) -> Response:
        """Answer an exception with an error page."""
        status, why = 404 if isinstance(error, NotStored) else 500, str(error)
        if isinstance(error, HTTPException):
            status = error.status_code
            why = "There is no such page." if status == 404 else error.detail
        elif isinstance(error, ValidationError):
            status, why = 400, f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        elif not isinstance(error, StoreError):  # the server logs its traceback
            why = f"The viewer failed with {type(error).__name__}: {error}"
        return self._render("problem", {"why": why, "version": None}, status)

    def _render(self, template: str, context: Context, status: int = 200) -> Response:
        flag = f" --store {shlex.quote(str(self.folder))}" * (self.folder != Path(DEFAULT_FOLDER).absolute())
        page = TEMPLATES.get_template(f"{template}.html").render(context, folder=self.folder, store_flag=flag)
        return Response(page.encode(errors="replace"), status, media_type="text/html")


class SecurityMiddleware:
    """Adds security headers to every response, and refuses requests from other sites and other users.

    Transcripts are untrusted, and so are the other sites that the reader has open. A store is private, but
    every user of a machine can reach its loopback interface.
    """

    def __init__(self, app: ASGIApp, hosts: Iterable[str]) -> None:
        names = [hosts] if isinstance(hosts, str) else list(hosts)
        self._app, self._guard = app, HostGuard(names)
        self._is_private = set(names) <= {"localhost", "127.0.0.1", "::1"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and (why := self._guard.refusal(HTTPConnection(scope))):
            app = PlainTextResponse(why, 403)
        elif scope["type"] == "http" and self._is_private and _user_of(scope) not in (None, 0, os.geteuid()):
            app = PlainTextResponse("This viewer is another user's. --allow-host opens it to others.", 403)
        await app(scope, receive, with_headers)


def _user_of(scope: Scope) -> int | None:
    """Return the id of the user who opened a loopback connection, or None if the system does not tell."""
    (address, client), (_, server) = scope["client"], scope["server"]
    if address.startswith(("127.", "::1")):
        for table in Path("/proc/net").glob("tcp*"):
            for row in map(str.split, table.read_text().splitlines()):
                if row[1].endswith(f":{client:04X}") and row[2].endswith(f":{server:04X}") and row[9] != "0":
                    return int(row[7])
    return None
