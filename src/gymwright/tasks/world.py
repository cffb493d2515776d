"""One episode of a task folder."""

import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from statistics import fmean

from gymwright.authoring.sandbox_tools import SandboxTools
from gymwright.authoring.toolbox import collect_tools, no_such_tool
from gymwright.core.blocks import JSONObject, user_turn
from gymwright.core.errors import Breakage, ToolError, Unsupported
from gymwright.core.outcome import Graded, Verdict
from gymwright.core.threads import run_alone
from gymwright.core.tools import ToolCall, ToolOutput
from gymwright.core.warn import WarnOnce
from gymwright.core.world import Opening
from gymwright.grading import Rubric
from gymwright.grading.submission import Files, State
from gymwright.grading.world import Subject
from gymwright.sandbox import Result, SandboxWrecked, Selection
from gymwright.sandbox.errors import BadSnapshot
from gymwright.sandbox.workplace import Workplace
from gymwright.tasks import blame
from gymwright.tasks.grader import check_locked_tests, start_grader
from gymwright.tasks.prepared import PreparedTask
from gymwright.tasks.rewards import Score
from gymwright.tasks.services import NotReady
from gymwright.tasks.task import Task
from gymwright.tasks.workspace import SOLVE, Workspace

_warn = WarnOnce(logging.getLogger(__name__))


class TaskTools(SandboxTools):
    env: Workspace

    async def run(self, command: str) -> Result:
        return await self.env.run(command)


TOOLS = collect_tools([TaskTools])
TOOL_SPECS = [tool.spec for tool in TOOLS.values()]


class TaskWorld(Subject):
    _workspace: Workspace

    def __init__(
        self,
        find: Callable[[], Awaitable[Task]],
        prepare: Callable[[Task], Awaitable[PreparedTask]],
        seed: int | None,
    ) -> None:
        self._find, self._prepare, self._seed = find, prepare, seed
        self._scores: list[Score] = []
        self._step_is_open = True

    async def find_rubric(self) -> Rubric | None:
        task = await self._find()
        self.task = {"name": task.name}
        return task.rubric

    async def start(self) -> Opening:
        self._task = task = await self._find()
        self.hand_over = task.steps[0].grading.hand_over
        self._workspace = self.environment = workspace = Workspace(await self._prepare(task), self._seed)
        try:
            await workspace.start()
            await workspace.begin(task.steps[0])
        except (NotReady, SandboxWrecked) as failure:
            raise Breakage(str(failure), "the task's set-up or healthcheck failed") from failure
        self._tools = TaskTools(workspace)
        return Opening([user_turn(self._instruction())], TOOL_SPECS)

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        if name not in TOOLS:
            return no_such_tool(name)
        workspace, began = self._workspace, time.monotonic()
        try:
            output = await TOOLS[name].call(self._tools, arguments, run_alone)
        except SandboxWrecked as wreck:
            return ToolOutput.of(str(wreck), is_error=True, finished=True)
        except ToolError as mistake:
            output = ToolOutput.of(str(mistake), is_error=True)
        workspace.spent += time.monotonic() - began
        if output.finished:
            return await self._hand_in(output.text)
        if workspace.seconds_left <= 0:
            return await self._hand_in(f"{output.text}\nTime is up, and your work has been handed in.")
        return output

    @property
    def workplace(self) -> Workplace:
        workspace, steps = self._workspace, self._task.steps
        chosen = [workspace.prepared.selection(step) for step in steps]
        selection = Selection(
            [path for each in chosen for path in each.paths], () if steps[1:] else chosen[0].exclude
        )
        return Workplace(
            workspace.sandbox, selection, TOOLS.keys() - {"submit"}, lambda: len(steps) - len(self._scores)
        )

    async def recall(self, name: str, arguments: JSONObject, output: ToolOutput) -> ToolOutput:
        """Only a call during which a step's time ran out has a reward."""
        return output if output.reward is None or output.finished else await self._hand_in(output.text)

    async def grade(self, message: str, last_call: ToolOutput | None) -> Graded:
        workspace = self._workspace
        if self._step_is_open:
            await self._grade_step(last=True)
        return Graded(self._reward(), self._verdicts(), notes=[*workspace.notes, *workspace.sandbox.refusals])

    async def observe(self, paths: Sequence[str], *, last: bool) -> State:
        workspace = self._workspace
        prepared, step, sandbox = workspace.prepared, workspace.step, workspace.sandbox
        if last:
            await run_alone(check_locked_tests, prepared)
            changes = await workspace.end_state(last=True)
        else:
            changes = await sandbox.snapshot(prepared.selection(step))
        files = await Files.of(sandbox, changes, partial(start_grader, prepared, step, self._seed), paths)
        return State(files, notes=[*workspace.notes, *sandbox.refusals])

    async def reference(self) -> AsyncIterator[ToolCall | str]:
        if not self._task.has_reference:
            raise Unsupported(f"{self._task.name} has no reference")
        for _ in self._task.steps[len(self._scores) :]:
            await self._workspace.receive_solution()
            step = len(self._scores)
            yield ToolCall(name="bash", input={"command": SOLVE})
            if step == len(self._scores):  # or its time ran out, and it was handed in
                yield ToolCall(name="submit")

    async def close(self) -> None:
        if hasattr(self, "_workspace"):
            await self._workspace.aclose()

    async def _hand_in(self, text: str) -> ToolOutput:
        """End the step. Only the last one waits for `grade`."""
        workspace, done = self._workspace, len(self._scores)
        if done + 1 == len(self._task.steps):
            return ToolOutput.of(text, finished=True)
        score = await self._grade_step(last=False)
        if missed := score.misses(workspace.step.min_reward):
            workspace.notes.append(f"step {workspace.step.name!r} misses its min_reward: {', '.join(missed)}")
            return ToolOutput.of(f"{text}\nThat was not enough to go on to the next step.", finished=True)
        try:
            await workspace.begin(self._task.steps[done + 1])
        except (NotReady, SandboxWrecked, BadSnapshot) as failure:
            # A set-up may need the earlier steps' work, which the untouched world lacks too.
            if self._task.has_reference or all(blame.is_full(workspace, each) for each in self._scores):
                await blame.require_control(workspace, graded=False)
            workspace.notes.append(f"step {workspace.step.name!r} could not be set up: {failure}")
            return ToolOutput.of(f"{text}\nThe next step cannot be set up on what you left.", finished=True)
        self._step_is_open = True
        # The reward so far, not the step's: a client that stops here takes it for the episode's.
        return ToolOutput.of(f"{text}\n\n{self._instruction()}", reward=self._reward())

    async def _grade_step(self, *, last: bool) -> Score:
        workspace = self._workspace
        self._step_is_open, self.hand_over = False, workspace.step.grading.hand_over
        try:
            score = await blame.grade(workspace, await workspace.end_state(last=last))
        except SandboxWrecked as wreck:
            workspace.notes.append(str(wreck))
            score = Score(self._task.config.gymwright.reward_floor, {})
        if workspace.has_solution and not blame.is_full(workspace, score):
            await blame.explain_shortfall(workspace)
        maximum = self._task.config.gymwright.reward_maximum
        if score.reward > maximum and not math.isclose(score.reward, maximum):
            message = "%s: its tests gave %g, but full marks are %g; set [gymwright] reward_maximum"
            _warn(message, self._task.name, score.reward, maximum)
        self._scores.append(score)
        return score

    def _instruction(self) -> str:
        steps, done = self._task.steps, len(self._scores)
        heading = f"Step {done + 1} of {len(steps)}. Call submit when it is done.\n\n" if steps[1:] else ""
        return heading + steps[done].instruction

    def _reward(self) -> float:
        """A step that was not reached earns the floor. Left out of the mean, it would make quitting pay."""
        config = self._task.config
        missing = [config.gymwright.reward_floor] * (len(self._task.steps) - len(self._scores))
        rewards = [*(score.reward for score in self._scores), *missing]
        return rewards[-1] if config.multi_step_reward_strategy == "final" else fmean(rewards)

    def _verdicts(self) -> Sequence[Verdict]:
        verdicts = []
        for step, score in zip(self._task.steps, self._scores, strict=False):
            verdicts.append(Verdict(step.name, score.reward, score.output))
            verdicts += [Verdict(f"{step.name}/{key}", value) for key, value in score.others.items()]
        return verdicts
