"""The routes of the Open Reward Standard."""

import asyncio
from functools import cached_property

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gymwright.ors.server.base import GymServer, Handler
from gymwright.ors.server.discovery import DiscoveryRoutes
from gymwright.ors.server.episodes import EpisodeRoutes
from gymwright.ors.server.http import reply
from gymwright.ors.server.sessions import Sessions


class Server(GymServer):
    """Serves environments over ORS. `GymServer` explains the arguments."""

    _expiry: asyncio.Task[None] | None = None

    @property
    def live_sessions(self) -> int:
        return len(self._sessions)

    @cached_property
    def _sessions(self) -> Sessions:
        return Sessions(self.limits)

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

    def _on_start(self) -> None:
        self._expiry = asyncio.create_task(self._sessions.expire_forever())

    async def _close_sessions(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        await self._sessions.close()


async def _health(request: Request) -> Response:
    return reply({"status": "ok"})
