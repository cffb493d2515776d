"""An environment that uses the `openreward` SDK, as a Gym."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gymwright.authoring.declaration import Declaration
from gymwright.authoring.environment import Environment
from gymwright.authoring.gym import EnvironmentGym
from gymwright.authoring.sandbox_tools import IN_PLACE
from gymwright.authoring.tools import collect_tools
from gymwright.authoring.world import EnvironmentWorld
from gymwright.core.errors import DeclarationError, EnvironmentFailure, ToolError, Unsupported
from gymwright.core.messages import JSONObject
from gymwright.core.outcome import GroupCandidate, GroupScore, Outcome
from gymwright.core.tools import ToolOutput
from gymwright.core.world import EpisodeRequest, Opening
from gymwright.openreward.sandboxes import LEASE, CommandFailed, FileTransferError, Lease
from gymwright.openreward.settings import Hosting
from gymwright.openreward.toolsets import BUILTIN_TOOLSETS, CLIToolset
from gymwright.sandbox import Sandbox, Selection
from gymwright.sandbox.packing import digest_of
from gymwright.sandbox.workspace import MAIN, Workspace
from gymwright.tasks.options import TaskOptions

_KEYS = dict.fromkeys(("api_key", "OPENREWARD_API_KEY"), "not-needed")
"""The hosted service gives every episode these secrets, and many environments will not start without."""
_NEEDS_NETWORK = "the environment states no network rule, and so has none; give --network HOSTS or open"


class OpenRewardGym(EnvironmentGym):
    """Plays an environment whose sandboxes come from the SDK's client, on ours.

    The setting `bucket` is the folder with its data. `toolset` adds a built-in toolset to every episode.
    """

    def __init__(
        self,
        environment: type[Environment],
        settings: Mapping[str, str] | None = None,
        options: TaskOptions | None = None,
        toolset: str | None = None,
    ) -> None:
        settings, options = dict(settings or {}), options or TaskOptions()
        self._arguments = environment, dict(settings), options, toolset
        options.check()
        bucket = Path(settings.pop("bucket")).expanduser().resolve() if "bucket" in settings else None
        if bucket and not bucket.is_dir():
            raise DeclarationError(f"the bucket {bucket} is not a folder")
        super().__init__(environment, settings)
        file = getattr(sys.modules.get(environment.__module__), "__file__", None)
        self._hosting = Hosting(options, bucket, Path(file).resolve().parent if file else None)
        self._declaration = _with_toolset(self._declaration, toolset)
        chosen = [options.image, options.network, toolset]
        digest = (
            digest_of([self.info.digest, *chosen]) if self.info.digest and any(chosen) else self.info.digest
        )
        self.info = replace(self.info, digest=digest, toolsets=tuple(BUILTIN_TOOLSETS))

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenRewardGym, self._arguments

    def _make_world(
        self, request: EpisodeRequest, check: Callable[[JSONObject], Awaitable[None]] | None
    ) -> EnvironmentWorld:
        declaration = _with_toolset(self._declaration, request.toolset)
        request = replace(request, secrets={**_KEYS, **request.secrets})
        return _World(self._hosting, declaration, request, self.task, check)


def _with_toolset(declaration: Declaration, name: str | None) -> Declaration:
    """Return a declaration with a built-in toolset, whose tools replace any of the same names."""
    if name is None:
        return declaration
    if name not in BUILTIN_TOOLSETS:
        raise Unsupported(f"there is no toolset {name!r} here; there is {', '.join(BUILTIN_TOOLSETS)}")
    added = collect_tools([toolset := BUILTIN_TOOLSETS[name]])
    kept = [spec for spec in declaration.listing.tools if spec.name not in added]
    listing = declaration.listing.model_copy(update={"tools": kept + [tool.spec for tool in added.values()]})
    toolsets = tuple(dict.fromkeys([*declaration.toolsets, toolset]))
    return replace(declaration, tools={**declaration.tools, **added}, listing=listing, toolsets=toolsets)


class _Control(NamedTuple):
    """What a call does on the untouched world."""

    has_failed: bool
    was_blocked: bool


class _World(EnvironmentWorld):
    """Lends the environment's code its sandboxes, and decides whose fault their failures are."""

    def __init__(self, hosting: Hosting, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lease, self._make_another = Lease(hosting), partial(_World, hosting, *arguments[:3])

    @property
    def workspace(self) -> Workspace | None:
        if not (parts := self._parts):
            return super().workspace
        on_files = {
            name
            for name, tool in self._declaration.tools.items()
            if name == "bash" or tool.method in vars(CLIToolset).values()
        }
        return Workspace(parts, Selection(["/"]), on_files)

    async def start(self) -> Opening:
        with self._leased():
            opening = await super().start()
        if self._lease.blocked:
            raise self._needs_network("its set-up")
        return opening

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        blocked = self._lease.blocked
        try:
            output = await self._run(name, arguments)
        except (CommandFailed, FileTransferError) as error:
            # A call with arguments fails by those, and a file is missing because the agent left none.
            is_in_doubt = isinstance(error, CommandFailed) and not arguments
            if is_in_doubt and (await self._control(name, arguments)).has_failed:
                raise
            # The error may quote the tests.
            raise ToolError(f"{name} failed, on a command or a file in your sandbox.") from error
        terminal = self._declaration.listing.terminal_tool
        is_last = output.finished or (terminal and terminal.name == name)
        if is_last and self._lease.blocked > blocked and (await self._control(name, arguments)).was_blocked:
            raise self._needs_network("its grader")
        return output

    async def reply(self, text: str) -> ToolOutput:
        with self._leased():
            return await super().reply(text)

    async def grade(self, message: str, last_call: ToolOutput | None) -> float | Outcome | None:
        with self._leased():
            return await super().grade(message, last_call)

    async def score_group(self, candidates: Sequence[GroupCandidate]) -> Sequence[GroupScore]:
        with self._leased():
            return await super().score_group(candidates)

    async def close(self) -> None:
        LEASE.set(self._lease)
        try:
            await super().close()
        finally:
            for sandbox in reversed(self._lease.sandboxes):
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(sandbox.aclose(), sandbox.loop))

    @property
    def _parts(self) -> Mapping[str, Sandbox]:
        """The agent's sandbox and its sidecars, unless they are the sync client's, on another loop."""
        named = getattr(self.environment, "__dict__", {}).get("sandbox")
        for each in sorted(self._lease.sandboxes, key=lambda each: each is not named)[:1]:
            if each.loop is asyncio.get_running_loop():
                return each.parts
        return {}

    @property
    def _sandbox(self) -> Sandbox | None:
        return self._parts.get(MAIN) or super()._sandbox

    async def _run(self, name: str, arguments: JSONObject) -> ToolOutput:
        with self._leased():
            return await super().call(name, arguments)

    @contextmanager
    def _leased(self) -> Iterator[None]:
        """Run the environment's code, and then raise any failure of a sandbox, even one that it caught."""
        token = LEASE.set(self._lease)
        try:
            yield
        finally:
            LEASE.reset(token)
            self.hand_over = self.hand_over or (IN_PLACE if self._lease.sandboxes else None)
            if self._lease.failure:
                raise self._lease.failure

    async def _control(self, name: str, arguments: JSONObject) -> _Control:
        world, has_failed = self._make_another(), False
        try:
            await world.start()
            try:
                await world._run(name, arguments)
            except (CommandFailed, FileTransferError, ToolError) as error:
                has_failed = isinstance(error, CommandFailed)
            return _Control(has_failed, bool(world._lease.blocked))
        finally:
            await asyncio.create_task(world.close())

    def _needs_network(self, who: str) -> EnvironmentFailure:
        hosts = [host for each in self._lease.sandboxes if each.proxy for host in each.proxy.refused]
        cause = f"{who} needs a network: {_NEEDS_NETWORK}"
        return EnvironmentFailure(f"{cause}. It asked for {', '.join(hosts)}", cause)
