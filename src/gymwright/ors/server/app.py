"""The ASGI application, and running it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Literal

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from gymwright.authoring.environment import Environment
from gymwright.authoring.gym import as_gym
from gymwright.core.errors import Breakage, GymwrightError, UnknownTask, Unsupported
from gymwright.core.gym import Gym
from gymwright.core.outcome import Invalid
from gymwright.ors.server.access import AccessRules
from gymwright.ors.server.directory import Directory, index_by_name
from gymwright.ors.server.discovery import DiscoveryRoutes
from gymwright.ors.server.episodes import EpisodeRoutes
from gymwright.ors.server.http import Rejected, reply
from gymwright.ors.server.limits import Limits
from gymwright.ors.server.listener import Listener
from gymwright.ors.server.sessions import Sessions

logger = logging.getLogger(__name__)

Handler = Callable[[Request], Awaitable[Response]]


class Server:
    """Serves environments over ORS. The first one answers requests that name none.

    Args:
        environments: `Environment` classes, or any Gyms.
        return_errors: Anything but "none" sends exceptions' text to clients, in the outcome only.
        api_key: Required of every request but `/health`.
        author_key: Lets its holder play the reference, and read evidence and exceptions' text.
    """

    def __init__(
        self,
        environments: Sequence[type[Environment] | Gym],
        return_errors: Literal["none", "exception", "stacktrace"] = "none",
        *,
        api_key: str | None = None,
        author_key: str | None = None,
        limits: Limits | None = None,
    ) -> None:
        if not isinstance(environments, Sequence) or not environments:
            raise GymwrightError("Server takes a list of at least one environment")
        gyms = [as_gym(environment) for environment in environments]
        index_by_name([gym for gym in gyms if hasattr(gym, "info")])  # refuses a clash early, where it can
        self.limits = limits or Limits()
        self._directory = Directory(gyms)
        self._sessions = Sessions(self.limits)
        self._access = AccessRules(api_key, author_key, reveal_exceptions=return_errors != "none")
        self._starting: asyncio.Task[None] | None = None
        self._expiry: asyncio.Task[None] | None = None
        self.app = Starlette(
            routes=self._routes(), lifespan=self._lifespan, exception_handlers={HTTPException: _routing_error}
        )

    @property
    def live_sessions(self) -> int:
        return len(self._sessions)

    def run(self, host: str = "127.0.0.1", port: int = 8080) -> None:
        """Serve until interrupted, then tear every session down. Port 0 takes any free port."""
        listener = self.listen(host, port)

        def announce() -> None:
            print(f"Serving {', '.join(self._directory.by_name)} at {listener.url}", flush=True)

        if not listener.is_loopback and not self._access.api_key:
            logger.warning(
                "anyone who can reach %s can read tasks and run tools; set an API key", listener.url
            )
        listener.run(on_ready=announce)

    def listen(self, host: str = "127.0.0.1", port: int = 0) -> Listener:
        """Take a port. `with server.listen() as url:` serves from a thread for the length of the block."""
        return Listener(self.app, self._start, host, port)

    def _routes(self) -> list[Route]:
        discovery = DiscoveryRoutes(self._directory, self._access, self.limits)
        episodes = EpisodeRoutes(self._directory, self._sessions, self._access, self.limits)
        per_environment: dict[str, list[Handler]] = {
            "POST": [
                *(episodes.call, episodes.finish, episodes.say, episodes.score_group, episodes.reference),
                *(discovery.num_tasks, discovery.task, discovery.tasks, discovery.task_range),
            ],
            "GET": [
                episodes.messages,
                episodes.prompt,
                episodes.task_tools,
                discovery.tools,
                discovery.splits,
            ],
        }
        at_root: dict[str, list[Handler]] = {
            "POST": [episodes.create, episodes.ping, episodes.delete, episodes.create_session],
            "GET": [discovery.version, discovery.list_environments],
        }
        routes = [
            Route(f"{prefix}/{handler.__name__}", self._guarded(handler), methods=[method])
            for prefix, table in (("/{env}", per_environment), ("", at_root), ("", per_environment))
            for method, handlers in table.items()
            for handler in handlers
        ]
        delete_session = Route("/delete_session", self._guarded(episodes.delete), methods=["POST"])
        return [*routes, delete_session, Route("/health", _health)]

    def _guarded(self, handler: Handler) -> Handler:
        async def endpoint(request: Request) -> Response:
            try:
                self._access.admit(request)
                await self._start()  # a mounted app gets no lifespan events
                return await handler(request)
            except Rejected as rejected:
                return rejected.response
            except (UnknownTask, Unsupported) as error:
                return reply({"detail": str(error)}, 400)
            except ClientDisconnect:
                return Response(status_code=400)
            except Exception as error:
                logger.exception("%s failed", request.url.path)
                cause = f"{handler.__name__} raised {type(error).__name__}"
                failure = (
                    error.invalid if isinstance(error, Breakage) else Invalid(f"{cause}: {error}", cause)
                )
                return reply(
                    {"detail": failure.cause, "outcome": self._access.visible(failure, request)}, 500
                )

        return endpoint

    async def _start(self) -> None:
        if self._expiry is None:
            self._starting = self._starting or asyncio.create_task(self._directory.connect())
            try:
                await asyncio.shield(self._starting)
            except Exception:
                await self._stop()
                raise
            self._expiry = self._expiry or asyncio.create_task(self._sessions.expire_forever())

    async def _stop(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        await self._sessions.close()
        await self._directory.close()
        self._starting = self._expiry = None

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        await self._start()
        try:
            yield
        finally:
            await self._stop()


async def _health(request: Request) -> Response:
    return reply({"status": "ok"})


async def _routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return reply(
        {"detail": f"{error.detail}: {request.method} {request.url.path}"}, error.status_code, error.headers
    )
