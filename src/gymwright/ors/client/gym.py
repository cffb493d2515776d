"""An ORS environment as a Gym."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gymwright.core.errors import NotConnected, Unsupported
from gymwright.core.gym import Gym, Split
from gymwright.core.messages import JSONObject
from gymwright.core.tools import ListToolsOutput
from gymwright.core.world import EpisodeRequest, GymInfo, World
from gymwright.ors import wire
from gymwright.ors.client.connection import RemoteEndpoint, ServerConnection
from gymwright.ors.client.transport import ErrorReply, Transport
from gymwright.ors.client.world import ExtendedWorld, RemoteWorld

# Other servers list a whole split to answer `/task_range`, so a few tasks are fetched one by one.
_FEW_TASKS = 256
_TASKS_AT_ONCE = 16


class RemoteGym(Gym):
    """A Gym that plays one environment of any ORS server."""

    def __init__(self, endpoint: RemoteEndpoint) -> None:
        self._endpoint = endpoint
        self._connected: ServerConnection | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteGym, (self._endpoint,)

    async def connect(self) -> None:
        if self._connected:
            return
        connection = ServerConnection(self._endpoint)
        try:
            await connection.connect()
        except BaseException:
            await connection.transport.close()
            raise
        name = connection.name or (self._endpoint.deployment or "environment").split("/")[-1].lower()
        plain = GymInfo(name, scores_groups=bool(connection.listing.supports_score_group))
        self.info = connection.extension.info if connection.extension else plain
        self._connected = connection
        if toolset := self._endpoint.toolset:
            if connection.extension and toolset not in self.info.toolsets:
                known = ", ".join(self.info.toolsets) or "none"
                raise Unsupported(f"there is no toolset {toolset!r} for {name}; its server has {known}")
            self.info = replace(self.info, has_task_tools=True)  # a server lists them only in a session

    async def close(self) -> None:
        connection, self._connected = self._connected, None
        if connection:
            await asyncio.gather(*(world.close() for world in list(connection.worlds)))
            await connection.transport.close()

    async def splits(self) -> list[Split]:
        splits = wire.read_listed("splits", await self._connection.discover("GET", "/splits"))
        return [
            Split.named(s) if isinstance(s, str) else Split.model_validate(s, extra="ignore") for s in splits
        ]

    async def num_tasks(self, split: str) -> int:
        return int(await self._ask("/num_tasks", "num_tasks", split))

    async def task(self, split: str, index: int) -> JSONObject:
        return dict(await self._ask("/task", "task", split, index=index))

    async def tasks(self, split: str, start: int | None = None, stop: int | None = None) -> list[JSONObject]:
        bounds = {key: bound for key, bound in (("start", start), ("stop", stop)) if bound is not None}
        route = "/task_range" if bounds else "/tasks"
        if self._connection.extension:
            return list(await self._ask(route, "tasks", split, **bounds))
        if stop is None or not 0 <= stop - (start or 0) <= _FEW_TASKS:
            with suppress(ErrorReply):  # an environment may offer its tasks by index only
                return list(await self._ask(route, "tasks", split, **bounds))
        wanted = range(await self.num_tasks(split))[start:stop]
        tasks: list[JSONObject] = []
        for first in range(0, len(wanted), _TASKS_AT_ONCE):
            tasks += await asyncio.gather(
                *(self.task(split, i) for i in wanted[first : first + _TASKS_AT_ONCE])
            )
        return tasks

    async def tools(self) -> ListToolsOutput:
        return self._connection.listing

    def world(self, request: EpisodeRequest) -> World:
        secrets = self._endpoint.session_secrets(request.secrets)
        request = replace(request, secrets=secrets, toolset=request.toolset or self._endpoint.toolset)
        return (ExtendedWorld if self._connection.extension else RemoteWorld)(self._connection, request)

    async def required_secrets(self) -> list[str]:
        """Return the names of the secrets that a catalog environment needs. Other servers list none."""
        if self._endpoint.platform_url is None:
            return []
        platform = Transport(self._endpoint.platform_url, self._connection.key_headers)
        try:
            path = f"/v1/environments/{self._endpoint.deployment}/required-secrets"
            return list((await platform.request("GET", path))["secrets"])
        finally:
            await platform.close()

    @property
    def _connection(self) -> ServerConnection:
        if self._connected is None:
            raise NotConnected
        return self._connected

    async def _ask(self, route: str, key: str, split: str, **fields: int) -> Any:
        """Return one field from a discovery route. Raises `UnknownTask` for a bad split or index."""
        try:
            return wire.read_listed(
                key, await self._connection.discover("POST", route, {"split": split, **fields})
            )
        except ErrorReply as error:
            if error.status == 400:
                await self.check_split(split)
                if "index" in fields:
                    await self.locate(split, fields["index"])
            raise
