"""The routes of the Open Reward Standard."""

import asyncio
from functools import cached_property

from gymwright.ors.server.base import GymServer
from gymwright.ors.server.discovery import DiscoveryRoutes
from gymwright.ors.server.episodes import EpisodeRoutes
from gymwright.ors.server.routing import ANY_ENVIRONMENT, Handler, Routes
from gymwright.ors.server.sessions import Sessions


class Server(GymServer):
    """Serves environments over ORS. `GymServer` explains the arguments."""

    _expiry: asyncio.Task[None] | None = None

    @property
    def live_sessions(self) -> int:
        return len(self._sessions)

    @cached_property
    def _sessions(self) -> Sessions:
        return Sessions(self.limits, self._metrics.count_episode, lambda: self._is_draining)

    def _routes(self) -> Routes:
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
        tables = ((ANY_ENVIRONMENT, per_environment), ("", per_environment), ("", at_root))
        return {("POST", "/delete_session"): episodes.delete} | {
            (method, f"{prefix}/{handler.__name__}"): handler
            for prefix, table in tables
            for method, handlers in table.items()
            for handler in handlers
        }

    def _on_start(self) -> None:
        self._expiry = asyncio.create_task(self._sessions.expire_forever())

    async def _close_sessions(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        await self._sessions.close()
