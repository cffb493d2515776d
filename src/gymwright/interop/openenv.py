"""An OpenEnv server as a Gym."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any
from urllib.parse import quote

from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Split
from gymwright.core.messages import JSONObject
from gymwright.core.tools import SAY, ListToolsOutput, ToolSpec
from gymwright.core.world import EpisodeRequest, TaskRef, World
from gymwright.interop.gym import seed_of
from gymwright.interop.openenv_worlds import (
    LIST_TOOLS,
    ActionWorld,
    ErrorMessage,
    GymwrightWorld,
    SocketOpener,
    ToolWorld,
    runs_on_fastmcp,
    step_tool,
    tools_in,
)
from gymwright.interop.served import ServedGym
from gymwright.ors import wire


class OpenEnvGym(ServedGym):
    """A Gym that plays an OpenEnv server, whether that has one kind of action or MCP tools, or is ours."""

    async def _discover(self) -> None:
        if not (schema := await self._optional("/schema")):
            raise self._wrong_server()
        about = await self._optional("/metadata") or {}
        self._name = self._choose(await self._optional("/list_environments") or [])
        self._opener, self._arguments = SocketOpener(self.transport), self.target.own_settings
        await self._find_tasks()
        listing = self._name and await self._optional(self._path("/tools"))
        self._gymwright_listing = None
        if listing:  # only a server of ours has that route
            self._gymwright_listing = shared = ListToolsOutput.model_validate(listing, extra="ignore")
            shared.tools = [tool for tool in shared.tools if tool != SAY]  # a text turn needs no tool here
            info = wire.Extension.model_validate(listing[wire.EXTENSION_KEY]).info
            self._describe(**asdict(replace(info, has_reference=False, scores_groups=False)))
            return
        self._on_fastmcp: set[str] = set()
        self._step_tool = step_tool(schema["action"])
        self.shared_tools = [self._step_tool] if self._step_tool else await self._list_tools()
        name, description = about.get("name") or "", about.get("description") or ""
        self._about = "" if description == f"{name} environment" else description  # OpenEnv's default
        self._describe(name.removesuffix("Environment") or self._name or "")

    def world(self, request: EpisodeRequest) -> World:
        reset = partial(self._reset_arguments, request)
        if self._gymwright_listing:
            return GymwrightWorld(self._opener, reset, request, self._name)
        shown = self.settings.show_errors
        if self._step_tool:
            return ActionWorld(self._opener, reset, self._about, self._step_tool, show_errors=shown)
        return ToolWorld(self._opener, reset, self._about, self._on_fastmcp, show_errors=shown)

    async def tools(self) -> ListToolsOutput:
        return self._gymwright_listing or await super().tools()

    async def splits(self) -> list[Split]:
        return self._server_splits or await super().splits()

    async def num_tasks(self, split: str) -> int:
        if not self._server_splits:
            return await super().num_tasks(split)
        await self.check_split(split)
        if split not in self._counts:
            reply = await self.transport.request("POST", self._path("/num_tasks"), {"split": split})
            count = reply["num_tasks"]
            self._counts[split] = min(count, self.settings.tasks or count)
        return self._counts[split]

    async def task(self, split: str, index: int) -> JSONObject:
        if not self._server_splits:
            return await super().task(split, index)
        place = {"split": split, "index": await self.locate(split, index)}
        return _as_object((await self.transport.request("POST", self._path("/task"), place))["task"])

    async def tasks(self, split: str, start: int | None = None, stop: int | None = None) -> list[JSONObject]:
        wanted = range(await self.num_tasks(split))[start:stop]
        bounds = {"split": split, "start": wanted.start, "stop": wanted.stop}
        if (
            self._server_splits
            and wanted
            and (found := await self._optional(self._path("/task_range"), bounds))
        ):
            return list(map(_as_object, found["tasks"]))
        return await super().tasks(split, start, stop)

    def _choose(self, names: list[str]) -> str | None:
        """Return the server's name for the chosen environment, which is its first by default."""
        if not (wanted := self.target.env_name):
            return names[0] if names else None
        if found := [name for name in names if name.lower() == wanted.lower()]:
            return found[0]
        raise GymwrightError(
            f"{self.target.address} has no environment {wanted!r}; it has {', '.join(names)}"
        )

    def _path(self, route: str) -> str:
        return f"/{quote(self._name or '', safe='')}{route}"

    async def _find_tasks(self) -> None:
        """Use the server's own tasks, unless it has none or a data file gives each reset's arguments."""
        asks = self._name and not (self.settings.data or self.settings.test_data)
        splits = await self._optional(self._path("/splits")) if asks else None
        self._server_splits = [
            Split.named(each if isinstance(each, str) else each["name"]) for each in splits or ()
        ]
        self._counts: dict[str, int] = {}
        if not self._server_splits:
            await self._read_rows_or_seeds(lambda row: True)

    async def _list_tools(self) -> list[ToolSpec]:
        """Open a session just to list the MCP tools and see which FastMCP runs, and return them."""
        try:
            socket, listing = await self._opener.open("step", LIST_TOOLS)
        except ErrorMessage as error:
            if error.code != "EXECUTION_ERROR":
                raise
            return []  # it has tools only once it has a task
        try:
            tools = tools_in(listing)
            self._on_fastmcp = {tool.name for tool in tools if await runs_on_fastmcp(socket, tool)}
        finally:
            await socket.close()
        return tools

    async def _reset_arguments(self, request: EpisodeRequest) -> JSONObject:
        """Return the arguments of the reset that starts this request's task."""
        asked: dict[str, Any]
        if not self._server_splits:
            asked = dict(await self.task_of(request))
        elif isinstance(request.task, TaskRef):
            asked = {"split": request.task.split, "index": await self.locate(*request.task)}
        else:
            asked = {"task_spec": request.task}
        seed = seed_of(asked, request)
        asked.pop("default_seed", None)
        return {**({} if seed is None else {"seed": seed}), **self._arguments, **asked}

    def _wrong_server(self) -> GymwrightError:
        return GymwrightError(f"{self.target.address} does not answer like an OpenEnv server")


def _as_object(task: Any) -> JSONObject:
    return task if isinstance(task, dict) else {"task": task}
