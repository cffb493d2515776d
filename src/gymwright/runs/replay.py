"""Playing a stored rollout again without its model, to grade the same work a second time."""

import asyncio
from itertools import takewhile

from gymwright.core.episode import BROKEN, Episode
from gymwright.core.errors import EnvironmentFailure, UnknownTask
from gymwright.core.messages import ToolResultBlock, flatten, text_of
from gymwright.core.outcome import NOT_REGRADABLE, Invalid, Outcome
from gymwright.core.secrets import Redactor
from gymwright.core.tools import ToolOutput
from gymwright.grading.verifier import brief
from gymwright.harness import Rollout, Step
from gymwright.harness.recorder import SUBMIT
from gymwright.runs.snapshots import Snapshots
from gymwright.sandbox.workspace import Workspace
from gymwright.tasks.data.prompts import without_answer_format

DIVERGED = "the replay diverged"

_END_STATE = -1


def diverged(how: str) -> Invalid:
    """Return the outcome of a replay that did not go as the stored rollout did."""
    return Invalid(f"{DIVERGED}: {how}", DIVERGED)


class Replay:
    """Plays a stored rollout again, without its model.

    A sandbox gets its files back, and none of the agent's commands runs. Other calls are made again.
    """

    def __init__(self, rollout: Rollout, snapshots: Snapshots, redactor: Redactor) -> None:
        self._rollout, self._snapshots, self._redactor = rollout, snapshots, redactor

    async def play(self, episode: Episode) -> Rollout | None:
        """Replay the rollout in an episode that has not started, and return it with its new outcome.

        Returns None if a failure kept the agent from finishing its work.
        """
        outcome = await self._grade(episode)
        return self._rollout.model_copy(update={"outcome": outcome}) if outcome else None

    async def restore(self, episode: Episode) -> None:
        """Bring a started episode to where the rollout was just before it was graded, and leave it open.

        Raises `EnvironmentFailure` if its end state was not kept, or is lost.
        """
        rollout, workspace = self._rollout, episode.workspace
        if workspace and not rollout.states:
            raise EnvironmentFailure("its end state was not kept")
        for step in takewhile(lambda step: not step.finished, rollout.steps):
            state = step.state if step.state_before is None else step.state_before
            if workspace and state is not None:
                await self._restore(workspace, state)
            await self._take(episode, workspace, Step(**self._redactor.restore(dict(step))))
        if workspace:
            state = next((step.state_before for step in rollout.steps if step.finished), None)
            await self._restore(workspace, _END_STATE if state is None else state)

    async def _grade(self, episode: Episode) -> Outcome | None:
        if self._rollout.stop == "broken":
            return None
        if missing := set(self._rollout.masked) - self._redactor.secrets.keys():
            return diverged(f"it held the secret {min(missing)!r}; give that again")
        if not self._rollout.outcome.regradable:
            return Invalid(NOT_REGRADABLE)
        try:
            async with episode:
                return episode.outcome or await self._play(episode)
        except EnvironmentFailure as failure:
            return failure.invalid
        except UnknownTask as error:
            return diverged(str(error))

    async def _play(self, episode: Episode) -> Outcome | None:
        rollout, workspace = self._rollout, episode.workspace
        was_cut_short = isinstance(rollout.outcome, Invalid) and rollout.outcome.phase == "acting"
        if (
            was_cut_short
            and workspace
            and any(step.tool in workspace.file_tools for step in rollout.steps[-1:])
        ):
            return None  # the files are those of unfinished work
        difference = self._change_in_prompt(episode)
        if workspace and not rollout.states and not difference:
            return Invalid("its end state was not kept")
        is_current = False  # whether the files are known to be as the step found them
        for number, step in enumerate(rollout.steps):
            if difference and not was_cut_short:  # or go on, to see whether the failure recurs
                break
            if workspace and rollout.states and step.state_before is not None:
                await self._restore(workspace, step.state_before)
                is_current = True
            elif workspace and (step.outside or step.tool in workspace.file_tools):
                is_current = False
            # The end state may hold what the grader did, if that ran in the agent's sandbox.
            needs_state = (step.finished or step.state is not None) and (
                step.tool == SUBMIT or not is_current
            )
            if workspace and rollout.states and needs_state:
                await self._restore(workspace, _END_STATE if step.state is None else step.state)
            output = await self._take(episode, workspace, Step(**self._redactor.restore(dict(step))))
            if isinstance(episode.outcome, Invalid):
                return episode.outcome
            if step.finished and episode.outcome and not difference:
                if step.output == BROKEN:
                    self._rollout = _with_output(rollout, number, output)
                return episode.outcome  # the last output may tell the verdict, so it may differ
            if step.output == BROKEN and not difference:
                return None
            difference = difference or self._change_in_output(number, output, is_sandboxed=bool(workspace))
        if difference:
            return diverged(difference)
        if workspace:
            await self._restore(workspace, _END_STATE)
        return await episode.finish(self._redactor.restore(rollout.final_message))

    def _change_in_prompt(self, episode: Episode) -> str | None:
        prompt, stored = text_of(flatten(episode.messages)), self._rollout.prompt
        # A reply to a data set's bare question can be graded as well as one that was asked for a form.
        if any(self._redactor.matches(each, stored) for each in (prompt, without_answer_format(prompt))):
            return None
        return f"the prompt is now {brief(self._redactor.mask(prompt))}, not {brief(stored)}"

    def _change_in_output(self, number: int, output: ToolOutput, *, is_sandboxed: bool) -> str | None:
        step = self._rollout.steps[number]
        is_submitting = is_sandboxed and step.state is not None
        is_same = output.is_error == step.is_error and self._redactor.matches(output.text, step.output)
        if output.finished == step.finished and (is_same or is_submitting):
            return None
        how = f"gave {brief(self._redactor.clean(output.text))}" + " and ended the episode" * output.finished
        return f"call {number + 1} ({step.tool}) {how}, not {brief(step.output)}"

    async def _take(self, episode: Episode, workspace: Workspace | None, step: Step) -> ToolOutput:
        if step.tool is None:
            return await episode.say(step.input["text"])
        if not (step.outside or (workspace and step.tool in workspace.file_tools)):
            return await episode.call(step.tool, step.input)
        reward = None if step.finished else step.reward  # that one was the old grader's
        output = ToolOutput.of(step.output, is_error=step.is_error, reward=reward, finished=step.finished)
        return await episode.record_external_call(step.tool, step.input, output)

    async def _restore(self, workspace: Workspace, number: int) -> None:
        digest = self._rollout.states[number]
        await workspace.restore(await asyncio.to_thread(self._snapshots.get, digest, self._redactor))


def _with_output(rollout: Rollout, index: int, output: ToolOutput) -> Rollout:
    """Return a rollout in which the step that broke has the output that it gave in the replay."""
    mended = rollout.model_copy(deep=True)
    step = mended.steps[index]
    step.output, step.is_error, step.reward = output.text, output.is_error, output.reward
    for block in (block for message in mended.messages[-1:] for block in message.blocks):
        if isinstance(block, ToolResultBlock) and text_of(block.blocks).endswith(BROKEN):
            block.blocks, block.is_error = output.blocks, output.is_error
    return mended
