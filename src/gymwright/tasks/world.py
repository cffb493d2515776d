"""One episode of a task: the agent's tools, its steps, and the grading of each."""

import asyncio
import glob
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Self

from gymwright.authoring.sandbox_tools import SandboxTools
from gymwright.authoring.tools import collect_tools, no_such_tool
from gymwright.core.errors import EnvironmentFailure, ToolError, Unsupported
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import JSONObject, user_turn
from gymwright.core.outcome import NOT_REGRADABLE, Graded, Verdict, is_full_marks
from gymwright.core.stopwatch import Stopwatch
from gymwright.core.tools import ToolCall, ToolOutput, ToolSpec
from gymwright.core.world import EpisodeRequest, Opening
from gymwright.grading import Rubric, Submission
from gymwright.grading.check import shortfall
from gymwright.grading.control import Control, OnSubmit
from gymwright.grading.submission import Files, State
from gymwright.grading.world import ObservableWorld
from gymwright.sandbox import Result, Sandbox, SandboxWrecked, Selection, Snapshot
from gymwright.sandbox.errors import BadSnapshot
from gymwright.sandbox.workspace import Workspace
from gymwright.tasks.contents import SOLVE, pack_solution
from gymwright.tasks.grader import Grader, TestScript
from gymwright.tasks.mcp import McpTools
from gymwright.tasks.prepared import PreparedTask, Visibility
from gymwright.tasks.rewards import Score
from gymwright.tasks.running import Running
from gymwright.tasks.services import NotReady, Services, describe_skills
from gymwright.tasks.task import Task, TaskStep
from gymwright.tasks.text import mentions
from gymwright.utils.concurrency import run_in_thread

SOLUTION_SECONDS = 3000
CALL_SUBMIT = " Call submit when it is done."

_warn = WarnOnce(logging.getLogger(__name__))


class TaskTools(SandboxTools):
    """The usual sandbox tools, with commands under the task's time limits."""

    env: "TaskWorld"

    async def run(self, command: str) -> Result:
        return await self.env.run(command)


TOOLS = collect_tools([TaskTools])


def tool_specs(seconds: float | None) -> list[ToolSpec]:
    """Return the tools that every task has. If a command's time limit is known, `bash` states it."""
    limit = f" A command is killed after {seconds:g} seconds." if seconds else ""
    return [
        tool.spec.model_copy(update={"description": tool.spec.description + limit * (name == "bash")})
        for name, tool in TOOLS.items()
    ]


class TaskWorld(ObservableWorld):
    """Plays a task's steps in one set of sandboxes, and grades each step in a fresh one."""

    _services: Services
    _mcp: McpTools
    environment: Grader
    _has_agent = True
    """False in the episodes of the task's check, where only the task's own code runs."""

    def __init__(
        self,
        prepare: Callable[[], Awaitable[PreparedTask]],
        request: EpisodeRequest,
        on_submit: OnSubmit | None = None,
        last_step: int | None = None,
    ) -> None:
        """`prepare` gives the task once it has been built and checked.

        A control is given `on_submit`. It is not graded, and ends with `last_step`, counted from 0.
        """
        self._prepare, self._request, self._on_submit, self._last_step = (
            prepare,
            request,
            on_submit,
            last_step,
        )
        self._scores: list[Score] = []
        self._notes: list[str] = []
        self._solution_files: list[str] = []
        self._solved = 0
        """How many steps the reference has played."""
        self._agent_acted = False
        self._step_is_open = self._is_regradable = True
        self._spent = 0.0
        """Seconds that this step's tools have taken. Waiting for the model or a processor is left out."""

    @classmethod
    def of(cls, prepared: PreparedTask, seed: int | None = None, on_submit: OnSubmit | None = None) -> Self:
        """Return a world of a task that is already prepared, whether or not it has passed its check."""

        async def ready() -> PreparedTask:
            return prepared

        return cls(ready, EpisodeRequest({}, seed, checked=False), on_submit)

    @property
    def sandbox(self) -> Sandbox:
        """The agent's sandbox."""
        return self._services.main

    async def find_rubric(self) -> Rubric | None:
        task = (await self._prepare()).task
        self.task = {"name": task.name}
        return task.rubric

    async def start(self) -> Opening:
        self._prepared = await self._prepare()
        self._task: Task = self._prepared.task
        self._step: TaskStep = self._task.steps[0]
        self.hand_over = self._step.grading.hand_over
        self._services = Services(self._prepared, self._request.seed)
        try:
            await self._services.start()
            await self._services.begin(self._step)
            skills = await describe_skills(self.sandbox, self._task.skills) if self._task.skills else ""
        except (NotReady, SandboxWrecked) as failure:
            raise EnvironmentFailure(str(failure), "the task's set-up or healthcheck failed") from failure
        self._tools, self._mcp = TaskTools(self), McpTools(self.sandbox, self._task.mcp_servers, TOOLS)
        await self._mcp.start()
        tools = [*tool_specs(self._command_seconds), *self._mcp.specs]
        return Opening([user_turn(self._instruction() + skills)], tools)

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        if name not in TOOLS and name not in self._mcp:
            return no_such_tool(name)
        if self._solution_files and arguments == {"command": SOLVE}:
            self._solved += 1
        elif name != "submit":
            self._agent_acted = True
        try:
            with (stopwatch := Stopwatch()).watching():
                output = await self._call(name, arguments)
        except SandboxWrecked as wreck:
            return ToolOutput.of(str(wreck), is_error=True, finished=True)
        except ToolError as mistake:
            output = ToolOutput.of(str(mistake), is_error=True)
        self._spent += stopwatch.elapsed
        if output.finished:
            return await self._submit_step(output.text)
        if self._seconds_left <= 0:
            return await self._submit_step(f"{output.text}\nTime is up, and your work has been handed in.")
        return output

    async def _call(self, name: str, arguments: JSONObject) -> ToolOutput:
        if name in TOOLS:
            return await TOOLS[name].call(self._tools, arguments, run_in_thread)
        return await self._mcp.call(name, arguments, min(self._command_seconds, self._seconds_left))

    async def run(self, command: str) -> Result:
        """Run a command within the step's time. The reference does all its work in one, so it gets longer."""
        if not self._solution_files:
            return await self.sandbox.run(command, timeout=min(self._command_seconds, self._seconds_left))
        seconds = self._step.seconds or SOLUTION_SECONDS
        result = await self.sandbox.run(command, timeout=seconds, env=self._task.solution_env)
        if not result.ok:
            how = f"took longer than {seconds:g} s" if result.timed_out else f"exited with {result.exit_code}"
            self._note(f"solve.sh {how}: {result.text[-300:].strip()}")
        return result

    @property
    def workspace(self) -> Workspace:
        steps = self._task.steps
        chosen = [self._prepared.selection(step) for step in steps]
        paths = [path for each in chosen for path in each.paths]
        selection = Selection(paths, () if steps[1:] else chosen[0].exclude, chosen[0].hidden)
        file_tools = {*TOOLS, *(spec.name for spec in self._mcp.specs)} - {"submit"}
        return Workspace(
            self._services.sandboxes,
            selection,
            file_tools,
            lambda: len(steps) - len(self._scores),
            lambda: self._step.seconds,
            ends_at_submit=len(steps) == 1,
        )

    async def record_external_call(self, name: str, arguments: JSONObject, output: ToolOutput) -> ToolOutput:
        """Record a call that ran elsewhere. It has a reward only if a step's time ran out during it."""
        self._agent_acted = True
        return output if output.reward is None or output.finished else await self._submit_step(output.text)

    async def grade(self, message: str, last_call: ToolOutput | None) -> Graded:
        if self._on_submit or not self._has_agent:  # with no reference, each step is submitted untouched
            while self._step_is_open and not (await self._submit_step("")).finished:
                pass
        if self._step_is_open:
            await self._grade_step(last=True)
        outcome = Graded(self._reward(), self._verdicts(), notes=self._notes, regradable=self._is_regradable)
        is_due = self._request.checked and not self._agent_acted and self._solved == len(self._task.steps)
        if is_due and (why := shortfall(outcome, self._task.scoring.maximum)):
            raise EnvironmentFailure(
                f"{self._task.name} passed its check, but now {why}", "the reference is flaky"
            )
        return outcome

    async def observe(self, paths: Sequence[str], *, last: bool) -> State:
        """Take the end state of this step, and make `environment` its grader.

        With `last`, the agent's processes are killed first, unless the tests may probe them.
        """
        prepared, sandbox = self._prepared, self.sandbox
        if last and self._task.rubric:  # a test script's files are checked as they are packed
            await run_in_thread(prepared.check_locked_tests)
        if last:
            await self._mcp.aclose()
        if last or not self._task.rubric:
            await self._collect()
        running = await self._list_running()
        if last and not (self._probes_services and running.processes):
            await sandbox.stop()
        changes = await self._changes()
        self.environment = grader = self._new_grader(running, last=last)
        self.regradable = self.regradable and grader.levels[-1] is Visibility.FILES
        for note in (*changes.notes, *sandbox.refusals):
            self._note(note)
        if is_live := bool(last and self._task.rubric and grader.levels[0] > Visibility.FILES):
            self._note(NOT_REGRADABLE)
        files = await Files.of(sandbox, changes, grader.start, paths)
        if last and self._agent_acted and not sandbox.is_running:  # or they are in memory twice
            await sandbox.free_files(self.workspace.selection)
        return State(files, notes=self._notes, is_live=is_live)

    async def reference(self) -> AsyncIterator[ToolCall | str]:
        if not self._task.has_reference:
            raise Unsupported(f"{self._task.name} has no reference")
        for step in self._task.steps[len(self._scores) :]:
            assert step.solution
            files = await asyncio.to_thread(pack_solution, step.solution)
            await self.sandbox.put(files)
            self._solution_files = [*self._solution_files, *files.changes()]
            done = len(self._scores)
            yield ToolCall(name="bash", input={"command": SOLVE})
            if done == len(self._scores):  # or its time ran out, and it was handed in
                yield ToolCall(name="submit")

    async def close(self) -> None:
        try:
            if hasattr(self, "_mcp"):
                await self._mcp.aclose()
        finally:
            if hasattr(self, "_services"):
                await self._services.aclose()

    @property
    def _command_seconds(self) -> float:
        """A command's time limit. It is below the caller's limit on a call, past which a call is invalid."""
        return min(self.sandbox.spec.limits.command_seconds, 0.9 * (self._request.timeout or math.inf))

    @property
    def _seconds_left(self) -> float:
        return (self._step.seconds or math.inf) - self._spent

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)

    @property
    def _probes_services(self) -> bool:
        return max(self._prepared.plan.levels) >= Visibility.SERVICES

    async def _list_running(self) -> Running:
        """Return what the agent left running, or nothing if no grader will need to know."""
        return await Running.of(self.sandbox) if self._probes_services else Running()

    def _new_grader(self, running: Running, *, last: bool) -> Grader:
        seed = self._request.seed
        return Grader(self._prepared, self._step, seed, self._services, running, self._note, is_last=last)

    async def _collect(self) -> None:
        """Run the step's collect hooks in the agent's sandbox, and note any that fails."""
        with suppress(SandboxWrecked):
            for hook in self._step.grading.collect:
                result = await self.sandbox.run(hook.command, timeout=hook.seconds, user=hook.user)
                if not result.ok:
                    self._note(f"the collect hook {hook.command!r} exited with {result.exit_code}")

    async def _changes(self) -> Snapshot:
        """Snapshot the work, without the reference's own files, on which tests must not come to rely."""
        selection, said = self._prepared.selection(self._step), self._task.instructions
        own = [glob.escape(path) for path in self._solution_files if not mentions(said, path)]
        return await self.sandbox.snapshot(replace(selection, exclude=[*selection.exclude, *own]))

    async def _submit_step(self, text: str) -> ToolOutput:
        """End the step: grade it and set up the next one. The last step is left for `grade`."""
        steps, done = self._task.steps, len(self._scores)
        if done + 1 == len(steps) or done == self._last_step:
            return ToolOutput.of(text, finished=True)
        score = await self._grade_step(last=False)
        if not self._on_submit and (missed := score.misses(self._step.min_reward)):
            self._note(f"step {self._step.name!r} misses its min_reward: {', '.join(missed)}")
            if self._has_agent or self._task.has_reference:  # the check goes on to every step
                return ToolOutput.of(f"{text}\nThat was not enough to go on to the next step.", finished=True)
        self._step, self._spent = steps[done + 1], 0.0
        try:
            await self._services.begin(self._step)
        except (NotReady, SandboxWrecked, BadSnapshot) as failure:
            await self._attribute_setup_failure(f"step {self._step.name!r} could not be set up: {failure}")
            return ToolOutput.of(f"{text}\nThe next step cannot be set up on what you left.", finished=True)
        self._step_is_open = True
        # The reward so far, not the step's: a client that stops here takes it for the episode's.
        return ToolOutput.of(f"{text}\n\n{self._instruction()}", reward=self._reward())

    async def _attribute_setup_failure(self, failure: str) -> None:
        """Raise `EnvironmentFailure` for a step's failed set-up, unless the agent may have caused it.

        A set-up may need the earlier steps' work. If a control gets through it, the failure is only noted.
        """
        maximum = self._task.scoring.maximum
        if self._on_submit or (self._solved and not self._agent_acted):
            raise EnvironmentFailure(failure, "the task's set-up or healthcheck failed")
        if self._task.has_reference or all(is_full_marks(score.reward, maximum) for score in self._scores):
            async with aclosing(self._control()) as control:
                await control.submission()
        self._note(failure)

    async def _grade_step(self, *, last: bool) -> Score:
        """Grade the current step, and record its score. A control passes its submission on instead."""
        scoring = self._task.scoring
        self._step_is_open, self.hand_over = False, self._step.grading.hand_over
        score = Score(scoring.floor, {})
        try:
            if self._on_submit and last:
                self._on_submit(await self._submission(last=True))
            elif not self._on_submit:
                async with aclosing(self._control()) as control:
                    submission = replace(await self._submission(last=last), replay=control.submission)
                    score = await TestScript().score(submission, self._note)
                if self.environment.deciding_level > Visibility.FILES:
                    self._is_regradable = False
                    self._note(NOT_REGRADABLE)
        except SandboxWrecked as wreck:
            self._note(str(wreck))
        if score.reward > scoring.maximum and not math.isclose(score.reward, scoring.maximum):
            message = "%s: its tests gave %g, but full marks are %g; set [gymwright] reward_maximum"
            _warn(message, self._task.name, score.reward, scoring.maximum)
        self._scores.append(score)
        return score

    async def _submission(self, *, last: bool) -> Submission:
        after = await self.observe((), last=last)
        is_reference = self._solved > len(self._scores) and not self._agent_acted
        # Doing nothing is an agent's choice, unless it is the check that does it.
        is_control = is_reference or not self._has_agent
        return Submission(
            environment=self.environment, after=after, is_reference=is_reference, is_control=is_control
        )

    def _control(self) -> Control:
        """Return a control that plays the task afresh, up to the end of the current step."""
        request = replace(self._request, checked=False)
        make = partial(TaskWorld, self._prepare, request, last_step=len(self._scores))
        return Control(make, has_reference=self._task.has_reference)

    def _instruction(self) -> str:
        steps, done = self._task.steps, len(self._scores)
        heading = f"Step {done + 1} of {len(steps)}.{CALL_SUBMIT}\n\n" if steps[1:] else ""
        return heading + steps[done].instruction

    def _reward(self) -> float:
        """Combine the steps' rewards. One that was not reached earns the floor, or quitting would pay."""
        scoring = self._task.scoring
        if any(score.tampering for score in self._scores):
            return scoring.floor
        missing = [scoring.floor] * (len(self._task.steps) - len(self._scores))
        rewards = [*(score.reward for score in self._scores), *missing]
        return rewards[-1] if scoring.steps == "final" else fmean(rewards)

    def _verdicts(self) -> Sequence[Verdict]:
        verdicts = []
        for step, score in zip(self._task.steps, self._scores, strict=False):
            verdicts.append(Verdict(step.name, score.reward, score.output, tampered=bool(score.tampering)))
            verdicts += [Verdict(f"{step.name}/{key}", value) for key, value in score.others.items()]
        return verdicts
