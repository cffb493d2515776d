"""The Gyms that a server holds, and the routes that describe them without a session."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.logs import WarnOnce
from gymwright.core.tools import ListToolsOutput, with_say
from gymwright.ors import wire
from gymwright.ors.server.http import AccessRules, HTTPError, Limits, Routes, read_body, reply, routes_by_name
from gymwright.version import __version__


class ToolListing(NamedTuple):
    """The tools that all tasks of a Gym have, and a checksum by which a client can cache them."""

    shared: ListToolsOutput
    tag: str


class GymDirectory:
    """The Gyms that a server holds, by name."""

    def __init__(self, gyms: Sequence[Gym]) -> None:
        self._gyms = list(gyms)
        self.by_name: dict[str, Gym] = {}
        self._listings: dict[Gym, ToolListing] = {}
        self._warn = WarnOnce(logging.getLogger(__name__))

    async def connect(self) -> None:
        """Connect every Gym. Raises `GymwrightError` if their names cannot be served."""
        for gym in self._gyms:
            await gym.connect()
        self.by_name = index_by_name(self._gyms)

    async def listing(self, gym: Gym) -> ToolListing:
        """Return the cached listing of a Gym's shared tools."""
        if gym not in self._listings:
            tools = await gym.tools()
            self._listings[gym] = ToolListing(tools, f"{zlib.crc32(wire.encode(tools)):08x}")
        return self._listings[gym]

    async def close(self) -> None:
        """Close every Gym."""
        for gym in self._gyms:
            await gym.close()

    def named_by(self, request: HTTPConnection, name: str | None = None) -> Gym | None:
        """Return the Gym that `name`, the path or `X-Deployment` names, or None if they name none.

        Raises `HTTPError` with 404 if `name` or the path names a Gym that is not served.
        """
        name = request.path_params.get("env") if name is None else name
        if name is None:
            return self._by_deployment(request.headers.get(wire.DEPLOYMENT_HEADER, ""))
        if name.lower() not in self.by_name:
            raise HTTPError(404, f"no environment {name!r} here; there is {', '.join(self.by_name)}")
        return self.by_name[name.lower()]

    def chosen_by(self, request: HTTPConnection, name: str | None = None) -> Gym:
        """Like `named_by`, but return the first Gym if the request names none."""
        return self.named_by(request, name) or self._gyms[0]

    def _by_deployment(self, deployment: str) -> Gym | None:
        """Return the Gym that an `X-Deployment` header names, if any.

        Other servers ignore this header, but it is the only place where TRL's own spec puts `env_name`.
        """
        gym = self.by_name.get(deployment.split("/")[-1].lower())
        if deployment and gym is None and len(self._gyms) > 1:
            self._warn("a client asked for %r, which is not served here, and got the first", deployment)
        return gym


def index_by_name(gyms: Sequence[Gym]) -> dict[str, Gym]:
    """Return the Gyms by lower-case name. Raises `GymwrightError` if names clash or cannot be in a URL."""
    by_name: dict[str, Gym] = {}
    for gym in gyms:
        name = gym.info.name.lower()
        if name in by_name:
            raise GymwrightError(f"two environments are called {name!r}; give one another name()")
        if not name or "/" in name:
            raise GymwrightError(f"{name!r} cannot be part of a URL; give the environment another name()")
        by_name[name] = gym
    return by_name


@dataclass(frozen=True)
class DiscoveryRoutes:
    """The routes that list environments, tools and tasks. The ORS and OpenEnv servers share them."""

    directory: GymDirectory
    access: AccessRules
    limits: Limits
    protocol: str = "ors"

    def routes(self, prefixes: Sequence[str]) -> Routes:
        """Return `/list_environments`, and each route about one environment under each of the prefixes."""
        return {
            **routes_by_name("GET", [""], self.list_environments),
            **routes_by_name("GET", prefixes, self.tools, self.splits),
            **routes_by_name("POST", prefixes, self.num_tasks, self.task, self.tasks, self.task_range),
        }

    async def version(self, request: Request) -> Response:
        """Answer with gymwright's version."""
        return reply({"version": __version__, "build_sha": None})

    async def list_environments(self, request: Request) -> Response:
        """Answer with the names of the environments."""
        return reply(list(self.directory.by_name))

    async def tools(self, request: Request) -> Response:
        """Answer with the shared tools, and with the field that announces our extensions."""
        gym = self.directory.chosen_by(request)
        listing = await self.directory.listing(gym)
        extension = wire.Extension(
            protocol=self.protocol,
            info=replace(gym.info, has_reference=gym.info.has_reference and self.access.is_author(request)),
            max_body_bytes=self.limits.max_body_bytes,
            idle_timeout=self.limits.idle_timeout,
            takes_timeout=True,
            tools_tag=listing.tag,
        )
        tools = with_say(listing.shared.tools) if gym.info.offers_say else listing.shared.tools
        return reply({**dict(listing.shared), "tools": tools, wire.EXTENSION_KEY: extension})

    async def splits(self, request: Request) -> Response:
        """Answer with the environment's splits."""
        return reply(await self.directory.chosen_by(request).splits())

    async def num_tasks(self, request: Request) -> Response:
        """Answer with the size of a split."""
        gym = self.directory.chosen_by(request)
        body = await read_body(request, wire.SplitBody, self.limits)
        return reply({"num_tasks": await gym.num_tasks(body.split)})

    async def task(self, request: Request) -> Response:
        """Answer with one task."""
        gym = self.directory.chosen_by(request)
        body = await read_body(request, wire.TaskBody, self.limits)
        return reply({"task": await gym.task(body.split, body.index), "env_name": gym.info.name.lower()})

    async def tasks(self, request: Request) -> Response:
        """Answer with all the tasks of a split."""
        gym = self.directory.chosen_by(request)
        body = await read_body(request, wire.SplitBody, self.limits)
        return reply({"tasks": await gym.tasks(body.split), "env_name": gym.info.name.lower()})

    async def task_range(self, request: Request) -> Response:
        """Answer with a slice of a split."""
        gym = self.directory.chosen_by(request)
        body = await read_body(request, wire.TaskRangeBody, self.limits)
        tasks = await gym.tasks(body.split, body.start, body.stop)
        return reply({"tasks": tasks, "env_name": gym.info.name.lower()})
