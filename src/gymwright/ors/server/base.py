"""What a server of Gyms does in any protocol: connect them, guard its routes, run, and tear down."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Literal

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from gymwright.authoring.environment import Environment
from gymwright.authoring.gym import as_gym
from gymwright.core.errors import Breakage, GymwrightError, UnknownTask, Unsupported
from gymwright.core.gym import Gym
from gymwright.core.outcome import Invalid
from gymwright.ors.server.access import AccessRules
from gymwright.ors.server.directory import Directory, index_by_name
from gymwright.ors.server.http import Rejected, reply
from gymwright.ors.server.limits import Limits
from gymwright.ors.server.listener import Listener

logger = logging.getLogger(__name__)

Handler = Callable[[Request], Awaitable[Response]]


class GymServer(ABC):
    """The first environment answers requests that name none.

    Args:
        environments: `Environment` classes, or any Gyms.
        return_errors: Anything but "none" sends exceptions' text to clients, in the outcome only.
        api_key: Required of every request but `/health`.
        author_key: Lets its holder play the reference, and read evidence and exceptions' text.
    """

    path = ""
    """What follows the address in the URL that clients use."""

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
            raise GymwrightError(f"{type(self).__name__} takes a list of at least one environment")
        gyms = [as_gym(environment) for environment in environments]
        index_by_name([gym for gym in gyms if hasattr(gym, "info")])  # refuses a clash early, where it can
        self.limits = limits or Limits()
        self._directory = Directory(gyms)
        self._access = AccessRules(api_key, author_key, reveal_exceptions=return_errors != "none")
        self._starting: asyncio.Task[None] | None = None
        self._is_started = False
        self.app = Starlette(
            routes=self._routes(), lifespan=self._lifespan, exception_handlers={HTTPException: _routing_error}
        )

    def run(self, host: str = "127.0.0.1", port: int = 8080) -> None:
        """Serve until interrupted, then tear every session down. Port 0 takes any free port."""
        listener = self.listen(host, port)

        def announce() -> None:
            print(f"Serving {', '.join(self._directory.by_name)} at {listener.url}{self.path}", flush=True)

        if not listener.is_loopback and not self._access.api_key:
            logger.warning(
                "anyone who can reach %s can read tasks and run tools; set an API key", listener.url
            )
        listener.run(on_ready=announce)

    def listen(self, host: str = "127.0.0.1", port: int = 0) -> Listener:
        """Take a port. `with server.listen() as url:` serves from a thread for the length of the block."""
        return Listener(self.app, self._start, host, port)

    @abstractmethod
    def _routes(self) -> Sequence[BaseRoute]: ...

    @abstractmethod
    async def _close_sessions(self) -> None: ...

    def _on_start(self) -> None:  # noqa: B027
        """Called on the server's loop, once the Gyms are connected."""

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
        if not self._is_started:
            self._starting = self._starting or asyncio.create_task(self._connect())
            try:
                await asyncio.shield(self._starting)
            except Exception:
                await self._stop()
                raise

    async def _connect(self) -> None:
        await self._directory.connect()
        self._on_start()
        self._is_started = True

    async def _stop(self) -> None:
        await self._close_sessions()
        await self._directory.close()
        self._starting, self._is_started = None, False

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        await self._start()
        try:
            yield
        finally:
            await self._stop()


async def _routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return reply(
        {"detail": f"{error.detail}: {request.method} {request.url.path}"}, error.status_code, error.headers
    )
