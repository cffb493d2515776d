"""An environment that uses the `openreward` SDK, as a Gym."""

import asyncio
import json
import logging
import re
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
from gymwright.core.errors import (
    DeclarationError,
    EnvironmentFailure,
    GymwrightError,
    ToolError,
    Unsupported,
    one_line,
)
from gymwright.core.messages import JSONObject, flatten, text_of
from gymwright.core.outcome import GroupCandidate, GroupScore, Outcome, is_reward
from gymwright.core.tools import ToolOutput
from gymwright.core.world import EpisodeRequest, Opening
from gymwright.grading.blame import (
    INPUT_ERRORS,
    MODEL_REQUESTS,
    ModelRequests,
    is_about,
    watch_model_requests,
)
from gymwright.openreward.sandboxes import LEASE, CommandFailed, FileTransferError, Lease, lacking
from gymwright.openreward.settings import Hosting
from gymwright.openreward.toolsets import BUILTIN_TOOLSETS, CLIToolset
from gymwright.sandbox import Sandbox, Selection
from gymwright.sandbox.packing import digest_of
from gymwright.sandbox.workspace import MAIN, Workspace
from gymwright.tasks.dependencies import asks_for
from gymwright.tasks.options import TaskOptions

logger = logging.getLogger(__name__)

_DECLINED = re.compile(
    r"(?i)context.(length|window)|too (long|large)|max(imum)?.length|content.(filter|policy)|invalid_prompt"
)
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


class _Attempt(NamedTuple):
    """How one call of a tool went."""

    output: ToolOutput | None = None
    error: Exception | None = None
    may_be_agents: bool = False
    """Whether the agent's text, or what it left in the sandbox, could have caused the error."""
    was_blocked: bool = False
    missing: str | None = None
    changes: int = 0
    """Its commands and uploads, without a command that raised."""


def _is_declined(error: BaseException | None) -> bool:
    """Return whether a model's service refused a text for its length or its content."""
    return getattr(error, "status_code", None) in (400, 413) and bool(_DECLINED.search(str(error)))


def _is_mistake(error: Exception, arguments: JSONObject) -> bool:
    """Return whether an error is due to a call's arguments, or to a file that the agent did not leave."""
    if isinstance(error, CommandFailed):
        return bool(arguments)
    return isinstance(error, FileTransferError) or any(is_about(error, each) for each in arguments.values())


def _without_text(value: Any, schema: str) -> Any:
    """Return arguments with `0` for each string, except the choices that the tool's schema lists."""
    if isinstance(value, Mapping):
        return {name: _without_text(each, schema) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_text(each, schema) for each in value]
    return "0" if isinstance(value, str) and json.dumps(value) not in schema else value


class _World(EnvironmentWorld):
    """Lends the environment's code its sandboxes, and decides whose fault their failures are."""

    def __init__(self, hosting: Hosting, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lease, self._make_another = Lease(hosting), partial(_World, hosting, *arguments[:3])
        self._is_forfeited = False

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
        self._instruction = text_of(flatten(opening.messages))
        return opening

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        attempt = await self._attempt(name, arguments)
        output, error = attempt.output, attempt.error
        terminal = self._declaration.listing.terminal_tool
        is_last = not output or output.finished or (terminal and terminal.name == name)
        is_in_doubt = error and not _is_mistake(error, arguments)
        if error and is_in_doubt and not attempt.may_be_agents:
            raise error
        if is_in_doubt or (is_last and (attempt.was_blocked or attempt.missing)):
            control = await self._control(name, arguments)
            if attempt.was_blocked and control.was_blocked:
                raise self._needs_network("its grader")
            if (program := attempt.missing) and control.missing and not asks_for(self._instruction, program):
                raise EnvironmentFailure(f"its tests never ran, since its image has no {program}")
            if error and is_in_doubt and type(control.error) is type(error):
                raise error
        if output:
            return output
        # The error may quote the tests. A grader that stopped halfway may also have left them in the sandbox.
        logger.info("%s raised %r, which counts as the agent's failure", name, error)
        text = f"{name} failed, on what you gave it or on what is in your sandbox."
        if arguments and not attempt.changes:
            raise ToolError(text) from error
        self._is_forfeited, floor = True, self._declaration.environment.reward_floor
        return ToolOutput.of(text, is_error=True, reward=floor, finished=True)

    async def reply(self, text: str) -> ToolOutput:
        with self._leased():
            return await super().reply(text)

    async def grade(self, message: str, last_call: ToolOutput | None) -> float | Outcome | None:
        if self._is_forfeited:  # so that it gets the floor even if training has lowered that
            raise ToolError("The work could not be graded.")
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

    async def _attempt(self, name: str, arguments: JSONObject) -> _Attempt:
        """Make a call. Raises at once for what is certainly breakage, and for a `ToolError`."""
        lease, output, error = self._lease, None, None
        blocked, requests, changes, lease.missing = lease.blocked, lease.requests, lease.changes, None
        try:
            with self._leased() as asked:
                output = await super().call(name, arguments)
            if not (output.reward is None or is_reward(output.reward)) and lease.requests > requests:
                raise ArithmeticError(f"it gave the reward {output.reward}")
        except (GymwrightError, ToolError):
            raise
        except Exception as raised:
            output, error = None, raised
        is_unreadable = isinstance(error, INPUT_ERRORS) and lacking("") not in str(error)
        return _Attempt(
            output,
            error,
            may_be_agents=isinstance(error, CommandFailed)
            or _is_declined(error)
            or (is_unreadable and lease.requests > requests and not asked.count),
            was_blocked=lease.blocked > blocked,
            missing=lease.missing,
            changes=lease.changes - changes - isinstance(error, CommandFailed),
        )

    @contextmanager
    def _leased(self) -> Iterator[ModelRequests]:
        """Run the environment's code, then raise any failure of a sandbox or a judge, even a caught one."""
        if hasattr(sys.modules.get("openai"), "AsyncOpenAI"):
            watch_model_requests()
        token, watching = LEASE.set(self._lease), MODEL_REQUESTS.set(asked := ModelRequests())
        try:
            yield asked
        finally:
            LEASE.reset(token)
            MODEL_REQUESTS.reset(watching)
            self.hand_over = self.hand_over or (IN_PLACE if self._lease.sandboxes else None)
            if self._lease.failure:
                raise self._lease.failure
        for error in (each for each in asked.failed.values() if not _is_declined(each)):
            cause = f"a model that the environment asked raised {type(error).__name__}"
            raise EnvironmentFailure(f"{cause}: {one_line(error):.500}", cause)

    async def _control(self, name: str, arguments: JSONObject) -> _Attempt:
        """Make a call on the untouched world, without the agent's own text, which may be code."""
        world = self._make_another()
        schema = json.dumps(self._declaration.tools[name].spec.input_schema)
        try:
            await world.start()
            with suppress(ToolError):
                return await world._attempt(name, _without_text(arguments, schema))
            return _Attempt()
        finally:
            await asyncio.create_task(world.close())

    def _needs_network(self, who: str) -> EnvironmentFailure:
        hosts = [host for each in self._lease.sandboxes if each.proxy for host in each.proxy.refused]
        cause = f"{who} needs a network: {_NEEDS_NETWORK}"
        return EnvironmentFailure(f"{cause}. It asked for {', '.join(hosts)}", cause)
