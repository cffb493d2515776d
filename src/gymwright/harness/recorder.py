"""Recording an episode as a `Rollout`, with all that is needed to train on it or to grade it again."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from gymwright.core.episode import CLOSE_GRACE, Episode
from gymwright.core.errors import EnvironmentFailure, GymwrightError
from gymwright.core.messages import JSONObject, Message, flatten, text_of
from gymwright.core.outcome import Graded, Invalid, Outcome
from gymwright.core.steps import traceback_of
from gymwright.core.tools import Refusal, ToolOutput, argument_problem
from gymwright.harness.rollout import Rollout, Step, Stop
from gymwright.sandbox import SandboxError, SandboxWrecked, Snapshot
from gymwright.sandbox.errors import NoTemporarySpace

SUBMIT = "submit"
"""The tool that ends one step of a task."""


class Recorder:
    """Passes an agent's calls to an episode, and writes all that happens into `rollout`.

    With `keep_state` it also takes snapshots of the sandbox, which regrading needs.
    """

    def __init__(self, episode: Episode, settings: JSONObject, *, keep_state: bool = False) -> None:
        self.episode, self.rollout, self._keep_state = episode, Rollout(settings=settings), keep_state
        self.has_unsaved_work = False
        """Whether files may have changed in a way that a replay would not repeat."""
        self._is_over = False
        self._turn = asyncio.Lock()
        self._set_ups: list[tuple[Snapshot, Snapshot]] = []
        """The sandbox before and after each step's set-up, to tell the task's files from the agent's."""

    @property
    def outcome(self) -> Outcome | None:
        """The rollout's outcome, or None until it has ended."""
        return self.rollout.outcome if self._is_over else None

    def add_messages(self, *messages: Message) -> None:
        """Add messages to the transcript of a rollout that has only one context."""
        [context] = self.rollout.contexts = self.rollout.contexts or [[]]
        self.rollout.messages += messages
        context += range(len(context), len(self.rollout.messages))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the time that the block takes to one of the rollout's phases."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._add_seconds(phase, time.monotonic() - began)

    async def start(self) -> None:
        """Start the episode, and record its prompt and tools. Raises only `UnknownTask`."""
        with self.timing("setup"):
            await self.episode.start()
        self.rollout.prompt, self.rollout.tools = text_of(flatten(self.episode.messages)), self.episode.tools
        if self.episode.outcome:
            self.rollout.outcome, self._is_over = self.episode.outcome, True
        elif self._keep_state and self.episode.workspace:
            await self._record_set_up(Snapshot.empty())

    async def call(self, name: str, arguments: JSONObject, outside: ToolOutput | None = None) -> ToolOutput:
        """Make a tool call and record it. `outside` is the output of a call that has already run by other
        means.
        """
        # A snapshot must fall between two calls, and no later call may overtake the one that waits for it.
        async with self._turn if self._keep_state and self.episode.workspace else nullcontext():
            return await self._call(name, arguments, outside)

    async def _call(self, name: str, arguments: JSONObject, outside: ToolOutput | None) -> ToolOutput:
        step = Step(
            tool=name,
            input={} if argument_problem(arguments) else arguments,
            output="",
            outside=bool(outside),
        )
        self.rollout.steps.append(step)  # now, since calls may end in another order than they were made
        workspace = self.episode.workspace
        if name == SUBMIT:  # afterwards, the next step's files would be there
            step.state = None if workspace and workspace.ends_at_submit else await self._snapshot()
        elif outside or (workspace and name in workspace.file_tools):
            self.has_unsaved_work = True
        else:
            await self._save_work(step)
        began = time.monotonic()
        acting = (
            self.episode.record_external_call(name, arguments, outside)
            if outside
            else self.episode.call(name, arguments)
        )
        return await self._record_output(step, await acting, began)

    async def say(self, text: str) -> ToolOutput:
        """Send a plain text turn, and record it."""
        self.rollout.steps.append(step := Step(tool=None, input={"text": text}, output=""))
        await self._save_work(step)
        began = time.monotonic()
        return await self._record_output(step, await self.episode.say(text), began)

    async def finish(self, message: str, stop: Stop) -> Outcome:
        """Grade the episode with this final message, unless it has ended, and return the outcome."""
        if not self.episode.outcome:
            self.rollout.final_message = message
            with self.timing("grading"):
                await self.episode.finish(message)
            await self._end(stop)
        return self.rollout.outcome

    def abandon(self, invalid: Invalid) -> None:
        """End the rollout as invalid, with nothing to grade, because the harness or the model failed."""
        self.rollout.outcome = self.episode.without_secrets(invalid)
        self.rollout.stop, self._is_over = "broken", True

    def _add_seconds(self, phase: str, seconds: float) -> None:
        self.rollout.seconds[phase] = self.rollout.seconds.get(phase, 0) + seconds

    async def _record_output(self, step: Step, output: ToolOutput, began: float) -> ToolOutput:
        if isinstance(output, Refusal):
            self.rollout.steps = [other for other in self.rollout.steps if other is not step]
            return output
        step.output, step.is_error, step.reward = output.text, output.is_error, output.reward
        step.finished, step.seconds = output.finished, time.monotonic() - began
        self._add_seconds("grading" if output.finished else "tools", step.seconds)
        if output.finished and self.episode.outcome:
            if step.state is not None:  # the end state is exact, since every process is dead by then
                step.state = None
                self.rollout.states.pop()
            outcome = self.episode.outcome
            await self._end(
                "truncated" if isinstance(outcome, Graded) and outcome.truncated else "environment"
            )
        elif output.reward is not None and step.state is None:  # a sub-goal was met
            step.state = await self._snapshot()
        elif step.state is not None and self._set_ups:  # the next step has brought its files
            await self._record_set_up(self.rollout.states[step.state])
        return output

    async def _save_work(self, step: Step) -> None:
        """Keep the files for a step that a replay takes again, since the environment may read them."""
        if self.has_unsaved_work:
            step.state_before, self.has_unsaved_work = await self._snapshot(), False

    async def _record_set_up(self, before: Snapshot) -> None:
        if await self._snapshot() is not None:
            self._set_ups.append((before, self.rollout.states.pop()))

    async def _end(self, stop: Stop) -> None:
        assert self.episode.outcome
        if self._is_over:  # it was abandoned while this call ran
            return
        self.rollout.outcome, self.rollout.stop, self._is_over = self.episode.outcome, stop, True
        if self.episode.workspace and await self._snapshot() is None:
            self.rollout.states.clear()  # or the last of them would be taken for the end state
        elif self._set_ups and (workspace := self.episode.workspace):
            with suppress(SandboxError, SandboxWrecked):  # it is only for people to read
                self.rollout.before = await workspace.originals(self._set_ups, self.rollout.states[-1])

    async def _snapshot(self) -> int | None:
        """Take a snapshot if states are kept, and return its index among the rollout's states."""
        if self._keep_state and (workspace := self.episode.workspace):
            with suppress(SandboxError, SandboxWrecked):  # regrading will say that it has no state
                try:
                    self.rollout.states.append(await workspace.save())
                except NoTemporarySpace as error:
                    logger.warning("a rollout is stored without its files, because %s", error)
                    raise
                return len(self.rollout.states) - 1
        return None


logger = logging.getLogger(__name__)


async def record_episode(
    episode: Episode,
    settings: JSONObject,
    work: Callable[[Recorder], Awaitable[object]],
    keep_state: bool = False,
) -> Rollout:
    """Start an episode, let `work` play it, close it, and return the rollout.

    A failure of the model or the harness makes the rollout invalid. It raises only what every other rollout
    would run into as well, such as `UnknownTask`.
    """
    recorder, grace = Recorder(episode, settings, keep_state=keep_state), CLOSE_GRACE
    try:
        await recorder.start()
        if not episode.outcome:
            await work(recorder)
    except EnvironmentFailure as failure:
        recorder.abandon(failure.invalid)
    except (GymwrightError, asyncio.CancelledError):
        grace = 0
        raise
    except Exception as error:
        cause = f"the policy or the harness raised {type(error).__name__}"
        with episode.masking_secrets():
            logger.warning("%s: %s", episode.info.name, cause, exc_info=True)
        recorder.abandon(Invalid(f"{cause}: {error}", cause, output=traceback_of(error)))
    finally:
        await episode.close(grace)
    return recorder.rollout
