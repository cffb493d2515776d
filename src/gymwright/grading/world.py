"""Grades any world by a rubric. Python environments, task folders and data files all go through it."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from gymwright.core.errors import EnvironmentFailure, ToolError
from gymwright.core.messages import JSONObject, flatten, text_of, without_reasoning
from gymwright.core.outcome import GroupCandidate, GroupScore, Invalid, Outcome
from gymwright.core.tools import SAY, Refusal, ToolCall, ToolOutput, ToolSpec
from gymwright.core.world import Access, Opening, World
from gymwright.grading.control import Control, OnSubmit
from gymwright.grading.rubric import Rubric, mark_all
from gymwright.grading.submission import Action, State, Submission
from gymwright.grading.verifier import Mark
from gymwright.sandbox import SandboxWrecked
from gymwright.sandbox.workspace import Workspace


class ObservableWorld(World):
    """A world that can show its state to a rubric."""

    task: JSONObject
    environment: Any = None
    other_tools: Sequence[ToolSpec] = ()
    """The tools that are hidden, or that may be unlocked later."""
    last_word = ""
    """The text turn whose reply ended the episode. It is graded as the final message."""

    @abstractmethod
    async def find_rubric(self) -> Rubric | None:
        """Return the episode's rubric, or None if the world grades itself. It is called before `start`."""

    async def observe(self, paths: Sequence[str], *, last: bool) -> State:
        """Return a copy of the world's state, with the watched `paths` whole.

        With `last`, the agent's processes are killed first. Otherwise they are frozen meanwhile.
        """
        return State()


class RubricWorld(World):
    """Wraps a world: records its tool calls, rewards sub-goals as they are met, and grades its end state."""

    def __init__(
        self,
        make: Callable[[], ObservableWorld],
        on_submit: OnSubmit | None = None,
        *,
        has_reference: bool,
        converses: bool = False,
    ) -> None:
        """`make` builds the wrapped world. It is called again for a control, which is given `on_submit`."""
        self._world, self._on_submit = make(), on_submit
        self._converses = converses
        control = partial(RubricWorld, make, has_reference=False, converses=converses)
        self._control = Control(control, has_reference=has_reference, converses=converses)
        self._rubric: Rubric | None = None
        self._actions: list[Action] = []
        self._reached: dict[str, Mark] = {}
        self._subgoal_lock = asyncio.Lock()

    @property
    def hand_over(self) -> str | None:  # type: ignore[override]
        return self._world.hand_over

    @property
    def regradable(self) -> bool:  # type: ignore[override]
        return self._world.regradable

    @property
    def workspace(self) -> Workspace | None:
        if not ((workspace := self._world.workspace) and self._rubric and self._rubric.watches):
            return workspace
        # Excluded files may be watched too, so those stay in.
        paths = [*workspace.selection.paths, *self._before.files.watched_paths]
        return replace(workspace, selection=replace(workspace.selection, paths=paths, exclude=()))

    async def start(self) -> Opening:
        self._rubric = rubric = await self._world.find_rubric()
        self.rubric = rubric.digest if rubric else None
        self._opening = await self._world.start()
        if rubric:
            self._before = await self._world.observe(rubric.watches, last=False)
        return self._opening

    def access(self, tool: str) -> Access:
        return self._world.access(tool)

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        if not self._rubric:
            return await self._world.call(name, arguments)
        return await self._act(name, arguments, partial(self._world.call, name, arguments))

    async def reply(self, text: str) -> ToolOutput:
        if not self._rubric:
            return await self._world.reply(text)
        return await self._act(SAY.name, {"message": text}, partial(self._world.reply, text))

    async def record_external_call(self, name: str, arguments: JSONObject, output: ToolOutput) -> ToolOutput:
        if not self._rubric:
            return await self._world.record_external_call(name, arguments, output)
        self._actions.append(Action(name, arguments, output.text, output.is_error))
        return await self._with_subgoal_reward(name, output.model_copy(update={"reward": None}))

    async def _with_subgoal_reward(self, name: str, output: ToolOutput) -> ToolOutput:
        """Add the reward for any sub-goal that a call met to its output. `grade` scores the last call."""
        assert self._rubric
        terminal = self._opening.terminal
        is_last = output.finished or (terminal and name == terminal.name)
        if isinstance(output, Refusal) or is_last or self._on_submit:
            return output
        async with self._subgoal_lock:
            reward = await self._subgoal_reward(self._rubric)
        return output.model_copy(update={"reward": reward + (output.reward or 0)}) if reward else output

    async def grade(self, message: str, last_call: ToolOutput | None) -> float | Outcome | None:
        if not self._rubric:
            return await self._world.grade(message, last_call)
        submission = await self._submission(message or self._world.last_word, last=True)
        if self._on_submit:
            self._on_submit(submission)
            return None
        return await self._rubric.grade(submission, self._reached)

    def reference(self) -> AsyncIterator[ToolCall | str]:
        return self._world.reference()

    async def score_group(self, candidates: Sequence[GroupCandidate]) -> Sequence[GroupScore]:
        return await self._world.score_group(candidates)

    async def close(self) -> None:
        try:
            await self._control.aclose()
        finally:
            await self._world.close()

    async def _act(
        self, name: str, arguments: JSONObject, act: Callable[[], Awaitable[ToolOutput]]
    ) -> ToolOutput:
        """Run a tool call or a text turn, and record it as an action unless it was refused."""
        asked = deepcopy(dict(arguments))  # a tool may change what it is given
        try:
            output = await act()
        except ToolError as mistake:
            output = ToolOutput.of(str(mistake), is_error=True)
        if not isinstance(output, Refusal):
            self._actions.append(Action(name, asked, output.text, output.is_error))
        return await self._with_subgoal_reward(name, output)

    async def _subgoal_reward(self, rubric: Rubric) -> float:
        """Check the sub-goals that are not yet met, and return the share of those that are met now."""
        if not (unmet := [item for item in rubric.subgoals if item.name not in self._reached]):
            return 0
        try:
            marks = await mark_all(unmet, await self._submission("", last=False))
        except SandboxWrecked:
            return 0
        if isinstance(marks, Invalid):
            raise EnvironmentFailure.of(marks)
        met = [item for item in unmet if marks[item.name].score == 1]
        for item in met:
            self._reached[item.name] = Mark(
                1, f"met at call {len(self._actions)}: {marks[item.name].evidence}"
            )
        return sum(map(rubric.share, met))

    async def _submission(self, message: str, *, last: bool) -> Submission:
        assert self._rubric
        world = self._world
        prompt = text_of(flatten([without_reasoning(turn) for turn in self._opening.messages]))
        after = await world.observe(self._rubric.watches, last=last)
        return Submission(
            message,
            prompt,
            actions=tuple(self._actions),
            task=world.task,
            environment=world.environment,
            before=self._before,
            after=after,
            tools=[*self._opening.tools, *world.other_tools, *[SAY] * self._converses],
            replay=self._replay,
        )

    async def _replay(self) -> Submission:
        control = await self._control.submission()
        # It may have met a sub-goal on its way, and not at its end.
        return replace(control, is_reference=False) if self._rubric and self._rubric.subgoals else control
