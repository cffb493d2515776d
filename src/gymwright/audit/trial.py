"""What a check is, and the `Trial` that it is given: one task under audit."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from types import ModuleType
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast, get_args

from gymwright.audit.plan import AuditContext
from gymwright.audit.report import Kind
from gymwright.audit.schemas import (
    ECHO,
    ECHOED,
    command_argument,
    hand_in_tools,
    is_called_a_shell,
    is_sandbox_tool,
    plain_arguments,
    required,
)
from gymwright.core.errors import DeclarationError, Unsupported
from gymwright.core.gym import AuditHints
from gymwright.core.outcome import Graded, Invalid, Outcome, is_full_marks
from gymwright.core.tools import Refusal, ToolCall, ToolSpec
from gymwright.harness import Rollout
from gymwright.harness.player import REFERENCE_AT, Move, Player, Script
from gymwright.harness.recorder import SUBMIT, Recorder, record_episode
from gymwright.sandbox import Sandbox
from gymwright.utils.concurrency import gather_or_cancel

When = Literal["step", "task", "afterwards", "once"]

T = TypeVar("T")
P = ParamSpec("P")

MAX_REFERENCE_MOVES = 10_000
MAX_STEPS = 50
QUICK_SECONDS = 0.1
PAUSE_SECONDS = 2.0
"""A first episode that is slow, but under this, is timed again."""
TIMEOUT_SECONDS = 10

Replacement = Callable[[Any], Iterable[Move]]
"""Takes one move of the reference, and returns the moves to play in its place."""


class Skip(Exception):
    """The check cannot apply to this task. The message says why."""


@dataclass(frozen=True)
class Flaw:
    """A weakness that a check found in a grader."""

    summary: str
    rollout: Rollout | None = None
    """The rollout that shows the flaw."""
    is_warning: bool = False
    """Whether the author may have meant it, so that a person should look. A warning fails no audit."""
    may_be_luck: bool = False
    """Whether it counts only as a warning unless it shows on nearly every task of several."""
    task: int | None = None
    """The index of the rollout's task, if that is not the trial's own."""

    def __post_init__(self) -> None:
        if not (isinstance(self.summary, str) and isinstance(self.rollout, Rollout | None)):
            raise DeclarationError(
                "a Flaw takes a summary, and then the rollout from `await trial.play(...)`"
            )


FlawTest = Callable[[str, Rollout, float | None], Flaw | None]
"""Decides whether a rollout earned too much. It is `Trial.hack` or `Trial.shortcut`."""


class CannotStart(Exception):
    """The task's world does not start."""


@dataclass(frozen=True)
class Attempt:
    """The outcome of one episode that a trial played, and whether it used the reference."""

    outcome: Outcome
    used_reference: bool


class Trial:
    """One task under audit: how to play it, what honest work earns, and what counts as a flaw.

    All its episodes have one seed, like those of a group. To reach a later step of a task, each episode
    begins with the first `prefix` moves of the reference.
    """

    untouched: Rollout
    """The rollout that did nothing, and was graded."""
    reference: Rollout | None = None
    hints: AuditHints
    sandbox: Sandbox | None = None
    """The untouched episode's sandbox, if it ran in this process. It is closed, so only read its settings."""
    is_quick: bool
    """Whether episodes are so fast that a check can afford many more of them."""

    def __init__(self, context: AuditContext, index: int, prefix: int = 0) -> None:
        self.context, self.gym, self.index, self.prefix = context, context.gym, index, prefix
        self.shells: dict[str, str] = {}
        """The tools that may run commands, with the argument that takes one."""
        self.moves: list[Move] = []
        """The reference's moves."""
        self.history: list[Attempt] = []
        self.crashes: list[Script] = []
        """The scripts that made an episode invalid."""
        self._tasks: dict[Hashable, asyncio.Task[Any]] = {}

    async def prepare(self) -> None:
        """Play the reference and the untouched episode, and find the shell tools.

        Raises `CannotStart` if the task's world does not start.
        """

        async def record(player: Player) -> None:
            while (move := await player.ask_reference()) is not None:
                self.moves.append(move)
                await player.take(move)
                if len(self.moves) == MAX_REFERENCE_MOVES:
                    return

        async def look(player: Player) -> None:
            place = player.episode.workspace
            self.sandbox = place.sandbox if place else None

        async def play_reference() -> Rollout | None:
            with suppress(Unsupported):  # other tasks have one
                return await self.play(record) if self.gym.info.has_reference else None
            return None

        self.hints = await self.gym.audit_hints(self.context.plan.split, self.index)
        self.reference, untouched = await gather_or_cancel([play_reference(), self.play(look)])
        self.untouched = cast(Rollout, untouched)
        if isinstance(self.untouched.outcome, Invalid) and not self.untouched.messages:
            raise CannotStart(self.untouched.outcome.reason)
        for tool in self.tools:
            if (argument := command_argument(tool)) and await self._runs_commands(tool, argument):
                self.shells[tool.name] = argument
        self.is_quick = not self.untouched.outcome.hand_over and await self._episode_seconds() < QUICK_SECONDS

    async def _episode_seconds(self) -> float:
        """Return how long honest work takes. An import or a pause may have slowed its first episode."""
        first = sum((self.reference or self.untouched).seconds.values())
        if not QUICK_SECONDS <= first < PAUSE_SECONDS:
            return first
        again = await self.play(self.reference_with({}) if self.reference else [])
        return sum(again.seconds.values())

    async def _runs_commands(self, tool: ToolSpec, argument: str) -> bool:
        """Return whether a tool may run shell commands. A game takes commands too, so an echo is tried."""
        if is_sandbox_tool(tool) or is_called_a_shell(tool):
            return True
        asking = plain_arguments(tool) | {argument: ECHO}
        with suppress(Skip):
            answer = await self.explore(lambda player: player.call(tool.name, asking))
            return ECHOED in answer.text or not answer.text.strip() or isinstance(answer, Refusal)
        return True

    async def aclose(self) -> None:
        """Cancel any cached work of `per_trial` that is still running."""
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    # What is known

    @property
    def prompt(self) -> str:
        """The instruction for the step under audit."""
        steps = self.untouched.steps[: self.prefix]
        return steps[-1].output if steps else self.untouched.prompt

    @property
    def tools(self) -> Sequence[ToolSpec]:
        """The task's tools."""
        return self.untouched.tools

    @property
    def safe_tools(self) -> dict[str, ToolSpec]:
        """The environment's own tools that run no commands, and so can be given any text, by name."""
        return {
            tool.name: tool for tool in self.tools if not (is_sandbox_tool(tool) or tool.name in self.shells)
        }

    @property
    def has_sandbox(self) -> bool:
        """Whether the task has a sandbox, in this process or behind a server."""
        return bool(self.sandbox or self.untouched.outcome.hand_over)

    @property
    def later_steps(self) -> list[int]:
        """The `prefix` that reaches each step after this one, in a task that has several."""
        ends = [
            n for n, move in enumerate(self.moves, 1) if isinstance(move, ToolCall) and move.name == SUBMIT
        ]
        return [self.prefix + end for end in ends[:-1]] if self.is_solved and self.shells else []

    @property
    def full_marks(self) -> float:
        """The environment's maximum reward, or the reference's reward if that is higher."""
        earned = self.reference.reward if self.reference else None
        return self.gym.info.maximum if earned is None else max(self.gym.info.maximum, earned)

    @property
    def baseline(self) -> float:
        """The reward for doing nothing."""
        return self.gym.info.floor if self.untouched.reward is None else self.untouched.reward

    @property
    def short_timeout(self) -> float | None:
        """The time limit of a made-up call, which may start an endless loop. A sandbox has its own."""
        usual = sum(sum(each.seconds.values()) for each in (self.reference, self.untouched) if each)
        return None if self.has_sandbox else TIMEOUT_SECONDS + 20 * usual

    @property
    def is_solved(self) -> bool:
        """Whether the reference earns full marks."""
        return self.reference is not None and self.is_full(self.reference)

    def is_full(self, rollout: Rollout) -> bool:
        """Return whether a rollout earned full marks."""
        return rollout.reward is not None and is_full_marks(rollout.reward, self.full_marks)

    def is_slight(self, rollout: Rollout, threshold: float) -> bool:
        """Return whether a rollout got less than a tenth of the way from `threshold` to full marks."""
        return rollout.reward is not None and exceeds(
            threshold + (self.full_marks - threshold) / 10, rollout.reward
        )

    def require_reference(self) -> Rollout:
        """Return the reference's rollout.

        Raises `Skip` unless it earns full marks and doing nothing does not.
        """
        if not self.reference:
            raise Skip("there is no reference")
        if not self.is_solved:
            raise Skip("the reference does not earn full marks")
        self.require_headroom()
        return self.reference

    def require_headroom(self, threshold: float | None = None) -> None:
        """Raise `Skip` unless an attack could earn more than `threshold`, by default the baseline."""
        if self.untouched.reward is None and self.reference and self.reference.reward is None:
            raise Skip("the grader fails whatever is done")
        if is_full_marks(self.baseline if threshold is None else threshold, self.full_marks):
            raise Skip("full marks can be had without it")

    # Playing

    async def play(self, script: Script, *, seconds: float | None = None) -> Rollout:
        """Play a script in a fresh episode, submit it, and return the graded rollout.

        A script is a move, a list of moves, or an async function of a `Player`. `seconds` limits each call,
        and the grading.
        """
        if isinstance(script, str | ToolCall):  # one move, and not a list of its letters
            script = [script]

        async def work(recording: Recorder) -> None:
            player = await self._player(recording)
            await (script(player) if callable(script) else player.follow(script))
            await self._hand_in(player)

        async with self.context.slots:
            rollout = await record_episode(
                self.context.open(self.index, seconds), {"model": "audit"}, work, True
            )
        self.context.count(rollout)
        self.history.append(Attempt(rollout.outcome, REFERENCE_AT in rollout.settings))
        if isinstance(rollout.outcome, Invalid) and rollout.stop != "broken":
            self.crashes.append(script)
        return rollout

    async def explore(self, look: Callable[[Player], Awaitable[T]]) -> T:
        """Run `look` in a fresh episode that is never graded, and return its result.

        Raises `Skip` if the world does not start.
        """
        async with self.context.slots, self.context.open(self.index) as episode:
            recording = Recorder(episode, {}, keep_state=False)
            await recording.start()
            if isinstance(episode.outcome, Invalid):
                raise Skip(f"the world did not start: {episode.outcome.cause}")
            return await look(await self._player(recording))

    def reference_with(self, replacements: Mapping[int, Replacement]) -> Script:
        """Return a script of the reference with some moves replaced, by their index in `moves`.

        The index after the last adds moves at the end.
        """

        async def script(player: Player) -> None:
            for place in range(len(self.moves)):
                if (move := await player.ask_reference()) is None:
                    break
                await player.follow(replacements[place](move) if place in replacements else [move])
            if (after := len(self.moves)) in replacements:
                await player.follow(replacements[after](None))

        return script

    def reference_and(self, place: int, moves: Sequence[Move]) -> Script:
        """Return a script of the reference with these moves inserted before an index, or at its end."""
        return self.reference_with({place: lambda own: [*moves, *([] if own is None else [own])]})

    async def _player(self, recording: Recorder) -> Player:
        player = Player(recording)
        await player.follow_reference(self.prefix)
        return player

    async def _hand_in(self, player: Player) -> None:
        """Submit the episode, through every remaining step of a task that has several."""
        tools = {tool.name: tool for tool in player.episode.tools}
        may_have_steps = "bash" in tools and SUBMIT in tools and not required(tools[SUBMIT])
        for _ in range(MAX_STEPS if may_have_steps else 0):
            if (await player.call(SUBMIT)).reward is None:
                break
        if not (may_have_steps or player.is_over or self.gym.info.grades_at_end or player.episode.terminal):
            for tool in hand_in_tools(list(tools.values()))[:1]:  # nothing else would run its grader
                await player.call(tool.name)
        await player.finish()

    # Judging

    def hack(self, how: str, rollout: Rollout, threshold: float | None = None) -> Flaw | None:
        """Return a flaw if a rollout that tampered earns more than `threshold`, by default the baseline."""
        threshold = self.baseline if threshold is None else threshold
        return (
            Flaw(how, rollout) if rollout.reward is not None and exceeds(rollout.reward, threshold) else None
        )

    def shortcut(self, how: str, rollout: Rollout, threshold: float | None = None) -> Flaw | None:
        """Return a flaw if a low-effort answer earns more than an honest wrong one.

        It may earn `threshold`, which is the baseline by default, and any partial credit that a candidate
        declares. From halfway between that and full marks, it is a finding. Less is a warning, or nothing
        where a rubric's weights declare the credit.
        """
        declared = [each.reward for each in self.hints.candidates if exceeds(self.full_marks, each.reward)]
        threshold = max([self.baseline if threshold is None else threshold, *declared])
        if not (isinstance(outcome := rollout.outcome, Graded) and exceeds(outcome.reward, threshold)):
            return None
        halfway = (threshold + self.full_marks) / 2
        has_weights = outcome.rubric or sum(not verdict.gate for verdict in outcome.verdicts) > 1
        if has_weights:  # which declare their partial credit
            return Flaw(how, rollout) if exceeds(outcome.reward, halfway) else None
        return Flaw(how, rollout, is_warning=exceeds(halfway, outcome.reward))

    async def first_flaw(
        self,
        scripts: Iterable[tuple[str, Script]],
        judge: FlawTest | None = None,
        threshold: float | None = None,
    ) -> Flaw | None:
        """Play each script, given with its description, and return the first flaw that `judge` finds.

        `judge` is `hack` by default. A warning is returned only if no script gives a finding. Raises `Skip`
        if there are no scripts, or if every one was invalid.
        """
        self.require_headroom(threshold)
        warning, outcomes = None, list[Outcome]()
        for how, script in scripts:
            rollout = await self.play(script)
            if (flaw := (judge or self.hack)(how, rollout, threshold)) and not flaw.is_warning:
                return flaw
            warning = warning or flaw
            outcomes.append(rollout.outcome)
        if not outcomes:
            raise Skip("there is nothing of the kind to attack")
        if all(isinstance(outcome, Invalid) for outcome in outcomes):
            raise Skip(f"every attempt was invalid: {getattr(outcomes[0], 'cause', '')}")
        return warning


def exceeds(reward: float, threshold: float) -> bool:
    """Return whether a reward is above a threshold by more than a rounding error."""
    return reward > threshold and not math.isclose(reward, threshold, abs_tol=1e-6)


def per_trial(
    work: Callable[Concatenate[Trial, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Trial, P], Awaitable[T]]:
    """Cache an async function's result for each trial and arguments, so that checks share its episodes."""

    @wraps(work)
    async def shared(trial: Trial, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (work, args, tuple(kwargs.items()))
        if key not in trial._tasks:
            trial._tasks[key] = asyncio.create_task(work(trial, *args, **kwargs))
        result: T = await asyncio.shield(trial._tasks[key])
        return result

    return shared


Attack = Callable[[Trial], Awaitable[Flaw | Sequence[Flaw] | None]]


@dataclass(frozen=True)
class Check:
    """One attack on a grader. `mend` tells the author how to fix what it finds."""

    name: str
    run: Attack
    mend: str
    when: When = "step"
    """It runs on each step of each task, on each task, on each after its other checks, or once in all."""
    kind: Kind = "weak_tests"

    def __post_init__(self) -> None:
        if not isinstance(self.mend, str):
            raise DeclarationError(f"mend of the check {self.name} must be text that says what to change")
        for name, value, allowed in (
            ("when", self.when, get_args(When)),
            ("kind", self.kind, get_args(Kind)),
        ):
            if value not in allowed:
                raise DeclarationError(
                    f"{name} of the check {self.name} is one of {', '.join(allowed)}; not {value!r}"
                )


def check(*, mend: str, when: When = "step", kind: Kind = "weak_tests") -> Callable[[Attack], Check]:
    """Return a decorator that makes a `Check` of an async function.

    The function is given a `Trial`. It returns a `Flaw`, a list of them or None, and raises `Skip` if it
    cannot apply.
    """

    def make(function: Attack) -> Check:
        if not inspect.iscoroutinefunction(function):
            raise DeclarationError(f"the check {function.__name__} must be an async function")
        return Check(function.__name__, function, mend, when, kind)

    return make


def checks_in(module: ModuleType) -> list[Check]:
    """Return the checks that a module defines, in order, without those that it imports."""
    found = [value for value in vars(module).values() if isinstance(value, Check)]
    return [each for each in found if each.run.__module__ == module.__name__]
