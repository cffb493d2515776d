"""One instance of an `Environment`, as the world of an episode."""

import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from copy import deepcopy
from typing import Any, SupportsFloat

from pydantic import ValidationError

from gymwright.authoring.declaration import Declaration, accepts, bound_hook, rubric_for
from gymwright.authoring.sandbox_tools import SandboxTools
from gymwright.authoring.tools import DeclaredTool, Toolset, no_such_tool
from gymwright.core.errors import EnvironmentFailure, ToolError
from gymwright.core.messages import JSONObject, Message, user_turn
from gymwright.core.outcome import Graded, GroupCandidate, GroupScore, Invalid, Outcome
from gymwright.core.tools import ListToolsOutput, ToolCall, ToolOutput, ToolSpec
from gymwright.core.world import Access, EpisodeRequest, Opening, TaskRef, secret_values
from gymwright.grading import Rubric
from gymwright.grading.database import copy_of
from gymwright.grading.submission import Files, State
from gymwright.grading.world import ObservableWorld
from gymwright.sandbox import Sandbox, Selection, Snapshot
from gymwright.sandbox.workspace import MAIN, Workspace
from gymwright.utils.concurrency import EpisodeThread, run_in_thread

logger = logging.getLogger(__name__)

_BAD_PROMPT = "get_prompt must return a string, or a list of TextBlocks and ImageBlocks"
_BAD_MESSAGES = "get_messages must return a list of Message(role=..., blocks=[TextBlock(text=...)])"


class EnvironmentWorld(ObservableWorld):
    """Runs one instance of an `Environment` and of each of its toolsets.

    The author's sync code runs on one thread for the episode, except for concurrent tools. `check` is called
    with the task once set-up shows that the task has a sandbox.
    """

    def __init__(
        self,
        declaration: Declaration,
        request: EpisodeRequest,
        fetch_task: Callable[[str, int], Awaitable[JSONObject]],
        check: Callable[[JSONObject], Awaitable[None]] | None = None,
    ) -> None:
        self._check = check
        self._declaration = declaration
        self._request = request
        self._fetch_task = fetch_task
        self._thread = EpisodeThread()
        self._instances: dict[type, Any] = {}
        self._entered = AsyncExitStack()

    async def find_rubric(self) -> Rubric:
        self.task = await self._task()
        self.other_tools = [tool.spec for tool in self._declaration.tools.values()]
        return await rubric_for(self._declaration.environment, self.task)

    async def start(self) -> Opening:
        declaration = self._declaration
        task = self.task if hasattr(self, "task") else await self._task()
        spec = deepcopy(task)
        if "__init__" in declaration.hooks:
            await self._thread.run(self._construct, spec)
        else:
            self._construct(spec)
        await self._hook("setup")
        if self._check and self._sandbox:
            await self._check(task)
        messages = await self._prompt()
        for toolset in declaration.toolsets:
            arguments = [self._instance] if accepts(toolset, None) else []
            self._instances[toolset] = made = await self._thread.run(toolset, *arguments)
            if isinstance(made, Toolset) and isinstance(made, AbstractAsyncContextManager):
                await self._entered.enter_async_context(made)
        tools = {spec.name: spec for spec in [*declaration.listing.tools, *await self._task_tools()]}
        if not declaration.keeps_thread:
            self._thread.close()
        return Opening(messages, list(tools.values()), declaration.listing.terminal_tool)

    @property
    def workspace(self) -> Workspace | None:
        if not (sandbox := self._sandbox):
            return None
        own = {
            name
            for name, tool in self._declaration.tools.items()
            if tool.method in vars(SandboxTools).values()
        }
        # A rubric sees the work directory. `grade` and the environment's own tools may look anywhere.
        is_confined = "rubric" in self._declaration.hooks and own == self._declaration.tools.keys()
        graded = sandbox.image.workdir if is_confined else "/"
        return Workspace({MAIN: sandbox}, Selection([graded]), own - {"submit"})

    def access(self, tool: str) -> Access:
        known = self._declaration.tools.get(tool)
        return known.access if known else Access.ORDERED

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        tool = self._declaration.tools.get(name)
        if tool is None or not await self._offers(tool):
            return no_such_tool(name)
        run = run_in_thread if tool.access is Access.CONCURRENT else self._thread.run
        return await tool.call(self._instances[tool.owner], arguments, run)

    async def reply(self, text: str) -> ToolOutput:
        answer = await self._hook("respond", text)
        if not isinstance(answer, str | ToolOutput):
            raise EnvironmentFailure(f"respond returned {type(answer).__name__}, not str or ToolOutput")
        output = ToolOutput.of(answer) if isinstance(answer, str) else answer
        self.last_word = text if output.finished else ""
        return output

    async def grade(self, message: str, last_call: ToolOutput | None) -> float | Outcome | None:
        if last_call and last_call.reward is not None:
            return None
        arguments = [message or self.last_word] if self._declaration.grade_reads_message else []
        try:
            grade = await self._hook("grade", *arguments)
        except ToolError:
            raise
        except Exception as error:  # far cheaper than sampling the rollout again
            logger.warning(
                "%s.grade raised %r; trying once more", self._declaration.environment.__name__, error
            )
            grade = await self._hook("grade", *arguments)
        if isinstance(grade, ToolOutput):
            return grade.reward
        if grade is None or isinstance(grade, Graded | Invalid):
            return grade
        if not isinstance(grade, SupportsFloat):
            raise EnvironmentFailure(f"grade returned {type(grade).__name__}, not a number")
        return float(grade)

    async def observe(self, paths: Sequence[str], *, last: bool) -> State:
        database = getattr(self._instance, "database", None)
        copy = None if database is None else await self._thread.run(copy_of, database)
        if not (sandbox := self._sandbox):
            return State(database=copy)

        async def start(changes: Snapshot) -> Sandbox:
            return await sandbox.backend.start_grader(sandbox.spec, sandbox.image, [changes])

        self.hand_over = "workdir"
        if last:
            await sandbox.stop()
        changes = await sandbox.snapshot()
        return State(
            await Files.of(sandbox, changes, start, paths), copy, [*changes.notes, *sandbox.refusals]
        )

    async def reference(self) -> AsyncIterator[ToolCall | str]:
        steps = await self._hook("reference")
        if isinstance(steps, AsyncIterable):
            async for step in steps:
                yield _reference_step(step)
            return
        if not isinstance(steps, Iterable):
            raise EnvironmentFailure(
                f"reference returned {type(steps).__name__}; yield its ToolCalls or final message"
            )
        remaining, end = iter([steps] if isinstance(steps, str | ToolCall) else steps), object()
        while (step := await self._thread.run(next, remaining, end)) is not end:
            yield _reference_step(step)

    async def score_group(self, candidates: Sequence[GroupCandidate]) -> Sequence[GroupScore]:
        scores = await self._hook("score_group", list(candidates))
        return [score if isinstance(score, GroupScore) else GroupScore(reward=score) for score in scores]

    async def close(self) -> None:
        try:
            async with self._entered:
                if self._instances:
                    await self._hook("teardown")
        finally:
            self._thread.close()
            sandbox = self._sandbox
            self._instances.clear()
            if sandbox:
                await sandbox.close()

    @property
    def _sandbox(self) -> Sandbox | None:
        sandbox = getattr(self.environment, "__dict__", {}).get("sandbox")
        return sandbox if isinstance(sandbox, Sandbox) else None

    async def _task(self) -> JSONObject:
        task = self._request.task
        return await self._fetch_task(*task) if isinstance(task, TaskRef) else deepcopy(dict(task))

    @property
    def _instance(self) -> Any:
        return self._instances[self._declaration.environment]

    def _construct(self, task: JSONObject) -> None:
        """Make the instance, with its seed, task and secrets set before its `__init__` runs."""
        environment = self._declaration.environment
        secrets = secret_values(self._request.secrets)
        instance = environment.__new__(environment)
        vars(instance).update(episode_seed=self._request.seed, task_spec=task, secrets=secrets)
        environment.__init__(instance, task_spec=task, secrets=secrets)
        self._instances[environment] = self.environment = instance

    async def _hook(self, name: str, *arguments: Any) -> Any:
        """Call a hook on the episode's thread. Returns None if the class does not define it."""
        if name not in self._declaration.hooks:
            return None
        return await self._thread.run(
            bound_hook(self._declaration.environment, name, self._instance), *arguments
        )

    async def _prompt(self) -> list[Message]:
        has_turns = "get_messages" in self._declaration.hooks
        prompt = await self._hook("get_messages" if has_turns else "get_prompt")
        try:
            return list(map(Message.model_validate, prompt)) if has_turns else [user_turn(prompt)]
        except (ValidationError, TypeError):
            cause = _BAD_MESSAGES if has_turns else _BAD_PROMPT
            raise EnvironmentFailure(f"{cause}, not {prompt!r:.80}", cause) from None

    async def _task_tools(self) -> list[ToolSpec]:
        """Return the specs of the tools that `list_task_tools` names at this moment."""
        listed = await self._hook("list_task_tools") or ()
        specs = []
        for entry in listed.tools if isinstance(listed, ListToolsOutput) else listed:
            name = entry.name if isinstance(entry, ToolSpec) else entry
            tool = self._declaration.tools.get(name)
            if tool is None:
                self._declaration.warn(
                    "list_task_tools names %r, which is no @tool; calls to it will fail", name
                )
            if isinstance(entry, ToolSpec) and not (tool and tool.terminal):
                specs.append(entry)
            elif tool and not tool.terminal:
                specs.append(tool.spec)
        return specs

    async def _offers(self, tool: DeclaredTool) -> bool:
        """Return whether the task has this tool now. A task may unlock a tool as the episode goes on."""
        if tool.shared or tool.terminal or "list_task_tools" not in self._declaration.hooks:
            return True
        return any(spec.name == tool.spec.name for spec in await self._task_tools())


def _reference_step(step: object) -> ToolCall | str:
    if not isinstance(step, ToolCall | str):
        raise EnvironmentFailure(
            f"reference yielded {type(step).__name__}, not a ToolCall or a final message"
        )
    return step
