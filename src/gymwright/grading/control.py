"""Decides whose fault it is when a grader gives no verdict, with retries and then a control."""

import asyncio
import logging
import math
import re
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

from gymwright.core.episode import Episode
from gymwright.core.errors import EnvironmentFailure, Unsupported, one_line
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import without_middle
from gymwright.core.outcome import Invalid, Outcome
from gymwright.core.stopwatch import clocks_stopped
from gymwright.core.world import EpisodeRequest, GymInfo, World
from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Mark, Verifier
from gymwright.sandbox import Result, SandboxError, SandboxWrecked
from gymwright.sandbox.admission import GraderRun, is_overloaded
from gymwright.sandbox.command import CANNOT_START, KILLED, NOT_FOUND
from gymwright.sandbox.errors import BadSnapshot

T = TypeVar("T")
OnSubmit = Callable[[Submission], None]
"""A world that is given this callback passes it the submission, and does not grade."""

CLEAN_RUNS = 24
"""A grader that fails one time in four gets through this many runs one time in a thousand."""
MAX_TRIES = 12
FASTER = 1.3
TESTING_SECONDS, RETRYING_SECONDS = 120.0, 10.0

_OUT_OF_TIME = re.compile(
    r"timed out|Timeout(Error|Expired| [>(])|deadline|too (slow|long)|elapsed|with 124", re.I
)
_warn = WarnOnce(logging.getLogger(__name__))


class NoVerdict(Exception):
    """The grader gave no verdict, and it is not yet known whether the submission caused that."""

    was_starved = False
    output = ""
    """What the grader printed."""
    provisional: Any = None
    """The result that it gave before it seemed to be cut short. If both tries give one, it stands."""
    partial: Any = None
    """What it gave although part of it failed. This stands if the failure turns out to be the agent's."""

    def __init__(self, why: str, *, timed_out: bool = False) -> None:
        super().__init__(why)
        self.timed_out = timed_out

    def explained(self) -> str:
        """Return the message, followed by the end of what the grader printed."""
        return ". ".join(filter(None, [str(self), one_line(self.output)[-300:]]))


def control_episode(world: World, name: str, *, converses: bool = False) -> Episode:
    """Return an episode that is played on behalf of another, and so never queues for a sandbox."""
    info = GymInfo(name, grades_at_end=True, has_reference=True, converses=converses)
    return Episode(world, info, EpisodeRequest({}, dense=False), _warn, queues=False)


async def play_control(episode: Episode, *, has_reference: bool) -> tuple[Outcome, bool]:
    """Play the reference, or without one leave the world untouched.

    Returns the outcome, and whether a reference was played.
    """
    try:
        return await (episode.play_reference() if has_reference else episode.finish()), has_reference
    except Unsupported:  # other tasks have one
        return await episode.finish(), False


class Control:
    """A fresh episode of the same task. It is played when first needed, and runs until it is closed."""

    def __init__(
        self, make: Callable[[OnSubmit], World], *, has_reference: bool, converses: bool = False
    ) -> None:
        self._make, self._has_reference, self._converses = make, has_reference, converses
        self._episode: Episode | None = None
        self._submission: Submission | None = None
        self._playing = asyncio.Lock()

    async def submission(self) -> Submission:
        """Return what the control submits. Raises `EnvironmentFailure` if it cannot get that far."""
        async with self._playing:
            if self._submission is None:
                await self.aclose()
                kept: list[Submission] = []
                self._episode = control_episode(
                    self._make(kept.append), "the control", converses=self._converses
                )
                outcome, played = await play_control(self._episode, has_reference=self._has_reference)
                if not kept:
                    what = "the reference" if played else "the untouched world"
                    why = outcome.reason if isinstance(outcome, Invalid) else "it handed nothing in"
                    raise EnvironmentFailure(f"the set-up fails on {what} too: {why}", "the control failed")
                self._submission = replace(kept[-1], is_reference=played, is_control=True)
            return self._submission

    async def aclose(self) -> None:
        """Close the episode, with its sandboxes and services, if it was played."""
        if self._episode:
            await self._episode.close(grace=0)


@dataclass
class GraderHistory:
    """What a grader's runs have shown about whether it fails by chance."""

    clean_runs: int = 0
    """How many runs have given a verdict since one last did so only on a retry."""
    seconds_tested: float = 0
    flakes: set[bool] = field(default_factory=set)
    """The `timed_out` of each failure by chance on a control. An agent's work could fake one elsewhere."""

    @classmethod
    def reliable(cls) -> Self:
        """Return the history of a grader that runs no script of the author's, and so needs no testing."""
        return cls(seconds_tested=math.inf)

    @property
    def needs_testing(self) -> bool:
        """Whether too few runs have been seen to rule out that it is flaky."""
        return self.clean_runs < CLEAN_RUNS and self.seconds_tested < TESTING_SECONDS


@dataclass(frozen=True)
class Grading(Generic[T]):
    """Grades submissions so that neither a busy machine nor a flaky grader is blamed on the agent."""

    attempt: Callable[[Submission], Awaitable[T]]
    """Grades once, in a fresh sandbox. Raises `NoVerdict` if that gives no verdict."""
    shortfall: Callable[[T], str | None]
    """Says how a result falls short of full marks, if it does."""
    lowest: Callable[[NoVerdict, str], T]
    """Makes the result for a submission that broke the grader, from the failure and a sentence about it."""
    evidence: Callable[[T], str]
    """Gives what the grader printed."""
    history: GraderHistory

    async def grade(self, submission: Submission) -> T:
        """Return a submission's result, and use a control to decide whose fault it is if there is none.

        Raises `EnvironmentFailure` if the grader does not work on the control either.
        """
        try:
            result, is_doubtful = await self._with_retries(submission, 2)
        except NoVerdict as failure:
            return await self._assign_blame(submission, failure)
        if is_doubtful and not submission.is_control:
            await self._rule_out_load(submission, result)
        return result

    async def _rule_out_load(self, submission: Submission, result: T) -> None:
        """Raise `EnvironmentFailure` if other programs' load may be why a starved run scored low."""
        if _OUT_OF_TIME.search(self.evidence(result)) and await is_overloaded():
            cause = "on this busy machine, the tests ran out of time"
            raise EnvironmentFailure(f"{cause}; other programs leave them under half of a core", cause)
        if (control := await submission.control()).is_reference:
            await self._require_working(control, "on this busy machine, ")

    async def _assign_blame(self, submission: Submission, failure: NoVerdict) -> T:
        """Return the lowest result if the grader is reliable on a control. If it is flaky there, try more."""
        control, history = await submission.control(), self.history
        what = _name_of(control)
        if submission.is_control:
            reason, cause = f"on {what}, {failure.explained()}", f"the grader fails on {what}"
            raise EnvironmentFailure(reason, cause, output=failure.output)
        await self._require_working(control)
        while history.needs_testing and failure.timed_out not in history.flakes:
            began = time.monotonic()
            await self._require_working(control)
            history.seconds_tested += time.monotonic() - began
        if failure.timed_out not in history.flakes:
            return self.lowest(failure, f"failed twice, and works on {what}: {failure}")
        try:
            return (await self._with_retries(submission, MAX_TRIES - 2))[0]
        except NoVerdict as last:
            return self.lowest(last, f"failed {MAX_TRIES} times, and mostly works on {what}: {last}")

    async def _require_working(self, control: Submission, when: str = "") -> None:
        """Raise `EnvironmentFailure` unless a control gets a verdict, and a reference gets full marks."""
        cause = f"{when}the grader fails on {_name_of(control)} too"
        try:
            result, _ = await self._with_retries(replace(control, is_control=True), 2)
        except NoVerdict as error:
            raise EnvironmentFailure(f"{cause}: {error.explained()}", cause, output=error.output) from error
        if control.is_reference and (how := self.shortfall(result)):
            raise EnvironmentFailure(
                f"{cause}: {without_middle(how, 4000)}", cause, output=self.evidence(result)
            )

    async def _with_retries(self, submission: Submission, tries: int) -> tuple[T, bool]:
        """Run the grader until it gives a verdict, and raise `NoVerdict` once it has failed `tries` times.

        A low result from a run that was starved of processor time is replaced by that of a quiet run, for as
        long as the runs get faster. The flag says that the last was low and starved too. A lost sandbox gets
        one retry of its own.
        """
        failures: list[NoVerdict] = []
        began, starved_speed, was_lost = time.monotonic(), 0.0, False
        while True:
            run = GraderRun(quiet=bool(starved_speed))
            try:
                # A run has a time limit of its own. If the episode's applied too, a loop could outlast it.
                with clocks_stopped():
                    async with run.admitted():
                        result = await self.attempt(submission)
                is_doubtful = run.was_starved and bool(self.shortfall(result))
                if not (is_doubtful and run.speed > FASTER * starved_speed):
                    self._note_verdict(submission, failures)
                    return result, is_doubtful
            except (NoVerdict, SandboxWrecked, BadSnapshot) as error:
                failure = error if isinstance(error, NoVerdict) else NoVerdict(str(error))
                failure.was_starved = run.was_starved
                if failures and failures[-1].provisional and failure.provisional:
                    return failure.provisional, False
                failures.append(failure)
                # More tries would let an agent guess, but they cost a control only time.
                has_time = time.monotonic() - began < RETRYING_SECONDS and not failure.timed_out
                may_go_on = submission.is_control and (has_time or failure.timed_out in self.history.flakes)
                if len(failures) >= (MAX_TRIES if may_go_on else tries):
                    raise failure from None
            except SandboxError:
                if was_lost:
                    raise
                was_lost = True
            starved_speed = run.speed if run.was_starved else starved_speed

    def _note_verdict(self, submission: Submission, failures: Sequence[NoVerdict]) -> None:
        kinds = {each.timed_out for each in failures if not (each.was_starved or each.provisional)}
        self.history.clean_runs = 0 if kinds else self.history.clean_runs + 1
        if submission.is_control:
            self.history.flakes |= kinds


def _name_of(control: Submission) -> str:
    return "the reference" if control.is_reference else "the untouched world"


class Sandboxed(Verifier):
    """A verifier that runs the agent's work in a fresh sandbox.

    If it gives no verdict twice, and works reliably on a control, the submission scores 0.
    """

    keeps_time = True
    runs_scripts: ClassVar[bool] = True
    """Whether it runs the author's tests, which may be flaky."""
    timeout: float

    @cached_property
    def _history(self) -> GraderHistory:
        return GraderHistory() if self.runs_scripts else GraderHistory.reliable()

    @abstractmethod
    async def attempt(self, submission: Submission) -> Mark:
        """Grade the submission once. Raises `NoVerdict` if that gives no verdict."""

    async def check(self, submission: Submission) -> Mark:
        return await Grading(
            self.attempt,
            shortfall=lambda mark: mark.evidence or "it scores less than 1" if mark.score < 1 else None,
            lowest=lambda failure, why: Mark(0, f"{why}\n{failure.output}".rstrip()),
            evidence=lambda mark: mark.evidence,
            history=self._history,
        ).grade(submission)

    def ended(self, result: Result) -> Result:
        """Return a command's result, or raise `NoVerdict` if it timed out or was killed."""
        if result.timed_out:
            raise NoVerdict(f"it took longer than {self.timeout:g} s", timed_out=True)
        if result.exit_code == KILLED:
            raise NoVerdict("it was killed")
        return result

    async def started(self, result: Result, submission: Submission) -> Result:
        """Return a command's result, or raise `NoVerdict` if the image may lack its program.

        With no reference nothing can show that, so a missing program is the agent's failure.
        """
        missing = result.exit_code in (CANNOT_START, NOT_FOUND)
        if missing and (submission.is_reference or (await submission.control()).is_reference):
            raise NoVerdict(f"it exited with {result.exit_code}: {result.text[-300:]}")
        return result
