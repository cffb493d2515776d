"""The life cycle of an episode, written once for every Gym."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from gymwright.core.errors import ToolError, UnknownTask, Unsupported
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import (
    JSONObject,
    Message,
    empty_reasoning,
    encodable,
    strip_reasoning,
    without_reasoning,
)
from gymwright.core.outcome import (
    Graded,
    GroupCandidate,
    GroupScore,
    Invalid,
    Outcome,
    is_reward,
    reward_of_steps,
)
from gymwright.core.secrets import EPISODE_SECRETS, mask_log_records, masked
from gymwright.core.steps import StepGuard, StepQueue
from gymwright.core.tools import (
    SAY,
    Refusal,
    TerminalToolSpec,
    ToolCall,
    ToolOutput,
    ToolSpec,
    argument_problem,
    with_say,
)
from gymwright.core.world import Access, EpisodeRequest, GymInfo, World, secret_values
from gymwright.utils.admission import SET_UP, SetUp

if TYPE_CHECKING:
    from gymwright.sandbox.workspace import Workspace

T = TypeVar("T")
logger = logging.getLogger(__name__)

CLOSE_GRACE = 10.0
STUCK_AFTER = 5.0
BROKEN = "The environment failed, and this episode is over."
OVER = "The episode is over, so this call was not run."


class Episode:
    """One attempt at one task. Use it with `async with`.

    The prompt comes once and first; calls run in order and are refused after the end; there is one
    grading and one teardown. A failure never raises here: it makes the outcome `Invalid`.
    """

    def __init__(
        self, world: World, info: GymInfo, request: EpisodeRequest, warn: WarnOnce, *, queues: bool = True
    ) -> None:
        """With `queues` off, its sandboxes count as those of the episode for which it is a control."""
        self.info, self.timeout = info, request.timeout
        self.messages: list[Message] = []
        self.tools: list[ToolSpec] = []
        self.terminal: TerminalToolSpec | None = None
        self.step_rewards: list[float | None] = []
        self.outcome: Outcome | None = None
        """None until the episode ends."""
        self._world = world
        self._dense = info.dense if request.dense is None else request.dense
        self._last_by_default = request.dense is None and not info.dense
        self._secrets = secret_values(request.secrets)
        if self._secrets:
            mask_log_records()
        self._guard = StepGuard(info.name, request.timeout, warn, self._secrets)
        self._set_up, self._created = SetUp(info.name), time.monotonic()
        self._warn, self._queues = warn, queues
        self._steps = StepQueue()
        self._started: asyncio.Task[None] | None = None
        self._closed: asyncio.Task[None] | None = None
        self._teardown: asyncio.Task[None] | None = None
        """Held here, since it outlives a `close` that gives up on a stuck call."""
        self._ending = False
        self._reference: AsyncIterator[ToolCall | str] | None = None

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.close(grace=0)
            raise
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self.close(grace=0 if error_type else CLOSE_GRACE)

    @property
    def reward_so_far(self) -> float | None:
        """The reward that the steps add up to, or None if none has given any."""
        return reward_of_steps(self.step_rewards, dense=self._dense)

    @property
    def grading_due(self) -> bool:
        """Whether `finish` may still give a reward that the steps have not."""
        return self.outcome is None and (self.info.grades_at_end or self.terminal is not None)

    @property
    def workspace(self) -> "Workspace | None":
        """The world's sandboxes, from a successful start until `close`. None if it has none."""
        return self._world.workspace if self.messages and not self._closed else None

    @property
    def is_queued(self) -> bool:
        """Whether its set-up is waiting for a free sandbox."""
        return self._set_up.is_queued

    @property
    def age(self) -> float:
        """Seconds since it was made."""
        return time.monotonic() - self._created

    @contextmanager
    def masking_secrets(self) -> Iterator[None]:
        """Mask this episode's secrets in whatever the block logs."""
        token = EPISODE_SECRETS.set(self._secrets)
        try:
            yield
        finally:
            EPISODE_SECRETS.reset(token)

    def without_secrets(self, failure: Invalid) -> Invalid:
        """Return a failure with secrets masked. Its reason is quoted in warnings, errors and reports."""
        with self.masking_secrets():
            reason, cause, output = map(masked, (failure.reason, failure.cause, failure.output))
            return replace(failure, reason=reason, cause=cause, output=output)

    async def start(self) -> None:
        """Set the world up and fetch the prompt. Raises only `UnknownTask`."""
        await asyncio.shield(self.begin())

    def begin(self) -> asyncio.Task[None]:
        """Start as `start` does, without waiting. Do not cancel the returned task."""
        self._started = self._started or self._steps.submit(Access.EXCLUSIVE, self._start)
        return self._started

    async def call(self, name: str, input: JSONObject | None = None) -> ToolOutput:
        """Call a tool. The output is always fit to show the model.

        Where `info.converses`, the tool `say` sends its `message` as a text turn.
        """
        arguments = {} if input is None else input
        access = self._world.access(name) if isinstance(name, str) else Access.ORDERED
        return await self._in_turn(access, partial(self._call, name, arguments))

    async def record_external_call(self, name: str, input: JSONObject, output: ToolOutput) -> ToolOutput:
        """Count a call that was run in the workspace by other means, or whose files have been put back."""
        record = partial(self._world.record_external_call, name, input, output)
        return await self._in_turn(Access.ORDERED, partial(self._step, f"tool {name!r}", record))

    async def say(self, text: str) -> ToolOutput:
        """Send a plain text turn, and return the reply. Raises `Unsupported` unless `info.converses`."""
        self._require(self.info.converses, "takes tool calls, not text turns")
        return await self._in_turn(Access.ORDERED, partial(self._reply, text))

    async def finish(self, message: str | None = None) -> Outcome:
        """End the episode with the agent's final message, and grade it. Repeats give the same outcome."""
        return await self._in_turn(Access.EXCLUSIVE, partial(self._finish, self._as_graded(message or "")))

    async def next_reference_step(self) -> ToolCall | str | None:
        """Return the reference's next step, or None once it is done.

        Raises `Unsupported` if there is none.
        """
        self._require(self.info.has_reference, "has no reference, or gives it only to its author")
        return await self._in_turn(Access.EXCLUSIVE, self._next_reference_step)

    async def play_reference(self) -> Outcome:
        """Play the reference to its end, through the same path as an agent."""
        while (step := await self.next_reference_step()) is not None:
            if isinstance(step, ToolCall):
                await self.call(step.name, step.input)
            elif self.info.converses:
                await self.say(step)
            else:
                break
        return await self.finish(step)

    async def score_group(self, candidates: Sequence[GroupCandidate]) -> list[GroupScore] | Invalid:
        """Score rollouts of this task against one another. A failure returns `Invalid`, and does not end the
        episode.

        Raises `Unsupported` unless `info.scores_groups`.
        """
        self._require(self.info.scores_groups, "does not score groups")
        return await self._in_turn(Access.EXCLUSIVE, partial(self._score_group, candidates))

    async def close(self, grace: float = CLOSE_GRACE) -> None:
        """Tear down, once the running call has ended. After `grace` seconds that call is cancelled."""
        await asyncio.shield(self.begin_closing(grace))

    def begin_closing(self, grace: float = CLOSE_GRACE) -> asyncio.Task[None]:
        """Close as `close` does, without waiting. Do not cancel the returned task."""
        self._closed = self._closed or asyncio.create_task(self._close(grace))
        return self._closed

    @property
    def _over(self) -> bool:
        return self._ending or self._closed is not None

    def _require(self, capable: bool, otherwise: str) -> None:
        if not capable:
            raise Unsupported(f"{self.info.name} {otherwise}")

    def _as_graded(self, text: str) -> str:
        """Return text as a grader gets it: without what it reasoned, and safe to encode."""
        return encodable(empty_reasoning(text) if self.info.takes_whole_turns else strip_reasoning(text))

    def _in_turn(self, access: Access, step: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        self.begin()
        return asyncio.shield(self._steps.submit(access, step))

    async def _start(self) -> None:
        if self._over:
            return
        if self._queues:
            SET_UP.set(self._set_up)
        opening = await self._guard("set-up", self._world.start, expected=UnknownTask)
        self._set_up.is_over = True
        if isinstance(opening, Invalid):
            self._end(opening)
            return
        self.messages, self.tools = list(opening.messages), list(opening.tools)
        self.terminal = opening.terminal

    async def _call(self, name: str, arguments: JSONObject, message: str = "") -> ToolOutput:
        """Check and run a call.

        `message` is the final message, for a terminal tool that takes no argument.
        """
        problem = argument_problem(arguments) if isinstance(name, str) else "A tool's name must be a string."
        if problem:
            return _too_late() if self._over else Refusal.of(problem, reason="input_validation")
        if name == SAY.name and self.info.converses and SAY in with_say(self.tools):
            if not isinstance(text := arguments.get("message"), str):
                return Refusal.of("say takes one argument, the text `message`.", reason="input_validation")
            return await self._reply(text)
        answer = None
        if self.terminal and name == self.terminal.name:
            if self.terminal.arg and isinstance(given := arguments.get(self.terminal.arg), str):
                arguments = {**arguments, self.terminal.arg: strip_reasoning(given)}
            answer = str(arguments.get(self.terminal.arg or "", message))
        return await self._step(f"tool {name!r}", partial(self._world.call, name, arguments), answer)

    async def _reply(self, text: str) -> ToolOutput:
        return await self._step("the reply", partial(self._world.reply, self._as_graded(text)))

    async def _step(
        self, what: str, act: Callable[[], Awaitable[ToolOutput]], answer: str | None = None
    ) -> ToolOutput:
        """Run one step and note its reward.

        `answer` is the agent's final message, if this step submits it.
        """
        if self._over:
            return _too_late()
        try:
            output = await self._guard(what, act, expected=ToolError)
        except ToolError as mistake:
            output = ToolOutput.of(str(mistake), is_error=True)
        if self._ending:  # a call that overlapped this one ended the episode
            return _too_late()
        if isinstance(output, ToolOutput) and not (output.reward is None or is_reward(output.reward)):
            output = Invalid(f"{what} gave the reward {output.reward}")
        if isinstance(output, Invalid):
            self._ending = answer is not None  # a terminal tool is a grader
            self._end(output)
            return _broken()
        if isinstance(output, Refusal):
            return output
        self.step_rewards.append(output.reward)
        return await self._last_step(output, answer) if output.finished or answer is not None else output

    async def _last_step(self, output: ToolOutput, answer: str | None) -> ToolOutput:
        """Grade now: a plain ORS client reads the reward from this output, and never asks again."""
        paid = self._paid(self.step_rewards[:-1])
        rejected = answer is not None and output.is_error and output.reward is None
        outcome = self._forfeit() if rejected else await self._grade(answer or "", output)
        if isinstance(outcome, Invalid):
            return _broken()
        graded_here = outcome.rubric or (output.reward is None and (rejected or self.info.grades_at_end))
        reward = outcome.reward - paid if graded_here else output.reward  # dense steps must add up to it
        return output.model_copy(update={"finished": True, "reward": reward})

    async def _finish(self, message: str) -> Outcome:
        if self.terminal and not (self._over or self._world.calls_terminal):
            arguments = {self.terminal.arg: message} if self.terminal.arg else {}
            await self._call(self.terminal.name, arguments, message)
            if not self._over:  # the tool refused the message
                return self._forfeit()
        if self.outcome is not None:
            return self.outcome
        if self._over:
            return self._end(Invalid("the episode was closed before it was graded"))
        return await self._grade(message, None)

    async def _grade(self, message: str, last_call: ToolOutput | None) -> Outcome:
        self._ending = True
        try:
            grade = await self._guard("grading", partial(self._world.grade, message, last_call), ToolError)
        except ToolError:
            return self._forfeit()
        if isinstance(grade, Invalid):
            return self._end(grade)
        graded = grade if isinstance(grade, Graded) else self._graded_by_steps(grade)
        for number in (graded.reward, *(verdict.score for verdict in graded.verdicts)):
            if not is_reward(number):
                return self._end(Invalid(f"grading gave the score {number!r}"))
        self._warn_of_dropped_rewards(graded)
        if graded.rubric and self._dense and not graded.step_rewards:  # so that the steps add up to it
            earlier = self.step_rewards[:-1] if last_call else self.step_rewards
            graded = replace(graded, step_rewards=[*earlier, graded.reward - self._paid(earlier)])
        if last_call and (graded.ended_by != "environment" or self._world.truncated):
            truncated = graded.truncated or self._world.truncated
            graded = replace(graded, ended_by="environment", truncated=truncated)
        return self._end(graded)

    def _paid(self, steps: Sequence[float | None]) -> float:
        """Return how much of the episode's reward these steps have given out already."""
        return sum(filter(None, steps)) if self._dense else 0.0

    def _forfeit(self) -> Outcome:
        """End with the floor, for an answer that the grader refused.

        Step rewards would let junk beat a miss, so they count only if they are lower.
        """
        earned = self.info.floor if self.reward_so_far is None else self.reward_so_far
        return self._end(Graded(min(self.info.floor, earned), floored=True))

    def _graded_by_steps(self, final_reward: float | None) -> Graded:
        if final_reward is not None:
            self.step_rewards.append(final_reward)
        reward = self.reward_so_far
        return Graded(self.info.floor, floored=True) if reward is None else Graded(reward)

    def _warn_of_dropped_rewards(self, graded: Graded) -> None:
        if self._last_by_default and not graded.verdicts and sum(map(bool, self.step_rewards)) > 1:
            self._warn(
                "%s gave several non-zero step rewards, and only the last one counts. If they add up, set "
                'dense_rewards = True on the environment, or pass reward="sum" (--reward sum).',
                self.info.name,
            )

    def _end(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Invalid):
            outcome = replace(
                self.without_secrets(outcome),
                phase=outcome.phase or ("grading" if self._ending else "acting"),
                regradable=outcome.regradable and self._world.regradable,
            )
        self._ending = True
        complete: dict[str, Any] = {
            "step_rewards": tuple(outcome.step_rewards or self.step_rewards),
            "hand_over": outcome.hand_over or self._world.hand_over,
            "rubric": outcome.rubric or self._world.rubric,
        }
        # `replace` is slow, and an outcome from a server needs none.
        is_complete = all(getattr(outcome, name) == value for name, value in complete.items())
        self.outcome = outcome if is_complete else replace(outcome, **complete)
        return self.outcome

    async def _next_reference_step(self) -> ToolCall | str | None:
        async def advance() -> ToolCall | str | None:
            self._reference = self._reference or self._world.reference()
            return await anext(self._reference, None)

        step = None if self._over else await self._guard("the reference", advance, expected=Unsupported)
        if isinstance(step, Invalid):
            self._end(step)
            return None
        return step

    async def _score_group(self, candidates: Sequence[GroupCandidate]) -> list[GroupScore] | Invalid:
        if isinstance(self.outcome, Invalid):
            return self.outcome
        if self._closed:
            return Invalid("the episode was closed before its group was scored")
        shown = [
            each.model_copy(update={"messages": list(map(without_reasoning, each.messages))})
            for each in candidates
        ]
        scores = await self._guard("score_group", partial(self._world.score_group, shown))
        if isinstance(scores, Invalid):
            return self.without_secrets(scores)
        if len(scores) != len(candidates):
            return Invalid(f"score_group gave {len(scores)} scores for {len(candidates)} candidates")
        if not all(is_reward(score.reward) for score in scores):
            return Invalid("score_group gave a score that is not a finite number")
        return list(scores)

    async def _close(self, grace: float) -> None:
        if self._steps.is_idle and not self._guard.overdue:
            await self._tear_down()
            return
        stopped = asyncio.create_task(self._stop_steps(0 if self.is_queued else grace))
        self._teardown = asyncio.create_task(self._tear_down(stopped))
        await asyncio.wait([stopped], timeout=grace + STUCK_AFTER)
        if stopped.done():
            await self._teardown
        else:
            logger.warning("%s: a call cannot be stopped; teardown will run if it returns", self.info.name)

    async def _stop_steps(self, grace: float) -> None:
        await self._steps.drain(grace)
        if self._guard.overdue:
            await asyncio.wait(self._guard.overdue)

    async def _tear_down(self, stopped: Awaitable[None] | None = None) -> None:
        if stopped:
            await stopped
        if self._started:
            await self._guard("teardown", self._world.close)


def _too_late() -> ToolOutput:
    return Refusal.of(OVER, reason="episode_finished", finished=True)


def _broken() -> ToolOutput:
    return ToolOutput.of(BROKEN, is_error=True, finished=True)
